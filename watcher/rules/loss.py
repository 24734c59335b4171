"""A training loss that rises: `loss_spike`, and `loss_divergence` if it stays up or creeps up."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite, log
from statistics import median_high

from msgspec import field
from msgspec.structs import replace

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Harm, Rule, RuleSpec
from watcher.rules.loss_baseline import BLOWN_UP, LEVEL_ROWS, Baseline
from watcher.rules.loss_episode import (
    DIVERGENCE,
    LENGTH_GROUP_STEPS,
    SPIKE,
    Episode,
    unlog,
)
from watcher.rules.loss_gradient import GradientGrowth
from watcher.rules.loss_harmless import epoch_allowance, may_be_hard_batch, may_begin_tooth
from watcher.rules.loss_kind import is_policy_row, near_zero, rounding_error
from watcher.rules.settings import RuleSet, SensitivitySettings

RISE = "loss"  # the one incident key of both rules, so that the second is an escalation
SCALE = {"low": 1.5, "normal": 1.0, "high": 0.7}  # of a margin, by sensitivity

TOP_ROWS, OVER_TOP = 8, 0.35  # a spike also clears the latest rows by this much of its margin
CREEP_STEPS = 300  # a small rise has to last this long
CREEP_SHARE = 0.02  # and be this much of the first loss, or it undoes nothing worth having
POLICY_LEVEL = 3.0  # a policy loss means nothing until it is well above this

_POLICY_BLIND = (
    "the loss is about zero or below by design, so only a blow-up shows; "
    "add a custom_rules entry on a key that measures progress"
)


class LossRise(Rule):
    baseline: Baseline = field(default_factory=Baseline)
    gradient: GradientGrowth = field(default_factory=GradientGrowth)
    episode: Episode | None = None
    first_loss: float | None = None
    policy: bool = False
    rewarded: bool = False  # so `rl_collapse` sees what a policy loss cannot show
    least_level: float = inf  # a lower level counts as this one; a logarithm
    first_tooth_until: int = LENGTH_GROUP_STEPS  # a step; until then a climb may be a sawtooth
    epoch: float | None = None  # of the previous row

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        rules = context.rules
        diverges = DIVERGENCE_RULE.of(rules).enabled
        if not (diverges or SPIKE_RULE.of(rules).enabled):
            return
        baseline, gradient = self.baseline, self.gradient
        logs, steps, norms = baseline.logs, baseline.steps, gradient.block
        low, high = self._ordinary_range(rules)
        high_norm, epoch = gradient.ordinary_below(), self.epoch
        for index, row in enumerate(rows):
            loss, norm = row.loss, row.grad_norm
            if loss is None:
                continue
            if low < loss < high:
                logs.append(log(loss))
                steps.append(row.step)
            elif low == 1 and -inf < loss <= 1:  # a policy loss, which counts as 1
                logs.append(0.0)
                steps.append(row.step)
            else:
                self.epoch = epoch
                for fault in self._examine(row, loss, rules):
                    if fault or not gradient.is_open:
                        yield Verdict(index, RISE, fault, self.sound_from())
                low, high = self._ordinary_range(rules)
            epoch = row.epoch
            if len(logs) >= baseline.due:
                baseline.refresh()
                low, high = self._ordinary_range(rules)
            if not norm:
                continue
            if norm < high_norm:
                norms.append(norm)
                if len(norms) >= gradient.block_size:
                    gradient.close_block(row.step)
                    high_norm = gradient.ordinary_below()
            elif diverges and isfinite(norm):
                if gradient.take(row.step, norm) and not (self.episode and self.episode.told):
                    yield Verdict(index, RISE, gradient.fault(norm) if gradient.is_open else None)
                high_norm = gradient.ordinary_below()
        self.epoch = epoch

    def blind(self, context: Context) -> dict[str, str]:
        if self.first_loss is None:
            reason = context.without_loss()
        elif self.policy and not self.rewarded:
            reason = _POLICY_BLIND
        elif not (self.policy or self.baseline.count):
            reason = "the loss has only been zero or not finite; check that labels are not masked"
        else:
            return {}
        return {name: reason for name, spec in _SPECS.items() if spec.of(context.rules).enabled}

    def sound_from(self) -> int | None:
        return self.episode.sound_from() if self.episode and not self.gradient.is_open else None

    def doubted_after(self) -> int | None:
        """The last good step, while a rise is neither reported nor over."""
        episode = self.episode
        return episode.good_step if episode and not (episode.told or self.sound_from()) else None

    def _ordinary_range(self, rules: RuleSet) -> tuple[float, float]:
        """A loss within this needs only to be remembered."""
        baseline = self.baseline
        if self.episode or not baseline.count or baseline.steps[-1] <= LENGTH_GROUP_STEPS:
            return inf, inf
        spike = max(baseline.level, self.least_level) + self._spike_margin(rules)
        climb = max(baseline.floor, self.least_level) + self._climb_margin(rules)
        return float(self.policy), unlog(min(spike, climb))

    def _spike_margin(self, rules: RuleSet) -> float:
        return self.baseline.spike_margin * SCALE[SPIKE_RULE.of(rules).sensitivity]

    def _climb_margin(self, rules: RuleSet) -> float:
        """How far above the floor the level may be. Less, once a rise has gone on for long."""
        settings, baseline = DIVERGENCE_RULE.of(rules), self.baseline
        if not settings.enabled:
            return inf
        scale, floor = SCALE[settings.sensitivity], max(baseline.floor, self.least_level)
        margin = scale * baseline.climb_margin
        if baseline.steps[-1] < self.first_tooth_until and not baseline.floor_doubt:
            return max(margin, BLOWN_UP)
        window_margin = scale * baseline.window_margin
        if baseline.window_level > max(baseline.window_floor, self.least_level) + window_margin:
            margin = min(margin, window_margin)
        if baseline.steps[-1] - baseline.floor_step >= CREEP_STEPS:
            worthwhile = log(1 + CREEP_SHARE * abs(self.first_loss or 0.0) / unlog(floor))
            creep = max(scale * baseline.creep_margin, worthwhile)
            if min(baseline.logs[-LEVEL_ROWS:]) > floor + creep / 2:
                margin = min(margin, creep)
        return margin

    def _examine(self, row: Row, loss: float, rules: RuleSet) -> Iterator[Fault | None]:
        if self.first_loss is None:
            self.first_loss = loss if isfinite(loss) else 0.0
            self.least_level = log(near_zero(loss))
            self.policy, self.rewarded = is_policy_row(row), bool(row.rl and row.rl.reward)
        if self.policy or -inf < loss < -rounding_error(self.first_loss):
            self.least_level, self.policy = log(POLICY_LEVEL), True
        if not isfinite(loss) or (loss <= 0 and not self.policy):
            return  # `non_finite` speaks for these
        value = log(max(loss, 1.0) if self.policy else loss)

        if self.episode:
            yield from self._follow(self.episode, row.step, value, rules)
        elif episode := self._find_rise(row, value, rules):
            self.episode = episode
            # With a NaN gradient the run may be dying, which the next row will show.
            if isfinite(row.grad_norm or 0.0):
                yield from self._announce(episode, rules)
        else:
            self.baseline.add(row.step, value)

    def _find_rise(self, row: Row, value: float, rules: RuleSet) -> Episode | None:
        baseline, logs = self.baseline, self.baseline.logs
        if not baseline.count:
            return None
        level, floor = max(baseline.level, self.least_level), max(baseline.floor, self.least_level)
        spike, climb = self._spike_margin(rules), self._climb_margin(rules)
        if may_be_hard_batch(baseline, self.first_loss or 0.0, value, level):
            spike, held = inf, min(value, *logs[-LEVEL_ROWS:])
        else:
            held = min(value, median_high([value, *logs[1 - LEVEL_ROWS :]]))
        bump = epoch_allowance(self.epoch, row.epoch, spike)
        if value > max(level + spike + bump, max(logs[-TOP_ROWS:]) + OVER_TOP * spike):
            if may_begin_tooth(baseline, row.step, value):
                self.first_tooth_until = max(self.first_tooth_until, 2 * baseline.steps[-1])
                return None
            rule, normal, base, margin = SPIKE, baseline.normal(), level, spike
            good_step = baseline.step_before_rise()
        elif held > floor + climb:
            rule, normal, base, margin = DIVERGENCE, baseline.floor, floor, climb
            good_step = baseline.floor_step
        else:
            return None
        return Episode(
            rule=rule,
            loss=row.loss or 0.0,
            normal=normal,
            base=base,
            margin=margin,
            good_step=good_step,
            last_high_step=row.step,
            latest=[logs[-1], value],
        )

    def _announce(self, episode: Episode, rules: RuleSet) -> Iterator[Fault]:
        if not episode.told and _SPECS[episode.rule].of(rules).enabled:
            episode.told = Severity.WARNING
            yield episode.warning()

    def _follow(
        self, episode: Episode, step: int, value: float, rules: RuleSet
    ) -> Iterator[Fault | None]:
        yield from self._announce(episode, rules)
        episode.take(step, value)
        if episode.calm_rows:
            self.baseline.add(step, value)
        if episode.has_healed(step):
            self.baseline.recover(episode.height)
            if episode.told:
                yield None
            self.episode = None
        elif (
            episode.told is not Severity.CRITICAL
            and DIVERGENCE_RULE.of(rules).enabled
            and episode.has_lasted(step, SCALE[DIVERGENCE_RULE.of(rules).sensitivity])
        ):
            episode.told = Severity.CRITICAL
            yield episode.critical()


SPIKE_RULE = RuleSpec(
    name=SPIKE,
    about="A jump in the loss",
    defaults=SensitivitySettings(),
    judge=LossRise,
    harm=Harm.RUINED,
    explains=("eval_regression",),
    keys=(RISE,),
)
DIVERGENCE_RULE = replace(SPIKE_RULE, name=DIVERGENCE, about="A loss that stays up or climbs")
_SPECS = {SPIKE: SPIKE_RULE, DIVERGENCE: DIVERGENCE_RULE}
