"""Parses what a training script prints: picks out the lines with its loss and its evaluations."""

import math
import re
from typing import ClassVar

from msgspec import Struct
from xxhash import xxh3_64_digest

from watcher.files.values import MAX_STEP
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import ByteParser, ParserOptions
from watcher.logs.printed_lines import (
    Number,
    Shape,
    number_of,
    shape_of,
    total_of,
    whole_of,
)
from watcher.logs.printed_names import LossName
from watcher.logs.printed_parts import Parts, parts_of
from watcher.logs.printed_steps import PlaceCursor, counted_step, uncounted_step
from watcher.logs.printed_wording import in_english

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
_CELL_GAP = re.compile(rb"[\s|]+|, ?")
_CELL = re.compile(rb"[-+]?[\d.][\d.e+/:-]*[A-Za-z]{0,2}:?|(?i:-?nan|-?inf)")
_RULES_KNOW = frozenset({"learning_rate", "grad_norm", "eval_loss"})


class Rival(Struct, frozen=True, gc=False):
    """A series of printed losses that does not give the rows."""

    series: str
    lines: int
    streak: int  # lines since the leading series last printed
    after: int  # how many lines the leading series had printed by then
    epoch: float | None  # when the streak began
    first: float  # its first loss


class PrintedCursor(PlaceCursor):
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
    changed_at: int = 0  # the step at which that was new
    change_gap: int = 1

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
        text = in_english(data).translate(_PLAIN)
        text = text.replace(b"]{", b"\n{")  # Trainer prints onto its bar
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
            parts = parts_of(self._with_names(line) if cursor.columns else line)
            if shape := shape_of(parts[::2], keys):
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
        return shape_of(parts[::2], self.options.keys, of_evaluation=True) or shape

    def _epoch(self, shape: Shape, parts: Parts) -> float | None:
        """Return the line's epoch, or else the latest that another line gave."""
        if shape.epoch and (epoch := number_of(parts[shape.epoch.at])) < MAX_STEP:
            return epoch
        return self.cursor.near_epoch

    def _note_place(self, shape: Shape, parts: Parts) -> None:
        """Remember the epoch or step of a line with no loss, for one that prints only the loss."""
        cursor, count = self.cursor, shape.count
        if shape.epoch:
            cursor.near_epoch = self._epoch(shape, parts)
            cursor.near_epochs = total_of(shape.epoch, parts) or cursor.near_epochs
        if count and not shape.in_evaluation and not shape.evals:
            place = whole_of(parts[count.at]), total_of(count, parts)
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
        value = loss.sign * number_of(printed)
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
                self._add_row(max(cursor.step, 0), {cursor.loss_key or "loss": math.nan})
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
        redraws = 5 * total_of(shape.count, parts) if shape.count and is_bar else 0
        return passed >= 2 or (is_as_plain and rival.streak > max(_TAKEOVER_LINES, redraws))

    def _add_training(self, shape: Shape, loss: Number, parts: Parts) -> None:
        cursor, printed = self.cursor, parts[loss.at]
        cursor.lines += 1
        value = loss.sign * number_of(printed)
        epoch = self._epoch(shape, parts)
        if not cursor.last_loss:
            cursor.first_loss, cursor.first_epoch, cursor.epoch = value, epoch, epoch
        if printed == cursor.last_loss and shape.count and parts[shape.count.at] == b"0":
            return  # a bar that has been reset still shows the last loss, and maybe the last epoch
        if shape.count:
            step = counted_step(cursor, shape, shape.count, parts, epoch, value)
        else:
            step = uncounted_step(cursor, shape, parts, epoch)
        if step is None:
            if math.isfinite(value):
                return
            step = cursor.step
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

    def _add_evaluation(self, shape: Shape, parts: Parts) -> None:
        cursor, count = self.cursor, shape.count
        total = total_of(count, parts) if count else 0
        is_of_batches = count and shape.in_evaluation and count.kind != "step"
        if count and is_of_batches and cursor.series and whole_of(parts[count.at]) < total - 1:
            return  # it is still under way
        printed = tuple(parts[each.at] for each in shape.evals)
        if count and printed == cursor.last_evals:
            return  # a bar goes on showing the last result
        step = cursor.step
        if not cursor.series:
            place = shape.epoch or count
            if not place and cursor.near_epoch is None:
                return  # it may be a setting
            step = whole_of(parts[place.at]) if place else int(cursor.near_epoch or 0)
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
            values = {each.name: each.sign * number_of(parts[each.at]) for each in numbers}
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
