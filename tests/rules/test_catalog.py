from watcher.model.incident import Fault, Severity
from watcher.rules.catalog import BY_NAME, CATALOG
from watcher.rules.debounce import Debounce
from watcher.rules.signs import Signs


def test_rules_name_only_rules_that_exist():
    assert len(BY_NAME) == len(CATALOG)
    assert {name for s in CATALOG for name in s.explains + s.explained_by} <= BY_NAME.keys()


def changes(readings, max_calm=0):
    debounce = Debounce()
    return [
        (step, debounce.is_open)
        for step, reading in enumerate(readings, 1)
        if (debounce.opens(2, max_calm=max_calm) if reading == "x" else debounce.resolves(2))
    ]


def test_a_lone_reading_neither_opens_nor_resolves():
    assert changes(".x.xx.x..") == [(5, True), (9, False)]


def test_trouble_that_came_back_takes_longer_to_resolve():
    signs, steps = Signs(), []
    fault = Fault(rule="any", severity=Severity.WARNING, message="")
    for step, reading in enumerate("xx..xx......", 1):
        signs.take("sign", fault if reading == "x" else None, open_after=2, resolve_after=2)
        steps += [step] * (len(signs.news) - len(steps))
    assert steps == [2, 4, 6, 12]


def test_a_calm_that_did_not_last_makes_the_next_one_longer_up_to_a_limit():
    readings = "xx..xx......"
    assert changes(readings, max_calm=100)[-1] == (12, False)
    assert changes(readings, max_calm=4)[-1] == (10, False)
