"""Search, filter and pages over the runs."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, get_args
from urllib.parse import urlencode

from watcher.model.status import Group, RunStatus
from watcher.model.text import printable
from watcher.present.ranking import GROUPS, grouped

PAGE_SIZE = 50

Show = Literal["live", "all", "attention", "running", "rest"]


class Query(NamedTuple):
    """What the address asks for."""

    q: str = ""
    show: Show | None = None
    page: int = 1

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> "Query":
        """Read a query from an address's parameters. Raises ValueError."""
        choices: dict[str, Show] = {choice: choice for choice in get_args(Show)}
        show, page = parameters.get("show", ""), parameters.get("page") or "1"
        if show and show not in choices:
            raise ValueError(f"`show` must be one of {', '.join(choices)}.")
        if not (page.isdecimal() and len(page) < 10 and int(page) > 0):
            raise ValueError("`page` must be a whole number from 1 up.")
        return cls(parameters.get("q", "").strip(), choices.get(show), int(page))

    def link(self, **changes: object) -> str:
        """Return this query's address. It is relative, to work under a proxy's prefix."""
        wanted = {"q": self.q, "show": self.show, **changes}
        given = {name: value for name, value in wanted.items() if value and value != 1}
        return f"./?{urlencode(given)}" if given else "./"


class RunPage(NamedTuple):
    """One page of runs."""

    query: Query
    show: Show
    everything: dict[Group, list[RunStatus]]
    found: dict[Group, list[RunStatus]]  # by the search, before the filter
    rows: list[tuple[Group, RunStatus]]
    total: int  # on all pages
    page: int
    pages: int


def list_runs(runs: Iterable[RunStatus], query: Query, now: float, default: Show) -> RunPage:
    """Pick one page of runs. A search looks among all of them, unless a filter is chosen."""
    everything = found = grouped(runs, now)
    if words := _folded(query.q).split():
        found = {
            group: [run for run in members if all(map(search_text(run).__contains__, words))]
            for group, members in everything.items()
        }
    show = query.show or ("all" if words else default)
    shown = [g for g in GROUPS if show in ("all", g) or (show == "live" and g != "rest")]
    rows = [(group, run) for group in shown for run in found[group]]
    pages = max(1, -(-len(rows) // PAGE_SIZE))
    page = min(query.page, pages)
    on_page = rows[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    return RunPage(query, show, everything, found, on_page, len(rows), page, pages)


def search_text(run: RunStatus) -> str:
    """Return all that a search can find a run by."""
    faults = [
        f"{e.rule} {e.severity} {e.cause or ''} {e.headline} {e.evidence or ''}"
        for e in run.incidents
    ]
    return _folded(" ".join([run.name, f"{run.run}/", run.state, *faults]))


def _folded(text: str) -> str:
    """Drop case and accents, however they are encoded. report.js does the same to its query."""
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(each for each in letters if not unicodedata.category(each).startswith("M"))
    return printable(text).lower()
