"""How verdicts open, escalate and resolve incidents."""

from msgspec import Struct, structs

from watcher.model.incident import Fault, Incident
from watcher.rules.catalog import explains, is_fatal

REMEMBERED = 50  # ended incidents of one run


class RowIncidents(Struct):
    incidents: list[Incident] = []  # in the order they opened
    held: dict[str, Fault] = {}  # by key: what would be open if the run were not dead

    def open(self) -> list[Incident]:
        return [each for each in self.incidents if each.is_open]

    def open_for(self, key: str) -> Incident | None:
        latest = next((each for each in reversed(self.incidents) if each.key == key), None)
        return latest if latest and latest.is_open else None

    def apply(
        self, key: str, fault: Fault | None, step: int, sound_from: int | None = None
    ) -> None:
        incident = self.open_for(key)
        if fault is None:
            self.held.pop(key, None)
            if incident:
                incident.end_step, incident.sound_from = step, sound_from
                self._release_held(step)
        elif incident:
            incident.fault = worse(incident.fault, fault)
        elif any(is_fatal(each) and explains(each, fault) for each in self.open()):
            self.held[key] = fault
        else:
            self.incidents.append(Incident(key, fault, step))

    def pruned(self, keep: int) -> "RowIncidents":
        older, latest = self.incidents[:-keep], self.incidents[-keep:]
        return RowIncidents([each for each in older if each.is_open] + latest, self.held)

    def _release_held(self, step: int) -> None:
        held, self.held = self.held, {}
        for key, fault in held.items():
            self.apply(key, fault, step)


def worse(earlier: Fault, later: Fault) -> Fault:
    """Return the newer fault unless it is milder, with the earlier of the two good steps."""
    steps = [step for step in (earlier.good_step, later.good_step) if step is not None]
    onsets = [step for step in (earlier.onset_step, later.onset_step) if step is not None]
    fault = later if later.severity >= earlier.severity else earlier
    return structs.replace(
        fault, good_step=min(steps, default=None), onset_step=min(onsets, default=None)
    )
