"""Words the faults of `rl_collapse`: the sign that it saw, and the likely cause."""

from functools import partial
from math import nan

from watcher.model.incident import Fault, Severity
from watcher.model.text import number
from watcher.rules.rl_collapse.reward_level import RewardLevel

NAME = "rl_collapse"

_warning = partial(Fault, rule=NAME, severity=Severity.WARNING)
_critical = partial(Fault, rule=NAME, severity=Severity.CRITICAL)


def reward_fell(name: str, reward: RewardLevel) -> Fault:
    return _critical(
        headline="the reward has fallen",
        message=_fall(name, reward) + ".",
        metric=name,
        value=reward.now,
        normal=reward.best,
        good_step=reward.good_step,
        onset_step=reward.onset_step,
        advice="Read the latest completions. If they look sound, the reward function or its "
        "server is failing. If not, the updates were too large: raise the KL penalty (beta).",
        lower_rate=True,
    )


def part_fell(name: str, part: RewardLevel) -> Fault:
    return _warning(
        headline="one reward was given up",
        message=_fall(name, part) + ", which the other rewards hide in the total.",
        metric=name,
        value=part.now,
        normal=part.best,
        good_step=part.good_step,
        onset_step=part.onset_step,
        advice="The policy has probably found an easier reward, such as the format. Read the "
        "latest completions, and give the easy reward less weight.",
    )


def kl_negative(name: str, value: float, good_step: int, since: int) -> Fault:
    return _warning(
        headline="the KL is negative",
        message=f"{name} has been negative since step {since:,}, and is now {number(value)}.",
        metric=name,
        value=value,
        good_step=good_step,
        onset_step=since,
        advice="A negative KL is a reward, which the policy learns to exploit. Sample from the "
        "plain distribution: top_k=0, top_p=1, and no min_length or repetition penalty.",
    )


def kl_exploded(name: str, value: float, normal: float | None, good_step: int, since: int) -> Fault:
    was = "" if normal is None else f", from {number(normal)} at step {good_step:,}"
    return _critical(
        headline="the KL has exploded",
        message=f"{name} has reached {number(value)}{was}: the policy is far from its reference.",
        metric=name,
        value=value,
        normal=normal,
        good_step=good_step,
        onset_step=since,
        advice="The updates are probably too large. Raise the KL penalty (beta), and check that "
        "sampling and training use the same weights and precision.",
        lower_rate=True,
    )


def not_a_number(name: str, since: int, *, is_kl: bool) -> Fault:
    return _warning(
        headline=f"the {'KL' if is_kl else 'reward'} is NaN",
        message=f"{name} has been NaN or infinite on most rows since step {since:,}.",
        metric=name,
        value=nan,
        onset_step=since,
        advice="The likely causes are fp16 overflow, so use bf16, and batches with every "
        "completion masked, as mask_truncated_completions does when all are cut off."
        if is_kl
        else "Check what each reward function returns for an empty or malformed completion.",
    )


def no_signal(name: str, level: float, since: int, *, from_start: bool) -> Fault:
    return _warning(
        headline="there is no reward signal",
        never_learned=from_start,
        message=(
            f"Since step {since:,}, the completions of nearly every prompt have all got the same "
            f"reward, which leaves nothing to learn from; {name} is stuck at {number(level)}."
        ),
        metric=name,
        value=level,
        onset_step=since,
        advice="Try the reward function on a few completions: it may never match. Otherwise the "
        "task is too hard or too easy: change the prompts, or sample more at a higher temperature.",
    )


def entropy_collapsed(
    name: str, value: float, normal: float, reward: float, good_step: int
) -> Fault:
    return _warning(
        headline="the policy has stopped exploring",
        message=(
            f"{name} has fallen from {number(normal)} to {number(value)}, and the spread of the "
            f"rewards with it, while the reward is only {number(reward)}."
        ),
        metric=name,
        value=value,
        normal=normal,
        good_step=good_step,
        onset_step=good_step + 1,
        advice="The policy gives one answer to each prompt, right or wrong. Go back to an earlier "
        "checkpoint with a higher temperature, KL penalty (beta) or upper clip (epsilon_high).",
    )


def cut_off(name: str, value: float, share: float, since: int, good_step: int | None) -> Fault:
    """`good_step` is `None` if the completions never ended by themselves."""
    return _warning(
        headline="completions are cut off",
        message=(
            f"Since step {since:,}, {share:.0%} of the completions have run into the length "
            "limit, and the reward has not clearly risen."
        ),
        metric=name,
        value=value,
        good_step=good_step,
        onset_step=since,
        advice="Raise max_completion_length, and check that the chat template ends an answer with "
        "the token at which sampling stops.",
    )


def _fall(name: str, reward: RewardLevel) -> str:
    return (
        f"{name} has fallen from {number(reward.best)} to {number(reward.now)} "
        f"since step {reward.onset_step or reward.good_step:,}"
    )
