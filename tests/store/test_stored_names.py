"""Stored names are the format: to rename one, raise the version and write a migration.

For a new version, `python -m tests.store.test_stored_names` writes its list of names.
"""

from pathlib import Path

from msgspec import inspect

from watcher.engine.gauges import Gauges
from watcher.model.action import Action
from watcher.model.message import Message
from watcher.model.status import IncidentRecord
from watcher.store.database import VERSION
from watcher.store.records import DaemonState, RunRecord

DURABLE = {
    "record": RunRecord,
    "gauges": Gauges,
    "daemon": DaemonState,
    "incident": IncidentRecord,
    "message": Message,
    "action": Action,
}
CACHED = ("record.run.seen", "record.run.followed")
PINNED = Path(__file__).with_name(f"stored_names_{VERSION}.txt")


def names(kind, at):
    """Yield each stored name below `at`, and whether a stored value must hold it."""
    if isinstance(kind, inspect.StructType):
        if kind.tag:
            yield (at := f"{at}:{kind.tag}"), False
        for field in kind.fields:
            if (name := f"{at}.{field.encode_name}") not in CACHED:
                yield name, field.required
                yield from names(field.type, name)
    elif isinstance(kind, inspect.EnumType):
        yield from ((f"{at}={each.value}", False) for each in kind.cls)
    elif isinstance(kind, inspect.LiteralType):
        yield from ((f"{at}={each}", False) for each in kind.values)
    for part in ("type", "item_type", "value_type", "item_types", "types"):
        inner = getattr(kind, part, ())
        for each in inner if isinstance(inner, tuple) else [inner]:
            yield from names(each, at)


def todays_names():
    trees = (names(inspect.type_info(kind), root) for root, kind in DURABLE.items())
    return dict(pair for tree in trees for pair in tree)


def test_no_stored_name_is_gone():
    assert set(PINNED.read_text().splitlines()) - todays_names().keys() == set()


def test_a_field_that_is_added_to_a_stored_value_has_a_default():
    known = {*DURABLE, *PINNED.read_text().splitlines()}
    needed = {name for name, required in todays_names().items() if required} - known
    assert [name for name in needed if name.rpartition(".")[0] in known] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}\n" for name in sorted(todays_names())))
