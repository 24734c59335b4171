"""The log that `WatcherCallback` writes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, get_args

from watcher.files.content import decode
from watcher.files.values import amount, whole
from watcher.frameworks.catalog import TRAINER
from watcher.frameworks.entries import numbers_of
from watcher.frameworks.steps import is_summary
from watcher.logs.base import Format
from watcher.logs.parser import LineCursor, LineParser
from watcher.model.job import Cause, Failure, first_cause
from watcher.model.rows import Memory, Row
from watcher.model.snapshot import CALLBACK_LOG, Process
from watcher.model.text import printable

CALLBACK_FORMAT = 1
# A sign of progress becomes a row only where the run logs more rarely than this.
TICK_SECONDS = 30.0
_LONGEST_PATH, _LONGEST_TEXT = 4096, 255
_OLD_NAME = "watcher_log.jsonl"


class CallbackCursor(LineCursor):
    previous_launch: str = ""
    row_elapsed: float = 0.0  # seconds from the launch to its last row


class CallbackParser(LineParser):
    cursor_class = CallbackCursor
    cursor: CallbackCursor

    def row(self, entry: dict[str, Any]) -> Row | None:
        cursor, event = self.cursor, entry.get("event")
        if (whole(entry.get("v")) or 0) > CALLBACK_FORMAT:
            cursor.refusal = f"written in a format newer than {CALLBACK_FORMAT}; upgrade watcher"
            return None
        if event == "failure":  # from any rank, each of which has its own `launch`
            if cursor.process and not cursor.ended:
                cursor.failure = first_cause(cursor.failure, _failure(entry, cursor.process))
                cursor.step = max(cursor.step, whole(entry.get("step")) or 0)
            return None
        step, time = whole(entry.get("step")), amount(entry.get("time"))
        launch = _text(entry.get("launch"))
        if step is None or time is None or event not in ("start", "log", "alive", "end"):
            cursor.foreign += 1
            return None
        if event == "start":
            self._begin(entry, launch, time, step)
            self.relaunch(step or -1)
        elif cursor.process is None or launch != cursor.process.launch:
            if launch == cursor.previous_launch and cursor.process:
                return None  # a last word from the launch that was replaced
            self._begin(entry, launch, time, step)  # its start line is lost
            self.relaunch(step - 1)
        cursor.step = step = max(step, cursor.step)
        cursor.max_steps = whole(entry.get("max_steps")) or cursor.max_steps
        cursor.elapsed = elapsed = max(0.0, time - cursor.began_at)
        cursor.ended = cursor.ended or event == "end"
        if event == "log" and isinstance(logs := entry.get("logs"), dict):
            row = self.translator.row(step, *numbers_of(logs))
            row.memory = _readings(entry.get("memory"), row.memory)
        elif entry.get("phase") == "train" and elapsed - cursor.row_elapsed >= TICK_SECONDS:
            row = Row(step, {})
        elif event == "end" and (weight := _text(entry.get("nan_weight"))):
            row = Row(step, {}, nan_weight=weight)
        else:
            return None
        row.seconds = None if cursor.ended or is_summary(row) else elapsed
        cursor.row_elapsed = elapsed
        return row

    def _begin(self, entry: dict[str, Any], launch: str, time: float, step: int) -> None:
        cursor = self.cursor
        cursor.previous_launch = cursor.process.launch if cursor.process else ""
        cursor.process = Process(
            _text(entry.get("host")),
            whole(entry.get("pid")) or 0,
            launch,
            amount(entry.get("started_at")),
            _text(entry.get("pid_namespace")) or None,
            ranks=whole(entry.get("ranks")) or None,
            output=_path(entry.get("output")),
            slurm_job=_text(entry.get("slurm_job")) or None,
            slurm_restarts=whole(entry.get("slurm_restarts")) or 0,
        )
        cursor.began_at, cursor.resumed_from, cursor.row_elapsed = time, step, 0.0
        cursor.framework = _text(entry.get("framework")) or cursor.framework or TRAINER.name
        cursor.refusal, cursor.marks_end = None, True


class CallbackFormat(Format):
    parser = CallbackParser
    run_names = (_OLD_NAME, CALLBACK_LOG)
    is_always_training = True
    urgent = (*Format.urgent, rb'"event": ?"(?!log")\w+"')

    def recognizes(self, start: bytes) -> bool:
        return bool(re.match(r'\s*\{"v": ?\d+, ?"event"', decode(start)))

    def series(self, names: Sequence[str], has_loss: Callable[[str], bool]) -> list[list[str]]:
        """Join a log under the old name with the one that a resume went on in."""
        joined = [name for name in self.run_names if name in names]
        return [[name] for name in names if name not in joined] + [joined] * bool(joined)


def _failure(entry: dict[str, Any], process: Process) -> Failure:
    """Read a failure line. It has `errors`, or the `cause` that an older `watcher run` found."""
    from watcher.jobs.output.classify import failure_from  # its tables are slow to compile
    from watcher.jobs.output.masking import quote

    cause, evidence, errors = entry.get("cause", ""), entry.get("evidence"), entry.get("errors")
    if cause in get_args(Cause):
        quoted = quote(evidence[:_LONGEST_PATH]) if isinstance(evidence, str) else None
        return Failure(cause, quoted, keyboard=entry.get("keyboard") is True)
    texts = [each for each in errors if isinstance(each, str)] if isinstance(errors, list) else []
    rank = f"rank {whole(entry.get('rank')) or 0}" if (process.ranks or 1) > 1 else ""
    place = ", ".join(filter(None, (_text(entry.get("place")), rank)))
    return failure_from(texts, place or None) if texts else Failure("none")


def _path(value: Any) -> str | None:
    is_path = isinstance(value, str) and value.startswith("/") and value.isprintable()
    return value if is_path and len(value) < _LONGEST_PATH else None


def _text(value: Any) -> str:
    return printable(str(value)[:_LONGEST_TEXT]) if isinstance(value, str | int) else ""


def _readings(pools: Any, logged: tuple[Memory, ...]) -> tuple[Memory, ...]:
    """Return the callback's readings, and then those that the script logged of other pools."""
    readings = [
        Memory(
            name,
            used,
            amount(pool.get("capacity")) or None,
            bool(pool.get("accelerator")),
            outside=amount(pool.get("outside")),
            alloc_retries=whole(pool.get("alloc_retries")),
        )
        for pool in (pools if type(pools) is list else ())
        if type(pool) is dict
        and (name := _text(pool.get("pool")))
        and (used := amount(pool.get("used")))
    ]
    if logged:
        measured = {each.pool for each in readings}
        readings += [each for each in logged if each.pool not in measured]
    return tuple(readings)
