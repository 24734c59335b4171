"""Weighs the signs that a run is not learning."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf, isfinite
from typing import Annotated

from msgspec import field

from watcher.model.incident import Fault, Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Rule, RuleSpec
from watcher.rules.eval_names import direction
from watcher.rules.not_learning import faults
from watcher.rules.not_learning.eval_trend import LEAST_GAIN, WOBBLES, EvalTrend
from watcher.rules.not_learning.loss_trend import LossTrend
from watcher.rules.not_learning.standstill import TINY_LOSS, WIND_DOWN, Standstill, least_steps
from watcher.rules.settings import Fraction, RuleSettings, about
from watcher.rules.signs import Signs

MAX_METRICS = 16
LEAST_EVALS = 3

# Falls of the loss, as a share and in standard errors.
LEARNED = (0.10, 5.0)  # from here on, a level loss is a plateau
RECOVERED = (0.03, 4.0)
MOVING = (0.01, 2.0)  # enough to hold back an alert
RISEN = 1.5  # a loss this far above its start is for `loss_divergence`

# With nothing but a level loss to go by, it has to be well measured.
PLAIN_ROWS, RULED_OUT = 20, (0.03, 2.0)
CHANCE_ROWS = 4
# Steps to wait: at least the first, and at most the second, whatever the run's length.
TOKENS_WAIT = (30, 500.0)  # a language model leaves its chance level at once
CLASSES_WAIT = (150, 2000.0)  # a classifier can take a while
PLAIN_WAIT = (100, inf)
STILL_WAIT = (30, inf)  # an eval loss has no batch noise


class NotLearningSettings(RuleSettings, frozen=True, kw_only=True):
    after: Annotated[
        Fraction, about("The share of max_steps by which the loss or an eval must have improved")
    ] = 0.4


class NotLearning(Rule):
    signs: Signs = field(default_factory=Signs)
    standstill: Standstill = field(default_factory=Standstill)
    loss: LossTrend = field(default_factory=LossTrend)
    loss_since_eval: LossTrend | None = None  # kept while no score has moved
    evals: dict[str, EvalTrend] = field(default_factory=dict)
    first_step: int | None = None  # of the first loss
    learned: bool = False
    policy: bool = False  # the loss measures no progress
    rate: float = 0.0
    warming_up: bool = False

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        if not RULE.of(context.rules).enabled:
            return
        news, at_ease = self.signs.news, self._at_ease()
        for index, row in enumerate(rows):
            if (
                at_ease
                and row.learning_rate != 0
                and row.grad_norm != 0
                and row.evals is None
                and (self.learned or self.policy or self.loss.add_if_ordinary(row.loss))
            ):
                continue
            self._take_training(row, context)
            if row.evals and not self.policy:
                self._take_evals(row.step, row.evals, context)
            while news:
                yield Verdict(index, faults.NAME, news.pop(0))
            at_ease = self._at_ease()

    def _at_ease(self) -> bool:
        """Whether no sign shows, and none has begun."""
        standstill = self.standstill
        return not (
            self.signs.told
            or self.loss_since_eval
            or standstill.rate.rows
            or standstill.gradient.rows
            or (standstill.same_loss.rows > 1 and not self.learned)
        )

    def _take_training(self, row: Row, context: Context) -> None:
        loss = row.loss
        if not isfinite((loss or 0.0) + (row.grad_norm or 0.0)):
            return  # `non_finite` speaks for these
        if (row.rl and row.rl.reward) or (loss or 0.0) < -TINY_LOSS:
            self.policy = True
        self.standstill.take_zeros(row, context.max_steps, self.signs, learned=self.learned)
        if not loss or self.policy:
            return
        if self.loss_since_eval:
            self.loss_since_eval.add(loss)
        if row.learning_rate is not None:
            self.warming_up, self.rate = row.learning_rate > self.rate, row.learning_rate
        if self.learned:
            self.signs.take("same loss", None)
            return
        if self.first_step is None:
            self.first_step = row.step
        self.standstill.take_loss(row, loss, context.max_steps, self.signs)
        if self.loss.add(loss):
            self.learned = self.loss.rows >= CHANCE_ROWS and self.loss.has_fallen(*LEARNED)
            self._judge_loss(row.step, context)

    def _judge_loss(self, step: int, context: Context) -> None:
        if self.signs.shows("flat loss"):
            if self.learned or _has_recovered(self.evals.values()):
                self.learned = True
                self.signs.take("flat loss", None)
            elif self.loss.has_fallen(*RECOVERED) and not self.loss.guessed_classes():
                self.signs.take("flat loss", None, resolve_after=LEAST_EVALS)
                self.learned = not self.signs.shows("flat loss")
        elif not self.learned and self._loss_is_flat(step, context):
            evaluated = any(each.count > 1 for each in self.evals.values())
            fault = faults.flat_loss(self.loss, self.first_step or 0, step, evaluated=evaluated)
            still = self._still_eval_loss()
            if still and not (self.loss.guesses_tokens() or self.loss.guessed_classes()):
                fault = faults.still_eval(still, self.first_step or 0)
            self.signs.take("flat loss", fault)

    def _loss_is_flat(self, step: int, context: Context) -> bool:
        loss = self.loss
        if loss.rows < CHANCE_ROWS or not TINY_LOSS < loss.level < RISEN * min(loss.starts):
            return False
        evaluations = max((each.count for each in self.evals.values()), default=0)
        fall, gain, wobbles = MOVING[0], LEAST_GAIN, WOBBLES
        if loss.guesses_tokens():
            wait, fall, gain = TOKENS_WAIT, RECOVERED[0], MOVING[0]
        elif loss.guessed_classes() and evaluations >= LEAST_EVALS:
            wait, fall = CLASSES_WAIT, LEARNED[0]  # coming down to a guess is not learning
        elif loss.rows >= PLAIN_ROWS and self._still_eval_loss():
            wait, gain = STILL_WAIT, MOVING[0]
        elif loss.guessed_classes() and self._is_well_measured():
            wait = CLASSES_WAIT
        elif evaluations >= LEAST_EVALS or (not evaluations and self._is_well_measured()):
            wait, wobbles = PLAIN_WAIT, 0.5  # it may be a fine-tune, so any hint counts
        else:
            return False
        return (
            self._has_had_time(step, wait, context)
            and not loss.has_fallen(fall, MOVING[1])
            and not any(each.has_improved(gain, wobbles) for each in self.evals.values())
        )

    def _still_eval_loss(self) -> EvalTrend | None:
        losses = [each for each in self.evals.values() if each.is_loss]
        return losses[0] if losses and all(each.is_still() for each in losses) else None

    def _is_well_measured(self) -> bool:
        saw_start = (self.first_step or 0) <= PLAIN_WAIT[0]
        return saw_start and self.loss.rows >= PLAIN_ROWS and self.loss.is_within(*RULED_OUT)

    def _has_had_time(self, step: int, wait: tuple[float, float], context: Context) -> bool:
        least, most = wait
        share = RULE.of(context.rules).after
        if context.max_steps and step >= max(least, share * context.max_steps):
            return True
        # Who asks for more patience wants it in a long run too.
        return not self.warming_up and step >= most * share / RULE.defaults.after

    def _take_evals(self, step: int, evals: dict[str, float], context: Context) -> None:
        fresh = [self._follow(step, name, value) for name, value in evals.items()]
        if not any(fresh):
            return
        metrics = list(self.evals.values())
        scores = [each for each in metrics if not each.is_loss]
        self._judge_repeats(step, [each for each in metrics if each.is_loss], context)
        if scores and all(each.repeats == each.count for each in scores):
            self.loss_since_eval = self.loss_since_eval or LossTrend()
        else:
            self.loss_since_eval = None
        if fault := self._stuck_score(step, scores, context):
            self.signs.take("stuck score", fault)
        elif _has_recovered(scores):
            self.signs.take("stuck score", None)
        self._judge_loss(step, context)

    def _follow(self, step: int, name: str, value: float) -> bool:
        """Returns whether this is a new reading of a metric that grades the model."""
        goal, metric = direction(name), self.evals.get(name)
        if goal == "off" or not isfinite(value):
            return False
        if metric and metric.step < step:
            metric.add(step, value)
        elif not metric and len(self.evals) < MAX_METRICS:
            sign = 1 if goal == "max" else -1
            self.evals[name] = EvalTrend(name, sign, value, value, step, step, value)
        else:
            return False
        return True

    def _judge_repeats(self, step: int, losses: list[EvalTrend], context: Context) -> None:
        """All of them: one part of a loss may be constant by design."""
        if not losses:
            return
        metric = min(losses, key=lambda each: each.repeats)
        if metric.repeats == 1:
            self.signs.take("frozen eval", None)
        elif (
            metric.repeats >= LEAST_EVALS
            and metric.latest > TINY_LOSS
            and metric.is_frozen()
            and step - metric.since_step >= least_steps(context.max_steps)
            and not (context.max_steps and metric.since_step > (1 - WIND_DOWN) * context.max_steps)
        ):
            self.signs.take("frozen eval", faults.frozen_eval(metric, loss_falls=self.learned))

    def _stuck_score(self, step: int, scores: list[EvalTrend], context: Context) -> Fault | None:
        if not scores or any(each.has_improved() and not each.is_all_wrong() for each in scores):
            return None
        worst = min(scores, key=lambda each: each.sign * each.latest)
        # The loss of a speech model falls a long way before, and without, any word being right.
        if worst.is_all_wrong() and worst.count >= LEAST_EVALS:
            due = self._has_had_time(step, PLAIN_WAIT, context)
            return faults.all_wrong(worst) if due else None
        since = self.loss_since_eval
        # While the loss falls, a few repeats of a round score only show a small eval set.
        long_frozen = worst.count >= 2 * LEAST_EVALS and (worst.latest == 0 or worst.is_frozen())
        stuck = (
            since
            and worst.count >= (2 if worst.is_blind_guess() else LEAST_EVALS)
            and not all(each.is_good() for each in scores)
            and self._has_had_time(step, CLASSES_WAIT, context)
            and (long_frozen or not since.has_fallen(LEARNED[0], MOVING[1]))
            and not any(each.has_improved(MOVING[0]) for each in self.evals.values())
        )
        return faults.one_class(worst) if stuck else None


def _has_recovered(metrics: Iterable[EvalTrend]) -> bool:
    return any(
        each.has_improved(RECOVERED[0], 2 * WOBBLES) and not each.is_all_wrong() for each in metrics
    )


RULE = RuleSpec(
    name=faults.NAME,
    about="A run that learns nothing",
    defaults=NotLearningSettings(),
    judge=NotLearning,
    # The loss and the evals of a model that stands still only wobble.
    explains=("loss_spike", "loss_divergence", "eval_regression"),
    explained_by=("non_finite", "loss_divergence", "eval_regression"),
)
