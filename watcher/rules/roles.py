"""Says which tests each kind of figure gets, and how large a change each test asks for.

A training loss and a gradient norm are judged as logarithms, so their sizes are ratios.
For the other figures, a least size is a share of the best value, or of the first.
"""

from math import inf, log

from msgspec import Struct
from msgspec.structs import replace

from watcher.rules.series import Margin

UNTESTED = Margin(inf, inf)


class Role(Struct, frozen=True, kw_only=True):
    jump: Margin = UNTESTED  # one point above the level
    step: Margin = UNTESTED  # a smaller jump, after which the level stays up
    worsening: Margin = UNTESTED  # the level behind its best
    creep: Margin = UNTESTED  # a smaller worsening, which has lasted
    progress: Margin = UNTESTED  # the gain on the start that shows learning
    stuck: int = 0  # points in a row with one value, which show that nothing changes


LOSS = Role(
    jump=Margin(log(1.35), 5.4),
    step=Margin(log(1.1), 3.0),
    worsening=Margin(log(1.5), 4.5),
    creep=Margin(log(1.08), 8.0),
    progress=Margin(0.01, 2.0),
    stuck=5,
)
GRADIENT = Role(worsening=Margin(log(100), 0.0), stuck=3)
LEARNING_RATE = Role(stuck=3)
EVAL_ERROR = Role(worsening=Margin(0.10, 4.5), progress=Margin(0.001, 0.5), stuck=3)
EVAL_SCORE = replace(EVAL_ERROR, worsening=Margin(0.05, 3.5))
REWARD = Role(worsening=Margin(0.4, 5.0), progress=Margin(0.05, 2.0))
REWARD_PART = Role(worsening=Margin(0.9, 5.0))

# Coming down to a guess is a gain of a few percent, so a run at chance has to show more.
BEYOND_CHANCE = Margin(0.05, 2.0)
LEARNED = Margin(0.10, 5.0)  # from here on, a level loss is a plateau
