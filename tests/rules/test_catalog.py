from watcher.rules.catalog import BY_NAME, CATALOG
from watcher.rules.debounce import Debounce


def test_rules_name_only_rules_that_exist():
    assert len(BY_NAME) == len(CATALOG)
    assert {name for s in CATALOG for name in s.explains + s.explained_by} <= BY_NAME.keys()


def changes(readings):
    debounce = Debounce()
    return [
        (step, debounce.is_open, debounce.good_step)
        for step, reading in enumerate(readings, 1)
        if debounce.take(step, bad=reading == "x", open_after=2, resolve_after=2)
    ]


def test_a_lone_reading_neither_opens_nor_resolves():
    assert changes(".x.xx.x..") == [(5, True, 3), (9, False, 9)]


def test_trouble_that_came_back_takes_longer_to_resolve():
    assert [step for step, _, _ in changes("xx..xx......")] == [2, 4, 6, 12]
