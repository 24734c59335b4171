"""What a rule is."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from watcher.model.curve import CurveKind, Point
from watcher.model.incident import Verdict
from watcher.model.rows import Row
from watcher.settings import CustomRule, Rules


class Context(Struct, kw_only=True):
    """What a rule may know besides the rows."""

    rules: Rules = Rules()
    custom_rules: tuple[CustomRule, ...] = ()
    max_steps: int | None = None
    plotted: dict[str, tuple[CurveKind, list[Point]]] = {}

    def curve(self, kind: CurveKind, name: str) -> list[Point]:
        """The list that takes this batch's points of a series. Loss and evals plot themselves."""
        return self.plotted.setdefault(name, (kind, []))[1]


class Rule(Struct):
    """The fields are all that a rule remembers of one run: bounded, and stored as MessagePack.

    Rows come in batches for speed only. However a history is cut into batches, and whether or not
    the rule was stored in between, the verdicts must be the same.
    """

    def judge(self, rows: Sequence[Row], context: Context) -> Iterable[Verdict]:
        """Verdicts in row order, and only where something changes. Heeds `enabled` itself."""
        raise NotImplementedError

    def blind(self, context: Context) -> dict[str, str]:
        """For each enabled rule name that cannot judge this run: why, and the setting to change."""
        return {}
