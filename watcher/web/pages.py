"""Fills the templates, for the server and for the HTML report alike."""

import heapq
import json
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from watcher.model import text
from watcher.model.curve import Chart
from watcher.model.incident import Severity
from watcher.model.status import IncidentRecord, RunDetail, RunStatus
from watcher.present import paging, ranking, status_text
from watcher.present.charts.layout import lay_out
from watcher.present.charts.svg import render_sparkline, render_svg


def _asset(name: str) -> Markup:
    return Markup((files("watcher.web") / "templates" / name).read_text("utf-8"))


def _digest(asset: str) -> str:
    return f"'sha256-{b64encode(sha256(asset.encode()).digest()).decode()}'"


def _as_text(value: object) -> object:
    """Make whatever a template prints printable, before it is escaped as HTML."""
    return text.printable(value) if type(value) is str and not value.isprintable() else value


def _run_link(path: str) -> str:
    """Return a run's address. It is relative, to work under a proxy's prefix."""
    return f"run?path={quote(path, errors='surrogateescape')}"


def _element_id(*parts: object) -> str:
    """Make an id that is the same at each refresh, so the script can leave it in place."""
    return "e" + sha256(ascii(parts).encode()).hexdigest()[:12]


def _faults(runs: Sequence[RunStatus]) -> str:
    """List unseen faults as JSON, by which an open page tells that a new one has come."""
    unseen = [(run, e) for run in runs for e in run.incidents if not e.acknowledged]
    newest = heapq.nlargest(paging.PAGE_SIZE, unseen, key=lambda pair: pair[1].opened_at or 0)
    return json.dumps(
        {
            _element_id(
                run.run, e.rule, e.step, e.severity
            ): f"{text.printable(run.name)}: {status_text.tag(e)}"
            for run, e in newest
            if e.severity > Severity.INFO
        }
    )


def _icon(tone: ranking.Tone) -> str:
    colour = {"critical": "#d6333a", "warning": "#e09400", "good": "#1f9d60"}.get(tone, "#98a2b1")
    circle = f"<circle cx='8' cy='8' r='7' fill='{colour}'/>"
    svg = f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'>{circle}</svg>"
    return f"data:image/svg+xml,{quote(svg)}"


def _incidents_of(detail: RunDetail, open: bool) -> list[tuple[IncidentRecord, Chart | None]]:
    """List the open or the ended incidents with their close-ups, worst and newest first."""
    pairs = zip(detail.incidents, detail.close_ups, strict=True)
    chosen = [pair for pair in pairs if (pair[0].end_step is None) == open]
    chosen.sort(key=lambda pair: (not pair[0].acknowledged, pair[0].severity, pair[0].step))
    return chosen[::-1]


def _other_charts(detail: RunDetail) -> list[Chart]:
    """List the charts that no open incident already shows whole."""
    shown = {repr(chart) for _, chart in _incidents_of(detail, open=True)}  # since NaN != NaN
    return [chart for chart in detail.charts if repr(chart) not in shown]


# All are inline, which makes a page one file, and the policy lets in nothing but them.
_STYLE = _asset("style.css")
_SCRIPTS = {name: _asset(f"{name}.js") for name in ("copy", "morph", "refresh", "report")}
POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; "
    f"script-src {' '.join(map(_digest, _SCRIPTS.values()))}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'"
)

_templates = Environment(
    loader=PackageLoader("watcher.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    style=_STYLE,
    scripts=_SCRIPTS,
    policy=POLICY,
    wording=status_text,
    ranking=ranking,
    search_text=paging.search_text,
    faults=_faults,
    page_size=paging.PAGE_SIZE,
    element_id=_element_id,
    icon=_icon,
    number=text.number,
    duration=text.duration,
    incidents_of=_incidents_of,
    other_charts=_other_charts,
    run_link=_run_link,
    lay_out=lay_out,
    plot=lambda layout: Markup(render_svg(layout)),
    sparkline=lambda values: Markup(render_sparkline(values)),
)


def render(template: str, **data: object) -> str:
    return _templates.get_template(template).render(data)
