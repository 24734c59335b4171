"""Which runs need attention, and the order in which runs are shown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

from watcher.model.incident import Severity
from watcher.model.status import Group, Health, IncidentRecord, RunDetail, RunStatus

Tone = Literal["critical", "warning", "good", "idle"]
GROUPS: tuple[Group, ...] = get_args(Group)
TONES: tuple[Tone, ...] = get_args(Tone)

_DAY = 86400.0
RECENT = 3 * _DAY  # a run that ended badly on Friday evening is still news on Monday
OVER = ("finished", "stopped early", "continued", "abandoned", "unreadable")


def group_of(run: RunStatus, now: float) -> Group:
    if run.state in OVER and not _ended_lately(run, now):
        return "rest"
    if run.incidents and _tone(each for each in run.incidents if not each.acknowledged):
        return "attention"
    return "running" if run.state in ("running", "waiting") else "rest"


def _ended_lately(run: RunStatus, now: float) -> bool:
    return run.state != "abandoned" and (run.alive_at is None or now - run.alive_at < RECENT)


def run_tone(run: RunStatus, now: float) -> Tone:
    """Colour a run: red or amber if it needs attention, and green only if it has no fault."""
    if group_of(run, now) == "attention":
        return _tone(each for each in run.incidents if not each.acknowledged) or "warning"
    faulty = _tone(each for each in run.incidents if not each.dismissed)
    return "good" if run.state == "running" and not faulty else "idle"


def fleet_tone(groups: Mapping[Group, Sequence[RunStatus]], health: Health, now: float) -> Tone:
    worst = [run_tone(run, now) for run in groups["attention"]]
    host = _tone(each for each in health.incidents if not each.acknowledged)
    otherwise: Tone = "critical" if not health.ok else "good" if groups["running"] else "idle"
    return min([*worst, host or otherwise, otherwise], key=TONES.index)


def least_healthy(healths: Iterable[Health]) -> Health:
    return min(
        healths, key=lambda each: (each.ok, not each.incidents), default=Health(running=True)
    )


def history_tone(detail: RunDetail) -> Tone:
    """Colour a run in a report, where incidents that have ended count too."""
    return _true_tone(detail.incidents) or "good"


def _true_tone(incidents: Iterable[IncidentRecord]) -> Tone | None:
    """Return the tone of the incidents that nobody has dismissed as false alarms."""
    return _tone(each for each in incidents if not each.dismissed)


def _tone(incidents: Iterable[IncidentRecord]) -> Tone | None:
    severities = [incident.severity for incident in incidents]
    if Severity.CRITICAL in severities:
        return "critical"
    return "warning" if Severity.WARNING in severities else None


def grouped(runs: Iterable[RunStatus], now: float) -> dict[Group, list[RunStatus]]:
    """Group the runs: trouble with live runs first, running ones by name, and the rest by age."""
    groups: dict[Group, list[RunStatus]] = {group: [] for group in GROUPS}
    for run in runs:
        groups[group_of(run, now)].append(run)
    groups["attention"].sort(
        key=lambda run: (run.state in OVER, TONES.index(run_tone(run, now)), run.run)
    )
    groups["running"].sort(key=lambda run: run.run)
    groups["rest"].sort(key=lambda run: (-(run.alive_at or 0.0), run.run))
    return groups


def ranked(runs: Iterable[RunStatus], now: float) -> list[RunStatus]:
    return [run for members in grouped(runs, now).values() for run in members]


def open_incidents(run: RunStatus) -> list[IncidentRecord]:
    """Return the open incidents, the one that matters most first."""
    return sorted(run.incidents, key=lambda i: (not i.acknowledged, i.severity), reverse=True)


def has_open_fault(detail: RunDetail) -> bool:
    return _true_tone(detail.status.incidents) is not None


def has_had_fault(detail: RunDetail) -> bool:
    return _true_tone(detail.incidents) is not None


def worst_history_first(details: Iterable[RunDetail]) -> list[RunDetail]:
    """Put what is still wrong before what has healed, and the newer before the older."""
    return sorted(
        details,
        key=lambda each: (
            not has_open_fault(each),
            TONES.index(history_tone(each)),
            -max((saved.written_at for saved in each.checkpoints), default=0.0) // _DAY,
            each.status.run,
        ),
    )
