"""Parses what a training script prints: picks the lines with its loss, and finds their steps."""

import math
import re
from typing import ClassVar

from msgspec import Struct
from xxhash import xxh3_64_digest

from watcher.files.values import MAX_STEP
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import ByteParser, ParserOptions
from watcher.logs.printed_lines import FINITE_NUMBERS, NUMBERS, Count, Number, Shape, shape_of
from watcher.logs.printed_names import LossName

LONGEST_LINE = 16 * 1024  # a longer one is skipped
_MOST_NAMES = 500
_MOST_RIVALS = 8
_TAKEOVER_LINES = 50
# Every way to redraw a line ends it. Bars and other symbols become spaces, so no offset moves.
# A line with any other control byte is binary data.
_CONTROLS = bytes({*range(1, 32)} - {*b"\a\b\t\n\r\x1b"})
_PLAIN = bytes.maketrans(
    b"\r\b\0" + bytes(range(128, 256)) + _CONTROLS, b"\n\n\n" + b" " * 128 + b"\1" * len(_CONTROLS)
)
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_NON_FINITE = re.compile(rb"nan\b"), re.compile(rb"inf(?:inity)?\b")
_CELL_GAP = re.compile(rb"[\s|]+|, ?")
_CELL = re.compile(rb"[-+]?[\d.][\d.e+/:-]*[A-Za-z]{0,2}:?|(?i:-?nan|-?inf)")
_RULES_KNOW = frozenset({"learning_rate", "grad_norm", "eval_loss"})

Parts = list[bytes]  # of a line: text and numbers by turns


class Rival(Struct, frozen=True, gc=False):
    """A series of printed losses that does not give the rows."""

    series: str
    lines: int
    streak: int  # lines since the leading series last printed
    after: int  # how many lines the leading series had printed by then
    epoch: float | None  # when the streak began
    first: float  # its first loss


class PrintedCursor(LogCursor):
    in_long_line: bool = False
    columns: tuple[str, ...] = ()  # of the latest table
    after_eval_title: bool = False
    eval_figures: tuple[str, ...] = ()  # the names in lines that a title showed to be evaluations

    # The series that gives the rows:
    series: str = ""
    loss_name: int = LossName.GUESSED
    is_counted: bool = False  # its lines count steps or batches
    lines: int = 0
    rivals: tuple[Rival, ...] = ()
    first_loss: float = math.nan
    last_loss: bytes = b""  # as printed
    changed_at: int = 0  # the step at which that was new
    change_gap: int = 1

    # Its latest line's place. `step_base` is the step at which that epoch began.
    count: int = 0
    count_total: int = 0
    first_count: int = 0
    first_epoch: float | None = None
    # What other lines have said since:
    near_epoch: float | None = None
    near_epochs: int = 0
    near_step: tuple[int, int] | None = None  # and its total
    near_bar: tuple[int, int] | None = None

    evaluated: tuple[str, ...] = ()  # at this step
    last_evals: tuple[bytes, ...] = ()


