"""Runs every row rule over a run's history. The daemon, `check` and the tests all come here."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import Struct, defstruct, field, structs

from watcher.history.curves import Curves
from watcher.history.row_incidents import REMEMBERED, RowIncidents
from watcher.model.codec import pack
from watcher.model.incident import Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Rule
from watcher.rules.catalog import CATALOG, spec_of
from watcher.rules.custom import CustomRules
from watcher.rules.memory_ceiling import MemoryCeiling

_JUDGES = {rule.__name__: rule for rule in (*(s.judge for s in CATALOG), CustomRules) if rule}

if TYPE_CHECKING:
    RowRules = Struct
else:
    RowRules = defstruct(
        "RowRules", [(name, rule, field(default_factory=rule)) for name, rule in _JUDGES.items()]
    )


class Findings(Struct):
    row_incidents: RowIncidents = field(default_factory=RowIncidents)
    curves: Curves = field(default_factory=Curves)


class History(Findings):
    """Everything that follows from the rows so far, so it can always be rebuilt from them."""

    rules: RowRules = field(default_factory=RowRules)
    failures: dict[str, str] = {}  # rule: what it raised
    longest_eval: float = 0.0
    clocked: bool = False  # rows tell the time or the speed

    def feed(self, rows: Sequence[Row], context: Context) -> None:
        context.plotted = {}
        verdicts: list[Verdict] = []
        for rule in structs.astuple(self.rules):
            verdicts += contained(rule, rows, context, self.failures)
        for verdict in sorted(verdicts, key=attrgetter("index")):
            step = rows[verdict.index].step
            self.row_incidents.apply(verdict.key, verdict.fault, step, verdict.sound_from)
        for incident in self.row_incidents.open():
            if judge := spec_of(incident.fault.rule).judge:
                incident.sound_from = getattr(self.rules, judge.__name__).sound_from()
        self.curves.extend(rows, context.plotted, self.row_incidents.incidents)
        self._time(rows)

    def packed(self) -> bytes:
        """Return the stored form, less the older incidents that have ended, so it stays bounded."""
        return pack(structs.replace(self, row_incidents=self.row_incidents.pruned(REMEMBERED)))

    def _time(self, rows: Sequence[Row]) -> None:
        self.clocked = self.clocked or any(row.seconds or row.rate for row in rows)
        evaluations = [row.eval_seconds for row in rows if row.eval_seconds]
        self.longest_eval = max([self.longest_eval, *filter(math.isfinite, evaluations)])

    def doubted_after(self) -> int | None:
        """Return the last good step, if the newest rows may be the start of a fault."""
        steps = [rule.doubted_after() for rule in structs.astuple(self.rules)]
        return min((step for step in steps if step is not None), default=None)

    def judges_gpu_memory(self, context: Context) -> bool:
        memory: MemoryCeiling = getattr(self.rules, MemoryCeiling.__name__)
        return memory.judges_gpu(context)

    def blind(self, context: Context) -> dict[str, str]:
        reasons = {}
        for rule in structs.astuple(self.rules):
            reasons.update(rule.blind(context))
        return reasons


def contained(
    rule: Rule, rows: Sequence[Row], context: Context, failures: dict[str, str]
) -> list[Verdict]:
    """Return a rule's verdicts. If it raises, note that, and keep those that it gave."""
    verdicts: list[Verdict] = []
    try:
        verdicts.extend(rule.judge(rows, context))
    except Exception as error:
        failures[type(rule).__name__] = f"{type(error).__name__}: {error}"
    return verdicts
