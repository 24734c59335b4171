"""Who hears what."""

import pytest

from watcher.engine.ledger import Ledger
from watcher.engine.routing import Audience, Recipient, muted_rules, route
from watcher.model.incident import Fault, Incident, Severity
from watcher.model.message import DestinationKind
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


def acknowledged(*incidents, dismiss=False):
    ledger = Ledger()
    told(ledger, *incidents)
    ledger.acknowledge(1, 0, dismiss=dismiss)
    return ledger


def test_an_ack_ends_reminders_but_not_the_recovery():
    dead = incident("non_finite", "critical", 10)
    ledger = acknowledged(dead)
    assert told(ledger, dead, now=99 * HOUR, remind_after=HOUR) == []
    assert told(ledger, incident("non_finite", "critical", 10, 90)) == [
        ("resolved", "non_finite", "team", "oncall")
    ]


@pytest.mark.parametrize("dismiss", [False, True])
def test_an_ack_lasts_until_the_incident_gets_worse(dismiss):
    ledger = acknowledged(incident("loss_spike", "warning", 10), dismiss=dismiss)
    assert len(told(ledger, incident("loss_divergence", "critical", 10))) == 2
    assert not (ledger.entries[0].acknowledged or ledger.entries[0].dismissed)


def test_a_false_alarm_hides_no_other_incident_and_has_no_recovery():
    spike, symptom = (
        incident("loss_spike", "warning", 10),
        incident("eval_regression", "warning", 20),
    )
    ledger = acknowledged(spike, symptom, dismiss=True)
    assert told(ledger, spike, symptom) == [("opened", "eval_regression", "team")]
    assert told(ledger, incident("loss_spike", "warning", 10, 50), symptom) == []


def test_alertmanager_keeps_an_acknowledged_alert_and_loses_a_dismissed_one():
    ledger, audience = Ledger(), Audience([Recipient("am", kind=DestinationKind.ALERTMANAGER)])
    ledger.reconcile([incident("non_finite", "critical", 10)], 0, exact=False)
    for dismiss, firing in [(False, True), (True, False), (False, True)]:
        ledger.acknowledge(1, 0, dismiss=dismiss)
        route(ledger, audience, 0)
        assert ("am" in ledger.entries[0].told) == firing


def test_a_dismissal_carries_over_to_the_same_incident_only():
    known = acknowledged(incident("loss_spike", "warning", 10), dismiss=True)
    fresh = Ledger()
    told(fresh, incident("loss_spike", "warning", 10, 20), incident("loss_spike", "warning", 70))
    fresh.copy_dismissals(known.entries)
    assert [entry.dismissed for entry in fresh.entries] == [True, False]


def test_a_recovery_quotes_the_alert_as_it_was_sent():
    def spike(step, message, end_step=None):
        fault = Fault(rule="loss_spike", severity=Severity.WARNING, message=message)
        return Incident("loss", fault, step, end_step)

    ledger = Ledger()
    told(ledger, spike(10, "Loss is 4."))
    ledger.reconcile([spike(12, "Loss is 9.", 50)], 0, exact=False)
    (notice,) = route(ledger, Audience(BOTH), 0)
    assert (notice.quote.step, notice.quote.message) == (10, "Loss is 4.")
