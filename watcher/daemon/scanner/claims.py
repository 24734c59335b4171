"""Which of the runs that a scanner finds are its own. Watched paths can nest, and links cross."""

from collections.abc import Iterable, Mapping, Sequence

from watcher.config.watch_paths import watch_for
from watcher.settings import Watch


class Claims:
    def __init__(self, watch: Watch, watches: Sequence[Watch], owners: dict[str, str]) -> None:
        """`owners` gives each run's watched path, and is shared with the other scanners."""
        self._watch, self._watches, self._owners = watch, watches, owners
        self.mine: frozenset[str] = frozenset()
        self.others: set[str] = set()
        self._contested: set[str] = set()  # would be mine, but another scanner came first
        self._stored = {run for run, owner in owners.copy().items() if owner == watch.path}

    def update(self, runs: Iterable[str], found_as: Mapping[str, str]) -> frozenset[str]:
        """Claim what can be claimed of these runs, and return the runs that have gone."""
        before, found = self.mine, set(runs)
        self.others = (self.others & found) - self._contested
        self._contested = set()
        won = [run for run in found - before - self.others if self._claim(run, found_as[run])]
        if won or not before <= found:
            self.mine = (before & found).union(won)
        self.others = found - self.mine
        # A claim from before this start may be to a run that only another path leads to by now.
        for run in (before - found) | (self._stored - self.mine):
            self._owners.pop(run, None)
        self._stored = set()
        return before - found

    def any_released(self) -> bool:
        """Return whether another scanner has let go of a run that this one wanted."""
        return any(run not in self._owners for run in self._contested)

    def _claim(self, run: str, found_as: str) -> bool:
        if len(self._watches) > 1 and watch_for(found_as, self._watches) not in (self._watch, None):
            return False
        if self._owners.setdefault(run, self._watch.path) != self._watch.path:
            self._contested.add(run)
        return run not in self._contested
