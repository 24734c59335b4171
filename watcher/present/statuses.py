"""Prepares stored statuses for showing: names that tell runs apart, and figures as of now."""

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from watcher.model.paths import parts_of
from watcher.model.status import IncidentRecord, RunStatus
from watcher.rules import stall


def with_distinct_names(runs: Sequence[RunStatus]) -> list[RunStatus]:
    """Give more of their path to runs that share a name, as two watched paths allow."""
    named = list(runs)
    while True:
        uses = Counter(run.name for run in named)
        shared = [i for i, run in enumerate(named) if uses[run.name] > 1 and run.name != run.run]
        if not shared:
            return named
        for i in shared:
            named[i] = structs.replace(named[i], name=_longer(named[i]))


def _longer(run: RunStatus) -> str:
    parts, wanted = parts_of(run.run), len(parts_of(run.name)) + 1
    return "/".join(parts[-wanted:]) if wanted < len(parts) else run.run


def as_of(run: RunStatus, now: float) -> RunStatus:
    """Bring up to the present a status that was stored when its run last changed."""
    if run.progress_at is None or not (run.seconds_left or run.incidents):
        return run
    silence = max(0.0, now - run.progress_at)
    return structs.replace(
        run,
        seconds_left=run.seconds_left and max(0.0, run.seconds_left - silence),
        incidents=[_restated(incident, silence) for incident in run.incidents],
    )


def _restated(incident: IncidentRecord, silence: float) -> IncidentRecord:
    if incident.detail is None or silence <= (incident.value or 0.0):
        return incident
    message = stall.silence_message(silence, incident.normal, incident.detail)
    return structs.replace(incident, message=message, value=silence)
