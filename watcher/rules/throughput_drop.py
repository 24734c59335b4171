"""Finds a lasting fall in the true recent speed, against the usual speed of this launch.

Rows are joined into laps long enough to time. A pause spoils one lap; a slowdown spoils them all.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from msgspec import Struct, field

from watcher.model.curve import STEP_RATE, Point
from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.model.text import duration, number
from watcher.rules.base import Context, Rule, RuleSpec
from watcher.rules.series import WINDOW
from watcher.rules.settings import SensitivitySettings

NAME = "throughput_drop"
LOGGED_RATE = "logged speed"  # the curve of `Row.rate`, whose unit is unknown

SLOW_BELOW = {"low": 0.5, "normal": 0.7, "high": 0.85}  # of the usual speed
NOISE_WIDTHS = 3.5  # a noisy run must also fall by this many of its median deviations
SLOW_LAPS = 3
LAP_SECONDS, WHOLE_SECOND_LAP = 2.0, 15.0
RATE_LAPS = 256  # after each so many, a lap of logged rates is one step longer
FEW_LAPS, FEW_LAPS_MARGIN = 8, 0.85  # fewer show no recovery, and only a larger fall
# Lost time that is worth a message: a share of the launch so far, within these limits.
LOST_SHARE, LEAST_LOST, MOST_LOST = 0.05, 10.0, 300.0
LONGEST_CALM, LONGEST_RELAPSE_CALM = 3600.0, 6 * 3600.0
# Checkpoint times closer than this, or this many times faster than what follows, are a copy's.
COPY_SECONDS, COPY_SPEEDUP = 0.25, 20.0

_ADVICE = (
    "Look for another job on the same GPUs or storage, a throttled GPU (nvidia-smi -q -d"
    " PERFORMANCE), a starved data loader or a slow node."
)

Speed = tuple[float, float]  # steps (or the logged rate) and work a second; 0 if not logged


class Usual(Struct):
    """The best median that an even sample of the launch has had, so no slide can drag it along."""

    sample: list[tuple[float, float, float]] = []  # a `Speed`, and its change from the lap before
    laps: int = 0
    latest: float = 0.0
    best: Speed = (0.0, 0.0)
    speed: float = 0.0
    token_speed: float = 0.0
    noise_floor: float = 1.0  # the share of `speed` that noise alone may fall to

    def add(self, lap: Speed) -> None:
        self.laps += 1
        entry = (*lap, abs(math.log(lap[0] / (self.latest or lap[0]))))
        self.latest = lap[0]
        if self.laps <= WINDOW:
            self.sample.append(entry)
        elif (slot := (self.laps * 2654435761 & 0xFFFFFFFF) * self.laps >> 32) < WINDOW:
            self.sample[slot] = entry  # reservoir sampling, with a hash for the dice
        else:
            return
        speed, token_speed, change = map(median, zip(*self.sample, strict=True))
        # A slide widens the deviation from the median, and saves widen the change between laps.
        deviation = median([abs(math.log(each[0] / speed)) for each in self.sample])
        self.noise_floor = math.exp(-NOISE_WIDTHS * min(deviation, change))
        # A median of few noisy laps can be high by luck, so it is kept less its likely error.
        sure = self.noise_floor ** (1 / math.sqrt(len(self.sample))) * (self.laps >= FEW_LAPS)
        self.best = max(self.best[0], sure * speed), max(self.best[1], sure * token_speed)
        self.speed, self.token_speed = max(speed, self.best[0]), max(token_speed, self.best[1])


class Slowdown(Struct):
    """Laps that may turn out to be an incident, and are kept out of the baseline meanwhile."""

    since_step: int
    votes: int = 0
    laps: list[Speed] = []
    lost: float = 0.0
    longest_loss: float = 0.0  # left out, since one lap may hold a pause


class Stopwatch(Struct):
    """Times one launch. Positions are (step, seconds, tokens): a lap's start, and the latest."""

    start: tuple[int, float, float]
    latest: tuple[int, float, float]
    paused: float = 0.0
    age: float = 0.0
    usual: Usual = field(default_factory=Usual)
    slowdown: Slowdown | None = None


