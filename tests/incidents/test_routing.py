"""Who hears what."""

import pytest

from watcher.incidents.ledger import Ledger
from watcher.incidents.routing import Audience, Recipient, muted_rules, route
from watcher.model.incident import Fault, Incident, Severity
from watcher.model.status import Silence

BOTH = [Recipient("team"), Recipient("oncall", Severity.CRITICAL)]
HOUR = 3600


def incident(rule, severity, step, end_step=None):
    fault = Fault(rule=rule, severity=Severity(severity), message="")
    return Incident("loss" if rule.startswith("loss") else rule, fault, step, end_step)


def told(ledger, *incidents, now=0, **audience):
    ledger.reconcile(incidents, now, exact=False)
    notices = route(ledger, Audience(BOTH, **audience), now)
    return [(n.kind.value, n.entry.incident.fault.rule, *n.recipients) for n in notices]


def test_an_escalation_is_news_to_one_and_a_first_alert_to_the_other():
    ledger = Ledger()
    assert told(ledger, incident("loss_spike", "warning", 10)) == [("opened", "loss_spike", "team")]
    assert told(ledger, incident("loss_spike", "warning", 10)) == []
    assert told(ledger, incident("loss_divergence", "critical", 10)) == [
        ("escalated", "loss_divergence", "team"),
        ("opened", "loss_divergence", "oncall"),
    ]
    assert told(ledger, incident("loss_divergence", "critical", 10, 90)) == [
        ("resolved", "loss_divergence", "team", "oncall")
    ]


def test_a_symptom_is_told_only_if_it_outlasts_its_cause():
    ledger, symptom = Ledger(), incident("eval_regression", "warning", 20)
    assert told(ledger, incident("loss_spike", "warning", 10), symptom) == [
        ("opened", "loss_spike", "team")
    ]
    assert told(ledger, incident("loss_spike", "warning", 10, 50), symptom) == [
        ("resolved", "loss_spike", "team"),
        ("opened", "eval_regression", "team"),
    ]


def test_a_silenced_cause_does_not_hide_its_symptom():
    both = incident("loss_spike", "warning", 10), incident("eval_regression", "warning", 20)
    assert told(Ledger(), *both, muted={"loss_spike"}) == [("opened", "eval_regression", "team")]


def test_spikes_that_came_and_went_together_are_one_message():
    spikes = [incident("loss_spike", "warning", step, step + 5) for step in (10, 50, 90)]
    assert told(Ledger(), *spikes) == [("passed", "loss_spike", "team")]


def test_nobody_gets_the_recovery_of_what_they_were_not_told():
    ledger = Ledger()
    assert told(ledger, incident("loss_spike", "warning", 10), muted={"*"}) == []
    assert told(ledger, incident("loss_spike", "warning", 10, 20)) == []


def test_reminders_come_at_doubling_intervals_and_only_for_critical_incidents():
    ledger, open_ = Ledger(), (incident("non_finite", "critical", 10), incident("x", "warning", 10))
    heard = {
        hour: told(ledger, *open_, now=hour * HOUR, remind_after=4 * HOUR) for hour in range(30)
    }
    assert [hour for hour, notices in heard.items() if notices] == [0, 4, 12, 28]
    assert heard[4] == [("reminder", "non_finite", "team", "oncall")]


@pytest.mark.parametrize(
    ("glob", "muted"),
    [
        *((glob, True) for glob in ("a[1]", "sweep", "sweep/", "sweep/*", "/runs/*", "*")),
        *((glob, False) for glob in ("weep/*", "swee", "/sweep", "a")),
    ],
)
def test_a_silence_matches_the_end_of_the_path_or_of_a_folder_above(glob, muted):
    silence = Silence(id=1, run_glob=glob, rule=None, until=1)
    assert bool(muted_rules([silence], "/runs/sweep/a[1]")) == muted
