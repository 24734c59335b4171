"""Weighs the signs that an RL run has collapsed."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite
from statistics import median_low

from msgspec import field

from watcher.model.incident import Severity, Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Harm, Rule, RuleSpec
from watcher.rules.profile import Profile
from watcher.rules.rl_collapse import faults
from watcher.rules.rl_collapse.blocks import MAX_PARTS, Block, Blocks
from watcher.rules.rl_collapse.cut_off import CutOff
from watcher.rules.rl_collapse.exploration import Exploration
from watcher.rules.rl_collapse.reward_level import BRIEF, LONG, LOW_BLOCKS, RewardLevel
from watcher.rules.roles import REWARD, REWARD_PART
from watcher.rules.series import Series
from watcher.rules.settings import SensitivitySettings
from watcher.rules.signs import Signs

FALL = {"low": 0.6, "normal": REWARD.worsening.least, "high": 0.25}  # of the best level
DEEP = 1.75  # times the least fall: a few blocks are then enough
# A reward near zero has no scale of its own, so a fall is also at least:
FALL_SPREADS = 0.5  # so many times the spread of the rewards,
FALL_POINTS = 0.05  # more than a few lucky completions earn,
FALL_MARGIN = 0.25  # or so much of a DPO margin, in nats
SPREAD_FADE = 0.9
# The range of a sound KL, in nats. Sampling at random would not reach a token's upper end.
TOKEN_KL, COMPLETION_KL = (-0.1, 10.0), (-1.0, 300.0)


class RlCollapse(Rule):
    profile: Profile = field(default_factory=Profile)
    signs: Signs = field(default_factory=Signs)
    blocks: Blocks = field(default_factory=Blocks)
    reward: RewardLevel = field(default_factory=RewardLevel)
    parts: dict[str, RewardLevel] = field(default_factory=dict)
    exploration: Exploration = field(default_factory=Exploration)
    cut_off: CutOff = field(default_factory=CutOff)
    spread: float = 0.0  # when the reward was last near its best
    falling: bool = False
    sound_kl: float | None = None
    sound_kl_step: int = 0
    kl_since: int | None = None  # the first step after that
    kl: Series = field(default_factory=Series)
    nan_since: dict[str, int] = field(default_factory=dict)

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        settings = RULE.of(context.rules)
        if not settings.enabled:
            return
        news, fall = self.signs.news, FALL[settings.sensitivity]
        for index, block in self.blocks.take(rows):
            self.profile.take_rate(rows[index].learning_rate)
            self._take(block, fall, self.profile.length(block.last_step, context.max_steps))
            if block.keys.cut_off and (share := block.mean(block.keys.cut_off)) is not None:
                context.curve("other", block.keys.cut_off).append((block.last_step, share))
            while news:
                yield Verdict(index, faults.NAME, news.pop(0))

    def doubted_after(self) -> int | None:
        in_doubt = self.falling and self.signs.told is not Severity.CRITICAL
        return self.reward.good_step if in_doubt else None

    def _take(self, block: Block, fall: float, length: float) -> None:
        keys = block.keys
        name = keys.reward or keys.margin or ""
        if rewards := self._finite(block, name):
            self._take_reward(block, name, sum(rewards) / len(rewards), fall)
        if not keys.reward:
            return  # the KL and the entropy of a preference run are of a fixed data set
        if keys.kl and (kls := self._finite(block, keys.kl)):
            self._take_kl(block, keys.kl, median_low(kls))
        if not rewards:
            return
        for part in block.parts:
            self._take_part(block, part)
        self.exploration.take(block, self.reward, length, self.signs)
        self.cut_off.take(block, self.reward, length, self.signs)

    def _finite(self, block: Block, name: str) -> list[float]:
        """The finite values of a figure. It is a sign if they are not most of them."""
        values = finite = block.of(name)
        if not isfinite(sum(values)):
            finite = block.figures[name] = list(filter(isfinite, values))
        sign = "NaN KL" if name == block.keys.kl else "NaN reward"
        if values and 2 * len(finite) <= len(values):
            since = self.nan_since.setdefault(sign, block.first_step)
            fault = faults.not_a_number(name, since, is_kl=name == block.keys.kl)
            self.signs.take(sign, fault, open_after=BRIEF)
        elif self.signs.named and len(finite) == len(values) > 0:
            self.nan_since.pop(sign, None)
            self.signs.take(sign, None, resolve_after=BRIEF)
        return finite

    def _take_reward(self, block: Block, name: str, value: float, share: float) -> None:
        reward = self.reward
        reward.take(block.first_step, value)
        if reward.good_step == block.first_step:
            self.spread = max(block.mean(block.keys.spread) or 0.0, SPREAD_FADE * self.spread)
        least = max(FALL_SPREADS * self.spread, FALL_POINTS) if block.keys.reward else FALL_MARGIN
        if reward.held < BRIEF:
            least *= BRIEF  # its best may be one lucky batch
        fall = max(share * abs(reward.best), least)
        deep_fall = max(min(DEEP * share, REWARD_PART.worsening.least) * abs(reward.best), least)
        if not block.keys.reward:
            fall, deep_fall = deep_fall, inf  # the loss rules see a margin's lesser, brief falls
        self.falling = reward.is_down(fall)
        if reward.stays_down(fall, deep_fall):
            self.signs.take("reward", faults.reward_fell(name, reward))
        elif reward.best - value <= fall / 2:
            self.signs.take("reward", None, resolve_after=LOW_BLOCKS)

    def _take_part(self, block: Block, name: str) -> None:
        value = block.mean(name)
        if value is None or (name not in self.parts and len(self.parts) == MAX_PARTS):
            return
        part = self.parts.get(name) or self.parts.setdefault(name, RewardLevel())
        part.take(block.first_step, value)
        if value >= part.best / 2:
            self.signs.take(name, None, resolve_after=LOW_BLOCKS)
        elif (
            # A rare reward is 0 for long stretches, and a tiny one does not matter.
            part.held >= max(BRIEF, min(part.count / LONG, LONG))
            and part.best > FALL_POINTS * max(abs(self.reward.best), 1 / 2)
            and part.stays_down(lost := REWARD_PART.worsening.least * part.best, lost)
            and part.best > BRIEF * part.noise
            # Else the total is falling too, which is the sign to report.
            and self.reward.best - self.reward.now < part.best / 2
        ):
            self.signs.take(name, faults.part_fell(name, part))

    def _take_kl(self, block: Block, name: str, median: float) -> None:
        """By the median, as the estimate of one step can be huge in a healthy run."""
        floor, limit = COMPLETION_KL if block.keys.kl_is_sum else TOKEN_KL
        self.kl.add(block.first_step, median)
        # A KL cannot be negative, but its estimate can: by its noise, or by a policy's exploit.
        negative = median < floor and median < -REWARD.progress.sigmas * self.kl.noise
        if floor <= median < limit / 10:
            self.sound_kl, self.sound_kl_step, self.kl_since = median, block.first_step, None
            self.signs.take("KL", None, resolve_after=BRIEF)
            self.signs.take("negative KL", None, resolve_after=BRIEF)
            return
        since = self.kl_since = self.kl_since or block.first_step
        if negative:
            fault = faults.kl_negative(name, median, self.sound_kl_step, since)
            self.signs.take("negative KL", fault, open_after=LOW_BLOCKS)
        if abs(median) > limit:
            fault = faults.kl_exploded(name, median, self.sound_kl, self.sound_kl_step, since)
            self.signs.take("KL", fault, open_after=BRIEF)
        elif not self.signs.shows("KL"):
            self.signs.take("KL", None)


RULE = RuleSpec(
    name=faults.NAME,
    about="An RL run whose reward falls or gives no signal",
    defaults=SensitivitySettings(),
    judge=RlCollapse,
    harm=Harm.RUINED,
    explains=("not_learning", "loss_spike", "loss_divergence", "eval_regression"),
    explained_by=("non_finite", "loss_divergence", "not_learning"),
)
