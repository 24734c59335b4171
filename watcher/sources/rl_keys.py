"""What each framework calls the figures of an RL or preference run. The first match wins."""

import re
from collections.abc import Mapping

from watcher.model.rows import RlKeys

KEYS = {
    "reward": (
        "reward",  # trl GRPO and RLOO, ms-swift, LLaMA-Factory PPO
        "objective/scores",  # trl PPO
        "env/reward_mean",  # trl PPO before 0.12
        "ppo/mean_scores",
        "critic/score/mean",  # verl
        "critic/rewards/mean",
    ),
    "margin": ("rewards/margins",),
    "spread": ("reward_std", "env/reward_std", "ppo/std_scores", "critic/advantages/max"),
    "tied": ("frac_reward_zero_std",),
    "kl": ("kl", "objective/kl", "actor/kl_loss", "actor/reward_kl_penalty", "critic/kl"),
    "entropy": ("entropy", "policy/entropy_avg", "ppo/policy/entropy", "actor/entropy"),
    "length": ("completion_length", "completions/mean_length", "response_length/mean"),
    "cut_off": ("completions/clipped_ratio", "response_clip_ratio", "response_length/clip_ratio"),
}
SUMMED_KLS = ("objective/kl",)
_PART = re.compile(r"rewards/(?!(chosen|rejected|margins|accuracies)$)[^/]+(/mean)?")


def rl_keys(values: Mapping[str, float]) -> RlKeys | None:
    found = {
        figure: next((name for name in names if name in values), None)
        for figure, names in KEYS.items()
    }
    if not (found["reward"] or found["margin"]):
        return None
    parts = tuple(filter(_PART.fullmatch, values))
    return RlKeys(**found, parts=parts, kl_is_sum=found["kl"] in SUMMED_KLS)
