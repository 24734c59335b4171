"""Runs, incidents and the daemon's health in words."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from watcher.engine.routing import matches
from watcher.model.status import (
    DestinationHealth,
    Group,
    Health,
    IncidentRecord,
    RunDetail,
    RunState,
    RunStatus,
    Silence,
)
from watcher.model.text import command_line, duration, number
from watcher.present.ranking import Tone, has_had_fault, has_open_fault, history_tone

NO_DESTINATION = "Alerts go to the log only. Add a destination under notify."
HEADINGS: dict[Group, str] = {
    "attention": "Needs attention",
    "running": "Running",
    "rest": "Not running",
}
_BLIND_SPOTS = 12


class BlindSpot(NamedTuple):
    rule: str
    reason: str
    where: str  # which runs


class Figure(NamedTuple):
    """What shows how a run is doing."""

    label: str
    value: float | None
    recent: list[float]


def figure(run: RunStatus) -> Figure:
    if run.reward is not None:
        return Figure("reward", run.reward, run.recent_reward)
    return Figure("loss", run.loss, run.recent_loss)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def ago(then: float, now: float) -> str:
    return f"{duration(now - then)} ago"


def percent_done(run: RunStatus) -> int | None:
    """Return the share of steps done, rounded down so that 100 means done."""
    if run.max_steps is None or run.max_steps <= 0:
        return None
    return min(100, max(0, 100 * run.step // run.max_steps))


def progress(run: RunStatus) -> str:
    known = percent_done(run) is not None
    return f"step {run.step:,}" + (f" of {run.max_steps:,}" if known else "")


def time_left(run: RunStatus) -> str:
    if run.seconds_left is None:
        return ""
    return duration(run.seconds_left) if run.seconds_left else "due"


def state_on_disk(detail: RunDetail) -> str:
    """Name a run's state for `check`, which cannot tell whether the run is still going."""
    return "unfinished" if detail.status.state in ("running", "abandoned") else detail.status.state


def step_range(incident: IncidentRecord) -> str:
    if incident.end_step is None:
        return f"since step {incident.since:,}"
    if incident.end_step == incident.since:
        return f"at step {incident.step:,}, resolved"
    return f"steps {incident.since:,} to {incident.end_step:,}, resolved"


def account(incident: IncidentRecord) -> str:
    """Return the incident's message, with the latest value if that has changed since."""
    latest = incident.latest_value
    if latest is None or incident.value is None or number(latest) == number(incident.value):
        return incident.message
    return f"{incident.message} Latest: {number(latest)}."


def tag(incident: IncidentRecord) -> str:
    """Name an incident in a few words: a job that stopped by its cause, any other by its rule."""
    return (incident.cause and (incident.headline or cause(incident))) or incident.rule


def in_brief(incident: IncidentRecord) -> str:
    """Return what a row of the list adds to the tag. A death's cause is enough by itself."""
    if incident.cause and incident.metric is None and tag(incident) != incident.rule:
        return ""
    return account(incident)


def handling(incident: IncidentRecord) -> str:
    return "false alarm" if incident.dismissed else "acknowledged" if incident.acknowledged else ""


def cause(incident: IncidentRecord) -> str:
    return "" if incident.cause in (None, "none") else str(incident.cause).replace("_", " ")


def evidence(incident: IncidentRecord) -> str:
    """Return the line of evidence, unless the message already quotes it."""
    return "" if (incident.evidence or "") in incident.message else incident.evidence or ""


def ack_command(path: str, config: str | None) -> str:
    return command_line("watcher", "ack", path, *(["--config", config] if config else []))


def timing(incident: IncidentRecord, now: float) -> str:
    if incident.opened_at is None:
        return ""
    lasted = (incident.ended_at or 0.0) - incident.opened_at
    ended = f", lasted {duration(lasted)}" if lasted >= 1 else ""
    return f"Opened {clock_time(incident.opened_at)} ({ago(incident.opened_at, now)}){ended}"


def clock_time(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(when))


