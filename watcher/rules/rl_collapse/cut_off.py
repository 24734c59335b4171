"""Finds completions that all run into the length limit, to no gain."""

from msgspec import Struct, field

from watcher.rules.rl_collapse import faults
from watcher.rules.rl_collapse.blocks import Block
from watcher.rules.rl_collapse.lasting import Lasting, patience
from watcher.rules.rl_collapse.reward_level import LOW_BLOCKS, RewardLevel
from watcher.rules.signs import Signs

CUT_OFF, NOT_CUT_OFF = 0.9, 0.8  # shares of the completions
LEAST_STEPS = 80
LEAST_LIMIT = 64  # tokens; short answers may all be of one length


class CutOff(Struct):
    share: Lasting = field(default_factory=Lasting)
    longest: float = 0.0
    good_step: int | None = None  # the latest at which most completions ended by themselves

    def take(self, block: Block, reward: RewardLevel, length: float, signs: Signs) -> None:
        """A policy that earns more and more without ever stopping is doing what it was asked."""
        name = block.keys.cut_off or block.keys.length or ""
        value = block.mean(name)
        if value is None:
            return
        share = self.share
        latest = value if block.keys.cut_off else self._share_at_limit(block.of(name))
        share.add(block.first_step, latest, CUT_OFF, NOT_CUT_OFF)
        if not share.blocks:
            self.good_step = block.first_step if latest < 1 / 2 else self.good_step
            signs.take("cut off", None, resolve_after=LOW_BLOCKS)
        elif signs.shows("cut off"):
            if reward.has_risen(sureness=2.5):
                signs.take("cut off", None, resolve_after=LOW_BLOCKS)
        elif (
            share.blocks >= LOW_BLOCKS
            and block.last_step - share.since >= patience(LEAST_STEPS, length)
            and not reward.has_risen()
        ):
            fault = faults.cut_off(name, value, share.level or latest, share.since, self.good_step)
            signs.take("cut off", fault)

    def _share_at_limit(self, lengths: list[float]) -> float:
        """Older logs have only the mean length, which then sticks at one whole number."""
        self.longest = max(self.longest, *lengths)
        is_limit = self.longest >= LEAST_LIMIT and self.longest % 1 == 0
        return lengths.count(self.longest) / len(lengths) if is_limit else 0.0
