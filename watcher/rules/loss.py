"""A training loss that rises: `loss_spike`, and `loss_divergence` if it stays up or creeps up."""

from collections.abc import Iterator, Sequence
from math import exp, inf, isfinite, log

from msgspec import Struct, field

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.model.text import number
from watcher.rules.base import Context, Rule
from watcher.rules.loss_baseline import RECENT_ROWS, Baseline, median
from watcher.rules.loss_kind import NO_LOSS, is_policy_row, near_zero
from watcher.settings import Rules

CAUSE = "loss"
SCALE = {"low": 1.5, "normal": 1.0, "high": 0.7}  # of every margin

STILL_UP = 0.6  # of the margin that opened the incident
LASTING_ROWS, LASTING_STEPS = 7, 20
CALM_ROWS, CALM_STEPS = 8, 50
POLICY_LIMIT = 5.0  # a policy loss means nothing until it is far outside -1..1

_SPIKE_ADVICE = "If it recurs, look at the data around this step or lower the learning rate."
_DIVERGENCE_ADVICE = "Lower the learning rate or lengthen the warm-up, and check max_grad_norm."
_POLICY_BLIND = (
    "the loss is at or below zero by design, as in GRPO, so only a blow-up shows; "
    "add a custom_rules entry on reward or kl"
)


class Rise(Struct, kw_only=True):
    """The trouble in progress. `normal` and `margin` are frozen from before it."""

    normal: float
    margin: float
    good_step: int
    last_high_step: int
    latest: list[float] = []
    up_rows: int = 0
    up_since: int = 0  # a step
    calm_rows: int = 0
    told: Severity | None = None


class LossRise(Rule):
    baseline: Baseline = field(default_factory=Baseline)
    rise: Rise | None = None
    harmless_below: float = 0.0  # set by the first loss
    policy: bool = False
    epoch: float | None = None

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        rules = context.rules
        if not (rules.loss_spike.enabled or rules.loss_divergence.enabled):
            return
        baseline = self.baseline
        logs, steps = baseline.logs, baseline.steps
        low, high = self._ordinary_range(rules)
        due = baseline.due
        for index, row in enumerate(rows):
            loss = row.loss
            if loss is None:
                continue
            if low < loss < high:
                logs.append(log(loss))
                steps.append(row.step)
                self.epoch = row.epoch
                if len(logs) < due:
                    continue
            else:
                yield from (Verdict(index, CAUSE, each) for each in self._examine(row, loss, rules))
                self.epoch = row.epoch
            if len(logs) >= due:
                baseline.refresh()
            low, high = self._ordinary_range(rules)
            due = baseline.due

    def blind(self, context: Context) -> dict[str, str]:
        if self.harmless_below and not self.policy:
            return {}
        reason = _POLICY_BLIND if self.policy else NO_LOSS
        names = ("loss_spike", "loss_divergence")
        return {name: reason for name in names if getattr(context.rules, name).enabled}

    def _margins(self, rules: Rules) -> tuple[float, float]:
        spike = self.baseline.spike_margin * SCALE[rules.loss_spike.sensitivity]
        climb = self.baseline.climb_margin * SCALE[rules.loss_divergence.sensitivity]
        return spike, climb if rules.loss_divergence.enabled else inf

    def _ordinary_range(self, rules: Rules) -> tuple[float, float]:
        """Losses that need only be remembered."""
        if self.rise or not self.baseline.count:
            return inf, inf
        spike, climb = self._margins(rules)
        line = _exp(min(self.baseline.level + spike, self.baseline.floor + climb))
        return self._least(), max(line, self.harmless_below)

    def _least(self) -> float:
        return self.harmless_below / 10 if self.policy else 0.0

    def _examine(self, row: Row, loss: float, rules: Rules) -> Iterator[Fault | None]:
        if not self.harmless_below:
            self.harmless_below = near_zero(loss)
            self.policy = is_policy_row(row.values)
        if self.policy or -inf < loss < 0:
            self.policy, self.harmless_below = True, POLICY_LIMIT
        if not isfinite(loss) or (loss == 0 and not self.policy):
            return  # `non_finite` speaks for these
        value = log(max(loss, self._least()))
        if self.rise:
            yield from self._follow(self.rise, row.step, value, rules)
        elif loss > self.harmless_below and (found := self._find_rise(row, value, rules)):
            self.rise, rule = found
            if getattr(rules, rule).enabled:
                self.rise.told = Severity.WARNING
                yield _opening(rule, self.rise, loss)
        else:
            self._remember(row.step, value)

    def _remember(self, step: int, value: float) -> None:
        self.baseline.logs.append(value)
        self.baseline.steps.append(step)

    def _find_rise(self, row: Row, value: float, rules: Rules) -> tuple[Rise, str] | None:
        baseline = self.baseline
        spike, climb = self._margins(rules)
        if value > baseline.level + spike:
            rule, normal, margin = "loss_spike", baseline.level, spike
            good_step = baseline.step_before_rise()
        elif median([*baseline.logs[1 - RECENT_ROWS :], value]) > baseline.floor + climb:
            rule, normal, margin = "loss_divergence", baseline.floor, climb
            good_step = baseline.floor_step
        else:
            return None
        rise = Rise(
            normal=normal,
            margin=margin,
            good_step=good_step,
            last_high_step=row.step,
            latest=[baseline.logs[-1], value],
        )
        return rise, rule

    def _follow(self, rise: Rise, step: int, value: float, rules: Rules) -> Iterator[Fault | None]:
        rise.latest = [*rise.latest[-2:], value]
        smoothed = median(rise.latest)
        harmless = log(self.harmless_below)
        up = smoothed > max(rise.normal + STILL_UP * rise.margin, harmless)
        if not (up and rise.up_rows):
            rise.up_rows, rise.up_since = 0, step
        rise.up_rows += up
        if up or value > max(rise.normal + rise.margin, harmless):
            rise.calm_rows, rise.last_high_step = 0, step
        else:
            rise.calm_rows += 1
            self._remember(step, value)

        if rise.calm_rows >= CALM_ROWS and step - rise.last_high_step >= CALM_STEPS:
            self.rise = None
            if rise.told:
                yield None
        elif (
            rise.told is not Severity.CRITICAL
            and rules.loss_divergence.enabled
            and rise.up_rows >= LASTING_ROWS
            and step - rise.up_since >= LASTING_STEPS
        ):
            rise.told = Severity.CRITICAL
            yield _fault(
                "loss_divergence", Severity.CRITICAL, "has stayed up, at", rise, _exp(smoothed)
            )


def _exp(value: float) -> float:
    return exp(min(value, 709.0))


def _opening(rule: str, rise: Rise, loss: float) -> Fault:
    verb = "jumped to" if rule == "loss_spike" else "has climbed to"
    return _fault(rule, Severity.WARNING, verb, rise, loss)


def _fault(rule: str, severity: Severity, verb: str, rise: Rise, loss: float) -> Fault:
    normal = _exp(rise.normal)
    return Fault(
        rule=rule,
        severity=severity,
        message=f"Loss {verb} {number(loss)}; about {number(normal)} was normal.",
        metric="loss",
        value=loss,
        normal=normal,
        good_step=rise.good_step,
        advice=_SPIKE_ADVICE if rule == "loss_spike" else _DIVERGENCE_ADVICE,
    )
