"""A status is stored when its run changes. This brings its figures up to the present."""

from msgspec import structs

from watcher.model.status import IncidentRecord, RunStatus
from watcher.model.text import duration

_SILENCE = "seconds without progress"  # the metric of a stall


def as_of(run: RunStatus, now: float) -> RunStatus:
    if run.progress_at is None or not (run.seconds_left or run.incidents):
        return run
    silence = max(0.0, now - run.progress_at)
    return structs.replace(
        run,
        seconds_left=run.seconds_left and max(0.0, run.seconds_left - silence),
        incidents=[restated(incident, silence) for incident in run.incidents],
    )


def restated(incident: IncidentRecord, silence: float) -> IncidentRecord:
    earlier = incident.value or 0.0
    if incident.metric != _SILENCE or incident.end_step is not None or silence <= earlier:
        return incident
    message = incident.message.replace(duration(earlier), duration(silence), 1)
    return structs.replace(incident, message=message, value=silence)
