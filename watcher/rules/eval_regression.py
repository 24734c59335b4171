"""Evaluation metrics that have fallen behind their own best. Together they are one incident."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Annotated, Literal

from msgspec import Struct, field

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.model.text import number
from watcher.rules.base import Context, Harm, Rule, RuleSpec
from watcher.rules.eval_names import direction, may_be_quality
from watcher.rules.settings import (
    Count,
    Fraction,
    RuleSettings,
    about,
)

CAUSE = "eval_regression"
MAX_METRICS = 48  # besides those named in the config
MAX_UNJUDGED = 4  # names to list

ERROR_TOLERANCE = 0.10  # of the best, where lower is better
SCORE_TOLERANCE = 0.05  # of the best, where higher is better
SCORE_POINTS = 0.02  # and at least this much of a score's scale, 0..1 or 0..100
WOBBLES = 1.2  # plus so many times the ground that it has lately lost and made up again
MAX_WOBBLE = 0.25  # so that one freak evaluation cannot excuse the next
WOBBLE_FADE = 0.95  # per evaluation
# Or so many times the mean of that ground, about four sigmas: a plateau's best is a lucky one.
SPREADS, MAX_NOISE = 7.0, 0.5
FEW_EVALS, RECENT_EVALS = 6, 24  # that mean is over at least, and about at most, so many
RELAPSE, MAX_RECOVERIES = 0.5, 4  # each recovery widens the tolerance by this share
DISPUTED = 2.0  # times the tolerance, while another metric is at a new best
PATIENCE = ((6.0, 1), (2.0, 2), (1.0, 3))  # beyond so many tolerances: so many evaluations

_ADVICE = "Go back to the best checkpoint; then train for less, or lower the learning rate."
_NO_EVALS = (
    "no evaluation has been logged; pass an eval_dataset, and set eval_strategy='steps' "
    "and eval_steps in TrainingArguments"
)


class EvalSettings(RuleSettings, frozen=True, kw_only=True):
    tolerance: Annotated[
        Fraction | None, about("How far from its best a metric may be; by default, from its noise")
    ] = None
    patience: Annotated[
        Count | None, about("Bad evaluations in a row; by default, fewer for a larger regression")
    ] = None
    metrics: Annotated[
        dict[str, Literal["min", "max", "off"]], about("The good direction, where a name hides it")
    ] = field(default_factory=dict)


class Metric(Struct, array_like=True):
    best: float
    best_step: int
    last_step: int
    gap: float = 0.0  # how far behind the latest evaluation was, relative to the best
    wobble: float = 0.0  # the most that was lately made up in one evaluation, likewise
    behind: list[float] = []  # the latest evaluations, in tolerances
    regressed: bool = False
    spread: float = 0.0  # the mean of what is made up: about half a sigma, and nothing in a trend
    evals: int = 0  # that the mean is over
    recoveries: int = 0


class EvalRegression(Rule):
    metrics: dict[str, Metric] = field(default_factory=dict)
    unjudged: list[str] = field(default_factory=list)  # may be quality, but in which direction?
    evaluated: bool = False
    is_open: bool = False

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        settings = RULE.of(context.rules)
        if not settings.enabled:
            return
        for index, row in [(index, row) for index, row in enumerate(rows) if row.evals]:
            self.evaluated = True
            readings = self._readings(row, settings)
            disputed = any(sign * (value - each.best) < 0 for _, each, sign, value in readings)
            for _, metric, sign, value in readings:
                _take(metric, sign, value, row.step, disputed, settings)
            regressed = [reading for reading in readings if reading[1].regressed]
            if regressed and not self.is_open:
                self.is_open = True
                name, metric, _, value = max(regressed, key=_importance)
                yield Verdict(index, CAUSE, _fault(name, metric, value, len(regressed) - 1))
            elif self.is_open and not any(each.regressed for each in self.metrics.values()):
                self.is_open = False
                yield Verdict(index, CAUSE, None)

    def blind(self, context: Context) -> dict[str, str]:
        settings = RULE.of(context.rules)
        if not settings.enabled:
            return {}
        if not self.evaluated:
            return {CAUSE: _NO_EVALS}
        named = [name for name, goal in settings.metrics.items() if goal != "off"]
        if missing := [name for name in named if name not in self.metrics]:
            return {
                CAUSE: f"{', '.join(missing)} has not been logged; "
                "check the name in rules.eval_regression.metrics, and compute_metrics"
            }
        if self.unjudged:
            return {
                CAUSE: f"no direction is known for {', '.join(self.unjudged)}; set max, min or off "
                f"in rules.eval_regression.metrics, such as {{{self.unjudged[0]}: max}}"
            }
        if not self.metrics:
            return {
                CAUSE: "no finite eval metric has a known direction; "
                "set rules.eval_regression.metrics, such as {eval_score: max}"
            }
        return {}

    def _readings(self, row: Row, settings: EvalSettings) -> list[tuple[str, Metric, int, float]]:
        """Each metric with news in this row. The sign makes a positive difference a worse one."""
        readings = []
        for name, value in (row.evals or {}).items():
            goal = settings.metrics.get(name) or direction(name)
            if goal == "off" and name not in settings.metrics:
                self._note_unjudged(name)
            if goal == "off" or not isfinite(value):
                continue
            metric = self.metrics.get(name)
            if metric is None:
                if len(self.metrics) < MAX_METRICS or name in settings.metrics:
                    self.metrics[name] = Metric(value, row.step, row.step)
            # A second look at one step, such as evaluate() after train(), may be of other weights.
            elif row.step != metric.last_step:
                readings.append((name, metric, 1 if goal == "min" else -1, value))
        return readings

    def _note_unjudged(self, name: str) -> None:
        known = self.unjudged
        if len(known) < MAX_UNJUDGED and name not in known and may_be_quality(name):
            known.append(name)


def _take(
    metric: Metric, sign: int, value: float, step: int, disputed: bool, settings: EvalSettings
) -> None:
    metric.last_step = step
    scale = abs(metric.best) or 1.0
    gap = sign * (value - metric.best) / scale
    _note_noise(metric, max(gap, 0.0))
    tolerance = settings.tolerance or _tolerance(metric, sign, scale, disputed)
    metric.behind = [*metric.behind, gap / tolerance][-(settings.patience or PATIENCE[-1][1]) :]
    patience = ((1.0, settings.patience),) if settings.patience else PATIENCE
    if metric.regressed:
        metric.regressed = gap > tolerance / 2
        metric.recoveries += not metric.regressed
    else:
        metric.regressed = any(
            len(metric.behind) >= count and min(metric.behind[-count:]) > times
            for times, count in patience
        )
    if gap < 0:
        metric.best, metric.best_step = value, step


def _note_noise(metric: Metric, gap: float) -> None:
    made_up = max(0.0, min(metric.gap - gap, MAX_WOBBLE))
    metric.wobble = max(metric.wobble * WOBBLE_FADE, 0.0 if metric.regressed else made_up)
    if metric.gap:
        metric.evals = min(metric.evals + 1, RECENT_EVALS)
        metric.spread += (made_up - metric.spread) / max(metric.evals, FEW_EVALS)
    else:  # there was nothing to make up, as in a steady descent
        metric.spread *= WOBBLE_FADE
    metric.gap = gap


def _tolerance(metric: Metric, sign: int, scale: float, disputed: bool) -> float:
    if sign > 0:
        least = ERROR_TOLERANCE
    else:
        least = max(SCORE_TOLERANCE, SCORE_POINTS * (100 if scale > 1 else 1) / scale)
    # A regression is often noisy itself, which must not pass for its recovery.
    spread = 0.0 if metric.regressed else min(SPREADS * metric.spread, MAX_NOISE)
    noise = max(WOBBLES * metric.wobble, spread)
    widened = least * (1 + RELAPSE * min(metric.recoveries, MAX_RECOVERIES))
    return max(least * (DISPUTED if disputed else 1), widened + noise)


def _importance(reading: tuple[str, Metric, int, float]) -> tuple[bool, float]:
    name, metric, _, _ = reading
    return name == "eval_loss", metric.behind[-1]


def _fault(name: str, metric: Metric, value: float, others: int) -> Fault:
    company = f", and {others} more got worse too" if others else ""
    return Fault(
        rule=CAUSE,
        severity=Severity.WARNING,
        message=(
            f"{name} has worsened to {number(value)} from its best of {number(metric.best)} "
            f"at step {metric.best_step:,}{company}."
        ),
        metric=name,
        value=value,
        normal=metric.best,
        good_step=metric.best_step,
        advice=_ADVICE,
    )


RULE = RuleSpec(
    name="eval_regression",
    about="Eval metrics worse than their best",
    defaults=EvalSettings(),
    judge=EvalRegression,
    harm=Harm.WORSE,
)
