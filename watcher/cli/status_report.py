"""The readable form of `watcher status`."""

from collections.abc import Collection, Sequence

from watcher.cli.run_table import RunTable
from watcher.cli.terminal import STYLES, Terminal, severity_and_rule
from watcher.model.status import Group, Health, RunStatus, Silence
from watcher.present import ranking, status_text

_SHOWN: dict[Group, int] = {"attention": 20, "running": 40, "rest": 5}  # without --all
_HOW_TO_ACK = "`watcher ack RUN` takes a run off this list; add --dismiss for a false alarm."


def print_status(
    healths: Sequence[tuple[str, Health]],
    runs: Sequence[RunStatus],
    silences: Sequence[Silence],
    now: float,
    *,
    unwatched: Collection[str] = (),
    everything: bool = False,
) -> None:
    terminal = Terminal()
    groups = ranking.grouped(runs, now)
    # `watcher run` ends with its job, which is no trouble unless it left a run unwatched.
    done = not any(each.state == "running" and each.run in unwatched for each in runs)
    at_work = [(label, each) for label, each in healths if each.running or not (label and done)]
    for label, health in at_work:
        _print_health(terminal, label, health, now)
    if not at_work:
        terminal.paragraph(terminal.mark("idle"), f"`{healths[0][0]}` has ended")
    shown = groups if everything else {g: each[: _SHOWN[g]] for g, each in groups.items()}
    if not everything:
        shown["rest"] = [r for r in shown["rest"] if now - (r.alive_at or now) < ranking.RECENT]
    listed = [each for members in shown.values() for each in members]
    table = RunTable(terminal, listed, silences, unwatched, now)
    for group, members in shown.items():
        hidden = groups[group][len(members) :]
        if groups[group]:
            terminal.line()
            terminal.line((f"{status_text.HEADINGS[group]} ({len(groups[group]):,})", "bold"))
        table.print(members, in_full=group == "attention")
        if hidden:
            more = f"{'and ' if members else ''}{status_text.states(hidden)}; --all lists them"
            terminal.paragraph((more, "dim"), indent=2)
        if members and group == "attention":
            terminal.paragraph((_HOW_TO_ACK, "dim"), indent=2)
    if silences:
        terminal.line()
        terminal.line(("Silences", "bold"))
    for silence in silences:
        terminal.paragraph(f"{silence.id}: {status_text.muting(silence, now)}", indent=2, hang=2)
    terminal.blind_spots([each for each in runs if each.state == "running"], "live run")
    terminal.line()
    if runs:
        verdict = status_text.verdict(groups, ranking.least_healthy(each for _, each in at_work))
        total = f". {status_text.count(len(runs), 'run')}: {status_text.states(runs)}"
        terminal.paragraph((verdict, "bold"), total)
    else:
        terminal.line("No runs found yet")


def _print_health(terminal: Terminal, label: str, health: Health, now: float) -> None:
    mark = terminal.mark("good" if health.ok else "critical")
    which = (f" ({label})" if label else "", "dim")
    terminal.paragraph(mark, status_text.daemon(health, now), which, hang=2)
    for problem in health.problems:
        terminal.paragraph((problem, STYLES["critical"]), indent=2, hang=2)
    for absence in status_text.absences(health):
        terminal.paragraph((absence, STYLES["warning"]), indent=2, hang=2)
    for incident in health.incidents:
        seen = f" ({handled})" if (handled := status_text.handling(incident)) else ""
        about = f"{seen} {incident.run}: {incident.message}"
        terminal.paragraph(severity_and_rule(incident), about, indent=2, hang=2)
    if health.running and not health.destinations:
        terminal.paragraph((status_text.NO_DESTINATION, STYLES["warning"]), indent=2)
    for destination in health.destinations:
        style = "dim" if destination.failing_since is None else STYLES["critical"]
        state = status_text.delivery(destination, now)
        terminal.paragraph(f"{destination.name}: ", (state, style), indent=2, hang=2)
