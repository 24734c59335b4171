from urllib.parse import urlsplit

import pytest
from apprise.plugins.jira import JIRA_API_LOOKUP
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP
from apprise.plugins.pagerduty import PAGERDUTY_API_LOOKUP
from msgspec import structs

from tests.support.outbox import alert, sweep
from tests.support.servers import HttpRecorder
from tests.support.waiting import wait_for
from watcher.daemon.dispatcher import Dispatcher
from watcher.engine import stalls
from watcher.engine.run import Run
from watcher.model.incident import Fault, Severity
from watcher.model.job import Failure, JobState
from watcher.model.message import Kind
from watcher.model.secret import Secret
from watcher.present.alert_text import Subject, incident_message
from watcher.rules import stall
from watcher.settings import Destination, Settings
from watcher.store.store import Store


class PagingService(HttpRecorder):
    """Holds alerts by key, as PagerDuty's Events API and Opsgenie's Alert API do."""

    def __init__(self):
        self.open, self.paged = {}, []
        super().__init__()

    def _accept(self, request):
        sent, address = request.json(), urlsplit(request.path)
        if sent.get("event_action") == "resolve":
            self.open.pop(sent["dedup_key"], None)
        elif address.path.endswith("/close") and address.query == "identifierType=alias":
            self.open.pop(address.path.split("/")[-2], None)
        elif (key := sent.get("dedup_key") or sent.get("alias") or object()) not in self.open:
            self.open[key] = sent.get("message") or sent["payload"]["summary"].splitlines()[0]
            self.paged.append(self.open[key])
        return 202, {"requestId": "1"}


@pytest.fixture(params=["pagerduty://routingkey@apikey", "opsgenie://apikey", "jira://apikey"])
def pager(request, monkeypatch):
    with PagingService() as service:
        for addresses in (JIRA_API_LOOKUP, OPSGENIE_API_LOOKUP, PAGERDUTY_API_LOOKUP):
            for region in addresses:
                monkeypatch.setitem(addresses, region, f"{service.url}/v2/alerts")
        service.url = request.param
        yield service


def test_a_recovery_resolves_its_own_page_even_after_a_restart(post, pager):
    post.deliver(pager.url, alert("a"), alert("b"), alert("a", kind=Kind.REMINDER, title="still"))
    post.deliver(pager.url, alert("a", kind=Kind.RESOLVED, title="[resolved] a"))
    assert pager.paged == ["a: non_finite", "b: non_finite"]
    assert list(pager.open.values()) == ["b: non_finite"]


@pytest.mark.parametrize("pager", ["opsgenie://apikey", "jira://apikey"], indirect=True)
def test_priority_follows_severity_unless_the_url_sets_it(post, pager):
    post.deliver(pager.url, alert("a"), alert("b", severity=Severity.WARNING))
    post.deliver(pager.url + "?priority=2", alert("c"), alert("c", kind=Kind.RESOLVED))
    assert [each.json().get("priority") for each in pager.requests] == ["P1", "P3", "P2", None]
    assert {each.headers["Authorization"] for each in pager.requests} == {"GenieKey apikey"}


def test_two_incidents_of_one_rule_are_two_pages(post, pager):
    wer, loss = (alert(incident=metric, title=metric) for metric in ("wer", "loss"))
    post.deliver(pager.url, wer, loss, alert(incident="wer", kind=Kind.RESOLVED))
    assert list(pager.open.values()) == ["loss"]


def test_an_escalation_pages_again_and_replaces_the_first(post, pager):
    spike = alert(rule="loss_spike", severity=Severity.WARNING)
    worse = alert(rule="loss_divergence", kind=Kind.ESCALATED, earlier=(spike.rule, spike.severity))
    post.deliver(pager.url, spike, worse)
    assert list(pager.open.values()) == [worse.title]
    post.deliver(pager.url, alert(rule="loss_divergence", kind=Kind.RESOLVED))
    assert (pager.paged, pager.open) == ([spike.title, worse.title], {})


@pytest.mark.parametrize("severity", [Severity.INFO, Severity.WARNING])
def test_a_finish_pages_nobody(post, pager, severity):
    post.deliver(pager.url, alert(rule="finished", kind=Kind.FINISHED, severity=severity))
    assert not pager.requests


def test_what_is_already_over_is_recorded_and_resolved(post, pager):
    post.deliver(pager.url, alert(), alert(kind=Kind.PASSED, title="over"))
    assert pager.paged == ["llama: non_finite", "over"]
    assert list(pager.open.values()) == ["llama: non_finite"]


def test_a_lone_alert_leads_a_storm_and_every_page_of_it_is_resolved(post, pager):
    recoveries = sweep(8, "stall", kind=Kind.RESOLVED)
    post.deliver(pager.url, *sweep(10, "stall"), *recoveries, alert())
    assert pager.paged[0] == "llama: non_finite"
    assert list(pager.open.values()) == ["llama: non_finite", "run-0008: stall", "run-0009: stall"]


def test_text_that_is_refused_holds_up_neither_a_resolve_nor_the_next_page(post, pager):
    pager.refuse = lambda request: b"llama" in request.body and (400, {})
    post.deliver(pager.url, alert())
    post.put(alert(kind=Kind.RESOLVED), alert("other"))
    post.start(team=pager.url)
    wait_for(lambda: post.health().error or not post.health().waiting)
    assert list(pager.open.values()) == ["other: non_finite"]


def test_a_failed_resolve_is_retried(post, pager, quick_retries):
    post.deliver(pager.url, alert())
    pager.refuse = lambda request: (503, {})
    post.put(alert(kind=Kind.RESOLVED))
    post.start(team=pager.url)
    assert post.wait_for_error() == "HTTP 503 Service Unavailable"
    pager.refuse = lambda request: None
    post.wait_until_empty()
    assert not pager.open


@pytest.mark.parametrize("ending", ["silenced", "dismissed", "superseded"])
def test_a_page_is_resolved_where_people_hear_no_recovery(post, pager, tmp_path, ending):
    """Or the next incident would find it open, and page nobody."""
    destinations = (
        Destination(name="pager", url=Secret(pager.url)),
        Destination(name="team", url=Secret("json://127.0.0.1:9")),
    )
    run = Run(path="/runs/gpt", name="gpt")
    run.seen.step, subject = 100, Subject(run.path, run.name, "host")
    with Store(tmp_path / "daemon") as store:
        settings = Settings(watch=(), state_dir="", destinations=destinations)
        dispatcher = Dispatcher(store, settings, None)

        def announce(**changes):
            audience = structs.replace(dispatcher.audience(None, [run.path], 0), **changes)
            dispatcher.announce(run.ledger, audience, 0, lambda n: incident_message(n, subject, 0))

        quiet = Fault(rule="stall", severity=Severity.WARNING, message="Quiet.", cause="none")
        run.ledger.report(stall.QUIET, quiet, 0, 100)
        announce()
        if ending == "dismissed":
            run.ledger.acknowledge(1, 0, dismiss=True)
        if ending == "superseded":
            stalls.judge(run, JobState(state="ended", failure=Failure("crash")), 0, overdue=True)
        else:
            run.ledger.report(stall.QUIET, None, 0, 100)
        announce(muted={"stall"} if ending == "silenced" else ())
    sent = dispatcher.changes.messages
    post.deliver(pager.url, *(message for name, message in sent if name == "pager"))
    assert list(pager.open.values()) == pager.paged[1:]
    assert len(pager.paged) == 1 + (ending == "superseded")
    assert not any(message.kind is Kind.RESOLVED for name, message in sent if name == "team")
