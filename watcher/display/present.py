"""A status is stored when its run changes. This brings its figures up to the present."""

from msgspec import structs

from watcher.model.incident import Fault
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
    if incident.metric != stall.SILENCE or silence <= (incident.value or 0.0):
        return incident
    said = {name: getattr(incident, name) for name in ("rule", "severity", "metric", "value")}
    fault = stall.with_silence(Fault(message=incident.message, **said), silence)
    return structs.replace(incident, message=fault.message, value=fault.value)
