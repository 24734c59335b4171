"""Whether an eval metric has improved on its first value, or moves at all."""

import re
from math import frexp

from msgspec import Struct

LEAST_GAIN = 0.001  # of the first value
STILL = 0.002  # likewise
WOBBLES = 3.0  # a gain is this many mean setbacks, about two sigmas
GOOD_SCORE = 0.95  # a model may well reach this by its first evaluation, and stay there
ALL_WRONG = 0.01  # how near to 100% an error rate is when nothing is transcribed
SUDDEN = 20  # a value that settles by itself moves by fewer of its last digits before it repeats

_CHANCE_CORRECTED = re.compile("matthews|mcc|kappa|qwk", re.IGNORECASE)
_ERROR_RATE = re.compile(r"(?<![a-z])[wc]er(?![a-z])", re.IGNORECASE)


class EvalTrend(Struct, array_like=True):
    name: str
    sign: int  # 1 where higher is better, else -1
    first: float
    latest: float
    step: int
    since_step: int  # from which it has had the latest value
    level: float  # of the latest few
    count: int = 1
    repeats: int = 1  # evaluations in a row with the latest value
    last_change: float = 0.0
    setbacks: float = 0.0  # their sum

    def add(self, step: int, value: float) -> None:
        change = value - self.latest
        if change:
            self.repeats, self.since_step, self.last_change = 0, step, abs(change)
            self.setbacks += max(0.0, -self.sign * change)
        self.level = value if self.count == 1 else (self.level + value) / 2
        self.latest, self.step = value, step
        self.count += 1
        self.repeats += 1

    @property
    def is_loss(self) -> bool:
        return "loss" in self.name.lower()

    def has_improved(self, share: float = LEAST_GAIN, wobbles: float = WOBBLES) -> bool:
        wobble = wobbles * self.setbacks / max(self.count - 1, 1)
        return self.sign * (self.level - self.first) > max(share * abs(self.first), wobble)

    def is_still(self) -> bool:
        """Whether it has moved, either way, by less than any training would move it."""
        moved = abs(self.latest - self.first) + self.setbacks
        return self.count > 1 and moved < STILL * abs(self.first)

    def is_blind_guess(self) -> bool:
        """A score that is corrected for chance is exactly 0 only for constant predictions."""
        return self.latest == 0 and bool(_CHANCE_CORRECTED.search(self.name))

    def is_frozen(self) -> bool:
        """Whether repeats of this value are more than its rounding can explain."""
        digit = _last_digit(self.latest)
        return self.last_change > SUDDEN * digit if self.last_change else not digit

    def is_good(self) -> bool:
        share = self.latest / 100 if self.latest > 1 else self.latest
        return (share if self.sign > 0 else 1 - share) >= GOOD_SCORE

    def is_all_wrong(self) -> bool:
        """A word or character error rate of 1, or of 100 percent."""
        whole = 100 if self.first > 50 else 1
        near = max(abs(self.latest / whole - 1), abs(self.level / whole - 1)) <= ALL_WRONG
        return near and bool(_ERROR_RATE.search(self.name))


def _last_digit(value: float) -> float:
    """What the value was rounded to, if that was a few decimals or half precision."""
    for decimals in range(1, 5):
        if round(value, decimals) == value:
            return 10.0**-decimals
    mantissa, exponent = frexp(value)
    for bits in (8, 11):  # bfloat16, float16
        if (mantissa * 2**bits).is_integer():
            return float(2.0 ** (exponent - bits))
    return 0.0
