from watcher.engine.old_news import mark_known_incidents
from watcher.engine.routing import Audience, Recipient, route
from watcher.model.job import Failure
from watcher.rules import stall
from watcher.store import rebuild


def test_a_death_that_began_as_a_stall_is_not_told_again_after_its_record_was_lost():
    record = rebuild.run_record("/gpt", [(["/gpt", "3", "stall"], None)], None)
    ledger, audience = record.run.ledger, Audience([Recipient("team")])
    ledger.report(stall.DIED, stall.failed(Failure("crash")), now=9, step=50)
    mark_known_incidents(record.run, audience, now=9)
    assert route(ledger, audience, now=9) == []
    assert [(entry.id, entry.key) for entry in ledger.entries] == [(3, "stall")]
