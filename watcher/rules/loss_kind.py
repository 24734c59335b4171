"""What a loss at or near zero means, which the loss rules must agree on."""

from math import inf

from watcher.model.rows import Row

_NEAR_ZERO = 0.01


def is_policy_row(row: Row) -> bool:
    """Whether this is GRPO or the like, whose loss wanders about zero and measures no progress.

    A reward alone does not show that: PPO can log one beside a loss that falls like any other.
    """
    rl = row.rl
    if rl is None or not rl.reward:
        return False
    sampled = rl.spread or rl.kl or rl.entropy or rl.cut_off
    return bool(sampled) or abs(row.loss or 0.0) < _NEAR_ZERO


def rounding_error(first_loss: float) -> float:
    """How far below zero arithmetic alone can take a loss that is positive by design."""
    return first_loss / 10_000 if 0 < first_loss < inf else 0.0


def near_zero(first_loss: float) -> float:
    """Below this a run has converged: 0.01, or less if the loss was small from the start.

    Never under a few units of the fourth decimal, to which Trainer 4.x rounds.
    """
    return max(0.0005, first_loss / 10) if 0 < first_loss < 0.1 else _NEAR_ZERO


def vanishing(first_loss: float) -> float:
    """Below this most examples are learned, and a few hard ones make up the loss."""
    return max(near_zero(first_loss), min(first_loss / 10, 3 * _NEAR_ZERO))
