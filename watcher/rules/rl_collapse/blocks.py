"""Groups an RL run's rows into blocks of steps, since one step's few prompts say little."""

from collections.abc import Iterator, Sequence
from math import isfinite

from msgspec import Struct

from watcher.model.rows import RlKeys, Row

LEAST_STEPS, MOST_STEPS = 4, 200
RUN_SHARE = 0.01  # between those, a block is this share of the steps so far
SAMPLE_ROWS = 8  # of a block, are enough for any figure but the reward
MAX_PARTS = 6


class Block(Struct):
    keys: RlKeys
    first_step: int
    due_step: float
    last_step: int = 0
    rows: int = 0
    figures: dict[str, list[float]] = {}  # by logged name

    def of(self, name: str | None) -> list[float]:
        return self.figures.get(name or "") or []

    def mean(self, name: str | None) -> float | None:
        """`None` where there are no values, or they are not all finite."""
        values = self.of(name)
        total = sum(values)
        return total / len(values) if values and isfinite(total) else None

    def extend(self, rows: list[dict[str, float]]) -> None:
        keys, sample = self.keys, rows[: max(0, SAMPLE_ROWS - self.rows)]
        cut_off = keys.cut_off or keys.length
        others = (keys.spread, keys.tied, keys.kl, keys.entropy, cut_off, *self.parts)
        for names, source in (((keys.reward or keys.margin,), rows), (others, sample)):
            for name in filter(None, names):
                values = [each[name] for each in source if name in each]
                self.figures.setdefault(name, []).extend(values)
        self.rows += len(rows)

    @property
    def parts(self) -> tuple[str, ...]:
        """A lone part is the reward itself."""
        parts = self.keys.parts
        return parts[:MAX_PARTS] if self.keys.reward and len(parts) > 1 else ()


class Blocks(Struct):
    partial: Block | None = None
    step: int = 0  # at which the last one ended

    def take(self, rows: Sequence[Row]) -> Iterator[tuple[int, Block]]:
        """Each block that ends in these rows, with the index of its last row."""
        places = [index for index, row in enumerate(rows) if row.rl]
        own = rows if len(places) == len(rows) else [rows[index] for index in places]
        start = 0
        while start < len(own):
            first = own[start]
            steps = min(max(RUN_SHARE * self.step, LEAST_STEPS), MOST_STEPS)
            block = self.partial or Block(first.rl or RlKeys(), first.step, self.step + steps)
            end = start + MOST_STEPS - block.rows  # a log may repeat one step without end
            last = next(
                (n for n, row in enumerate(own[start:end], start) if row.step >= block.due_step),
                end - 1,
            )
            block.extend([row.values for row in own[start : last + 1]])
            self.partial, start = block, last + 1
            if last < len(own):
                block.last_step = self.step = own[last].step
                self.partial = None
                yield places[last], block
