"""Speed and memory measured from outside a run: by checkpoint times, and by probes."""

from collections.abc import Sequence

from msgspec import Struct, field

from watcher.engine.ledger import Ledger
from watcher.history.curves import Curves
from watcher.history.history import contained
from watcher.model.rows import Row
from watcher.model.snapshot import Checkpoint
from watcher.rules import memory_ceiling, throughput_drop
from watcher.rules.base import Context, Rule
from watcher.rules.memory_ceiling import MemoryCeiling
from watcher.rules.throughput_drop import ThroughputDrop

GAUGED = (throughput_drop.RULE.name, memory_ceiling.RULE.name)


class Gauges(Struct):
    """The same rules as judge the log, fed with rows made from what watcher measures."""

    saves: ThroughputDrop = field(default_factory=lambda: ThroughputDrop(coarse=True))
    memory: MemoryCeiling = field(default_factory=MemoryCeiling)
    curves: Curves = field(default_factory=Curves)
    failures: dict[str, str] = {}
    gpu_is_logged: bool = False  # by the run itself, whose figure leaves out torch's cache

    def time_saves(
        self, saves: Sequence[Checkpoint], context: Context, ledger: Ledger, now: float
    ) -> None:
        rows = [Row(save.step, {}, seconds=save.written_at) for save in saves]
        self._feed(self.saves, rows, context, ledger, now)

    def observe_memory(self, reading: Row, context: Context, ledger: Ledger, now: float) -> None:
        if self.gpu_is_logged and not self.memory.is_open:
            reading.memory = tuple(each for each in reading.memory if not each.with_cache)
        self._feed(self.memory, [reading], context, ledger, now)

    def still_blind(
        self, blind: dict[str, str], context: Context, *, clocked: bool
    ) -> dict[str, str]:
        """Return `blind` less the rules that gauges can judge. `clocked`: rows tell the time."""
        has_memory = any(curve.kind == "memory" for curve in self.curves.named.values())
        sees = {
            throughput_drop.RULE.name: not clocked and self.saves.measured,
            memory_ceiling.RULE.name: has_memory and not self.memory.blind(context),
        }
        return {rule: why for rule, why in blind.items() if not sees.get(rule)}

    def _feed(
        self, rule: Rule, rows: list[Row], context: Context, ledger: Ledger, now: float
    ) -> None:
        context.plotted = {}
        for verdict in contained(rule, rows, context, self.failures):
            ledger.report(verdict.key, verdict.fault, now, rows[verdict.index].step)
        self.curves.extend((), context.plotted, ())
