"""Evaluation metrics that have fallen behind their own best. Together they are one incident."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import isfinite

from msgspec import Struct, field

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.model.text import number
from watcher.rules.base import Context, Rule
from watcher.settings import EvalSettings

CAUSE = "eval_regression"
MAX_METRICS = 48  # besides those named in the config

ERROR_TOLERANCE = 0.10  # of the best, where lower is better
SCORE_TOLERANCE = 0.05  # of the best, where higher is better
SCORE_POINTS = 0.02  # and at least this much of a score's scale, 0..1 or 0..100
WOBBLES = 1.2  # plus so many times the ground that it has lately lost and made up again
MAX_WOBBLE = 0.25  # so that one freak evaluation cannot excuse the next
WOBBLE_FADE = 0.95  # per evaluation
DISPUTED = 2.0  # times the tolerance, while another metric is at a new best
PATIENCE = ((6.0, 1), (2.0, 2), (1.0, 3))  # beyond so many tolerances: so many evaluations

_LOWER = "loss|wer|cer|per|ter|mer|der|eer|error|err|mse|rmse|mae|mape|perplexity|ppl|fid|bpb|bpc"
_HIGHER = (
    "acc|accuracy|accuracies|f1|f1score|fscore|precision|recall|auc|auroc|auprc|map|mrr|ndcg|iou"
    "|miou|dice|bleu|sacrebleu|chrf|rougel?|rougelsum|meteor|cider|bertscore|exact|em|pearsonr?"
    "|spearmanr?|matthews|mcc|correlation|kappa|r2|psnr|ssim|reward"
)
_NO_QUALITY = frozenset(("std", "threshold", "support", "number", "count", "weight", "scale"))
_WORD = re.compile(r"[a-z0-9]+")
_ADVICE = "Go back to the best checkpoint; then train for less, or lower the learning rate."
_NO_EVALS = (
    "no evaluation has been logged; pass an eval_dataset, and set eval_strategy='steps' "
    "and eval_steps in TrainingArguments"
)


@lru_cache(maxsize=1024)
def direction(name: str) -> str:
    """Whether "min" or "max" is best, or "off" if the name does not say."""
    # From the end, as the name of an eval set comes before that of the metric.
    words = _WORD.findall(name.lower())
    if not _NO_QUALITY.isdisjoint(words):
        return "off"
    for word in reversed(words):
        if re.fullmatch(_LOWER, word) and (word != "per" or word == words[-1]):
            return "min"
        if re.fullmatch(f"({_HIGHER})[0-9]*", word):
            return "max"
    return "off"


class Metric(Struct, array_like=True):
    best: float
    best_step: int
    last_step: int
    gap: float = 0.0  # how far behind the latest evaluation was, relative to the best
    wobble: float = 0.0  # the most that was lately made up in one evaluation, likewise
    behind: list[float] = []  # the latest evaluations, in tolerances
    regressed: bool = False


class EvalRegression(Rule):
    metrics: dict[str, Metric] = field(default_factory=dict)
    evaluated: bool = False
    is_open: bool = False

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        settings = context.rules.eval_regression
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
        settings = context.rules.eval_regression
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


def _take(
    metric: Metric, sign: int, value: float, step: int, disputed: bool, settings: EvalSettings
) -> None:
    metric.last_step = step
    scale = abs(metric.best) or 1.0
    gap = sign * (value - metric.best) / scale
    made_up = 0.0 if metric.regressed else min(metric.gap - max(gap, 0.0), MAX_WOBBLE)
    metric.gap, metric.wobble = max(gap, 0.0), max(metric.wobble * WOBBLE_FADE, made_up)
    tolerance = settings.tolerance or _tolerance(metric, sign, scale, disputed)
    metric.behind = [*metric.behind, gap / tolerance][-(settings.patience or PATIENCE[-1][1]) :]
    patience = ((1.0, settings.patience),) if settings.patience else PATIENCE
    if metric.regressed:
        metric.regressed = gap > tolerance / 2
    else:
        metric.regressed = any(
            len(metric.behind) >= count and min(metric.behind[-count:]) > times
            for times, count in patience
        )
    if gap < 0:
        metric.best, metric.best_step = value, step


def _tolerance(metric: Metric, sign: int, scale: float, disputed: bool) -> float:
    if sign > 0:
        least = ERROR_TOLERANCE
    else:
        least = max(SCORE_TOLERANCE, SCORE_POINTS * (100 if scale > 1 else 1) / scale)
    return max(least * (DISPUTED if disputed else 1), least + WOBBLES * metric.wobble)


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
