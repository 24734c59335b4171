"""A training loss that rises: `loss_spike`, and `loss_divergence` if it stays up or creeps up."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite, log

from msgspec import field
from msgspec.structs import replace

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.rules.base import Context, Harm, Rule, RuleSpec
from watcher.rules.loss_baseline import LEVEL_ROWS, MIN_SPIKE, Baseline, median
from watcher.rules.loss_episode import DIVERGENCE, SPIKE, Episode, unlog
from watcher.rules.loss_kind import NO_LOSS, is_policy_row, near_zero, rounding_error
from watcher.rules.settings import (
    RuleSet,
    SensitivitySettings,
)

RISE = "loss"  # the one incident key of both rules, so that the second is an escalation
SCALE = {"low": 1.5, "normal": 1.0, "high": 0.7}  # of a margin, by sensitivity

TOP_ROWS, OVER_TOP = 8, 0.35  # a spike also clears the latest rows by this much of its margin
SHELF_ROWS, SHELF = 3, 0.7  # so many high rows together need only this much of it
CLIMB_ROWS = 9  # most of these have to be high
EPOCH_BUMP, EPOCH_MARGINS = log(2), 1.5  # the lesser is allowed on top where two epochs meet
HABIT_ROWS, HABIT_HEIGHT = 100, log(2.7)  # mild rises that heal this close together are a habit
BEYOND_DOUBT = log(20)  # less than this over the very first rows may be batch noise
STEADY_STEPS = 200  # unless each row is a mean over this many steps
POLICY_LEVEL = 3.0  # a policy loss means nothing until it is well above this

_POLICY_BLIND = (
    "the loss is about zero or below by design, as in GRPO, so only a blow-up shows; "
    "add a custom_rules entry on reward or kl"
)


class LossRise(Rule):
    baseline: Baseline = field(default_factory=Baseline)
    episode: Episode | None = None
    policy: bool = False
    least_level: float | None = None  # a lower level counts as this one; a logarithm
    rounding: float = 0.0
    epoch: float | None = None  # of the previous row
    habit_until: int = 0  # a count of rows

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        rules = context.rules
        if not (SPIKE_RULE.of(rules).enabled or DIVERGENCE_RULE.of(rules).enabled):
            return
        baseline = self.baseline
        logs, steps = baseline.logs, baseline.steps
        low, high = self._ordinary_range(rules)
        for index, row in enumerate(rows):
            loss = row.loss
            if loss is None:
                continue
            if low < loss < high:
                logs.append(log(loss))
                steps.append(row.step)
            else:
                for fault in self._examine(row, loss, rules):
                    yield Verdict(index, RISE, fault, self.sound_from())
                low, high = self._ordinary_range(rules)
            self.epoch = row.epoch
            if len(logs) >= baseline.due:
                baseline.refresh()
                low, high = self._ordinary_range(rules)

    def blind(self, context: Context) -> dict[str, str]:
        if self.policy:
            reason = _POLICY_BLIND
        elif self.least_level is None:
            reason = NO_LOSS
        elif not self.baseline.count:
            reason = "the loss has only been zero or not finite; check that labels are not masked"
        else:
            return {}
        return {name: reason for name, spec in _SPECS.items() if spec.of(context.rules).enabled}

    def sound_from(self) -> int | None:
        return self.episode.sound_from() if self.episode else None

    def doubted_after(self) -> int | None:
        """The last good step, while a rise is neither confirmed nor over."""
        episode = self.episode
        return episode.good_step if episode and not (episode.told or self.sound_from()) else None

    def _margins(self, rules: RuleSet) -> tuple[float, float, float]:
        """How far above normal one row, a shelf of rows and a climb may be."""
        spike = self.baseline.spike_margin * SCALE[SPIKE_RULE.of(rules).sensitivity]
        shelf = max(SHELF * spike, min(spike, MIN_SPIKE))
        climb = self.baseline.climb_margin * SCALE[DIVERGENCE_RULE.of(rules).sensitivity]
        return spike, shelf, climb if DIVERGENCE_RULE.of(rules).enabled else inf

    def _has_drifted(self, least: float, rules: RuleSet) -> bool:
        baseline, settings = self.baseline, DIVERGENCE_RULE.of(rules)
        below_least = max(0.0, least - baseline.broad_floor)
        margin = baseline.drift_margin * SCALE[settings.sensitivity]
        return settings.enabled and baseline.drift > below_least + margin

    def _ordinary_range(self, rules: RuleSet) -> tuple[float, float]:
        """A loss within this needs only to be remembered."""
        least = self.least_level
        if self.episode or least is None or self._has_drifted(least, rules):
            return inf, inf
        _, shelf, climb = self._margins(rules)
        level, floor = max(self.baseline.level, least), max(self.baseline.floor, least)
        return float(self.policy), unlog(min(level + shelf, floor + climb))

    def _examine(self, row: Row, loss: float, rules: RuleSet) -> Iterator[Fault | None]:
        if self.least_level is None:
            self.least_level, self.policy = log(near_zero(loss)), is_policy_row(row.values)
            self.rounding = rounding_error(loss)
        if self.policy or -inf < loss < -self.rounding:
            self.least_level, self.policy = log(POLICY_LEVEL), True
        if not isfinite(loss) or (loss <= 0 and not self.policy):
            return  # `non_finite` speaks for these
        value = log(max(loss, 1.0) if self.policy else loss)

        if self.episode:
            yield from self._follow(self.episode, row.step, value, rules)
        elif episode := self._find_rise(row, value, self.least_level, rules):
            self.episode = episode
            # With a NaN gradient the run may be dying, which the next row will show.
            if isfinite(row.grad_norm or 0.0):
                yield from self._announce(episode, rules)
        else:
            self._remember(row.step, value)

    def _remember(self, step: int, value: float) -> None:
        self.baseline.logs.append(value)
        self.baseline.steps.append(step)

    def _find_rise(self, row: Row, value: float, least: float, rules: RuleSet) -> Episode | None:
        baseline, logs = self.baseline, self.baseline.logs
        if not baseline.count:
            return None
        spike, shelf, climb = self._margins(rules)
        top = max(logs[-TOP_ROWS:])
        young = len(logs) < LEVEL_ROWS
        level = max(top if young else baseline.level, least)
        floor = max(baseline.floor, least)
        bump = min(EPOCH_BUMP, EPOCH_MARGINS * spike) if self._joins_epochs(row) else 0.0

        alone = value > max(level + spike + bump, top + OVER_TOP * spike)
        if alone or min(value, *logs[1 - SHELF_ROWS :]) > level + shelf:
            rule, normal, base, margin = SPIKE, baseline.normal(), level, spike if alone else shelf
            good_step = baseline.step_before_rise()
        elif min(value, median([value, *logs[1 - CLIMB_ROWS :]])) > floor + climb:
            rule, normal, base, margin = DIVERGENCE, baseline.floor, floor, climb
            good_step = baseline.floor_step
        elif self._has_drifted(least, rules) and value > baseline.broad_floor + baseline.drift:
            rule, normal, margin = DIVERGENCE, baseline.broad_floor, baseline.drift_margin
            base, good_step = max(normal, least), baseline.broad_floor_step
        else:
            return None
        may_be_noise = young and baseline.steps_per_row() < STEADY_STEPS
        return Episode(
            rule=rule,
            loss=row.loss or 0.0,
            normal=normal,
            base=base,
            margin=margin,
            good_step=good_step,
            last_high_step=row.step,
            latest=[logs[-1], value],
            rows_to_confirm=2 if may_be_noise and value < level + BEYOND_DOUBT else 0,
        )

    def _joins_epochs(self, row: Row) -> bool:
        """An epoch can end on its leftover batches, and begin with the longest examples."""
        before, now = self.epoch, row.epoch
        if before is None or now is None or not 0 < now - before < 0.25:
            return False  # with only a few rows to an epoch, too many rows would be excused
        return before % 1 == 0 or now // 1 > before // 1

    def _announce(self, episode: Episode, rules: RuleSet) -> Iterator[Fault]:
        if not (episode.told or episode.rows_to_confirm) and _SPECS[episode.rule].of(rules).enabled:
            episode.told = Severity.WARNING
            yield episode.warning()

    def _follow(
        self, episode: Episode, step: int, value: float, rules: RuleSet
    ) -> Iterator[Fault | None]:
        if episode.rows_to_confirm:
            if value < episode.base + episode.margin:
                self._remember(episode.last_high_step, episode.latest[-1])
                self._remember(step, value)
                self.episode = None
                return
            episode.rows_to_confirm -= 1
        yield from self._announce(episode, rules)
        episode.take(step, value)
        if episode.calm_rows:
            self._remember(step, value)
        if episode.has_healed(step):
            self._learn_from(episode)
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

    def _learn_from(self, healed: Episode) -> None:
        self.baseline.forget_floor()
        if healed.height < HABIT_HEIGHT:
            if self.baseline.count < self.habit_until:
                self.baseline.get_used_to(healed.height, healed.was_up)
            self.habit_until = self.baseline.count + HABIT_ROWS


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
