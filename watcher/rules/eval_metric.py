"""One evaluation metric, followed against its own best."""

from msgspec import Struct

ERROR_TOLERANCE = 0.10  # of the best, where lower is better
SCORE_TOLERANCE = 0.05  # of the best, where higher is better
SCORE_POINTS = 0.02  # and at least this much of a score's scale, 0..1 or 0..100
# Plus so many times the mean of the ground that it has lately lost and made up again. That is
# about four sigmas: a plateau's best is a lucky one.
SPREADS, MAX_NOISE = 7.0, 0.5
MAX_MADE_UP = 0.25  # so that one freak evaluation cannot excuse the next
FEW_EVALS, RECENT_EVALS = 5, 24  # that mean is over at least, and about at most, so many
RELAPSE, MAX_RECOVERIES = 0.5, 4  # each recovery widens the tolerance by this share

TREND_EVALS = 3  # worse this often in a row is no wobble, however near zero
GAIN, GAIN_EVALS = 0.01, 3  # a metric improves if it gains this much in so many evaluations
# A regression is one of these: the latest evaluations are behind by so many tolerances or more.
PATTERNS = ((6.0,), (2.0, 2.0), (0.5, 3.0), (1.0, 1.0, 1.0))
RARE_PATTERNS = (*PATTERNS, (3.0,), (0.7, 1.8))  # where few more evaluations will come
# While other metrics improve, it has to be this far behind, and have lost this much lately.
DISPUTED, DISPUTED_LATELY = 4.5, 3.0


class Metric(Struct, array_like=True):
    name: str
    sign: int  # makes a positive difference a worse one
    best: float
    best_step: int
    last_step: int
    least_scale: float  # below this, a wobble is no longer measured against the best
    gained_to: float  # the value at the latest gain
    latest: float
    worsenings: int = 0  # in a row
    since_gain: int = GAIN_EVALS  # evaluations
    gap: float = 0.0  # how far behind the latest evaluation was, relative to the best
    behind: list[float] = []  # the latest evaluations, in tolerances
    regressed: bool = False
    spread: float = 0.0  # the mean of what is made up: about half a sigma, and nothing in a trend
    evals: int = 0  # that the mean is over
    recoveries: int = 0

    @property
    def improves(self) -> bool:
        return self.since_gain < GAIN_EVALS

    def take(self, step: int, value: float, tolerance: float | None, remembered: int) -> None:
        worse = self.sign * (value - self.latest) > 0
        self.latest, self.worsenings = value, self.worsenings + 1 if worse else 0
        may_wobble = self.worsenings < TREND_EVALS and not self.regressed
        scale = max(abs(self.best), self.least_scale * may_wobble) or self.least_scale or 1.0
        gap = self.sign * (value - self.best) / scale
        self._note_noise(max(gap, 0.0))
        behind = gap / (tolerance or self._tolerance(scale))
        self.behind = [*self.behind, behind][-max(remembered, GAIN_EVALS + 1) :]
        self.last_step = step
        self.since_gain += 1
        if self.sign * (self.gained_to - value) > GAIN * scale:
            self.gained_to, self.since_gain = value, 0
        if gap < 0:
            self.best, self.best_step = value, step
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

    def falls_beyond_dispute(self) -> bool:
        latest, before = self.behind[-1], max(0.0, min(self.behind[-GAIN_EVALS - 1 :]))
        if len(self.behind) <= GAIN_EVALS:
            before = 0.0
        return latest > DISPUTED and latest - before > DISPUTED_LATELY

    def _note_noise(self, gap: float) -> None:
        made_up = max(0.0, min(self.gap - gap, MAX_MADE_UP))
        if self.gap:
            self.evals = min(self.evals + 1, RECENT_EVALS)
            self.spread += (made_up - self.spread) / max(self.evals, FEW_EVALS)
        else:  # there was nothing to make up, as in a steady descent
            self.spread -= self.spread / RECENT_EVALS
        self.gap = gap

    def _tolerance(self, scale: float) -> float:
        if self.sign > 0:
            least = ERROR_TOLERANCE
        else:
            least = max(SCORE_TOLERANCE, SCORE_POINTS * (100 if scale > 1 else 1) / scale)
        # A regression is often noisy itself, which must not pass for its recovery.
        noise = 0.0 if self.regressed else min(SPREADS * self.spread, MAX_NOISE)
        return least * (1 + RELAPSE * min(self.recoveries, MAX_RECOVERIES)) + noise
