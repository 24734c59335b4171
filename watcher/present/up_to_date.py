"""A status is stored when its run changes. This brings its figures up to the present."""

from msgspec import structs

from watcher.model.status import IncidentRecord, RunStatus
from watcher.rules import stall


def as_of(run: RunStatus, now: float) -> RunStatus:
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
