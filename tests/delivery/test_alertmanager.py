import pytest

from tests.support.alertmanager import Alertmanager
from tests.support.outbox import Delivery, alert
from tests.support.waiting import wait_for
from watcher.model.incident import Severity
from watcher.model.message import Kind


@pytest.fixture
def manager(tmp_path):
    with Alertmanager(tmp_path / "alertmanager") as manager:
        yield manager


def told(manager):
    return [(each["status"], each["commonLabels"]["alertname"]) for each in manager.notifications]


def test_two_watchers_give_one_notification_and_one_recovery(post, manager, tmp_path):
    other = Delivery(tmp_path / "other")
    post.deliver(manager.url, alert(host="one"))
    wait_for(lambda: manager.notifications)
    other.deliver(manager.url, alert(host="two"))
    post.deliver(manager.url, alert(kind=Kind.RESOLVED, host="one"))
    wait_for(lambda: len(manager.notifications) > 1)
    other.deliver(manager.url, alert(kind=Kind.RESOLVED, host="two"), alert("b", "last"))
    other.close()
    wait_for(lambda: ("firing", "last") in told(manager))
    assert told(manager) == [
        ("firing", "non_finite"),
        ("resolved", "non_finite"),
        ("firing", "last"),
    ]
    first = manager.notifications[0]
    labels = {"alertname": "non_finite", "run": "/runs/llama", "severity": "critical"}
    assert first["commonLabels"] == labels
    assert first["commonAnnotations"]["host"] == "one"
    assert "checkpoint-150" in first["commonAnnotations"]["description"]


def test_an_escalation_replaces_the_earlier_alert(post, manager):
    post.deliver(manager.url, alert(rule="loss_spike", severity=Severity.WARNING))
    earlier = ("loss_spike", Severity.WARNING)
    post.deliver(manager.url, alert(rule="loss_divergence", kind=Kind.ESCALATED, earlier=earlier))
    assert [each["labels"]["alertname"] for each in manager.active()] == ["loss_divergence"]


@pytest.mark.parametrize(
    "change",
    [
        {"kind": Kind.RESOLVED},
        {"kind": Kind.ESCALATED, "rule": "worse", "earlier": ("non_finite", Severity.CRITICAL)},
    ],
)
def test_an_alert_fires_while_any_incident_with_its_labels_is_open(post, manager, change):
    post.firing = [alert(incident="wer", title="wer")]
    post.deliver(manager.url, alert(incident="loss"), *post.firing)
    post.deliver(manager.url, alert(incident="loss", **change))
    active = {each["labels"]["alertname"]: each["annotations"] for each in manager.active()}
    assert active["non_finite"]["summary"] == "wer"


def test_two_incidents_with_the_same_labels_that_end_together_end_the_alert(post, manager):
    post.deliver(manager.url, alert(incident="loss"), alert(incident="wer"))
    post.deliver(manager.url, *(alert(incident=i, kind=Kind.RESOLVED) for i in ("loss", "wer")))
    assert not manager.active()


def test_what_is_already_over_still_notifies(post, manager):
    post.deliver(
        manager.url,
        alert(rule="passed", kind=Kind.PASSED),
        alert(rule="notice", kind=Kind.NOTICE),
        alert(rule="healed_in_an_outage"),
        alert(rule="healed_in_an_outage", kind=Kind.RESOLVED),
    )
    wait_for(lambda: len(manager.notifications) == 3)
    assert {status for status, _ in told(manager)} == {"firing"}


def test_a_backlog_is_no_digest(post, manager):
    post.deliver(manager.url + "/", *(alert(f"模型 {index}") for index in range(130)))
    assert len(manager.active()) == 130


def test_what_is_open_is_sent_at_start_and_again_after_a_restart(post, manager, quick_retries):
    post.retime(alertmanager_period=0.1)
    post.firing = [alert()]
    post.start(team=manager.url)
    wait_for(manager.active)
    manager.down()
    post.wait_for_error()
    manager.up()
    wait_for(manager.active)
    wait_for(lambda: post.health().error is None)


@pytest.mark.parametrize("status", [302, 401, 503])
def test_only_a_success_counts(post, web, status):
    web.refuse = lambda request: (status, "")
    post.put(alert())
    post.start(team=f"http://me:hunter2@127.0.0.1:{web.port}/prefix")
    assert post.wait_for_error().startswith(f"HTTP {status}")
    assert post.health().waiting == 1
    assert web.requests[0].path == "/prefix/api/v2/alerts"
    assert web.requests[0].headers["Authorization"].startswith("Basic ")


def test_an_alert_refused_for_its_text_goes_without(post, web):
    web.refuse = lambda request: len(request.body) > 1000 and (413, "")
    post.deliver(web.url, alert(summary="long " * 500))
    assert web.requests[-1].json()[0]["labels"]["run"] == "/runs/llama"
