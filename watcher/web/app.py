"""The routes. All of them only read."""

import gzip
import time
from urllib.parse import parse_qs

from flask import Flask, Response, abort, request

from watcher.model.status import Fleet
from watcher.model.text import printable
from watcher.present import ranking, status_text
from watcher.present.listing import Query, list_runs
from watcher.present.runs_json import runs_json
from watcher.settings import Http
from watcher.web import access, metrics, pages

_WORTH_COMPRESSING = 4096  # bytes


def create_app(http: Http, fleet: Fleet, config: str | None = None) -> Flask:
    app = Flask(__name__, static_folder=None)

    @app.before_request
    def admit() -> Response | None:
        if not access.is_own_host(request.headers.get("Host", ""), http):
            return _plain("Unknown host name. If it is yours, add it to http.allowed_hosts.", 403)
        if not access.has_token(request.headers.get("Authorization", ""), http):
            refusal = _plain("Give the token as the password, or as a Bearer token.", 401)
            refusal.headers["WWW-Authenticate"] = 'Basic realm="watcher", charset="UTF-8"'
            return refusal
        return None

    def render(template: str, now: float, **data: object) -> str:
        health, silences = fleet.health(), fleet.silences(now)
        return pages.render(template, now=now, health=health, silences=silences, **data)

    @app.get("/")
    def fleet_page() -> str:
        now = time.time()
        return render("fleet.html", now, listing=list_runs(fleet.runs(), _query(), now, "live"))

    @app.get("/run")
    def run_page() -> tuple[str, int]:
        # Flask's own parsing would lose the undecodable bytes that a path may hold.
        query = parse_qs(request.query_string.decode("latin-1"), errors="surrogateescape")
        detail = fleet.detail(query.get("path", [""])[0])
        page = render("run.html", time.time(), detail=detail, config=config)
        return page, 200 if detail and detail.gone_at is None else 404

    @app.get("/metrics")
    def metrics_page() -> Response:
        return Response(metrics.expose(fleet), content_type=metrics.CONTENT_TYPE)

    @app.get("/healthz")
    def health_page() -> Response:
        health = fleet.health()
        if health.ok:
            return _plain("ok", 200)
        return _plain("\n".join(map(printable, status_text.troubles(health, time.time()))), 503)

    @app.get("/api/v1/runs")
    def runs_api() -> Response:
        if request.args.keys().isdisjoint(Query._fields):
            runs, counts = ranking.ranked(fleet.runs(), time.time()), ""
        else:
            query = _query()
            found = list_runs(fleet.runs(), query, time.time(), "all")
            runs = [run for _, run in found.rows if query.page == found.page]
            counts = f', "total": {found.total}, "pages": {found.pages}'
        body = "".join(['{"runs": ', *runs_json(runs), counts, "}"])
        return Response(body, mimetype="application/json")

    app.after_request(_protect)
    app.after_request(_compress)
    return app


def _query() -> Query:
    try:
        return Query.parse(request.args)
    except ValueError as error:
        abort(_plain(str(error), 400))


def _plain(text: str, status: int) -> Response:
    return Response(f"{text}\n", status, mimetype="text/plain")


def _protect(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = f"{pages.POLICY}; frame-ancestors 'none'"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Referrer-Policy"] = "no-referrer"
    response.headers["Cache-Control"] = "no-store"
    return response


def _compress(response: Response) -> Response:
    if request.accept_encodings["gzip"] and len(response.get_data()) > _WORTH_COMPRESSING:
        response.set_data(gzip.compress(response.get_data(), compresslevel=1))
        response.headers["Content-Encoding"] = "gzip"
    return response
