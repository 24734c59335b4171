"""Runs every row rule over a run's history. The daemon, `check` and the tests all come here."""

import math
from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct, field, structs

from watcher.engine.curves import Curves
from watcher.incidents.lifecycle import RowIncidents
from watcher.model.incident import RISE, Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Rule
from watcher.rules.custom import CustomRules
from watcher.rules.eval_regression import EvalRegression
from watcher.rules.loss import LossRise
from watcher.rules.memory_ceiling import MemoryCeiling
from watcher.rules.non_finite import NonFinite
from watcher.rules.throughput_drop import ThroughputDrop


class RowRules(Struct):
    """In order of precedence where several speak about one row."""

    non_finite: NonFinite = field(default_factory=NonFinite)
    loss: LossRise = field(default_factory=LossRise)
    eval_regression: EvalRegression = field(default_factory=EvalRegression)
    throughput_drop: ThroughputDrop = field(default_factory=ThroughputDrop)
    memory_ceiling: MemoryCeiling = field(default_factory=MemoryCeiling)
    custom_rules: CustomRules = field(default_factory=CustomRules)

    def all(self) -> tuple[Rule, ...]:
        return structs.astuple(self)


class History(Struct):
    """Everything that follows from the rows so far, so it can always be rebuilt from them."""

    rules: RowRules = field(default_factory=RowRules)
    row_incidents: RowIncidents = field(name="book", default_factory=RowIncidents)
    curves: Curves = field(default_factory=Curves)
    failures: dict[str, str] = {}  # rule: what it raised
    longest_eval: float = 0.0
    clocked: bool = False  # rows tell the time or the speed

    def feed(self, rows: Sequence[Row], context: Context) -> None:
        context.plotted = {}
        verdicts: list[Verdict] = []
        for rule in self.rules.all():
            verdicts += contained(rule, rows, context, self.failures)
        for verdict in sorted(verdicts, key=attrgetter("index")):
            step = rows[verdict.index].step
            self.row_incidents.apply(verdict.key, verdict.fault, step, verdict.sound_from)
        if rise := self.row_incidents.open_for(RISE):
            rise.sound_from = self.rules.loss.sound_from()
        self.curves.extend(rows, context.plotted, self.row_incidents.incidents)
        self._time(rows)

    def _time(self, rows: Sequence[Row]) -> None:
        self.clocked = self.clocked or any(row.seconds or row.rate for row in rows)
        evaluations = [row.eval_seconds for row in rows if row.eval_seconds]
        self.longest_eval = max([self.longest_eval, *filter(math.isfinite, evaluations)])

    def doubted_after(self) -> int | None:
        """The last good step, if the newest rows may be the start of a fault."""
        detector = self.rules.non_finite.detector
        steps = (detector.good_step if detector.in_doubt else None, self.rules.loss.doubted_after())
        return min((step for step in steps if step is not None), default=None)

    def blind(self, context: Context) -> dict[str, str]:
        reasons = {}
        for rule in self.rules.all():
            reasons.update(rule.blind(context))
        return reasons


def contained(
    rule: Rule, rows: Sequence[Row], context: Context, failures: dict[str, str]
) -> list[Verdict]:
    """A rule that raises keeps the verdicts it gave, and blinds no other."""
    verdicts: list[Verdict] = []
    try:
        verdicts.extend(rule.judge(rows, context))
    except Exception as error:
        failures[type(rule).__name__] = f"{type(error).__name__}: {error}"
    return verdicts
