"""Decodes what a job reports to its launcher."""

import json
from typing import get_args

import msgspec

from watcher.launcher.injected.records import (
    Began,
    Crashed,
    Dropped,
    Ended,
    Imported,
    OtherWork,
    Refused,
    Replayed,
    Saved,
    StepFailed,
    Stepped,
)

Report = (
    Imported
    | OtherWork
    | Began
    | Replayed
    | Refused
    | Stepped
    | Saved
    | Dropped
    | StepFailed
    | Ended
    | Crashed
)
_KINDS = {kind.__name__: kind for kind in get_args(Report)}


def report_in(line: bytes) -> Report | None:
    try:
        fields = json.loads(line)  # unlike msgspec, it carries undecodable names
        report: Report = msgspec.convert(fields, _KINDS[fields["kind"]])
    except (ValueError, LookupError, TypeError):
        return None
    return report