def verdict(groups: Mapping[Group, Sequence[RunStatus]], health: Health) -> str:
    """Say in a few words whether anything needs attention."""
    if troubled := len(groups["attention"]):
        return f"{count(troubled, 'run')} need{'s' * (troubled == 1)} attention"
    if not health.ok or any(not each.acknowledged for each in health.incidents):
        return "Watcher itself needs attention" if not health.ok else "The host needs attention"
    return "Nothing needs attention" if any(groups.values()) else "No runs found yet"


def states(runs: Sequence[RunStatus]) -> str:
    found = Counter(run.state for run in runs)
    return ", ".join(f"{found[state]:,} {state}" for state in get_args(RunState) if found[state])


def check_summary(details: Sequence[RunDetail], unreadable: int = 0) -> str:
    tones = Counter(history_tone(each) for each in details if has_open_fault(each))
    over = Counter(has_had_fault(each) for each in details if not has_open_fault(each))
    labels: dict[Tone, str] = {"critical": "critical", "warning": "with warnings"}
    amounts = [(tones[tone], label) for tone, label in labels.items()]
    amounts += [(over[True], "recovered"), (over[False], "quiet")]
    parts = ", ".join(f"{amount:,} {label}" for amount, label in amounts if amount)
    failed = f"; {unreadable:,} could not be read" if unreadable else ""
    return f"{count(len(details), 'run')} checked" + (f": {parts}" if parts else "") + failed


def uncharted(detail: RunDetail) -> str:
    names = detail.uncharted
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return f"Too many metrics to chart them all. Left out: {', '.join(names[:5])}{more}."


def blind_spots(runs: Sequence[RunStatus], kind: str = "run") -> list[BlindSpot]:
    """List why rules are blind, each reason once however many runs share it."""
    names: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for spot in run.blind.items():
            names.setdefault(spot, []).append(run.name)
    commonest = sorted(names, key=lambda spot: -len(names[spot]))[:_BLIND_SPOTS]
    return [BlindSpot(*spot, _some_of(names[spot], len(runs), kind)) for spot in sorted(commonest)]


def _some_of(names: list[str], total: int, kind: str) -> str:
    if len(names) == total and (total > 1 or kind == "run"):
        return "" if total == 1 else f"in every {kind}"
    more = f" and {len(names) - 2:,} more" if len(names) > 3 else ""
    return f"in {', '.join(names[:2] if more else names)}{more}"


def daemon(health: Health, now: float) -> str:
    scanned = "" if health.swept_at is None else f"; last scan {ago(health.swept_at, now)}"
    if not health.running:
        return f"The daemon is not running, so nothing is being watched{scanned}"
    host = f" on {health.host}" if health.host else ""
    age = "" if health.started_at is None else f" for {duration(now - health.started_at)}"
    return f"Watching{host}{age}{scanned}"


def troubles(health: Health, now: float) -> list[str]:
    """List the reasons why the daemon's silence cannot be trusted."""
    failing = [each for each in health.destinations if each.failing_since is not None]
    return [
        *([] if health.running else [daemon(health, now)]),
        *health.problems,
        *(f"{each.name}: {delivery(each, now)}" for each in failing),
    ]


def absences(health: Health) -> list[str]:
    return [f"{path} does not exist, so nothing there is watched yet." for path in health.absent]


def delivery(destination: DestinationHealth, now: float) -> str:
    if destination.failing_since is not None:
        state = f"failing for {duration(now - destination.failing_since)}"
    elif destination.last_sent_at is not None:
        state = f"last sent {ago(destination.last_sent_at, now)}"
    else:
        state = "nothing sent yet"
    waiting = f", {count(destination.waiting, 'message')} waiting" if destination.waiting else ""
    return state + waiting + (f": {destination.error}" if destination.error else "")


def muting(silence: Silence, now: float) -> str:
    rule = silence.rule or "every rule"
    return f"{rule} in {silence.run_glob}, for another {duration(silence.until - now)}"


def silenced(run: RunStatus, silences: Sequence[Silence], now: float) -> list[str]:
    """Describe each silence that covers this run."""
    until: dict[str | None, float] = {}
    for each in silences:
        if matches(each.run_glob, run.run) or matches(each.run_glob, run.name):
            until[each.rule] = max(each.until, until.get(each.rule, 0.0))
    return [
        f"{rule or ''} silenced for {duration(end - now)}".lstrip() for rule, end in until.items()
    ]