class PrintedParser(ByteParser):
    """Gives rows from one series of losses: the most frequent of those with the plainest name."""

    cursor_class: ClassVar[type[LogCursor]] = PrintedCursor
    cursor: PrintedCursor

    def __init__(self, cursor: LogCursor, options: ParserOptions) -> None:
        super().__init__(cursor, options)
        self._names: set[str] = set()

    def feed(self, data: bytes, *, is_last: bool) -> None:
        cursor, keys, start = self.cursor, self.options.keys, self.cursor.offset
        text = data.translate(_PLAIN).replace(b"]{", b"\n{")  # Trainer prints onto its bar
        lowered = text.lower()
        split = (NUMBERS if any(p.search(lowered) for p in _NON_FINITE) else FINITE_NUMBERS).split
        *lines, rest = text.split(b"\n")
        is_cut = len(rest) > LONGEST_LINE
        if is_cut or (rest and is_last and self.options.at_rest):
            lines.append(rest)
        if lines and cursor.in_long_line:
            cursor.offset += len(lines.pop(0)) + 1
        cursor.in_long_line = is_cut or (cursor.in_long_line and cursor.offset == start)
        has_controls = b"\x1b" in text or b"\1" in text
        for whole in lines:
            cursor.offset += len(whole) + 1
            if not 0 < len(whole) <= LONGEST_LINE or (has_controls and b"\1" in whole):
                continue
            line = _ESCAPES.sub(b"", whole) if has_controls else whole
            parts = split(self._with_names(line) if cursor.columns else line)
            if shape := shape_of(tuple(parts[::2]), keys):
                self._take(shape, parts)
        cursor.offset = min(cursor.offset, start + len(data))
        if read := data[: cursor.offset - start][-256:]:
            cursor.last_read = cursor.offset - len(read), len(read), xxh3_64_digest(read)
            cursor.foreign = int(not cursor.launch)

    def _with_names(self, line: bytes) -> bytes:
        """Return a row of the latest table with each column's name before its number."""
        columns = self.cursor.columns
        cells = _CELL_GAP.split(line.strip(b" |\t"), len(columns))
        if len(cells) < len(columns) or not all(map(_CELL.fullmatch, cells[: len(columns)])):
            return line
        named = [b"%s: %s" % (name.encode(), cell) for name, cell in zip(columns, cells)]  # noqa: B905
        return b" | ".join([*named, *cells[len(columns) :]])

    def _take(self, shape: Shape, parts: Parts) -> None:
        cursor = self.cursor
        if cursor.after_eval_title or cursor.eval_figures:
            shape = self._under_title(shape, parts)
        if shape.is_summary:
            cursor.ended = bool(cursor.loss_key)
        elif shape.loss:
            series = shape.series
            if shape.count and shape.count.kind == "bar":  # an evaluation's bar has another length
                series += parts[shape.count.at + 2].decode()
            if series == cursor.series or self._takes_over(shape, shape.loss, parts, series):
                self._add_training(shape, shape.loss, parts)
            else:
                self._note_place(shape, parts)
        else:
            cursor.after_eval_title = shape.is_eval_title
            cursor.columns = shape.columns or cursor.columns
            self._note_place(shape, parts)
        if shape.evals:
            self._add_evaluation(shape, parts)

    def _under_title(self, shape: Shape, parts: Parts) -> Shape:
        """Return the shape as an evaluation's, if it follows such a title or did so before."""
        cursor, figures = self.cursor, tuple(each.name for each in shape.figures)
        is_titled, cursor.after_eval_title = cursor.after_eval_title, False
        if shape.count or not shape.loss or not (is_titled or figures == cursor.eval_figures != ()):
            return shape
        if len(figures) > 1 and not cursor.series:
            cursor.eval_figures = figures
        return shape_of(tuple(parts[::2]), self.options.keys, of_evaluation=True) or shape

    def _epoch(self, shape: Shape, parts: Parts) -> float | None:
        """Return the line's epoch, or else the latest that another line gave."""
        if shape.epoch and (epoch := _number(parts[shape.epoch.at])) < MAX_STEP:
            return epoch
        return self.cursor.near_epoch

    def _note_place(self, shape: Shape, parts: Parts) -> None:
        """Remember the epoch or step of a line with no loss, for one that prints only the loss."""
        cursor, count = self.cursor, shape.count
        if shape.epoch:
            cursor.near_epoch = self._epoch(shape, parts)
            cursor.near_epochs = _total(shape.epoch, parts) or cursor.near_epochs
        if count and not shape.in_evaluation and not shape.evals:
            place = _whole(parts[count.at]), _total(count, parts)
            if count.kind == "step":
                cursor.near_step = place
            elif count.kind == "bar" and not parts[0].strip():
                cursor.near_bar = place
        if (shape.epoch or (count and count.kind == "step")) and not cursor.loss_key:
            measured = (each.name for each in shape.figures if b"." in parts[each.at])
            cursor.keys = tuple(dict.fromkeys([*cursor.keys, *measured]))[:20]

    def _takes_over(self, shape: Shape, loss: Number, parts: Parts, series: str) -> bool:
        """Count a line of another series, and make that series the leading one if it is better."""
        cursor, printed = self.cursor, parts[loss.at]
        if printed.isdigit():  # a setting or a count
            return False
        epoch = self._epoch(shape, parts)
        value = loss.sign * _number(printed)
        known = next((each for each in cursor.rivals if each.series == series), None)
        rival = known or Rival(series, 0, 0, cursor.lines, epoch, value)
        if rival.after != cursor.lines:
            rival = Rival(series, rival.lines, 0, cursor.lines, epoch, rival.first)
        rival = Rival(
            series, rival.lines + 1, rival.streak + 1, rival.after, rival.epoch, rival.first
        )
        others = tuple(each for each in cursor.rivals if each is not known)
        cursor.rivals = (*others[1 - _MOST_RIVALS :], rival)

        is_nan = math.isnan(value)
        is_placed = bool(shape.count or shape.epoch)
        if not (is_placed or (known and value != rival.first)):
            is_better = False  # settings are printed once, or once by each rank
        elif not cursor.series:
            is_better = True
        else:
            is_better = self._is_better(shape, parts, rival, epoch)
        if not is_better:
            if is_nan and cursor.series and shape.loss_name <= LossName.MEAN:
                self._add_row(max(cursor.step, 0), {self._loss_key(): math.nan})
            return False
        if cursor.series:
            self.relaunch(-1)
        cursor.series, cursor.loss_name, cursor.rivals = series, shape.loss_name, ()
        cursor.lines, cursor.last_loss, cursor.step_base = rival.lines - 1, b"", 0
        cursor.is_counted = bool(shape.count and not shape.evals)
        if not is_placed and rival.lines == 2 and not cursor.near_step:
            self._start(1)
            self._add_row(1, {loss.name: rival.first})
        return True

    def _is_better(self, shape: Shape, parts: Parts, rival: Rival, epoch: float | None) -> bool:
        cursor = self.cursor
        if shape.loss_name < cursor.loss_name and 2 * rival.lines >= cursor.lines:
            return True
        if cursor.loss_name == LossName.NAMED_BY_USER < shape.loss_name:
            return False
        is_as_plain = shape.loss_name <= max(cursor.loss_name, LossName.MEAN)
        is_bar = shape.count is not None and shape.count.kind == "bar"
        is_finer = shape.count is not None and not cursor.is_counted
        if (
            is_as_plain
            and (is_finer or not is_bar)
            and rival.lines > 2 * cursor.lines - is_finer * 2
        ):
            return True
        # The leading series has stopped, as when another script appends to the file.
        passed = abs(epoch - rival.epoch) if epoch is not None and rival.epoch is not None else 0
        redraws = 5 * _total(shape.count, parts) if shape.count and is_bar else 0
        return passed >= 2 or (is_as_plain and rival.streak > max(_TAKEOVER_LINES, redraws))

    def _loss_key(self) -> str:
        return self.translator.trail.loss_key or "loss"

    def _add_training(self, shape: Shape, loss: Number, parts: Parts) -> None:
        cursor, printed = self.cursor, parts[loss.at]
        cursor.lines += 1
        value = loss.sign * _number(printed)
        epoch = self._epoch(shape, parts)
        if not cursor.last_loss:
            cursor.first_loss, cursor.first_epoch, cursor.epoch = value, epoch, epoch
        if printed == cursor.last_loss and shape.count and parts[shape.count.at] == b"0":
            return  # a bar that has been reset still shows the last loss, and maybe the last epoch
        if shape.count:
            step = self._counted_step(shape, shape.count, parts, epoch, value)
        else:
            step = self._uncounted_step(shape, parts, epoch)
        if step is None:
            return
        if step < cursor.step or not cursor.launch:
            self._start(step)
        elif printed != cursor.last_loss:
            cursor.change_gap, cursor.changed_at = step - cursor.changed_at or 1, step
        elif shape.count:
            # A bar is drawn again with the old loss, and each rank may print the same line.
            patience = 2 * cursor.change_gap if shape.count.kind == "bar" else 0
            if step <= cursor.loss_step + patience:
                return
        cursor.last_loss = printed
        values = self._values(shape.figures, parts)
        if shape.rate_at and values["learning_rate"] == 0 and b"0.00" in parts[shape.rate_at]:
            del values["learning_rate"]  # it may be rounded
        values[loss.name] = value
        if epoch is not None:
            values["epoch"] = epoch
        self._add_row(step, values)

    def _counted_step(
        self, shape: Shape, counter: Count, parts: Parts, epoch: float | None, loss: float
    ) -> int | None:
        """Return the step of a line with a count, or `None` for a slower rank's late line."""
        cursor = self.cursor
        count, total = _whole(parts[counter.at]), _total(counter, parts)
        base, before = cursor.step_base, cursor.epoch
        is_same_epoch = epoch == before and total == cursor.count_total and cursor.last_loss
        if is_same_epoch and cursor.count < count != total and base + count < MAX_STEP:
            cursor.count, cursor.ended = count, False
            return base + count
        epochs_on = epoch - before if epoch is not None and before is not None else 0
        if not cursor.last_loss:
            cursor.first_count = count
            base = int(max(0, (epoch or 0) - 1)) * total if counter.kind != "step" else 0
        elif epochs_on < 0:
            base = self._scaled(base, epoch or 0)
        elif count < cursor.count or (
            count == cursor.count == cursor.first_count and epochs_on >= 1
        ):
            is_far_back = count < cursor.count - 2 * cursor.gap
            is_at_start = count <= cursor.first_count or (counter.kind != "step" and is_far_back)
            if epochs_on or (is_at_start and not self._is_back_at_start(loss)):
                length = cursor.count_total if cursor.count_total >= cursor.count else 0
                length = length or cursor.count + (cursor.gap if count == 0 else 0) or 1
                base += length * max(1, int(epochs_on))
            elif is_at_start and not shape.epoch:
                base = 0
        base = min(MAX_STEP, base)
        step = min(MAX_STEP, base + count)
        if cursor.step - 2 * cursor.gap <= step < cursor.step and step > cursor.first_count:
            return None
        cursor.step_base, cursor.count, cursor.count_total, cursor.epoch = base, count, total, epoch

        epochs = _total(shape.epoch, parts) if shape.epoch else cursor.near_epochs
        is_of_epoch = not epochs_on and epoch == cursor.first_epoch  # until it goes on past one
        if (
            total
            and epochs
            and epoch is not None
            and (base or counter.kind != "step" or is_of_epoch)
        ):
            left = int(epochs - epoch) - (cursor.first_epoch == 0)
            cursor.max_steps = min(MAX_STEP, base + total * (1 + max(0, left)))
            cursor.ended = epoch >= epochs and count >= total
        elif total and counter.kind == "step" and not base and (epoch is None or not is_of_epoch):
            cursor.max_steps, cursor.ended = total, count >= total
        else:
            cursor.ended = False
        return step

    def _uncounted_step(self, shape: Shape, parts: Parts, epoch: float | None) -> int:
        """Return the step of a line with no count, from the lines near it or by counting."""
        cursor, before = self.cursor, self.cursor.epoch
        epochs_on = epoch - before if epoch is not None and before is not None else 0
        last = max(0, cursor.loss_step) if cursor.last_loss or cursor.loss_step > 0 else -1
        cursor.epoch, cursor.ended = epoch, False
        is_fraction = shape.epoch is not None and b"." in parts[shape.epoch.at]
        near = cursor.near_step or (cursor.near_bar if is_fraction or cursor.count_total else None)
        cursor.near_step = cursor.near_bar = None
        if epochs_on < 0 and shape.epoch:
            cursor.epoch = before
            last = self._scaled(last, epoch or 0) - 1
            cursor.epoch, cursor.count_total = epoch, 0
        if near and near[0] > last and cursor.count_total in (0, near[1]):
            cursor.count_total, cursor.max_steps = near[1], near[1] or None
            return near[0]
        if last < 0:
            step = int(epoch) if epoch is not None and shape.epoch and not is_fraction else 1
        else:
            step = min(MAX_STEP, last + max(1, int(epochs_on)))
        epochs = _total(shape.epoch, parts) if shape.epoch else 0
        if epochs and not cursor.count_total:
            cursor.max_steps = epochs if step == epoch else None
            cursor.ended = step == epoch == epochs and epochs_on > 0
        return step

    def _scaled(self, step: int, epoch: float) -> int:
        """Scale a step of the latest epoch down to an earlier one, for a run that went back."""
        first, latest = self.cursor.first_epoch or 0, self.cursor.epoch or 0
        return int(step * (epoch - first) / (latest - first)) if latest > epoch > first else 0

    def _is_back_at_start(self, loss: float) -> bool:
        """Return whether the loss tells of a new run, where the count could be a new epoch's."""
        last, first = _number(self.cursor.last_loss), self.cursor.first_loss
        if not math.isfinite(last):
            return math.isfinite(loss)
        return abs(loss - first) < abs(loss - last) / 3 and not last / 1.5 <= loss <= last * 1.5

    def _add_evaluation(self, shape: Shape, parts: Parts) -> None:
        cursor, count = self.cursor, shape.count
        total = _total(count, parts) if count else 0
        is_of_batches = count and shape.in_evaluation and count.kind != "step"
        if count and is_of_batches and cursor.series and _whole(parts[count.at]) < total - 1:
            return  # it is still under way
        printed = tuple(parts[each.at] for each in shape.evals)
        if count and printed == cursor.last_evals:
            return  # a bar goes on showing the last result
        step = cursor.step
        if not cursor.series:
            place = shape.epoch or count
            if not place and cursor.near_epoch is None:
                return  # it may be a setting
            step = _whole(parts[place.at]) if place else int(cursor.near_epoch or 0)
        if step < cursor.step or not cursor.launch:
            self._start(step)
        known = cursor.evaluated if step == cursor.step else ()
        # A second figure of one name is of other weights or another set.
        values = self._values(tuple(e for e in shape.evals if e.name not in known), parts)
        if values and len(known) < _MOST_NAMES:
            cursor.last_evals = printed
            self._add_row(step, values, (*known, *values))

    def _values(self, numbers: tuple[Number, ...], parts: Parts) -> dict[str, float]:
        """Return the numbers by name. Past a limit, new names are left out."""
        try:
            values = {each.name: each.sign * float(parts[each.at]) for each in numbers}
        except ValueError:
            values = {each.name: each.sign * _number(parts[each.at]) for each in numbers}
        if self._names.issuperset(values):
            return values
        if len(self._names) < _MOST_NAMES:
            self._names.update(values)
        return {k: v for k, v in values.items() if k in self._names or k in _RULES_KNOW}

    def _start(self, step: int) -> None:
        self.cursor.changed_at, self.cursor.change_gap, self.cursor.evaluated = step, 1, ()
        ended = self.cursor.ended
        self.relaunch(step - 1)
        self.cursor.ended = ended

    def _add_row(
        self, step: int, values: dict[str, float], evaluated: tuple[str, ...] = ()
    ) -> None:
        cursor, translator = self.cursor, self.translator
        if evaluated or step != cursor.step:
            cursor.evaluated = evaluated
        cursor.step = values["step"] = step
        self.add(translator.planned_row(step, values, translator.plan(values)))


def _number(printed: bytes) -> float:
    try:
        return float(printed)
    except ValueError:  # a comma marks thousands beside a point, and else the decimals
        is_decimal = b"." not in printed and printed.count(b",") == 1
        return float(printed.replace(b",", b"." if is_decimal else b""))


def _whole(printed: bytes) -> int:
    if len(printed) < 16 and printed.isdigit():
        return int(printed)
    value = float(printed.replace(b",", b""))
    return int(value) if value < MAX_STEP else 0


def _total(count: Count, parts: Parts) -> int:
    return _whole(parts[count.total_at]) if count.total_at else 0
