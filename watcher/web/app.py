"""The routes. All of them only read."""

import gzip
import time
from urllib.parse import parse_qs

from flask import Flask, Response, abort, request

from watcher.model.secret import Secret
from watcher.model.status import Fleet
from watcher.model.text import printable
from watcher.present import ranking, status_text
from watcher.present.paging import Query, list_runs
from watcher.present.runs_json import runs_json
from watcher.settings import Http
from watcher.web import metrics, pages
from watcher.web.access import Credential, Gate, is_own_host

_WORTH_COMPRESSING = 4096  # bytes


def create_app(http: Http, token: Secret, fleet: Fleet, config: str | None = None) -> Flask:
    app = Flask(__name__, static_folder=None)
    gate = Gate(token, http.port)

    @app.before_request
    def admit() -> Response | None:
        if not is_own_host(request.headers.get("Host", ""), http):
            return _plain("Unknown host name. If it is yours, add it to http.allowed_hosts.", 403)
        credential = gate.check(request)
        if credential is Credential.RIGHT or request.endpoint == "health_page":
            return None
        return _ask_for_token(refused=credential is Credential.WRONG, prompts=bool(http.token))

    @app.after_request
    def sign_in(response: Response) -> Response:
        if "token" in request.args and gate.check(request) is Credential.RIGHT:
            is_behind_tls = (http.url or "").startswith(f"https://{request.host}")
            gate.remember(response, secure=is_behind_tls)
        return response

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
        if gate.check(request) is not Credential.RIGHT:  # the reasons name paths
            return _plain("not ok; `watcher status` says why", 503)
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


def _ask_for_token(*, refused: bool, prompts: bool) -> Response:
    """Answer with 401. With `prompts`, a browser that opens the page asks for a password."""
    if "text/html" in request.accept_mimetypes.values():
        kept = [(name, value) for name, value in request.args.items() if name != "token"]
        response = Response(pages.render("sign_in.html", refused=refused, kept=kept), 401)
    else:
        problem = "The token was refused." if refused else "This needs a token."
        response = _plain(f"{problem} `watcher page` shows it; send it as a Bearer token.", 401)
    # The browser's prompt would hide how to get the token, or interrupt a page that is refreshing.
    is_basic = prompts and "X-Requested-With" not in request.headers and "token" not in request.args
    scheme = "Basic" if is_basic else "Bearer"
    response.headers["WWW-Authenticate"] = f'{scheme} realm="watcher", charset="UTF-8"'
    return response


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
