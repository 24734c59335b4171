"""Stored names are the format. A Python name may change only with `field(name="old")`."""

import json
from pathlib import Path

import pytest
from msgspec import inspect

from watcher.engine.gauges import Gauges
from watcher.history.curves import Curves
from watcher.history.lifecycle import RowIncidents
from watcher.model.action import Action
from watcher.model.message import Message
from watcher.model.status import IncidentRecord, RunStatus
from watcher.store.records import DaemonState, HealthReport, RunRecord

STORED = {
    "run": RunRecord,
    "memo": DaemonState,
    "health": HealthReport,
    "message": Message,
    "incident": IncidentRecord,
    "status": RunStatus,
    "action": Action,
    "curves": Curves,
    "book": RowIncidents,
    "gauges": Gauges,  # what a probe measured cannot be read again
}
NEVER_STORED = ("rows", "live_rows")  # a stored observation has been emptied of them
RELEASED = sorted(Path(__file__).parent.glob("stored_names_*.json"))


def names(kind, at):
    """Each stored name below `at`, and whether a record must hold it."""
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield f"{at}.{field.encode_name}", field.required
            if field.encode_name not in NEVER_STORED:
                yield from names(field.type, f"{at}.{field.encode_name}")
    elif isinstance(kind, inspect.EnumType):
        yield from ((f"{at}={each.value}", False) for each in kind.cls)
    elif isinstance(kind, inspect.LiteralType):
        yield from ((f"{at}={each}", False) for each in kind.values)
    for part in ("type", "item_type", "value_type", "item_types", "types"):
        inner = getattr(kind, part, ())
        for each in inner if isinstance(inner, tuple) else [inner]:
            yield from names(each, at)


def todays_names():
    return {
        name: required
        for root, kind in STORED.items()
        for name, required in names(inspect.type_info(kind), root)
    }


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.stem)
def test_a_released_record_loses_no_name_and_needs_no_new_one(release):
    released, today = set(json.loads(release.read_text())), todays_names()
    assert released - today.keys() == set()
    added = {name for name in today.keys() - released if name.rpartition(".")[0] in released}
    roots = {name.partition(".")[0] for name in released}
    added |= {name for name in today.keys() - released if name.rpartition(".")[0] in roots}
    assert [name for name in added if today[name]] == []
