"""The HTML report of `watcher check`: one file, which loads nothing and runs no script."""

from collections.abc import Sequence

from watcher.model.status import RunDetail
from watcher.web import pages, wording


def render_report(details: Sequence[RunDetail]) -> str:
    return pages.render("report.html", details=wording.worst_history_first(details))
