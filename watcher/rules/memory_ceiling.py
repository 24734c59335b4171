"""Finds memory that is nearly full, or is growing steadily enough to fill before the run ends."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import field

from watcher.model.curve import Point
from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import GIB, Memory, Row
from watcher.model.text import duration, printable, size
from watcher.rules.base import MAX_FOLLOWED, Context, Rule, RuleSpec
from watcher.rules.debounce import Debounce
from watcher.rules.growth import FINEST, STRETCHES, Stretch, Trend, will_reach
from watcher.rules.settings import Bytes, Fraction, RuleSettings, about

NAME = "memory_ceiling"
RELEASE = 0.95  # of the threshold: use must fall below this to count as fine again
CALM_READINGS, MAX_CALM = 5, 360
# Growth is warm-up until it has lasted this share of the run, or this long.
WARM_UP_SHARE, WARM_UP_SECONDS, WARM_UP_STEPS = 0.1, 900.0, 500
OPEN_HORIZON = 6 * 3600.0  # how far to look ahead when the end of the run is unknown

_FULL_ADVICE = {
    True: "Lower the batch size or sequence length, or turn on gradient checkpointing. If this"
    " much is intended, raise rules.memory_ceiling.threshold.",
    False: "Use fewer dataloader workers, stream the dataset, or ask for more memory.",
}
_LEAK_ADVICE = (
    "Look for tensors or batches kept from step to step, such as a loss stored without .item()."
    " A restart from a checkpoint frees the memory meanwhile."
)


class MemorySettings(RuleSettings, frozen=True, kw_only=True):
    limit: Annotated[
        Bytes | None, about("Accelerator memory; by default, the logged or probed capacity")
    ] = None
    threshold: Annotated[Fraction, about("The share of the capacity that alerts")] = 0.95


class Pool(Debounce, kw_only=True):
    """Open while nearly full. Probed readings cannot be judged again, so stored names must stay."""

    accelerator: bool
    has_capacity: bool = False
    is_open: bool = False
    retries: int | None = None  # the allocator's count, as last read
    since_retry: int = MAX_CALM  # readings
    leak_scale: int | None = None
    leak_growth: float = 0.0
    trend: Trend = field(default_factory=Trend)
    # The stretch being gathered.
    count: int = 0
    low: float = 0.0
    high: float = 0.0

    def keeps_retrying(self, retries: int | None) -> bool:
        """Return whether the count has risen again. A lone retry follows many an evaluation."""
        before, self.retries = self.retries, retries
        if retries is None or before is None or retries <= before:
            self.since_retry = min(self.since_retry + 1, MAX_CALM)
            return False
        again, self.since_retry = self.since_retry < 2 * CALM_READINGS, 0
        return again

    def leak_has_stopped(self, scale: int) -> bool:
        """Measured against the pace that raised the alarm, since one flat stretch proves little."""
        if scale >= len(self.trend.scales):  # a relaunch: wait until the new one shows a trend
            return False
        stretches = self.trend.scales[scale].stretches
        return (
            len(stretches) == STRETCHES
            and stretches[-1].high - stretches[STRETCHES // 2].high < self.leak_growth / 8
        )


class MemoryCeiling(Rule):
    pools: dict[str, Pool] = field(default_factory=dict)
    is_open: bool = False
    step: int = -1
    seconds: float | None = None
    # When the step first and last moved. Probe readings repeat a step until the next checkpoint.
    first_move: tuple[int, float] | None = None
    last_move: tuple[int, float] | None = None

    def judge(self, rows: Sequence[Row], context: Context) -> Iterable[Verdict]:
        settings = RULE.of(context.rules)
        curves: dict[str, list[Point]] = {}
        verdicts = []
        for index, row in enumerate(rows):
            if not row.memory:
                continue
            self._keep_time(row)
            faults, eased = [], False
            for reading in row.memory:
                pool, used = self.pools.get(reading.pool) or self._new_pool(reading), reading.used
                if pool is None or not 0 <= used < math.inf:
                    continue
                if reading.pool not in curves:
                    curves[reading.pool] = context.curve("memory", _metric(reading))
                curves[reading.pool].append((row.step, used / GIB))
                pool.has_capacity |= 1 <= (reading.capacity or 0) < math.inf
                if not settings.enabled:
                    continue
                ceiling = _ceiling(reading, settings.limit)
                # A cache fills what it may and is given back on demand: only its growth tells.
                counts = not reading.with_cache or pool.leak_scale is not None
                fullness = counts * used / ceiling / settings.threshold
                if pool.keeps_retrying(reading.alloc_retries) or fullness >= 1:
                    if pool.opens(max_calm=MAX_CALM):
                        leaking = pool.leak_scale is not None
                        faults.append(_full(reading, ceiling, fullness >= 1, leaking=leaking))
                elif fullness < RELEASE and pool.since_retry and pool.resolves(CALM_READINGS):
                    eased = True
                if pool.count == 0 or used < pool.low:
                    pool.low = used
                if pool.count == 0 or used > pool.high:
                    pool.high = used
                pool.count += 1
                if pool.count < FINEST:
                    continue
                pool.count = 0
                rising = pool.trend.add(Stretch(row.step, self.seconds or 0.0, pool.low, pool.high))
                if pool.leak_scale is not None:
                    if pool.leak_has_stopped(pool.leak_scale):
                        pool.leak_scale, eased = None, True
                elif rising and not pool.is_open:
                    faults += self._leaks(pool, rising, reading, ceiling, context.max_steps)
            if faults:
                self.is_open = True
                verdicts.append(Verdict(index, NAME, max(faults, key=_urgency)))
            elif eased and self.is_open and self._all_fine():
                self.is_open = False
                verdicts.append(Verdict(index, NAME, None))
        return verdicts

    def blind(self, context: Context) -> dict[str, str]:
        settings, pools = RULE.of(context.rules), self.pools.values()
        if not settings.enabled:
            return {}
        if any(pool.accelerator and not pool.has_capacity for pool in pools):
            reason = (
                "the run logs memory but not its capacity, so only a leak shows; give the size of"
                " the GPU, as in rules: {memory_ceiling: {limit: 80GiB}}"
            )
            return {} if settings.limit else {NAME: reason}
        if any(pool.has_capacity for pool in pools):
            return {}
        cure = (
            "add callbacks=[WatcherCallback()] to the Trainer,"
            " or run watcher on the training host with the gpu extra"
        )
        return {NAME: context.blindness("the run logs no memory figure", cure)}

    def judges_gpu(self, context: Context) -> bool:
        limit = RULE.of(context.rules).limit
        return any(
            each.accelerator and (each.has_capacity or limit) for each in self.pools.values()
        )

    def _new_pool(self, reading: Memory) -> Pool | None:
        if len(self.pools) >= MAX_FOLLOWED:
            return None
        return self.pools.setdefault(reading.pool, Pool(accelerator=reading.accelerator))

    def _all_fine(self) -> bool:
        return not any(pool.is_open or pool.leak_scale is not None for pool in self.pools.values())

    def _keep_time(self, row: Row) -> None:
        step, seconds, before = row.step, row.seconds, self.seconds
        if seconds is not None and not -1e12 < seconds < 1e12:
            seconds = None
        if step < self.step or (seconds is not None and (before is None or seconds < before)):
            self.first_move = self.last_move = None  # a relaunch, or the first sight of a clock
            for pool in self.pools.values():
                pool.trend, pool.count = Trend(), 0
        elif seconds is not None and step > self.step:
            self.last_move = (step, seconds)
            if self.first_move is None:
                self.first_move = self.last_move
        self.step = step
        if seconds is not None:
            self.seconds = seconds

    def _leaks(
        self, pool: Pool, rising: list[int], reading: Memory, ceiling: float, max_steps: int | None
    ) -> list[Fault]:
        for scale in rising:
            stretches = pool.trend.scales[scale].stretches
            first, last = stretches[0], stretches[-1]
            # With no capacity to go by, few runs have room for twice what they use.
            is_known = ceiling < math.inf
            top = ceiling if is_known else 2 * last.high
            if not will_reach(stretches, top):
                continue
            growth = last.high - first.high
            if when := self._forecast(first, last, (top - last.high) / growth, max_steps):
                pool.leak_scale, pool.leak_growth = scale, growth
                outcome = f"reaches {size(top)}" if is_known else "doubles"
                message = (
                    f"{printable(reading.pool)} has grown steadily from {size(first.high)} to"
                    f" {size(last.high)}, and at this pace {outcome} {when}."
                )
                return [
                    Fault(
                        rule=NAME,
                        severity=Severity.WARNING,
                        message=message,
                        metric=_metric(reading),
                        value=last.high / GIB,
                        normal=first.high / GIB,
                        onset_step=first.step,
                        advice=_LEAK_ADVICE,
                    )
                ]
        return []

    def _forecast(
        self, first: Stretch, last: Stretch, spans_left: float, max_steps: int | None
    ) -> str | None:
        """When the pool fills, in words, unless this may be warm-up or the run ends first."""
        steps, seconds = last.step - first.step, last.seconds - first.seconds
        spans_left = max(0.0, spans_left)
        long_share = bool(max_steps and steps >= WARM_UP_SHARE * max_steps)
        if self.seconds is None:
            full_at = last.step + round(steps * spans_left)
            due = full_at < (max_steps or math.inf) and (long_share or steps >= WARM_UP_STEPS)
            return f"near step {full_at}{f' of {max_steps}' * bool(max_steps)}" if due else None
        full_in = seconds * spans_left
        if full_in >= self._seconds_left(last.seconds, max_steps):
            return None
        return f"in about {duration(full_in)}" if long_share or seconds >= WARM_UP_SECONDS else None

    def _seconds_left(self, now: float, max_steps: int | None) -> float:
        if max_steps and self.step >= max_steps:
            return 0.0
        if not (max_steps and self.first_move and self.last_move != self.first_move):
            return OPEN_HORIZON
        (first_step, first_time), (step, time) = self.first_move, self.last_move or self.first_move
        return (max_steps - step) * (time - first_time) / (step - first_step) - (now - time)


def _metric(reading: Memory) -> str:
    return f"{reading.pool} (GiB)"


def _urgency(fault: Fault) -> tuple[Severity, float]:
    return fault.severity, fault.value or 0.0


def _ceiling(reading: Memory, limit: float | None) -> float:
    """Return the most that the run can have: the capacity less what others hold, or the limit."""
    room = (reading.capacity or math.inf) - (reading.outside or 0.0)
    room = room if room >= 1 else math.inf
    return min(room, max(limit, 1.0)) if reading.accelerator and limit else room


def _full(reading: Memory, ceiling: float, is_full: bool, *, leaking: bool) -> Fault:
    message = f"{printable(reading.pool)} is at {size(reading.used)}"
    share = f"{reading.used / ceiling:.1%}"
    if not is_full:
        message += ", and torch keeps having to empty its cache to find room"
    elif reading.outside and ceiling == (reading.capacity or 0) - reading.outside:
        message += f", {share} of the {size(ceiling)} that the rest of the card's use leaves it"
    else:
        kind = "capacity" if ceiling == reading.capacity else "limit"
        message += f", {share} of its {size(ceiling)} {kind}"
    return Fault(
        rule=NAME,
        # Many healthy runs sit near the top; one that is still climbing there is about to die.
        severity=Severity.CRITICAL if leaking else Severity.WARNING,
        message=f"{message}{', and still growing' * leaking}.",
        metric=_metric(reading),
        value=reading.used / GIB,
        normal=ceiling / GIB if ceiling < math.inf else None,
        advice=_LEAK_ADVICE if leaking else _FULL_ADVICE[reading.accelerator],
    )


RULE = RuleSpec(
    name=NAME, about="Memory near its capacity", defaults=MemorySettings(), judge=MemoryCeiling
)