class ThroughputDrop(Rule):
    coarse: bool = False  # each row is a checkpoint, and its seconds are the file's time
    launch: Stopwatch | None = None
    timed: bool = False  # from then on logged rates are ignored
    measured: bool = False
    is_open: bool = False
    slow_seconds: float = 0.0  # of the open incident
    calm_laps: int = 0
    calm_seconds: float = 0.0
    relapse_calm: float = 0.0

    def judge(self, rows: Sequence[Row], context: Context) -> Iterable[Verdict]:
        settings = RULE.of(context.rules)
        slow_below = SLOW_BELOW[settings.sensitivity] ** (2 if self.coarse else 1)
        verdicts = []
        points: dict[str, list[Point]] = {STEP_RATE: [], LOGGED_RATE: []}
        for index, launch, since_step, seconds, speed in self._laps(rows):
            metric = STEP_RATE if self.timed else LOGGED_RATE
            points[metric].append((rows[index].step, speed[0]))
            if settings.enabled and self._changes(launch, since_step, seconds, speed, slow_below):
                verdicts.append(Verdict(index, NAME, self._fault(launch, metric)))
        for metric in filter(points.get, points):
            context.curve("speed", metric).extend(points[metric])
        return verdicts

    def blind(self, context: Context) -> dict[str, str]:
        if self.measured or not RULE.of(context.rules).enabled:
            return {}
        cure = (
            "set include_num_input_tokens_seen=True in TrainingArguments (transformers 4.52 or"
            " later), or add WatcherCallback"
        )
        return {NAME: context.blindness("the run logs no time or speed", cure)}

    def _laps(self, rows: Sequence[Row]) -> Iterator[tuple[int, Stopwatch, int, float, Speed]]:
        for index, row in enumerate(rows):
            if row.seconds is None and row.rate is None and row.eval_seconds is None:
                continue
            launch, step, seconds = self.launch, row.step, row.seconds
            evaluating = row.eval_seconds if row.eval_seconds and row.eval_seconds > 0 else 0.0
            if seconds is not None and -1e12 < seconds < 1e12:
                now = (step, seconds, _tokens(row))
                if launch is None or not self.timed or self._is_break(launch.latest, now):
                    self.launch, self.timed = Stopwatch(now, now), True
                elif step == launch.latest[0]:  # an evaluation, or the same row again
                    launch.paused += seconds - launch.latest[1]
                    launch.latest = now
                else:
                    launch.paused += evaluating
                    launch.latest, self.measured = now, True
                    first_step, first_seconds, first_tokens = launch.start
                    took = seconds - first_seconds - launch.paused
                    whole = seconds % 1 == 0 == first_seconds % 1
                    if self.coarse or took >= (WHOLE_SECOND_LAP if whole else LAP_SECONDS):
                        launch.start, launch.paused = now, 0.0
                        if took > 0:
                            rate = min(step - first_step, 1e12) / took
                            speed = (rate, rate * _work(row, step - first_step, first_tokens))
                            yield index, launch, first_step, took, speed
                    elif took < 0:  # an evaluation that this clock did not count
                        launch.start, launch.paused = now, 0.0
            elif self.timed:
                if launch:
                    launch.paused += evaluating
            elif row.rate is not None and 1e-12 < row.rate < 1e12:
                if launch and 0 <= step - launch.latest[0] <= launch.usual.laps // RATE_LAPS:
                    continue
                now = (step, 0.0, _tokens(row))
                if launch is None or step < launch.latest[0]:
                    self.launch = Stopwatch(now, now)
                else:
                    first_step = launch.latest[0]
                    work = _work(row, step - first_step, launch.latest[2])
                    launch.latest, self.measured = now, True
                    # With no clock, lost time is reckoned as if a usual step took a second.
                    took = (step - first_step) * (launch.usual.speed or row.rate) / row.rate
                    yield index, launch, first_step, took, (row.rate, row.rate * work)

    def _is_break(self, before: tuple[int, float, float], now: tuple[int, float, float]) -> bool:
        if self.coarse and now[1] - before[1] < COPY_SECONDS and now[0] != before[0]:
            return True
        return now[0] < before[0] or now[1] < before[1] or 0 < now[2] < before[2]

    def _changes(
        self, launch: Stopwatch, since_step: int, seconds: float, speed: Speed, slow_below: float
    ) -> bool:
        """Takes one lap, and says whether that opened or resolved the incident."""
        usual = launch.usual
        if usual.laps < (2 if self.coarse else 4):
            launch.age += seconds
            usual.add(speed)
            return False
        share = speed[0] / usual.speed
        if speed[1] and usual.token_speed:  # slower steps that each do more are no loss
            share = max(share, speed[1] / usual.token_speed)
        if usual.laps < FEW_LAPS:
            slow_below *= FEW_LAPS_MARGIN
        if usual.noise_floor < slow_below:
            slow_below = usual.noise_floor
        if self.is_open:
            return self._resolves(launch, seconds, share, slow_below)
        if share >= slow_below and launch.slowdown is None:
            launch.age += seconds
            self.calm_seconds += seconds
            usual.add(speed)
            return False
        slowdown = launch.slowdown = launch.slowdown or Slowdown(since_step)
        slowdown.laps = [*slowdown.laps[1 - WINDOW :], speed]
        # The cap lets a few good laps end a suspicion of any length.
        slowdown.votes = min(slowdown.votes + (1 if share < slow_below else -2), 2 * SLOW_LAPS)
        lost = seconds * max(0.0, 1 - share)
        slowdown.lost += lost
        slowdown.longest_loss = max(slowdown.longest_loss, lost)
        if slowdown.votes <= 0:
            for lap in slowdown.laps:
                usual.add(lap)
            launch.slowdown = None
            return False
        return share < slow_below and self._opens(launch, slowdown)

    def _opens(self, launch: Stopwatch, slowdown: Slowdown) -> bool:
        worth = min(max(LOST_SHARE * launch.age, LEAST_LOST), MOST_LOST)
        if slowdown.votes < SLOW_LAPS or slowdown.lost - slowdown.longest_loss < worth:
            return False
        if self.coarse and launch.usual.speed > COPY_SPEEDUP * _recent_speed(slowdown):
            self.launch = Stopwatch(launch.latest, launch.latest)
            return False
        if self.slow_seconds:  # a speed that flaps must hold for longer before the next all-clear
            self.relapse_calm = min(3 * self.calm_seconds, LONGEST_RELAPSE_CALM)
        self.is_open, self.slow_seconds = True, slowdown.lost
        self.calm_laps, self.calm_seconds = 0, 0.0
        return True

    def _resolves(self, launch: Stopwatch, seconds: float, share: float, slow_below: float) -> bool:
        if share < slow_below:
            self.slow_seconds += seconds
            # Stray slow laps are saves and noise, so they set the count back without ending it.
            self.calm_laps = max(0, min(self.calm_laps, FEW_LAPS) - 3)
            self.calm_seconds *= bool(self.calm_laps)
        elif share >= math.sqrt(slow_below):
            self.calm_laps += 1
            self.calm_seconds += seconds
        needed = max(min(self.slow_seconds / 4, LONGEST_CALM), self.relapse_calm)
        if self.calm_laps < (SLOW_LAPS if self.coarse else FEW_LAPS) or self.calm_seconds < needed:
            return False
        self.is_open, launch.slowdown = False, None
        return True

    def _fault(self, launch: Stopwatch, metric: str) -> Fault | None:
        if launch.slowdown is None:
            return None
        speed, usual = _recent_speed(launch.slowdown), launch.usual.speed
        if not self.timed:
            figures = f"{number(speed)} as logged, against a usual {number(usual)}"
        elif usual < 1:
            figures = f"{_pace(speed)} a step against a usual {_pace(usual)}"
        else:
            figures = f"{number(speed)} steps/s against a usual {number(usual)}"
        source = ", going by checkpoint times" if self.coarse else ""
        return Fault(
            rule=NAME,
            severity=Severity.WARNING,
            message=f"Speed is down {1 - speed / usual:.0%} since step"
            f" {launch.slowdown.since_step}: {figures}{source}.",
            metric=metric,
            value=speed,
            normal=usual,
            onset_step=launch.slowdown.since_step,
            advice=_ADVICE,
        )


def _tokens(row: Row) -> float:
    return row.tokens if row.tokens and 0 < row.tokens < 1e24 else 0.0


def _work(row: Row, steps: int, tokens_before: float) -> float:
    """Return how much a step did, or 0. Prompts count as tokens, but answers take the time."""
    length = row.values.get(row.rl.length or "", 0.0) if row.rl else 0.0
    if row.work or length > 0:
        return min((row.work or 1.0) * (length if length > 0 else 1.0), 1e24)
    tokens = _tokens(row)
    return (tokens - tokens_before) / steps if tokens > tokens_before > 0 else 0.0


def _recent_speed(slowdown: Slowdown) -> float:
    return median(lap[0] for lap in slowdown.laps)


def _pace(speed: float) -> str:
    return f"{1 / speed:.1f}s" if speed > 1 / 60 else duration(1 / speed)


RULE = RuleSpec(
    name=NAME, about="A lasting slowdown", defaults=SensitivitySettings(), judge=ThroughputDrop
)
