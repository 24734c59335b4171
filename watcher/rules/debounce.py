"""When a run of bad or fine readings is long enough to open or resolve an incident."""

from msgspec import Struct

_RELAPSE = 3  # each time the trouble comes back, it must stay away this much longer
_LONGEST = 27


class Debounce(Struct, gc=False):
    """Give it only what is known: an unknown reading must neither open nor resolve."""

    is_open: bool = False
    streak: int = 0  # readings in a row that speak against `is_open`
    good_step: int = 0  # of the last fine reading before the trouble
    caution: int = 0  # how many times `resolve_after` the next recovery takes

    def take(self, step: int, *, bad: bool, open_after: int, resolve_after: int) -> bool:
        """Returns whether `is_open` has just changed."""
        self.streak = self.streak + 1 if bad != self.is_open else 0
        changed = self.streak >= (resolve_after * self.caution if self.is_open else open_after)
        if changed:
            self.is_open, self.streak = bad, 0
            if bad:
                self.caution = min(self.caution * _RELAPSE or 1, _LONGEST)
        if not (bad or self.is_open):
            self.good_step = step
        return changed
