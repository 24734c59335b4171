"""Tells whether a prompt's completions still differ in reward, which GRPO learns from."""

import re
from math import inf

from msgspec import Struct, field

from watcher.rules.rl_collapse import faults
from watcher.rules.rl_collapse.blocks import Block
from watcher.rules.rl_collapse.lasting import Lasting, patience
from watcher.rules.rl_collapse.reward_level import BEST_BLOCKS, LONG, LOW_BLOCKS, RewardLevel
from watcher.rules.roles import REWARD
from watcher.rules.series import noise_of
from watcher.rules.signs import Signs

TIED, UNTIED = 0.85, 0.6  # shares of the prompts
NO_SPREAD = 0.1  # of the highest that it has been
NO_ENTROPY = 0.05  # likewise
# Steps to wait. A rare reward can take off late, but one that never differs is broken.
NEVER_DIFFERED_STEPS, RARE_STEPS = 50, 300
NEAR_TOP = 0.15  # of the reward's range
BONUS = 0.5  # no more than this is paid for the form of an answer, where a right one earns 1

_FOR_RIGHT_ANSWERS = re.compile("accura|correct", re.IGNORECASE)


class Exploration(Struct):
    tied: Lasting = field(default_factory=Lasting)
    top_spread: float = 0.0
    top_entropy: float = 0.0
    entropy_step: int = 0  # the latest at which it was not yet low
    top_reward: float = -inf  # of any row
    least_reward: float = inf
    differed: bool = False
    unsolved: bool = False  # the reward function that pays for right answers pays next to nothing

    def take(self, block: Block, reward: RewardLevel, length: float, signs: Signs) -> None:
        keys = block.keys
        rewards = block.of(keys.reward)
        self.top_reward = max(self.top_reward, *rewards)
        self.least_reward = min(self.least_reward, *rewards)
        paid = [block.mean(name) or 0.0 for name in block.parts if _FOR_RIGHT_ANSWERS.search(name)]
        self.unsolved = bool(paid) and max(map(abs, paid)) < NEAR_TOP * reward.now
        entropy = block.mean(keys.entropy)
        if entropy is not None:
            self.top_entropy = max(self.top_entropy, entropy)
            if entropy >= NO_ENTROPY * self.top_entropy:
                self.entropy_step, entropy = block.first_step - 1, None
        share = self._tied_share(block)
        if share is None:
            return
        self.differed = self.differed or share < 1
        tied = self.tied
        tied.add(block.first_step, share, TIED, UNTIED)
        if not tied.blocks:
            signs.take("no signal", None, resolve_after=LOW_BLOCKS)
        elif tied.blocks < LOW_BLOCKS or signs.shows("no signal") or self._is_mastered(reward):
            return
        elif entropy is not None and tied.blocks >= BEST_BLOCKS:
            good_step = min(self.entropy_step, tied.since - 1)
            fault = faults.entropy_collapsed(
                keys.entropy or "", entropy, self.top_entropy, reward.now, good_step
            )
            signs.take("no signal", fault)
        elif (entropy is None or not self.differed) and not self._is_learning(reward):
            steps = RARE_STEPS if self.differed else NEVER_DIFFERED_STEPS
            if block.last_step - tied.since >= patience(steps, length):
                fault = faults.no_signal(
                    keys.reward or "", reward.now, tied.since, from_start=not self.differed
                )
                signs.take("no signal", fault)

    def _tied_share(self, block: Block) -> float | None:
        """Where that is not logged, the share of the rows with next to no spread stands in."""
        share = block.mean(block.keys.tied)
        if share is not None or (spread := block.mean(block.keys.spread)) is None:
            return share
        self.top_spread = max(self.top_spread, spread)
        least, spreads = NO_SPREAD * self.top_spread, block.of(block.keys.spread)
        return sum([each <= least for each in spreads]) / len(spreads)

    def _is_learning(self, reward: RewardLevel) -> bool:
        """A reward that has only risen to a small bonus has to be rising still."""
        if self._is_a_bonus(reward):
            return reward.is_improving(REWARD.progress, abs(reward.best))
        return reward.has_risen(sureness=1.5)

    def _is_a_bonus(self, reward: RewardLevel) -> bool:
        """Every answer earns a bonus, so it is steady, unlike the share of right answers."""
        is_small = reward.best - min(self.least_reward, 0) <= BONUS * (1 + NEAR_TOP)
        is_steady = noise_of(reward.values[-LONG:]) <= NEAR_TOP * abs(reward.best)
        return is_steady and (is_small or self.unsolved)

    def _is_mastered(self, reward: RewardLevel) -> bool:
        """A mastered task earns its top reward on every batch; a stuck policy only on easy ones."""
        if not self.differed or self._is_a_bonus(reward):
            return False
        span = max(abs(self.top_reward), self.top_reward - self.least_reward)
        behind = self.top_reward - max(reward.now, reward.best)
        is_whole = self.top_reward >= 1 - NEAR_TOP
        near = behind <= NEAR_TOP * span * (1 if is_whole else 1 / 5)
        return near and (reward.now > 0 or reward.has_risen())
