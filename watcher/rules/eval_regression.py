"""Finds evaluation metrics that have fallen behind their own best, as one incident."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Annotated, Literal

from msgspec import field

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.model.text import number
from watcher.rules.base import MAX_FOLLOWED, Context, Harm, Rule, RuleSpec
from watcher.rules.eval_metric import GAIN, LAST_PATTERNS, PATTERNS, RARE_PATTERNS, Metric
from watcher.rules.eval_names import direction, is_loss, is_one_sided, may_be_quality
from watcher.rules.profile import NEAR_ZERO, Profile
from watcher.rules.settings import Count, Fraction, RuleSettings, about

NAME = "eval_regression"
MAX_UNJUDGED = 4  # names to list

FEW_EVALS = 6  # in the whole run, or fewer: there is no time to wait for several bad ones
LEAST_SHARE = 0.25  # of a row's scores that must be behind: one class among many is noise

_ADVICE = (
    "If the training loss still falls, this is overfitting: use the best checkpoint. "
    "If it rose too, the learning rate is probably too high."
)
_ADD_EVALS = (
    "pass an eval_dataset, and set eval_strategy='steps' and eval_steps in TrainingArguments"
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


class EvalRegression(Rule):
    metrics: dict[str, Metric] = field(default_factory=dict)
    unjudged: list[str] = field(default_factory=list)  # may be quality, but in which direction?
    evaluated: bool = False
    is_open: bool = False
    profile: Profile = field(default_factory=Profile)
    rate: float | None = None  # the learning rate in the latest row
    eval_step: int = 0  # of the latest evaluation
    eval_steps: int = 0  # between that and the one before

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        settings = RULE.of(context.rules)
        if not settings.enabled:
            return
        profile = self.profile
        for index, row in enumerate(rows):
            if not profile.first_gap and row.loss is not None:
                profile.take_loss(row, row.loss)
            if not row.evals:
                continue
            before = rows[index - 1].learning_rate if index else self.rate
            profile.take_rate(row.learning_rate or before)
            regressed = self._evaluate(row, settings, context.max_steps)
            if regressed and not self.is_open:
                self.is_open = True
                worst = max(regressed, key=_importance)
                yield Verdict(index, NAME, _fault(worst, len(regressed) - 1))
            elif self.is_open and not any(each.regressed for each in self.metrics.values()):
                self.is_open = False
                yield Verdict(index, NAME, None)
        if rows:
            self.rate = rows[-1].learning_rate

    def blind(self, context: Context) -> dict[str, str]:
        settings = RULE.of(context.rules)
        if not settings.enabled:
            return {}
        if not self.evaluated:
            return {NAME: context.blindness("no evaluation has been logged", _ADD_EVALS)}
        named = [name for name, goal in settings.metrics.items() if goal != "off"]
        if missing := [name for name in named if name not in self.metrics]:
            return {
                NAME: f"{', '.join(missing)} has not been logged; "
                "check the name in rules.eval_regression.metrics, and compute_metrics"
            }
        if self.unjudged:
            return {
                NAME: f"no direction is known for {', '.join(self.unjudged)}; set max, min or off "
                f"in rules.eval_regression.metrics, such as {{{self.unjudged[0]}: max}}"
            }
        if not self.metrics:
            return {
                NAME: "no finite eval metric has a known direction; "
                "set rules.eval_regression.metrics, such as {eval_score: max}"
            }
        return {}

    def _evaluate(self, row: Row, settings: EvalSettings, max_steps: int | None) -> list[Metric]:
        """Takes one row, and gives those of its metrics that have regressed."""
        self.evaluated = True
        if row.step > self.eval_step:
            self.eval_step, self.eval_steps = row.step, row.step - self.eval_step
        metrics = self._update_metrics(row, settings)
        patterns: tuple[tuple[float, ...], ...] = PATTERNS
        evaluations = self.profile.length(row.step, max_steps) / max(self.eval_steps, 1)
        if settings.patience:
            patterns = ((1.0,) * settings.patience,)
        elif evaluations <= FEW_EVALS:
            patterns = LAST_PATTERNS
        elif evaluations <= 3 * FEW_EVALS:
            patterns = RARE_PATTERNS
        for each in metrics:
            if not each.regressed and each.fits(patterns):
                as_told = settings.tolerance or settings.patience or each.name in settings.metrics
                each.regressed = bool(as_told) or not _is_outvoted(each, metrics)
        return [each for each in metrics if each.regressed]

    def _update_metrics(self, row: Row, settings: EvalSettings) -> list[Metric]:
        """Gives each metric with news in this row."""
        updated = []
        judged = self._judged(row.evals or {}, settings)
        # A term that joins the loss lifts it, so the losses begin afresh.
        joined = len(self.metrics) < MAX_FOLLOWED and any(
            is_loss(name) and name not in self.metrics for name, _, _ in judged
        )
        for name, value, goal in judged:
            metric = self.metrics.get(name)
            if metric and joined and is_loss(name) and not metric.regressed:
                del self.metrics[name]
                metric = None
            if metric is None:
                if len(self.metrics) < MAX_FOLLOWED or name in settings.metrics:
                    self.metrics[name] = self._new_metric(name, value, goal, row.step)
            # A second look at one step, such as evaluate() after train(), may be of other weights.
            elif row.step != metric.steps[-1]:
                if is_loss(name) and self.profile.starts_late:
                    metric.least_scale = NEAR_ZERO  # its first value was no untrained model's
                metric.take(row.step, value, settings.tolerance, settings.patience or 0)
                updated.append(metric)
        return updated

    def _judged(
        self, evals: dict[str, float], settings: EvalSettings
    ) -> list[tuple[str, float, str]]:
        """Each metric that says something of quality, with its value and its good direction."""
        named, judged = settings.metrics, []
        for name, value in evals.items():
            goal = named.get(name) or direction(name)
            if goal == "off" and name not in named:
                self._note_unjudged(name)
            # A policy's eval loss follows the KL, and measures no quality.
            meaningless = self.profile.policy and is_loss(name) and name not in named
            if goal != "off" and isfinite(value) and not meaningless:
                judged.append((name, value, goal))
        return [each for each in judged if each[0] in named or not is_one_sided(each[0])] or judged

    def _new_metric(self, name: str, value: float, goal: str, step: int) -> Metric:
        start, sign = abs(value), 1 if goal == "min" else -1
        if is_loss(name):
            start = max(start, self.profile.untrained)
        least_scale = min(NEAR_ZERO, start / 10) if sign > 0 else 0.0
        metric = Metric(name=name, sign=sign, least_scale=least_scale, gained_to=value)
        metric.add(step, value)
        return metric

    def _note_unjudged(self, name: str) -> None:
        known = self.unjudged
        if len(known) < MAX_UNJUDGED and name not in known and may_be_quality(name):
            known.append(name)


def _is_outvoted(metric: Metric, metrics: list[Metric]) -> bool:
    """Whether the rest of the evaluation speaks against this one metric."""
    loss = is_loss(metric.name)
    alike = [each for each in metrics if is_loss(each.name) == loss]
    if not loss and sum(each.behind[-1] > 1 for each in alike) < LEAST_SHARE * len(alike):
        return True
    others = [each for each in metrics if is_loss(each.name) != loss]
    # Answers among near ties flip freely, so a score can swing while the losses hold their best.
    holds = [each.gap(each.latest) <= GAIN * abs(each.best) for each in others]
    if not loss and holds and all(holds) and metric.is_within_a_swing():
        return True
    improving = sum(each.improves and each.best_step > metric.best_step for each in others)
    return 2 * improving >= len(others) > 0 and not metric.falls_beyond_dispute()


def _importance(metric: Metric) -> tuple[bool, float]:
    return metric.name == "eval_loss", metric.behind[-1]


def _fault(metric: Metric, others: int) -> Fault:
    name, value = metric.name, metric.latest
    company = f", and {others} more got worse too" if others else ""
    return Fault(
        rule=NAME,
        severity=Severity.WARNING,
        message=(
            f"{name} has worsened to {number(value)} from its best of {number(metric.best)} "
            f"at step {metric.best_step:,}{company}."
        ),
        metric=name,
        value=value,
        normal=metric.best,
        good_step=metric.best_step,
        onset_step=metric.onset_step,
        advice=_ADVICE,
    )


RULE = RuleSpec(
    name=NAME,
    about="Eval metrics worse than their best",
    defaults=EvalSettings(),
    judge=EvalRegression,
    harm=Harm.WORSE,
)
