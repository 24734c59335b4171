import gzip
import json
import logging
import socket
import threading
from base64 import b64encode
from urllib.parse import quote

import pytest

from tests.support.views import GivenFleet, broken, fetch, healthy, run_page, serving
from watcher.model.secret import Secret
from watcher.model.status import DestinationHealth, Health
from watcher.settings import Http
from watcher.web.server import StatusServer

ROUTES = ["/", run_page("/runs/a"), "/metrics", "/api/v1/runs"]
TOKEN = "sésame=4:2"


@pytest.fixture(scope="module")
def port():
    fleet = GivenFleet([healthy("a"), broken("b")])
    with serving(fleet, allowed_hosts=("Watcher.example.test",)) as port:
        yield port


@pytest.fixture(scope="module")
def guarded_port():
    with serving(GivenFleet([healthy("a")]), token=TOKEN) as port:
        yield port


def basic(password):
    return b"Basic " + b64encode(f"anyone:{password}".encode())


@pytest.mark.parametrize("route", [*ROUTES, "/healthz"])
def test_every_route_only_reads_and_carries_the_policy(port, route):
    reply = fetch(port, route)
    assert reply.status == 200
    assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in reply.headers["Content-Security-Policy"]
    assert {fetch(port, route, method).status for method in ("POST", "PUT", "DELETE")} == {405}


def test_the_api_is_strict_json_with_the_worst_run_first(port):
    runs = json.loads(fetch(port, "/api/v1/runs").body, parse_constant=pytest.fail)["runs"]
    assert [(run["name"], run["loss"]) for run in runs] == [("b", "NaN"), ("a", 2.15)]


@pytest.mark.parametrize("path", ["/run", "/run?path=/runs/gone", "/run?path=%ff%00", "/other"])
def test_what_is_not_there_is_404(port, path):
    assert fetch(port, path).status == 404


def test_pages_are_compressed_on_request(port):
    packed = fetch(port, "/", **{"Accept-Encoding": "gzip"})
    assert gzip.decompress(packed.body) == fetch(port, "/").body


@pytest.mark.parametrize(
    "host", ["localhost:8", "[::1]:8", "127.0.0.1", "watcher.example.test.", socket.gethostname()]
)
def test_own_names_are_served(port, host):
    assert fetch(port, "/", Host=host).status == 200


@pytest.mark.parametrize(
    "host", ["other.test", "localhost.other.test:80", "127.0.0.1.test", "[", ""]
)
def test_other_names_are_refused_with_the_setting_to_change(port, host):
    reply = fetch(port, "/api/v1/runs", Host=host)
    assert reply.status == 403
    assert b"http.allowed_hosts" in reply.body


@pytest.mark.parametrize("route", ROUTES)
def test_the_token_guards_every_route_and_is_never_logged(guarded_port, route, caplog):
    caplog.set_level(logging.DEBUG)
    refusal = fetch(guarded_port, route, token=None)
    assert refusal.status == 401
    assert refusal.headers["WWW-Authenticate"].startswith("Basic")
    for authorization in (f"Bearer {TOKEN}".encode(), basic(TOKEN)):
        assert fetch(guarded_port, route, Authorization=authorization).status == 200
    assert TOKEN not in caplog.text


@pytest.mark.parametrize(
    "authorization",
    [b"Bearer", b"Bearer s", b"Bearer \xff", b"Basic ?a", basic(""), basic("2"), TOKEN.encode()],
)
def test_a_wrong_token_is_refused(guarded_port, authorization):
    assert fetch(guarded_port, "/", Authorization=authorization).status == 401


@pytest.mark.parametrize(
    ("health", "reason"),
    [
        (Health(running=False), b"not running"),
        (Health(running=True, problems=["/runs/\udcff is gone"]), b"/runs/\\xff is gone"),
        (
            Health(running=True, destinations=[DestinationHealth(name="team", failing_since=0)]),
            b"team: failing",
        ),
    ],
)
def test_healthz_and_the_page_say_what_is_wrong(health, reason):
    with serving(GivenFleet([], health)) as port:
        reply = fetch(port, "/healthz")
        assert reply.status == 503
        assert reason in reply.body
        anonymous = fetch(port, "/healthz", token=None)
        assert anonymous.status == 503
        assert reason not in anonymous.body
        assert reason in fetch(port, "/").body


def test_a_port_in_use_is_an_os_error(port):
    with pytest.raises(OSError, match="in use"):
        StatusServer(Http(port=port, token=Secret("key")), GivenFleet([]), "").start()


def test_a_token_is_made_for_its_owner_alone_and_outlives_a_restart(tmp_path):
    file, tokens = tmp_path / "page_token", []
    for loosened in (False, True, False):
        with serving(GivenFleet([healthy("a")]), state_dir=tmp_path, token=None) as port:
            tokens.append(file.read_text().strip())
            assert file.stat().st_mode & 0o777 == 0o600
            assert {fetch(port, route, token=None).status for route in ROUTES} == {401}
            assert {fetch(port, route, token=tokens[-1]).status for route in ROUTES} == {200}
            assert fetch(port, "/healthz", token=None).status == 200
        if loosened:
            file.chmod(0o644)
    assert tokens[0] == tokens[1] != tokens[2]


def test_a_token_that_cannot_be_stored_leaves_the_page_shut(tmp_path):
    with serving(GivenFleet([]), state_dir=tmp_path / "missing", token=None) as port:
        assert fetch(port, "/?token=", token=None).status == 401


def test_a_link_signs_in_with_a_cookie_that_is_not_the_token(guarded_port):
    cookie = fetch(guarded_port, f"/?token={quote(TOKEN)}", token=None).headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert "same" not in cookie.partition(";")[0]
    assert fetch(guarded_port, "/", token=None, Cookie=cookie.partition(";")[0]).status == 200
    assert "Set-Cookie" not in fetch(guarded_port, "/?token=no", token=None).headers


@pytest.mark.parametrize("accept", ["text/html", "*/*"])
def test_a_refused_token_reads_differently_from_none(port, accept):
    none, wrong = (fetch(port, "/", token=each, Accept=accept).body for each in (None, "no"))
    assert b"refused" in wrong
    assert b"refused" not in none
    assert b"watcher page" in none


def test_the_address_in_alerts_holds_no_token():
    http = Http(token=Secret("hunter2"), url="https://me:hunter2@proxy.test/w/?token=hunter2")
    assert http.address("node") == "https://proxy.test/w"


def test_stopping_frees_the_port_and_the_threads_even_with_a_client_connected():
    before = set(threading.enumerate())
    with serving(GivenFleet([])) as port:
        idle = socket.create_connection(("127.0.0.1", port))
        assert fetch(port, "/").status == 200
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(20)
    assert not any(thread.is_alive() for thread in started)
    again = StatusServer(Http(port=port, token=Secret("key")), GivenFleet([]), "")
    again.start()
    assert fetch(port, "/healthz").status == 200
    again.stop()
    idle.close()
