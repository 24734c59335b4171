"""Knows what the losses and scores of a model that only guesses look like."""

import re
from math import exp, log

from watcher.rules.roles import EVAL_SCORE
from watcher.rules.series import Series, cautious, last_digit

# A language model that guesses scores the logarithm of its vocabulary: 8,000 to 400,000 tokens.
VOCABULARY_LOSS = (9.0, 13.0)
CLASS_COUNTS = (2, 3, 4, 5, 10)
NEAR = 0.03  # of a loss: it is at the level of a guess
STEADY = 0.05  # noise from row to row; guessing costs much the same on any batch
NO_SKILL = 0.1  # of the way from a guess to a perfect score
GOOD_SCORE = 0.95  # a model may well reach this by its first evaluation, and stay there
FLICKER = 0.005  # of a score: an example or two may get another answer
SUDDEN = 20  # a value that settles by itself moves by fewer of its last digits before it repeats

_ACCURACY = re.compile(r"(?<![a-z])(acc|accuracy|accuracies|top_?1)(?![a-z])", re.IGNORECASE)
_ROC_AREA = re.compile(r"auroc|roc.?auc|auc.?roc|(eval|val).auc$", re.IGNORECASE)
_CHANCE_CORRECTED = re.compile("matthews|mcc|kappa|qwk", re.IGNORECASE)
_ERROR_RATE = re.compile(r"(?<![a-z])[wc]er(?![a-z])", re.IGNORECASE)


def guesses_tokens(logs: Series) -> bool:
    low, high = VOCABULARY_LOSS
    return low < exp(logs.recent) < high and logs.noise < STEADY


def guessed_classes(logs: Series) -> int | None:
    """Return the number of classes for which the loss is, or began as, that of a guess."""
    levels = (logs.recent, logs.start, logs.marks[0][1])
    for count in CLASS_COUNTS:
        # With more classes, the start is too often near such a figure by coincidence.
        if any(abs(each - log(log(count))) < NEAR for each in levels[: 3 if count == 2 else 1]):
            return count if cautious(logs) < STEADY else None
    return None


class Evaluated(Series, kw_only=True):
    """An eval metric, with what its name and its digits say."""

    name: str
    first: float
    has_gained: bool = False  # clearly, at any time

    @property
    def share(self) -> float:
        """The latest value of a score, which may be in percent."""
        return self.latest / 100 if self.latest > 1 else self.latest

    @property
    def is_accuracy(self) -> bool:
        return bool(_ACCURACY.search(self.name))

    def is_good(self) -> bool:
        return (self.share if self.sign < 0 else 1 - self.share) >= GOOD_SCORE

    def is_coin_toss(self) -> bool:
        """Return whether it began near a half and still is, with no more than luck between."""
        whole = 100 if self.latest > 1 else 1
        near = all(abs(each / whole - 1 / 2) < NO_SKILL / 2 for each in (self.start, self.latest))
        near &= self.best / whole < 1 / 2 + NO_SKILL or not self.has_gained
        return near and (self.is_accuracy or bool(_ROC_AREA.search(self.name)))

    def is_constant(self) -> bool:
        """Return whether its usual value is about its best, as when one class is predicted."""
        flicker = FLICKER * abs(self.latest)
        usual = sum(self.gap(each) <= flicker for each in self.values)
        same = self.values.count(self.latest)
        is_exact = self.repeats() > 1 and same >= min(self.settled, EVAL_SCORE.stuck)
        is_usual = 2 * same > self.settled and 3 * usual > 2 * self.settled
        return is_exact and is_usual and self.gap(self.latest) <= flicker

    def is_blind_guess(self) -> bool:
        """A score that is corrected for chance is exactly 0 only for constant predictions."""
        return self.latest == 0 and bool(_CHANCE_CORRECTED.search(self.name))

    def is_frozen(self) -> bool:
        """Return whether repeats of this value are more than its rounding can explain."""
        digit, repeats = last_digit(self.latest), self.repeats()
        if repeats == self.settled:
            return not digit
        return abs(self.values[-repeats - 1] - self.latest) > SUDDEN * digit

    def is_all_wrong(self) -> bool:
        """Return whether this is a word or character error rate of 1, or of 100 percent."""
        whole = 100 if self.first > 50 else 1
        near = all(abs(each / whole - 1) <= 0.01 for each in self.values[-2:])
        return near and bool(_ERROR_RATE.search(self.name))

    def is_at_chance(self, loss: float) -> bool:
        """Return whether this accuracy is no more than a guess with that cross-entropy scores."""
        if self.is_accuracy and loss < (1 - 2 * NEAR) * log(2):
            return False
        chance = exp(-loss) if self.is_accuracy else 1 / 2  # or it is an area under the ROC curve
        whole = 100 if max(self.values) > 1 else 1
        skill, best = ((each / whole - chance) / (1 - chance) for each in (self.recent, self.best))
        return skill < NO_SKILL and best < 1 / 2  # halfway to perfect was no luck

    def one_answer_loss(self) -> float:
        """Return the least cross-entropy of a model that gets this accuracy with one answer."""
        return -sum(each * log(each) for each in (self.share, 1 - self.share) if each > 0)
