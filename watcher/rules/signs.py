"""Several signs of one fault, which together are one incident."""

from msgspec import Struct

from watcher.model.incident import Fault, Severity
from watcher.rules.debounce import RELAPSE, Debounce

MAX_CAUTION = 27


class Sign(Debounce):
    caution: int = 0  # how many times `resolve_after` the next recovery takes


class Signs(Struct):
    """The first sign to show opens the incident, and the last one to go resolves it."""

    named: dict[str, Sign] = {}
    told: Severity | None = None
    told_harm: bool = False  # a fault that was passed on has a `good_step`
    news: list[Fault | None] = []  # for the rule to pass on as verdicts, and to clear

    def shows(self, sign: str) -> bool:
        return sign in self.named and self.named[sign].is_open

    def take(
        self, sign: str, fault: Fault | None, *, open_after: int = 1, resolve_after: int = 1
    ) -> None:
        """One reading of a sign. `None` is fine; an unknown reading must not come here."""
        state = self.named.get(sign)
        if fault is None:
            resolved = state and state.resolves(resolve_after * state.caution)
            if resolved and not any(each.is_open for each in self.named.values()):
                self.told, self.told_harm = None, False
                self.news.append(None)
            return
        state = state or self.named.setdefault(sign, Sign())
        if not state.opens(open_after):
            return
        state.caution = min(state.caution * RELAPSE or 1, MAX_CAUTION)
        harms = fault.good_step is not None
        if self.told is None or fault.severity > self.told or (harms and not self.told_harm):
            self.told = max(fault.severity, self.told or fault.severity)
            self.told_harm |= harms
            self.news.append(fault)
