"""Weighs the signs that a run is not learning."""

from collections.abc import Iterator, Sequence
from math import exp, inf, isfinite, log, sqrt
from typing import Annotated

from msgspec import field

from watcher.model.incident import Fault, Verdict
from watcher.model.rows import Row
from watcher.rules.base import MAX_FOLLOWED, Context, Rule, RuleSpec
from watcher.rules.eval_names import direction, is_loss
from watcher.rules.not_learning import faults
from watcher.rules.not_learning.guessing import (
    NEAR,
    STEADY,
    Evaluated,
    guessed_classes,
    guesses_tokens,
)
from watcher.rules.not_learning.standstill import Standstill, least_steps, winds_down
from watcher.rules.profile import NEAR_ZERO, Profile
from watcher.rules.roles import BEYOND_CHANCE, EVAL_ERROR, EVAL_SCORE, LEARNED, LOSS
from watcher.rules.series import WINDOW, Margin, Series, widest_noise
from watcher.rules.settings import Fraction, RuleSettings, about
from watcher.rules.signs import Signs

UNTIL_NEEDED = 10**9  # rows
LEAST_ROWS, PLAIN_ROWS = 4, 20  # to judge a loss that is at chance, and one that is only level
STILL = 0.002  # of an eval loss: any training moves it by more
INITIAL_WEIGHT = 0.02  # the usual standard deviation of a new transformer's weights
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
    profile: Profile = field(default_factory=Profile)
    standstill: Standstill = field(default_factory=Standstill)
    logs: Series = field(default_factory=Series)  # of the loss
    evals: dict[str, Evaluated] = field(default_factory=dict)
    rest: int = 0  # rows that may be skipped
    learned: bool = False  # going by the training loss

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        if not RULE.of(context.rules).enabled:
            return
        news, due = self.signs.news, self.rest
        for index, row in enumerate(rows):
            if index < due and row.learning_rate != 0 and row.grad_norm != 0 and row.evals is None:
                continue
            self._take_training(row, context)
            if row.evals and not self._goes_by_reward():
                self._take_evals(row.step, row.evals, context)
            while news:
                yield Verdict(index, faults.NAME, news.pop(0))
            due = index + 1 + self._rows_to_skip()
        self.rest = max(0, due - len(rows))

    def _goes_by_reward(self) -> bool:
        return self.profile.policy or self.profile.rewarded

    def _rows_to_skip(self) -> int:
        """A sample of a long run shows its trend. Zeros and evaluations are never skipped."""
        standstill = self.standstill
        if self.signs.told or standstill.rate.rows or standstill.gradient.rows:
            return 0
        if self._goes_by_reward() or (self.learned and not self._scores_in_doubt()):
            return UNTIL_NEEDED
        repeats = standstill.again.rows or standstill.same_loss.rows > 1
        return 0 if repeats and not self.learned else min(self.logs.stride() // 3, WINDOW // 2)

    def _take_training(self, row: Row, context: Context) -> None:
        loss, logs, signs = row.loss, self.logs, self.signs
        if not isfinite((loss or 0.0) + (row.grad_norm or 0.0)):
            return  # `non_finite` speaks for these
        self.standstill.take_zeros(row, context.max_steps, signs, learned=self.learned)
        if loss is None:
            return
        self.profile.take_loss(row, loss)
        if loss <= 0 or self._goes_by_reward():
            return
        self.profile.take_rate(row.learning_rate)
        logs.append(row.step, log(loss))
        if not self.learned:
            self.standstill.take_loss(row, loss, context.max_steps, signs)
            self.standstill.take_repeat(row.step, loss, logs, context.max_steps, signs)
        if len(logs.values) - logs.settled >= logs.stride():
            logs.settle()
            self._judge_loss(row.step, context)

    def _judge_loss(self, step: int, context: Context) -> None:
        logs, signs = self.logs, self.signs
        if self.learned or logs.count < LEAST_ROWS:
            return
        self.learned = logs.count >= 2 * LEAST_ROWS and _has_learned(logs)
        if signs.shows("flat loss") and not self.learned:
            has_fallen = logs.has_improved(Margin(NEAR, LEARNED.sigmas))
            self.learned = any(each.has_gained for each in self._telling_evals()) or (
                has_fallen and logs.has_improved(BEYOND_CHANCE) and not self._is_at_a_guess()
            )
        if self.learned:
            for sign in ("flat loss", "same loss", "same epoch"):
                signs.take(sign, None)
        elif not signs.shows("flat loss") and (fault := self._flat_loss(step, context)):
            signs.take("flat loss", fault)

    def _is_at_a_guess(self) -> bool:
        classes = guessed_classes(self.logs)
        return bool(classes and abs(self.logs.recent - log(log(classes))) < BEYOND_CHANCE.least)

    def _telling_evals(self) -> list[Evaluated]:
        """Leave out a loss that has only come down to a guess, which is no gain."""
        classes = guessed_classes(self.logs) if self._is_at_a_guess() else None
        guess = (1 - BEYOND_CHANCE.least) * log(classes or inf)
        return [e for e in self.evals.values() if not (is_loss(e.name) and e.best > guess)]

    def _flat_loss(self, step: int, context: Context) -> Fault | None:
        """Say so if neither the loss nor any eval has gained what this kind of run should."""
        logs, evals = self.logs, list(self.evals.values())
        rise = logs.recent - min(logs.start, logs.marks[0][1])
        if logs.recent < log(NEAR_ZERO) or rise > LOSS.worsening.least:
            return None  # it has converged, or is for `loss_divergence`
        evaluations = max((each.count for each in evals), default=0)
        is_evaluated = evaluations >= EVAL_ERROR.stuck
        still = self._still_eval_loss()
        fall, gain = LOSS.progress, EVAL_ERROR.progress  # in a fine-tune, any hint counts
        if guesses_tokens(logs):
            wait, fall, gain, still = TOKENS_WAIT, BEYOND_CHANCE, BEYOND_CHANCE, None
        elif self._is_at_a_guess() and (is_evaluated or self._is_well_measured(step)):
            wait, still = CLASSES_WAIT, None
            # Many a fine-tune is near ln 3 by coincidence, and a preference loss falls slowly.
            if guessed_classes(logs) == 2 and self._saw_start(step) and not self.profile.preference:
                fall, gain = LEARNED if is_evaluated else BEYOND_CHANCE, BEYOND_CHANCE
            elif is_evaluated:
                fall = LEARNED
        elif logs.count >= PLAIN_ROWS and still:
            wait, gain = STILL_WAIT, LOSS.progress
        elif not (self._saw_start(step) and self._has_had_time(step, PLAIN_WAIT, context)):
            return None
        elif is_evaluated or (not evaluations and self._is_well_measured(step)):
            wait = PLAIN_WAIT
        else:
            return None
        if not self._has_had_time(step, wait, context):
            return None
        # Before its share of the run is up, a loss must show that it is not just taking off.
        points, hint = max(logs.count, evaluations), Margin(STILL, LEARNED.sigmas)
        takes_off = points < 3 * LEAST_ROWS or logs.is_improving(hint)
        if points < 2 * PLAIN_ROWS:
            takes_off |= logs.has_improved(Margin(LOSS.progress.least, LOSS.progress.sigmas / 2))
        if not self._has_had_time(step, wait, context, takes_off=takes_off):
            return None
        telling = self._telling_evals() if gain is BEYOND_CHANCE else evals
        if logs.has_improved(fall) or any(
            each.has_gained or _gains(each, gain) for each in telling
        ):
            return None
        since = self.profile.first_step
        if still:
            return faults.still_eval(still, since)
        return faults.flat_loss(logs, since, step, evaluated=evaluations > 1)

    def _saw_start(self, step: int) -> bool:
        """Return whether the log can show the first fall, without which a plateau says nothing."""
        return not self.profile.starts_late or self.profile.first_step <= step / PLAIN_ROWS

    def _still_eval_loss(self) -> Evaluated | None:
        losses = [each for each in self.evals.values() if is_loss(each.name)]
        still = [each for each in losses if each.repeats(STILL * each.first) == each.count > 1]
        has_start = bool(self.logs.steps) and self._saw_start(self.logs.steps[-1])
        return losses[0] if losses and len(still) == len(losses) and has_start else None

    def _is_well_measured(self, step: int) -> bool:
        """Return whether the rows are enough to rule out a change of a few percent."""
        logs = self.logs
        if logs.count < PLAIN_ROWS or not self._saw_start(step):
            return False
        error = LOSS.progress.sigmas * logs.noise * sqrt(6 / logs.count)
        most = BEYOND_CHANCE.least if guessed_classes(logs) == 2 else NEAR
        return logs.noise < STEADY and abs(logs.recent - logs.start) + error < most

    def _has_had_time(
        self, step: int, wait: tuple[float, float], context: Context, *, takes_off: bool = False
    ) -> bool:
        least, most = wait
        share = RULE.of(context.rules).after
        if step >= max(least, share * self.profile.length(step, context.max_steps)):
            return True
        most *= share / RULE.defaults.after  # who asks for patience wants it in a long run too
        if step >= most / 2 and self._is_no_better_than_untrained(step):
            return True
        return step >= most and not (self.profile.warming_up or takes_off)

    def _is_no_better_than_untrained(self, step: int) -> bool:
        """Return whether a language model has gained nothing, though its weights had time to move.

        Adam moves a weight by about the rate at each step, so a slow warm-up is waited for.
        """
        logs, profile = self.logs, self.profile
        is_known = logs.count >= PLAIN_ROWS and not profile.starts_late
        has_moved = profile.rate * step >= INITIAL_WEIGHT
        return is_known and has_moved and guesses_tokens(logs) and logs.recent >= logs.marks[0][1]

    def _take_evals(self, step: int, evals: dict[str, float], context: Context) -> None:
        fresh = [self._follow(step, name, value) for name, value in evals.items()]
        if not any(fresh):
            return
        self._judge_repeats(step, context)
        if not self._scores_in_doubt():
            self.signs.take("stuck score", None)
        elif not self.signs.shows("stuck score") and (fault := self._stuck_score(step, context)):
            self.signs.take("stuck score", fault)
        self._judge_loss(step, context)

    def _follow(self, step: int, name: str, value: float) -> bool:
        """Return whether this is a new reading of a metric that grades the model."""
        goal, metric = direction(name), self.evals.get(name)
        if goal == "off" or not isfinite(value) or (metric and step <= metric.steps[-1]):
            return False
        if not metric:
            if len(self.evals) == MAX_FOLLOWED:
                return False
            sign = 1 if goal == "min" else -1
            metric = self.evals[name] = Evaluated(name=name, first=value, sign=sign)
        metric.add(step, value)
        if not metric.has_gained and metric.count >= EVAL_SCORE.stuck:
            metric.has_gained = _gains(metric, BEYOND_CHANCE) and not metric.is_all_wrong()
        return True

    def _judge_repeats(self, step: int, context: Context) -> None:
        """Find eval losses that all repeat; one part of a loss may be constant by design."""
        losses = [each for each in self.evals.values() if is_loss(each.name)]
        if not losses:
            return
        metric = min(losses, key=Evaluated.repeats)
        repeats = metric.repeats()
        since = metric.steps[-repeats]
        # Rounding explains a few repeats on a plateau, but not a value that never differed.
        never_moved = repeats == metric.count >= EVAL_ERROR.stuck * (1 + self.learned)
        if repeats == 1:
            self.signs.take("frozen eval", None)
        elif (
            repeats >= EVAL_ERROR.stuck
            and metric.latest > NEAR_ZERO
            and (metric.is_frozen() or (never_moved and self._saw_start(step)))
            and step - since >= least_steps(context.max_steps)
            and not winds_down(since, context.max_steps)
        ):
            self.signs.take("frozen eval", faults.frozen_eval(metric, loss_falls=self.learned))

    def _scores_in_doubt(self) -> bool:
        """Return whether there are scores, and none has shown any learning yet."""
        scores = [each for each in self.evals.values() if not is_loss(each.name)]
        if any(each.is_coin_toss() for each in scores):
            return True  # F1 and recall leap about as the one answer changes
        is_good = all(each.is_good() for each in scores)
        return not (is_good or any(each.has_gained for each in scores))

    def _stuck_score(self, step: int, context: Context) -> Fault | None:
        """Say so if the scores are those of a guess, whatever the training loss does."""
        scores = [each for each in self.evals.values() if not is_loss(each.name)]
        losses = [each for each in self.evals.values() if is_loss(each.name)]
        worst = max(scores, key=lambda each: each.sign * each.latest)
        if worst.count < (2 if worst.is_blind_guess() else EVAL_SCORE.stuck):
            return None
        since = self.profile.first_step
        # The loss of a speech model falls a long way before, and without, any word being right.
        if worst.is_all_wrong():
            due = self._has_had_time(step, PLAIN_WAIT, context)
            return faults.all_wrong(worst, since) if due else None
        if not self._has_had_time(step, CLASSES_WAIT, context):
            return None
        accuracy = next((each for each in scores if each.is_accuracy), None)
        if all(each.is_constant() for each in scores) and self._gives_one_answer(worst, accuracy):
            return faults.one_class(worst)
        accuracy = accuracy or next((each for each in scores if each.is_coin_toss()), None)
        if not accuracy:
            return None
        # The first training row may be a mean over steps in which the model memorised.
        untrained = max(self.profile.untrained, log(2) * accuracy.is_coin_toss())
        if not accuracy.is_at_chance(min([each.best for each in losses] or [untrained])):
            return None
        # An exact match can stay near zero while the loss shows learning.
        is_learning = any(each.has_gained for each in losses) and not accuracy.is_coin_toss()
        if is_learning or (self.profile.preference and self.learned):
            return None
        return faults.at_chance(accuracy, since)

    def _gives_one_answer(self, worst: Evaluated, accuracy: Evaluated | None) -> bool:
        """Tell that from a small eval set, on which a model that learns keeps one score."""
        losses = [each for each in self.evals.values() if is_loss(each.name)]
        if worst.is_blind_guess():
            return True
        if accuracy and accuracy.latest:
            least = (1 - LEARNED.least) * accuracy.one_answer_loss()
            if any(each.best < least for each in losses):
                return False
            if self.logs.count and exp(self.logs.recent) > least:
                return True
        elif any(_gains(each, LOSS.progress) for each in losses):
            return False
        elif not self.logs.has_improved(Margin(LEARNED.least, LOSS.progress.sigmas)):
            return self._saw_start(worst.steps[-1])
        return worst.count >= 2 * EVAL_SCORE.stuck and (worst.latest == 0 or worst.is_frozen())


def _has_learned(logs: Series) -> bool:
    """Return whether the loss has clearly fallen. A few rows can hide their noise by luck."""
    luck = LOSS.step.sigmas * widest_noise(logs.values)[0] if logs.count < WINDOW else 0.0
    return logs.has_improved(Margin(max(LEARNED.least, luck), LEARNED.sigmas))


def _gains(metric: Evaluated, margin: Margin) -> bool:
    """A score's gain is a share of its whole scale, as a few points above zero are still none."""
    scale = abs(metric.first)
    if metric.is_accuracy and margin is BEYOND_CHANCE:
        scale = (100 if metric.first > 1 else 1) / 2
    return metric.has_improved(margin, scale)


RULE = RuleSpec(
    name=faults.NAME,
    about="A run that learns nothing",
    defaults=NotLearningSettings(),
    judge=NotLearning,
    # The loss and the evals of a model that stands still only wobble.
    explains=("loss_spike", "loss_divergence", "eval_regression"),
    explained_by=("non_finite", "loss_divergence", "eval_regression"),
)
