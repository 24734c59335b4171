"""Names that tell runs apart."""

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from watcher.model.paths import parts_of
from watcher.model.status import RunStatus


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
