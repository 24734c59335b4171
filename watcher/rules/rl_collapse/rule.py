"""Weighs the signs that an RL run has collapsed."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite
from statistics import median_low

from msgspec import field

from watcher.model.incident import Severity, Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Harm, Rule, RuleSpec
from watcher.rules.rl_collapse import faults
from watcher.rules.rl_collapse.blocks import MAX_PARTS, Block, Blocks
from watcher.rules.rl_collapse.cut_off import CutOff
from watcher.rules.rl_collapse.exploration import Exploration
from watcher.rules.rl_collapse.reward_level import LOW_BLOCKS, WINDOW, RewardLevel
from watcher.rules.settings import SensitivitySettings
from watcher.rules.signs import Signs

FALL = {"low": 0.6, "normal": 0.4, "high": 0.25}  # of the best level
DEEP = 1.75  # times that
# A reward near zero has no scale of its own, so a fall is also at least:
FALL_SPREADS = 0.5  # so many times the spread of the rewards,
FALL_POINTS = 0.05  # more than a few lucky completions earn,
FALL_MARGIN = 0.25  # or so much of a DPO margin, in nats
SPREAD_FADE = 0.9
PART_FALL, PART_WEIGHT = 0.9, 0.05  # of its own best level; that, of the total's
HELD = 3  # blocks, and times its noise: a rare reward is 0 for long stretches
# In nats. Sampling from a reference at random would not reach the first.
TOKEN_KL, COMPLETION_KL = 10.0, 300.0
KL_BLOCKS = 3


class RlCollapse(Rule):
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
    nan_since: dict[str, int] = field(default_factory=dict)

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        settings = RULE.of(context.rules)
        if not settings.enabled:
            return
        news = self.signs.news
        for index, block in self.blocks.take(rows):
            self._take(block, FALL[settings.sensitivity], context.max_steps)
            if block.keys.reward:
                _plot(block, context)
            while news:
                yield Verdict(index, faults.NAME, news.pop(0))

    def doubted_after(self) -> int | None:
        in_doubt = self.falling and self.signs.told is not Severity.CRITICAL
        return self.reward.good_step if in_doubt else None

    def _take(self, block: Block, fall: float, max_steps: int | None) -> None:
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
        self.exploration.take(block, self.reward, max_steps, self.signs)
        self.cut_off.take(block, self.reward, max_steps, self.signs)

    def _finite(self, block: Block, name: str) -> list[float]:
        """The finite values of a figure. It is a sign if they are not most of them."""
        values = finite = block.of(name)
        if not isfinite(sum(values)):
            finite = block.figures[name] = list(filter(isfinite, values))
        sign = "NaN KL" if name == block.keys.kl else "NaN reward"
        if values and 2 * len(finite) <= len(values):
            since = self.nan_since.setdefault(sign, block.first_step)
            fault = faults.not_a_number(name, since, is_kl=name == block.keys.kl)
            self.signs.take(sign, fault, open_after=KL_BLOCKS)
        elif self.signs.named and len(finite) == len(values) > 0:
            self.nan_since.pop(sign, None)
            self.signs.take(sign, None, resolve_after=KL_BLOCKS)
        return finite

    def _take_reward(self, block: Block, name: str, value: float, share: float) -> None:
        reward = self.reward
        reward.add(block.first_step, value)
        if reward.good_step == block.first_step:
            self.spread = max(block.mean(block.keys.spread) or 0.0, SPREAD_FADE * self.spread)
        least = max(FALL_SPREADS * self.spread, FALL_POINTS) if block.keys.reward else FALL_MARGIN
        if reward.held < HELD:
            least *= HELD  # its best may be one lucky batch
        fall = max(share * abs(reward.best), least)
        deep_fall = max(min(DEEP * share, PART_FALL) * abs(reward.best), least)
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
        part.add(block.first_step, value)
        if value >= part.best / 2:
            self.signs.take(name, None, resolve_after=LOW_BLOCKS)
        elif (
            part.best > max(PART_WEIGHT * abs(self.reward.best), HELD * part.noise)
            and part.held >= max(HELD, min(part.blocks / WINDOW, WINDOW))
            and part.stays_down(PART_FALL * part.best, PART_FALL * part.best)
            # Else the total is falling too, which is the sign to report.
            and self.reward.best - self.reward.level < part.best / 2
        ):
            self.signs.take(name, faults.part_fell(name, part))

    def _take_kl(self, block: Block, name: str, median: float) -> None:
        """By the median, as the estimate of one step can be huge in a healthy run."""
        limit = COMPLETION_KL if block.keys.kl_is_sum else TOKEN_KL
        if abs(median) > limit:
            fault = faults.kl_exploded(name, median, self.sound_kl, self.sound_kl_step)
            self.signs.take("KL", fault, open_after=KL_BLOCKS)
        elif abs(median) < limit / 10:
            self.sound_kl, self.sound_kl_step = median, block.first_step
            self.signs.take("KL", None, resolve_after=KL_BLOCKS)
        elif not self.signs.shows("KL"):
            self.signs.take("KL", None)


def _plot(block: Block, context: Context) -> None:
    keys = block.keys
    for name in (keys.kl, keys.entropy, keys.cut_off or keys.length, *block.parts):
        if name and (value := block.mean(name)) is not None:
            context.curve("other", name).append((block.last_step, value))


RULE = RuleSpec(
    name=faults.NAME,
    about="An RL run whose reward falls or gives no signal",
    defaults=SensitivitySettings(),
    judge=RlCollapse,
    harm=Harm.RUINED,
    explains=("not_learning", "loss_spike", "loss_divergence", "eval_regression"),
    explained_by=("non_finite", "loss_divergence", "not_learning"),
)
