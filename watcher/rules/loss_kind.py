"""What a loss at or near zero means, which the loss rules must agree on."""

from collections.abc import Mapping
from math import inf

NO_LOSS = (
    "no training loss has been logged; set logging_strategy='steps' and a logging_steps "
    "well below the run's length in TrainingArguments"
)

# Not `kl` or `rewards/*`: DPO and KTO log those beside an ordinary loss.
_POLICY_KEYS = ("reward", "reward_std", "completion_length", "objective/scores")


def is_policy_row(values: Mapping[str, float]) -> bool:
    """Whether this is GRPO or the like, whose loss wanders about zero and measures no progress."""
    return any(key in values for key in _POLICY_KEYS)


def rounding_error(first_loss: float) -> float:
    """How far below zero arithmetic alone can take a loss that is positive by design."""
    return first_loss / 10_000 if 0 < first_loss < inf else 0.0


def near_zero(first_loss: float) -> float:
    """Below this a run has converged: 0.01, or less if the loss was small from the start.

    Never under a few units of the fourth decimal, to which Trainer 4.x rounds.
    """
    return max(0.0005, first_loss / 10) if 0 < first_loss < 0.1 else 0.01
