"""Whether a prompt's completions still differ in reward, which is all that GRPO learns from."""

from math import inf

from msgspec import Struct, field

from watcher.rules.rl_collapse import faults
from watcher.rules.rl_collapse.blocks import Block
from watcher.rules.rl_collapse.lasting import Lasting, patience
from watcher.rules.rl_collapse.reward_level import BEST_BLOCKS, LOW_BLOCKS, RewardLevel
from watcher.rules.signs import Signs

TIED, UNTIED = 0.85, 0.6  # shares of the prompts
NO_SPREAD = 0.1  # of the highest that it has been
NO_ENTROPY = 0.05  # likewise
# Steps to wait. A rare reward can take off late, but one that never differs is broken.
NEVER_DIFFERED_STEPS, RARE_STEPS = 50, 300
STEADY, NEAR_TOP = 0.03, 0.15  # of the reward's range


class Exploration(Struct):
    tied: Lasting = field(default_factory=Lasting)
    top_spread: float = 0.0
    top_entropy: float = 0.0
    entropy_step: int = 0  # the latest at which it was not yet low
    top_reward: float = -inf  # of any row
    least_reward: float = inf
    differed: bool = False

    def take(self, block: Block, reward: RewardLevel, max_steps: int | None, signs: Signs) -> None:
        keys = block.keys
        rewards = block.of(keys.reward)
        self.top_reward = max(self.top_reward, *rewards)
        self.least_reward = min(self.least_reward, *rewards)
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
                keys.entropy or "", entropy, self.top_entropy, reward.level, good_step
            )
            signs.take("no signal", fault)
        elif not reward.has_risen(sigmas=3):
            steps = RARE_STEPS if self.differed else NEVER_DIFFERED_STEPS
            if block.last_step - tied.since >= patience(steps, max_steps):
                fault = faults.no_signal(
                    keys.reward or "", reward.level, tied.since, from_start=not self.differed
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

    def _is_mastered(self, reward: RewardLevel) -> bool:
        """A mastered task earns its top reward on every batch; a stuck policy only on easy ones."""
        if not (self.differed and (reward.level > 0 or reward.has_risen(sigmas=1))):
            return False
        span = max(abs(self.top_reward), self.top_reward - self.least_reward)
        level = max(reward.level, reward.best)
        return self.top_reward - level <= STEADY * span or (
            max(self.top_reward, 1) - level <= NEAR_TOP * max(span, 1)
        )
