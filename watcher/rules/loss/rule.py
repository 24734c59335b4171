"""Decides which rows begin a rise of the loss, and which are only the data's own bumps."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite, log
from statistics import median_high

from msgspec import Struct, field
from msgspec.structs import replace

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.rules.base import MAX_FOLLOWED, Context, Harm, Rule, RuleSpec
from watcher.rules.loss.baseline import BEST_ROWS, BLOWN_UP, LEVEL_ROWS, SMOOTH, Baseline
from watcher.rules.loss.episode import (
    CALM_ROWS,
    DIVERGENCE,
    LENGTH_GROUP_STEPS,
    SMALL_RISE_STEPS,
    SPIKE,
    Episode,
    Step,
    unlog,
)
from watcher.rules.loss.gradient import GradientGrowth
from watcher.rules.profile import Profile
from watcher.rules.roles import LEARNED, LOSS
from watcher.rules.series import WINDOW
from watcher.rules.settings import RuleSet, SensitivitySettings

RISE = "loss"  # the one incident key of both rules, so that the second is an escalation
SENSITIVITY = {"low": 1.5, "normal": 1.0, "high": 0.7}  # times a margin

OVER_TOP = 0.35  # a spike also clears the latest rows by this much of its margin
WORTHWHILE = 0.02  # of the first loss: a smaller rise undoes nothing worth having
POLICY_LEVEL = 3.0  # a policy loss means nothing until it is well above this
HARD_BATCH, HARD_EXAMPLES = 1.5, 20.0  # the most that wrong answers cost: a step, and in all
FEW_CLASSES = (0.5, 1.2)  # a classifier starts at ln 2 or ln 3, or else with even rows

_RISES = (LOSS.jump, LOSS.step, LOSS.worsening, LOSS.creep)
_POLICY_BLIND = (
    "the loss is about zero or below by design, so only a blow-up shows; "
    "add a custom_rules entry on a key that measures progress"
)


class Tuning(Struct, frozen=True):
    """The settings of both rules: which are on, and by what their margins are multiplied."""

    enabled: tuple[str, ...]
    jump: float
    climb: float  # infinite if `loss_divergence` is off
    least_rise: float  # the smallest margin of all

    @classmethod
    def of(cls, rules: RuleSet) -> "Tuning":
        enabled = tuple(name for name, spec in _SPECS.items() if spec.of(rules).enabled)
        jump, climb = (SENSITIVITY[spec.of(rules).sensitivity] for spec in _SPECS.values())
        least_rise = min(jump, climb) * min(each.least for each in _RISES)
        return cls(enabled, jump, climb if DIVERGENCE in enabled else inf, least_rise)


class NewTerm(Struct):
    """A part that has joined the loss, and whose weight may still be ramping up."""

    name: str
    until: float  # a step
    ceiling: float  # of the loss that it can explain
    value: float = 0.0  # when it last explained a rise


class LossRise(Rule):
    profile: Profile = field(default_factory=Profile)
    baseline: Baseline = field(default_factory=Baseline)
    gradient: GradientGrowth = field(default_factory=GradientGrowth)
    episode: Episode | None = None
    step_up: Step | None = None
    terms: list[str] = field(default_factory=list)  # the parts of the loss that have been logged
    new_term: NewTerm | None = None
    least_level: float = inf  # a lower level counts as this one; a logarithm
    first_tooth_until: int = LENGTH_GROUP_STEPS  # a step; until then a climb may be a sawtooth
    epoch: float | None = None  # of the previous row

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        tuning, gradient, profile = Tuning.of(context.rules), self.gradient, self.profile
        if not tuning.enabled:
            return
        limit, high_norm, epoch = self._limit(tuning), gradient.limit(), self.epoch
        values, steps, due = self.baseline.values, self.baseline.steps, self.baseline.due
        policy, known, norms = profile.policy, profile.first_gap, gradient.block
        for index, row in enumerate(rows):
            loss, norm = row.loss, row.grad_norm
            if loss is None:
                continue
            if not known or (loss < 0.0 and not policy):
                self._take_kind(row, loss)
                policy, known, limit = profile.policy, profile.first_gap, self._limit(tuning)
            if policy and -inf < loss < 1.0:
                loss = 1.0
            if 0.0 < loss < inf:  # `non_finite` speaks for any other
                value = log(loss)
                if value > limit:
                    self.epoch = epoch
                    for fault in self._examine(row, value, tuning):
                        if fault or not gradient.is_open:
                            yield Verdict(index, RISE, fault, self.sound_from())
                    values, steps = self.baseline.values, self.baseline.steps
                    due, limit = self.baseline.due, self._limit(tuning)
                else:
                    values.append(value)
                    steps.append(row.step)
                if len(values) >= due:
                    self.baseline.refresh()
                    self._note_terms(row)
                    due, limit = self.baseline.due, self._limit(tuning)
            epoch = row.epoch
            if not norm:
                continue
            if norm < high_norm:
                norms.append(norm)
                if len(norms) >= gradient.block_size:
                    gradient.close_block(row.step)
                    high_norm = gradient.limit()
            elif DIVERGENCE in tuning.enabled and isfinite(norm):
                if gradient.take(row.step, norm) and not (self.episode and self.episode.told):
                    yield Verdict(index, RISE, gradient.fault(norm) if gradient.is_open else None)
                high_norm = gradient.limit()
        self.epoch = epoch

    def blind(self, context: Context) -> dict[str, str]:
        profile = self.profile
        if profile.first_loss is None:
            reason = context.without_loss()
        elif profile.policy and not profile.rewarded:
            reason = _POLICY_BLIND
        elif not (profile.policy or self.baseline.count):
            reason = "the loss has only been zero or not finite; check that labels are not masked"
        else:
            return {}
        return dict.fromkeys(Tuning.of(context.rules).enabled, reason)

    def sound_from(self) -> int | None:
        return self.episode.sound_from() if self.episode and not self.gradient.is_open else None

    def doubted_after(self) -> int | None:
        """Return the last good step, while a rise is neither reported nor over."""
        episode = self.episode
        return episode.good_step if episode and not (episode.told or self.sound_from()) else None

    def _take_kind(self, row: Row, loss: float) -> None:
        """Let the loss tell what kind of run this is."""
        profile = self.profile
        was_late = profile.starts_late
        profile.take_loss(row, loss)
        if profile.starts_late and not was_late:
            self.baseline.starts_late(profile.first_gap)
        self.least_level = log(POLICY_LEVEL if profile.policy else profile.near_zero)

    def _limit(self, tuning: Tuning) -> float:
        """Return a value up to which a row can begin no rise of any kind."""
        baseline = self.baseline
        if self.episode or self.step_up:
            return -inf
        # For one row, the noise is not worth measuring.
        if baseline.due - len(baseline.values) <= 1:
            return min(baseline.median, baseline.best) + tuning.least_rise
        jump = min(tuning.jump * baseline.jump_margin(), self._step_margin(tuning))
        climb = min(self._climb_margins(tuning))
        return min(self._above(baseline.median, jump), self._above(baseline.best, climb))

    def _above(self, level: float, margin: float) -> float:
        return max(level, self.least_level) + margin

    def _worthwhile(self, level: float) -> float:
        return log(1 + WORTHWHILE * self.profile.untrained / unlog(self._above(level, 0)))

    def _step_margin(self, tuning: Tuning) -> float:
        if self.profile.policy:
            return inf
        margin = tuning.climb * self.baseline.step_margin()
        return max(margin, self._worthwhile(self.baseline.median))

    def _climb_margins(self, tuning: Tuning) -> tuple[float, float]:
        """Return how far above the best the level may be, and each of the latest rows."""
        baseline, scale = self.baseline, tuning.climb
        margin, step = scale * baseline.climb_margin(), baseline.steps[-1]
        if step < self.first_tooth_until and not baseline.best_doubt:
            return max(margin, BLOWN_UP), inf
        window = scale * baseline.window_margin()
        if baseline.window_level > self._above(baseline.window_best, window):
            margin = min(margin, window)
        if step - baseline.best_step >= SMALL_RISE_STEPS:
            creep = max(scale * baseline.creep_margin(), self._worthwhile(baseline.best))
            if min(baseline.values[-LEVEL_ROWS:]) > self._above(baseline.best, creep / 2):
                margin = min(margin, creep)
        # Near zero the noise is wide, and reaches up from the true best.
        lasting = baseline.lasting_margin() - (self._above(baseline.best, 0) - baseline.best)
        return margin, scale * max(lasting, BLOWN_UP)

    def _examine(self, row: Row, value: float, tuning: Tuning) -> Iterator[Fault | None]:
        if self.episode:
            yield from self._follow(self.episode, row.step, value, tuning)
            return
        episode = self._find_rise(row, value, tuning) or self._find_step(row, value, tuning)
        # A term that joins the loss lifts it, as a vocoder's adversarial loss does.
        if (episode or self.step_up) and self._new_term_explains(row, value):
            self.baseline = Baseline(first_gap=round(self.baseline.steps_per_row()))
            self.step_up = episode = None
        if episode:
            self.episode, self.step_up = episode, None
            # With a NaN gradient the run may be dying, which the next row will show.
            if isfinite(row.grad_norm or 0.0):
                yield from self._announce(episode, tuning)
        else:
            self.baseline.append(row.step, value)

    def _note_terms(self, row: Row) -> None:
        known, baseline = self.terms, self.baseline
        new = [name for name in row.values if "loss" in name and name not in known]
        if not new:
            return
        new = [name for name in new if row.values[name] and name not in (row.evals or ())]
        if new and baseline.count > 1 and len(known) < MAX_FOLLOWED:
            until = row.step + WINDOW * baseline.steps_per_row()
            self.new_term = NewTerm(new[0], until, baseline.median + BLOWN_UP)
        known += new[: MAX_FOLLOWED - len(known)]

    def _new_term_explains(self, row: Row, value: float) -> bool:
        self._note_terms(row)
        term = self.new_term
        if not term or row.step > term.until or value >= term.ceiling:
            return False
        size = abs(row.values.get(term.name, 0.0))
        has_grown = size > term.value * unlog(LOSS.jump.least)
        if has_grown:
            term.value = size
        return has_grown

    def _find_rise(self, row: Row, value: float, tuning: Tuning) -> Episode | None:
        baseline, values = self.baseline, self.baseline.values
        level, best = self._above(baseline.median, 0), self._above(baseline.best, 0)
        jump = tuning.jump * baseline.jump_margin()
        climb, lasting = self._climb_margins(tuning)
        lowest = min(value, *values[-LEVEL_ROWS:])
        if self._may_be_hard_batch(value, level):
            jump, held = inf, lowest
        else:
            held = min(value, median_high([value, *values[1 - LEVEL_ROWS :]]))
        top = max(values[-CALM_ROWS:]) + OVER_TOP * jump
        if value > max(level + jump + self._epoch_allowance(row.epoch, jump), top):
            if self._may_begin_tooth(row.step, value):
                self.first_tooth_until = max(self.first_tooth_until, 2 * baseline.steps[-1])
                return None
            good_step = baseline.step_before_rise()
            return self._begin(SPIKE, row, value, baseline.normal(), level, jump, good_step)
        if held > best + climb or lowest > best + lasting:
            margin, good_step = min(climb, lasting), baseline.best_step
            return self._begin(DIVERGENCE, row, value, baseline.best, best, margin, good_step)
        return None

    def _find_step(self, row: Row, value: float, tuning: Tuning) -> Episode | None:
        baseline, step = self.baseline, self.step_up
        if step is None:
            if value > self._above(baseline.median, margin := self._step_margin(tuning)):
                normal = self._above(median_high(baseline.values[-2 * BEST_ROWS :]), 0)
                self.step_up = Step(normal, margin, baseline.step_before_rise(), row.step, [value])
        elif not step.holds(value):
            self.step_up = None
        elif step.has_lasted(row.step):
            normal, margin = step.normal, step.margin
            return self._begin(DIVERGENCE, row, value, normal, normal, margin, step.good_step)
        return None

    def _begin(
        self,
        rule: str,
        row: Row,
        value: float,
        normal: float,
        base: float,
        margin: float,
        good: int,
    ) -> Episode:
        steps = self.baseline.steps
        onset = good + round(self.baseline.steps_per_row())
        if good >= steps[0]:
            onset = next((step for step in steps if step > good), row.step)
        latest = [self.baseline.latest, value]
        return Episode(rule, row.loss or 0.0, normal, base, margin, good, onset, row.step, latest)

    def _may_be_hard_batch(self, value: float, level: float) -> bool:
        """Return whether a few wrong answers, in a run that has learned, explain this row.

        The noise tells how many examples a row is the mean of, and so what one of them can add.
        It cannot yet in a steep descent, nor once wrong answers are too rare to show in it.
        """
        baseline, profile, normal = self.baseline, self.profile, unlog(level)
        excess, steps = unlog(value) - normal, baseline.steps_per_row()
        is_smooth = steps > 1 and baseline.jitter < SMOOTH
        if normal < profile.vanishing:
            return not is_smooth and excess * steps < HARD_BATCH * min(steps, 2)
        least, most = FEW_CLASSES
        classifies = least < profile.untrained < (log(100) if baseline.starts_even else most)
        if not (classifies and normal < (1 - 2 * LEARNED.least) * profile.untrained):
            return False
        is_descending = level < median_high(baseline.values) - LOSS.worsening.least
        is_descending |= baseline.count <= WINDOW + BEST_ROWS and baseline.starts_even
        shows_in_noise = excess < HARD_EXAMPLES * baseline.jitter**2
        return excess * steps < HARD_BATCH and (shows_in_noise or (is_descending and not is_smooth))

    def _may_begin_tooth(self, step: int, value: float) -> bool:
        """Return whether the loss is only back at its start, where the first length group can end.

        Several GPUs share a group, which makes it half as long or less.
        """
        before = self.baseline.steps[-1]
        group_ends = before <= LENGTH_GROUP_STEPS / 2 or before <= LENGTH_GROUP_STEPS < step
        return group_ends and value < max(self.baseline.values) + LOSS.jump.least

    def _epoch_allowance(self, now: float | None, margin: float) -> float:
        """An epoch can end on its leftover batches, and begin with the longest examples."""
        before = self.epoch
        if before is None or now is None or not 0 < now - before < 0.25:
            return 0.0  # with only a few rows to an epoch, too many rows would be excused
        return min(log(2), 1.5 * margin) if before % 1 == 0 or now // 1 > before // 1 else 0.0

    def _announce(self, episode: Episode, tuning: Tuning) -> Iterator[Fault]:
        if not episode.told and episode.rule in tuning.enabled:
            episode.told = Severity.WARNING
            yield episode.warning()

    def _follow(
        self, episode: Episode, step: int, value: float, tuning: Tuning
    ) -> Iterator[Fault | None]:
        yield from self._announce(episode, tuning)
        episode.take(step, value)
        if episode.calm_rows:
            self.baseline.append(step, value)
        if episode.has_healed(step):
            self.baseline.recover(episode.height)
            if episode.told:
                yield None
            self.episode = None
        elif (
            episode.told is not Severity.CRITICAL
            and DIVERGENCE in tuning.enabled
            and episode.has_lasted(step, tuning.climb)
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
