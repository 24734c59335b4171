"""Groups an RL run's rows into blocks of steps, since one step's few prompts say little."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from watcher.model.rows import RlKeys, Row

LEAST_STEPS, MOST_STEPS = 4, 64
RUN_SHARE = 0.01  # between those, a block is this share of the steps so far
MOST_ROWS = 64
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

    def extend(self, rows: list[dict[str, float]]) -> None:
        keys = self.keys
        names = (keys.reward or keys.margin, keys.spread, keys.tied, keys.kl, keys.entropy)
        for name in filter(None, (*names, keys.cut_off, *self.parts)):
            values = [each[name] for each in rows if name in each]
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
        block, waiting = self.partial, []
        for index, row in enumerate(rows):
            if row.rl is None:
                continue
            if block is None:
                steps = min(max(RUN_SHARE * self.step, LEAST_STEPS), MOST_STEPS)
                block = Block(row.rl, row.step, self.step + steps)
            waiting.append(row.values)
            if row.step >= block.due_step or len(waiting) + block.rows >= MOST_ROWS:
                block.extend(waiting)
                block.last_step = self.step = row.step
                yield index, block
                block, waiting = None, []
        if block:
            block.extend(waiting)
        self.partial = block
