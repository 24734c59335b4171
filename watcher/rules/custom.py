"""The user's own rules: a condition over logged keys that must hold for some rows in a row."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import compress, count

from msgspec import Struct, field

from watcher.model.incident import Fault, Verdict
from watcher.model.rows import Row
from watcher.model.text import number, printable
from watcher.rules.base import Context, Rule
from watcher.rules.debounce import Debounce
from watcher.rules.expression import (
    STEP,
    WINDOWS,
    Condition,
    Formula,
    calculator,
    compile_condition,
    is_eval,
)
from watcher.rules.settings import CustomRule

CALM_ROWS, CALM_EVALS, MAX_CALM = 5, 2, 100  # false judgements in a row that resolve an incident
SAMPLED_ROWS, MAX_NAMES = 20, 200  # for suggesting a key

_PLACEHOLDER = re.compile(r"\{`?([^{}`]+)`?\}")


class Tracker(Struct):
    """What one custom rule remembers."""

    when: str
    readings: dict[str, float] = {}  # the latest value of each key and of each full window
    windows: dict[str, list[float]] = {}
    arrived: dict[int, set[str]] = {}  # by formula: its keys so far, if they span rows
    holding: set[int] = set()  # the alternatives that were true when last judged
    debounce: Debounce = field(default_factory=Debounce)
    good_step: int = 0

    def condition(self) -> Condition:
        return compile_condition(self.when).given(self.readings)

    def judge(self, rule: CustomRule, rows: Sequence[Row]) -> Iterator[Verdict]:
        condition, readings, holding = self.condition(), self.readings, self.holding
        spellings, calculate = tuple(condition.spellings), calculator(readings)
        debounce = self.debounce
        for index in _rows_that_matter(condition, rows):
            row = rows[index]
            values, known = row.values, len(readings)
            for key in spellings:
                if key in values:
                    readings[key] = values[key]
            if len(readings) > known:
                condition = self._reread(condition)
            readings[STEP] = row.step
            slot = 0
            for window in condition.windows:
                slot += 1
                if self._is_due(slot, window.of, values):
                    self._slide(window.label, window.function, window.size, calculate(window.of))
            due = true = false = False
            for formula in condition.alternatives:
                slot += 1
                if self._is_due(slot, formula, values):
                    due, result = True, calculate(formula)
                    if result:
                        true = True
                        holding.add(slot)
                    elif result is not None and not (debounce.streak and self._reads_nan(formula)):
                        false = True
                        holding.discard(slot)
            if true:
                if debounce.opens(rule.for_rows, max_calm=MAX_CALM):
                    yield Verdict(index, rule.name, self._fault(rule, condition, row))
            elif due and not holding:
                self.good_step = row.step
                if false and debounce.resolves(CALM_EVALS if row.evals else CALM_ROWS):
                    yield Verdict(index, rule.name, None)

    def _reread(self, condition: Condition) -> Condition:
        """A new key may show that a slash divides, or that it is part of a name."""
        current = self.condition()
        if current.keys != condition.keys:
            self.arrived.clear()
            self.holding.clear()
        return current

    def _is_due(self, slot: int, formula: Formula, values: Mapping[str, float]) -> bool:
        for key in formula.paced_by:
            if key not in values:
                arrived = self.arrived.setdefault(slot, set())
                arrived.update(formula.paced_by & values.keys())
                if arrived != formula.paced_by:
                    return False
                break
        self.arrived.pop(slot, None)
        return True

    def _slide(self, label: str, function: str, size: int, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            # One fp16 overflow must not spoil a whole window, so only this row is unknown.
            if label in self.readings:
                self.readings[label] = math.nan
            return
        window = self.windows.setdefault(label, [])
        window.append(float(value))
        if len(window) >= size:
            self.readings[label] = WINDOWS[function](window)
            del window[0]

    def _reads_nan(self, formula: Formula) -> bool:
        """Every comparison with NaN is false, which is no evidence that all is well."""
        return any(math.isnan(self.readings[name]) for name in formula.reads)

    def _fault(self, rule: CustomRule, condition: Condition, row: Row) -> Fault:
        readings = self.readings

        def fill(match: re.Match[str]) -> str:
            if match[1] == STEP:
                return str(row.step)
            value = readings.get(match[1], row.values.get(match[1]))
            return match[0] if value is None else number(value)

        if rule.message:
            message = _PLACEHOLDER.sub(fill, " ".join(rule.message.split()))
        else:
            held = f"has held for {rule.for_rows} rows" if rule.for_rows > 1 else "holds"
            seen = [f"{n} is {number(readings[n])}" for n in condition.shown if n in readings]
            message = f"{' '.join(rule.when.split())} {held}{': ' * bool(seen)}{', '.join(seen)}."
        metric = condition.keys[0] if condition.keys else None
        return Fault(
            rule=rule.name,
            severity=rule.severity,
            message=printable(message),
            metric=metric,
            value=readings.get(metric) if metric else None,
            good_step=max(0, min(self.good_step, row.step - 1)),
        )


class CustomRules(Rule):
    trackers: dict[str, Tracker] = field(default_factory=dict)
    rows_seen: int = 0
    names: set[str] = field(default_factory=set)  # a sample of what the run logs

    def judge(self, rows: Sequence[Row], context: Context) -> Iterable[Verdict]:
        if not rows or not (context.custom_rules or self.trackers):
            return []
        verdicts = self._retire_changed(context.custom_rules)
        self._sample_names(rows)
        plotted: set[str] = set()
        for rule in context.custom_rules:
            tracker = self.trackers.setdefault(rule.name, Tracker(rule.when))
            verdicts.extend(tracker.judge(rule, rows))
            plotted.update(tracker.readings.keys() & tracker.condition().keys[:1])
        for key in sorted(plotted):
            if key != "loss" and not is_eval(key):
                points = [(row.step, row.values[key]) for row in rows if key in row.values]
                context.curve("other", key).extend(points)
        return sorted(verdicts, key=lambda verdict: verdict.index)

    def blind(self, context: Context) -> dict[str, str]:
        reasons = {}
        for rule in context.custom_rules:
            tracker = self.trackers.get(rule.name)
            if tracker is None or tracker.when != rule.when:
                tracker = Tracker(rule.when)
            condition = tracker.condition()
            missing = [key for key in condition.keys if key not in tracker.readings]
            if missing:
                close = get_close_matches(missing[0], self.names - {missing[0]}, 1)
                fix = f"did you mean `{close[0]}`" if close else "log it, or correct the key"
                reasons[rule.name] = printable(
                    f"the run has not logged `{missing[0]}`; {fix} in this rule's `when`"
                    + "?" * bool(close)
                )
            elif unfilled := [w for w in condition.windows if w.label not in tracker.readings]:
                reasons[rule.name] = printable(
                    f"`{unfilled[-1].label}` does not have enough rows yet; "
                    "wait, or shorten the window in this rule's `when`"
                )
        return reasons

    def _retire_changed(self, rules: Sequence[CustomRule]) -> list[Verdict]:
        current = {rule.name: rule.when for rule in rules}
        stale = [name for name, each in self.trackers.items() if current.get(name) != each.when]
        retired = {name: self.trackers.pop(name) for name in stale}
        return [Verdict(0, name, None) for name, each in retired.items() if each.debounce.is_open]

    def _sample_names(self, rows: Sequence[Row]) -> None:
        first = rows[: max(0, SAMPLED_ROWS - self.rows_seen)]
        self.rows_seen += len(rows)
        for row in [*first, *[row for row in rows if row.evals]]:
            if len(self.names) < MAX_NAMES:
                self.names.update(list(row.values)[:MAX_NAMES])


def _rows_that_matter(condition: Condition, rows: Sequence[Row]) -> Iterable[int]:
    if not all(formula.paced_by for formula in condition.alternatives):  # one reads only `step`
        return range(len(rows))
    found: set[int] = set()
    for key in condition.spellings:
        found.update(compress(count(), [key in row.values for row in rows]))
    return sorted(found)
