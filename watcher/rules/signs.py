"""Several signs of one fault, which together are one incident."""

from msgspec import Struct

from watcher.model.incident import Fault, Severity
from watcher.rules.debounce import Debounce


class Signs(Struct):
    """The first sign to show opens the incident, and the last one to go resolves it."""

    named: dict[str, Debounce] = {}
    told: Severity | None = None
    news: list[Fault | None] = []  # for the rule to pass on as verdicts, and to clear

    def shows(self, sign: str) -> bool:
        return sign in self.named and self.named[sign].is_open

    def take(
        self, sign: str, fault: Fault | None, *, open_after: int = 1, resolve_after: int = 1
    ) -> None:
        """One reading of a sign. `None` is fine; an unknown reading must not come here."""
        if sign not in self.named:
            if fault is None:
                return
            self.named[sign] = Debounce()
        if not self.named[sign].take(
            0, bad=fault is not None, open_after=open_after, resolve_after=resolve_after
        ):
            return
        if fault is None:
            if not any(each.is_open for each in self.named.values()):
                self.told = None
                self.news.append(None)
        elif self.told is None or fault.severity > self.told:
            self.told = fault.severity
            self.news.append(fault)
