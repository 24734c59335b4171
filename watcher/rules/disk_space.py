"""`disk_space`: the next checkpoints will not fit."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Struct

from watcher.model.disk import Disk
from watcher.model.incident import Fault, Severity
from watcher.model.snapshot import Snapshot
from watcher.model.text import size
from watcher.rules.base import RuleSpec
from watcher.rules.settings import Count, RuleSettings, about

_RECOVERY_MARGIN = 1.5  # free space swings by a checkpoint at each rotation
_NAMED_RUNS = 5


class DiskSettings(RuleSettings, frozen=True, kw_only=True):
    checkpoints: Annotated[Count, about("How many more checkpoints must fit")] = 2


class Demand(Struct, frozen=True):
    """What one unfinished run is about to write."""

    name: str
    checkpoint_bytes: int
    checkpoints: int


def demand_of(name: str, seen: Snapshot, disk: Disk, settings: DiskSettings) -> Demand:
    """Return what a run needs. With rotation, it never holds more than its limit and one more."""
    count = settings.checkpoints
    if limit := seen.schedule.save_total_limit:
        count = min(count, max(1, limit + 1 - sum(not each.kept for each in seen.checkpoints)))
    return Demand(name, disk.checkpoint_bytes, count)


def judge(mount: str, free: int, demands: Sequence[Demand], *, was_bad: bool) -> Fault | None:
    needed = sum(each.checkpoint_bytes * each.checkpoints for each in demands)
    if free >= needed * (_RECOVERY_MARGIN if was_bad else 1):
        return None
    largest = sorted(demands, key=lambda each: -each.checkpoint_bytes)
    runs = ", ".join(f"{d.name} ({size(d.checkpoint_bytes)} each)" for d in largest[:_NAMED_RUNS])
    if len(largest) > _NAMED_RUNS:
        runs += f" and {len(largest) - _NAMED_RUNS} more"
    return Fault(
        rule="disk_space",
        severity=Severity.CRITICAL if free < largest[0].checkpoint_bytes else Severity.WARNING,
        message=f"{size(free)} is free on {mount}; the next checkpoints of {runs}"
        f" need {size(needed)}.",
        metric="free bytes",
        value=float(free),
        normal=float(needed),
        advice="Free some space before the next save, or lower `save_total_limit`.",
    )


RULE = RuleSpec(
    name="disk_space", about="No room for the next checkpoints", defaults=DiskSettings()
)
