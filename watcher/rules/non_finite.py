"""Finds NaN and Infinity in any loss or component of one, and NaN in the final weights."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite, nan

from msgspec import field

from watcher.model.incident import Fault, Severity, Verdict
from watcher.model.rows import Row
from watcher.model.text import number
from watcher.rules.base import MAX_FOLLOWED, Context, Harm, Rule, RuleSpec
from watcher.rules.dead_loss import CONFIRMING_ROWS, DeadLossDetector, death
from watcher.rules.debounce import RELAPSE, Debounce
from watcher.rules.settings import RuleSettings

NAME = "non_finite"
SIDE_NAN = "non_finite_aside"  # the incident key of a NaN beside healthy training
MAX_PATIENCE = 1000  # rows; each recovery makes the next change of mind slower

_SIDE_ADVICE = "Look for examples whose labels are all masked or cut off, and for fp16 overflow."


class NonFinite(Rule):
    detector: DeadLossDetector = field(default_factory=DeadLossDetector)
    dead: bool = False
    dead_training: Debounce = field(default_factory=Debounce)
    patience: int = CONFIRMING_ROWS
    finite_evals: dict[str, int] = field(default_factory=dict)  # the step when each last was
    dead_evals: list[str] = field(default_factory=list)
    # Other losses that are not finite now, and through how many sound training rows.
    side_losses: dict[str, int] = field(default_factory=dict)
    side_open: bool = False
    side_patience: int = CONFIRMING_ROWS

    def judge(self, rows: Sequence[Row], context: Context) -> Iterator[Verdict]:
        if not RULE.of(context.rules).enabled:
            return
        # Sound rows raise nothing, and only the latest two leave a trace, so the rest are skipped.
        limit, skipped = self._limit(), list[Row]()
        for index, row in enumerate(rows):
            loss = row.loss
            if (
                loss is not None
                and limit < loss < inf
                and row.evals is None
                and isfinite(sum(row.values.values(), row.grad_norm or 0.0))
            ):
                skipped.append(row)
            else:
                self._catch_up(skipped)
                yield from self._examine(index, row)
                limit = self._limit()
        self._catch_up(skipped)

    def blind(self, context: Context) -> dict[str, str]:
        seen = self.detector.profile.first_loss is not None or self.finite_evals or self.side_open
        return {NAME: context.without_loss()} if RULE.of(context.rules).enabled and not seen else {}

    def doubted_after(self) -> int | None:
        return self.detector.good_step if self.detector.in_doubt else None

    def _limit(self) -> float:
        return inf if self.dead or self.side_losses else self.detector.limit()

    def _catch_up(self, skipped: list[Row]) -> None:
        for row in skipped[-2:]:
            self.detector.take(row, row.loss or 0.0)
        skipped.clear()

    def _examine(self, index: int, row: Row) -> Iterator[Verdict]:
        fault, sound = None, False
        if row.loss is not None:
            fault = self.detector.take(row, row.loss)
            sound = not fault and self.detector.sound_step == row.step
            if fault:
                self.dead_training.opens()
            elif sound:
                self.dead_training.resolves(self.patience)
        if row.evals:
            eval_fault = self._take_evals(row.step, row.evals)
            fault = fault or eval_fault
        if row.nan_weight:
            self.dead_training.opens()
            message = f"Training ended with NaN in the weights, first in {row.nan_weight}."
            fault = death(message, nan, self.detector.good_step, "weights")

        if fault and not self.dead:
            self.dead = True
            yield Verdict(index, NAME, fault)
        elif self.dead and not (self.dead_training.is_open or self.dead_evals):
            self.dead, self.patience = False, min(self.patience * RELAPSE, MAX_PATIENCE)
            yield Verdict(index, NAME, None)
        if not self.dead:
            yield from self._take_side_losses(index, row, sound)

    def _take_evals(self, step: int, evals: dict[str, float]) -> Fault | None:
        """A NaN blames the weights, unless that eval never worked and training looks sound."""
        fault = None
        for name, value in evals.items():
            if not _is_loss(name):
                continue
            if isfinite(value):
                if name in self.finite_evals or len(self.finite_evals) < MAX_FOLLOWED:
                    self.finite_evals[name] = step
                if name in self.dead_evals:
                    self.dead_evals.remove(name)
            elif name in self.finite_evals or (self.detector.in_doubt and not self.side_open):
                if name not in self.dead_evals and len(self.dead_evals) < MAX_FOLLOWED:
                    self.dead_evals.append(name)
                good_step = self.finite_evals.get(name, 0)
                if self.detector.in_doubt:
                    good_step = max(good_step, self.detector.good_step)
                fault = fault or death(f"{name} is {number(value)}.", value, good_step, name)
        return fault

    def _take_side_losses(self, index: int, row: Row, sound: bool) -> Iterator[Verdict]:
        """A component is often NaN for a batch that lacks its data, so it has to persist.

        An eval loss does not: it already covers a whole data set.
        """
        known = self.side_losses
        for name, value in row.values.items():
            if isfinite(value):
                if known:
                    known.pop(name, None)
            elif _is_loss(name) and name != "loss" and len(known) < MAX_FOLLOWED:
                known.setdefault(name, MAX_PATIENCE if name in (row.evals or ()) else 0)
        if sound:
            for name in known:
                known[name] += 1
        if self.side_open and not known:
            self.side_open = False
            self.side_patience = min(self.side_patience * RELAPSE, MAX_PATIENCE)
            yield Verdict(index, SIDE_NAN, None)
        elif not self.side_open:
            for name, count in known.items():
                if count >= self.side_patience and name in row.values:
                    self.side_open = True
                    yield Verdict(index, SIDE_NAN, _side_fault(name, row.values[name]))
                    break


def _is_loss(name: str) -> bool:
    return "loss" in name.lower() and "scale" not in name


def _side_fault(name: str, value: float) -> Fault:
    return Fault(
        rule=NAME,
        severity=Severity.WARNING,
        message=f"{name} is {number(value)}, though the training loss shows no fault.",
        metric=name,
        value=value,
        advice=_SIDE_ADVICE,
    )


RULE = RuleSpec(
    name=NAME,
    about="A loss that is NaN, infinite or dead at zero",
    defaults=RuleSettings(),
    judge=NonFinite,
    harm=Harm.RUINED,
    # A dead run is bound to be killed.
    explains=("loss_spike", "loss_divergence", "eval_regression", "stall"),
    fatal=True,
    minor_keys=(SIDE_NAN,),
)
