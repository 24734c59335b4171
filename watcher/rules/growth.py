"""Finds steady growth in a series at any time scale, in bounded memory.

Each scale holds its last few stretches of readings; a stretch is two of the scale below.
"""

from itertools import pairwise

from msgspec import Struct

STRETCHES = 9  # that must each peak above the one before
FINEST, SCALES = 2, 15  # readings in the shortest stretch, and how often that doubles
REACH = 4.0  # growth is projected at most this many times as far as it was seen to go


class Stretch(Struct, array_like=True, gc=False):
    step: int  # and `seconds`: of its last reading
    seconds: float
    low: float
    high: float


class Scale(Struct):
    stretches: list[Stretch] = []
    rises: int = 0
    unpaired: bool = False


class Trend(Struct):
    scales: list[Scale] = []

    def add(self, stretch: Stretch) -> list[int]:
        """Takes one of the shortest stretches, and gives the scales that have just risen again."""
        rising = []
        for level, scale in enumerate(self.scales):
            stretches = scale.stretches
            previous = stretches[-1]
            scale.rises = scale.rises + 1 if stretch.high > previous.high else 0
            stretches.append(stretch)
            if len(stretches) > STRETCHES:
                del stretches[0]
            if scale.rises >= STRETCHES - 1:
                rising.append(level)
            scale.unpaired = not scale.unpaired
            if scale.unpaired:
                return rising
            low = previous.low if previous.low < stretch.low else stretch.low
            high = previous.high if previous.high > stretch.high else stretch.high
            stretch = Stretch(stretch.step, stretch.seconds, low, high)
        if len(self.scales) < SCALES:
            self.scales.append(Scale([stretch], unpaired=True))
        return rising


def will_reach(stretches: list[Stretch], ceiling: float) -> bool:
    """Whether these rising stretches, if they go on as they have, get to the ceiling at all."""
    first, middle, last = stretches[0], stretches[STRETCHES // 2], stretches[-1]
    growth, headroom = last.high - first.high, ceiling - last.high
    if headroom > REACH * growth or last.low - first.low < growth / 2:
        return False
    quarters = [after.high - before.high for before, after in pairwise(stretches[::2])]
    if min(quarters) < growth / 8:  # a jump, not a slope
        return False
    early, late = middle.high - first.high, last.high - middle.high
    # Growth that is dying away adds up to a geometric series.
    return late >= early or late * late / (early - late) > headroom
