"""How runs are ranked and put into words, alike on the pages and in the terminal."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from watcher.model.incident import Severity
from watcher.model.status import (
    DestinationHealth,
    Health,
    IncidentRecord,
    Phase,
    RunDetail,
    RunStatus,
    Silence,
)
from watcher.model.text import duration

NO_DESTINATION = "Alerts go to the log only. Add a destination under notify."

Tone = Literal["critical", "warning", "good", "idle"]
_STATES_BY_CONCERN: tuple[Phase, ...] = (
    "died",
    "stalled",
    "running",
    "interrupted",
    "abandoned",
    "stopped early",
    "finished",
)


class BlindSpot(NamedTuple):
    rule: str
    reason: str
    where: str  # which runs


def run_tone(run: RunStatus) -> Tone:
    if run.state in ("died", "stalled"):
        return _tone(run.incidents, "warning")
    return _tone(run.incidents, "good" if run.state == "running" else "idle")


def history_tone(detail: RunDetail) -> Tone:
    """A report judges the whole history, so incidents that have ended count too."""
    return _tone(detail.incidents, "good")


def _tone(incidents: Iterable[IncidentRecord], otherwise: Tone) -> Tone:
    severities = {incident.severity for incident in incidents}
    if Severity.CRITICAL in severities:
        return "critical"
    return "warning" if Severity.WARNING in severities else otherwise


def _rank(tone: Tone) -> int:
    return ("critical", "warning", "good", "idle").index(tone)


def worst_first(runs: Iterable[RunStatus]) -> list[RunStatus]:
    return sorted(
        runs, key=lambda run: (_rank(run_tone(run)), _STATES_BY_CONCERN.index(run.state), run.run)
    )


def open_incidents(run: RunStatus) -> list[IncidentRecord]:
    return sorted(run.incidents, key=lambda incident: incident.severity, reverse=True)


def worst_history_first(details: Iterable[RunDetail]) -> list[RunDetail]:
    return sorted(details, key=lambda detail: (_rank(history_tone(detail)), detail.status.run))


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def ago(then: float, now: float) -> str:
    return f"{duration(now - then)} ago"


def percent_done(run: RunStatus) -> int | None:
    """Rounded down: 100 means done."""
    if run.max_steps is None or run.max_steps <= 0:
        return None
    return min(100, max(0, 100 * run.step // run.max_steps))


def progress(run: RunStatus) -> str:
    known = percent_done(run) is not None
    return f"step {run.step:,}" + (f" of {run.max_steps:,}" if known else "")


def state_on_disk(run: RunStatus) -> str:
    """Files alone cannot tell whether a run that has not ended is still going."""
    return "unfinished" if run.state in ("running", "abandoned") else run.state


def step_range(incident: IncidentRecord) -> str:
    if incident.end_step is None:
        return f"since step {incident.step:,}"
    if incident.end_step == incident.step:
        return f"at step {incident.step:,}, resolved"
    return f"steps {incident.step:,} to {incident.end_step:,}, resolved"


def timing(incident: IncidentRecord, now: float) -> str:
    if incident.opened_at is None:
        return ""
    clock = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(incident.opened_at))
    lasted = (incident.ended_at or 0.0) - incident.opened_at
    ended = f", lasted {duration(lasted)}" if lasted >= 1 else ""
    return f"Seen {clock} ({ago(incident.opened_at, now)}){ended}"


def fleet_summary(runs: Sequence[RunStatus]) -> str:
    states = Counter(run.state for run in runs)
    parts = [f"{states[state]:,} {state}" for state in _STATES_BY_CONCERN if states[state]]
    troubled = sum(bool(run.incidents) for run in runs)
    trouble = f"; {troubled:,} with an open incident" if troubled else ""
    return (
        f"{count(len(runs), 'run')}: {', '.join(parts)}{trouble}" if runs else "No runs found yet"
    )


def check_summary(details: Sequence[RunDetail]) -> str:
    tones = Counter(map(history_tone, details))
    labels: dict[Tone, str] = {"critical": "critical", "warning": "with warnings", "good": "quiet"}
    parts = [f"{tones[tone]:,} {label}" for tone, label in labels.items() if tones[tone]]
    return f"{count(len(details), 'run')} checked" + (f": {', '.join(parts)}" if parts else "")


def blind_spots(runs: Sequence[RunStatus]) -> list[BlindSpot]:
    """Each reason once, however many runs share it."""
    names: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for spot in run.blind.items():
            names.setdefault(spot, []).append(run.name)
    return [
        BlindSpot(rule, reason, _some_of(names[rule, reason], len(runs)))
        for rule, reason in sorted(names)
    ]


def _some_of(names: list[str], total: int) -> str:
    if len(names) == total:
        return "" if total == 1 else "in every run"
    more = f" and {len(names) - 2:,} more" if len(names) > 3 else ""
    return f"in {', '.join(names[:2] if more else names)}{more}"


def daemon(health: Health, now: float) -> str:
    swept = "" if health.swept_at is None else f"; last sweep {ago(health.swept_at, now)}"
    if not health.running:
        return f"The daemon is not running, so nothing is being watched{swept}"
    host = f" on {health.host}" if health.host else ""
    age = "" if health.started_at is None else f" for {duration(now - health.started_at)}"
    return f"Watching{host}{age}{swept}"


def troubles(health: Health, now: float) -> list[str]:
    """Why the daemon's silence cannot be trusted."""
    failing = [each for each in health.destinations if each.failing_since is not None]
    return [
        *([] if health.running else [daemon(health, now)]),
        *health.problems,
        *(f"{each.name}: {delivery(each, now)}" for each in failing),
    ]


def delivery(destination: DestinationHealth, now: float) -> str:
    if destination.failing_since is not None:
        state = f"failing for {duration(now - destination.failing_since)}"
    elif destination.last_sent_at is not None:
        state = f"last sent {ago(destination.last_sent_at, now)}"
    else:
        state = "nothing sent yet"
    waiting = f", {count(destination.waiting, 'message')} waiting" if destination.waiting else ""
    failing = destination.failing_since is not None and destination.error
    return state + waiting + (f": {destination.error}" if failing else "")


def muting(silence: Silence, now: float) -> str:
    rule = silence.rule or "every rule"
    return f"{rule} in {silence.run_glob}, for another {duration(silence.until - now)}"
