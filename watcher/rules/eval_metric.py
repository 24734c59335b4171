"""Follows one evaluation metric against its own best."""

from itertools import pairwise
from math import sqrt

from msgspec import field

from watcher.rules.roles import EVAL_ERROR, EVAL_SCORE
from watcher.rules.series import Series, doubt, noise_of

SCORE_POINTS = 0.02  # a score's tolerance is at least this much of its scale, 0..1 or 0..100
MAX_NOISE = 0.5  # of the best: the most that noise adds to the tolerance
MAX_RECOVERIES = 4  # each widens the tolerance by half

TREND_EVALS = 3  # worse this often in a row is no wobble, however near zero
GAIN = 0.01  # a metric improves if it gains this much in as many evaluations
# A regression is one of these: the latest evaluations are behind by so many tolerances or more.
PATTERNS = ((6.0,), (2.0, 2.0), (0.5, 3.0), (1.0, 1.0, 1.0))
RARE_PATTERNS = (*PATTERNS, (1.0, 2.0))  # where evaluations are far apart
LAST_PATTERNS = (*PATTERNS, (3.0,), (0.7, 1.8))  # where few more will come
# While other metrics improve, it has to be this far behind, and have lost this much lately.
DISPUTED, DISPUTED_LATELY = 4.5, 3.0


class Metric(Series, kw_only=True):
    name: str
    least_scale: float  # below this, a wobble is no longer measured against the best
    gained_to: float  # the value at the latest gain
    onset_step: int | None = None  # of the first evaluation that has been behind ever since
    worsenings: int = 0  # in a row
    since_gain: int = TREND_EVALS  # evaluations
    behind: list[float] = field(default_factory=list)  # the latest evaluations, in tolerances
    regressed: bool = False
    recoveries: int = 0

    @property
    def improves(self) -> bool:
        return self.since_gain < TREND_EVALS

    def take(self, step: int, value: float, tolerance: float | None, remembered: int) -> None:
        self.worsenings = self.worsenings + 1 if self.sign * (value - self.latest) > 0 else 0
        may_wobble = self.worsenings < TREND_EVALS and not self.regressed
        scale = max(abs(self.best), self.least_scale * may_wobble) or self.least_scale or 1.0
        gap = self.gap(value) / scale
        self.add(step, value)
        behind = gap / (tolerance or self._tolerance(scale, gap))
        self.behind = [*self.behind, behind][-max(remembered, TREND_EVALS + 1) :]
        self.onset_step = (self.onset_step or step) if gap > GAIN else None
        self.since_gain += 1
        if self.sign * (self.gained_to - value) > GAIN * scale:
            self.gained_to, self.since_gain = value, 0
        if self.regressed and behind <= 0.5:
            self.regressed = False
            self.recoveries += 1

    def fits(self, patterns: tuple[tuple[float, ...], ...]) -> bool:
        behind = self.behind
        return any(
            len(behind) >= len(pattern)
            and all(a > b for a, b in zip(behind[-len(pattern) :], pattern, strict=True))
            for pattern in patterns
        )

    def is_within_a_swing(self) -> bool:
        """Return whether it has rebounded, since its best, by half of what it is now behind."""
        since = [v for v, at in zip(self.values, self.steps, strict=True) if at > self.best_step]
        rebound = max((self.sign * (a - b) for a, b in pairwise(since)), default=0.0)
        return self.gap(self.latest) <= 2 * rebound

    def falls_beyond_dispute(self) -> bool:
        latest, before = self.behind[-1], max(0.0, min(self.behind[-TREND_EVALS - 1 :]))
        if len(self.behind) <= TREND_EVALS:
            before = 0.0
        return latest > DISPUTED and latest - before > DISPUTED_LATELY

    def _tolerance(self, scale: float, gap: float) -> float:
        margin = (EVAL_ERROR if self.sign > 0 else EVAL_SCORE).worsening
        least = margin.least
        if self.sign < 0:
            least = max(least, SCORE_POINTS * (100 if scale > 1 else 1) / scale)
        least *= 1 + min(self.recoveries, MAX_RECOVERIES) / 2
        # A regression is often noisy itself, which must not pass for its recovery.
        if self.regressed or gap < least / 2:
            return least
        # The noise adds to the least size, since the best of a plateau is a lucky one.
        return least + min(margin.sigmas * self._relative_noise(scale), MAX_NOISE)

    def _relative_noise(self, scale: float) -> float:
        """Return the noise since the first setback, since a steady descent shows none."""
        changes = enumerate(pairwise(self.values))
        setback = next((n for n, (a, b) in changes if self.sign * (b - a) > 0), 0)
        values = self.values[max(0, setback - 1) :]
        # A few evaluations that jump about are as often an unstable run as noise.
        trust = 1 / sqrt(sqrt(doubt(len(values))))
        return trust * noise_of(values) / max(abs(sum(values) / len(values)), scale)
