"""When a run of bad or fine readings is long enough to open or resolve an incident."""

from msgspec import Struct

RELAPSE = 3  # trouble that comes back must stay away this much longer


class Debounce(Struct):
    """Give it only what is known: an unknown reading must neither open nor resolve."""

    is_open: bool = False
    streak: int = 0  # bad readings in a row; fine ones end it only once it is not open
    calm: int = 0  # fine readings in a row
    calm_needed: int = 0  # to resolve; 0 until it first opens

    def opens(self, after: int = 1, *, max_calm: int = 0) -> bool:
        """Takes a bad reading. The calm that it cuts short was too brief, up to `max_calm`."""
        if self.calm_needed:
            self.calm_needed = max(self.calm_needed, min(RELAPSE * self.calm, max_calm))
        self.streak, self.calm = self.streak + 1, 0
        if self.is_open or self.streak < after:
            return False
        self.is_open, self.calm_needed = True, max(self.calm_needed, after)
        return True

    def resolves(self, after: int) -> bool:
        """Takes a fine reading. It never resolves on fewer readings than it took to open."""
        self.calm += 1
        if not self.is_open:
            self.streak = 0
        elif self.calm >= max(self.calm_needed, after):
            self.is_open, self.streak = False, 0
            return True
        return False
