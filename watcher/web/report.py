"""The HTML report of `watcher check`: one file, which loads nothing."""

from collections.abc import Sequence

from watcher.model.status import RunDetail
from watcher.present import ranking
from watcher.web import pages

CHARTED_RUNS = 300  # the worst; at some 20 kB each, more would make the file too slow to open


def render_report(
    details: Sequence[RunDetail], made_at: float, errors: Sequence[str] = (), unreadable: int = 0
) -> str:
    """Render the report. `unreadable` counts the inputs that gave no run at all."""
    return pages.render(
        "report.html",
        details=ranking.worst_history_first(details),
        made_at=made_at,
        errors=errors,
        unreadable=unreadable,
        charted=CHARTED_RUNS,
    )


def is_report(path: str) -> bool:
    """Return whether an existing file looks like an earlier report. Raises OSError."""
    with open(path, "rb") as file:
        return path.endswith((".html", ".htm")) or file.read(15) == b"<!doctype html>"
