"""Tails the callback's log and the sidecar logs of LLaMA-Factory and ms-swift."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from watcher.model.observation import Process
from watcher.model.rows import Memory, Row
from watcher.model.text import printable
from watcher.sources.dialects import LAST_STEPS, STEPS, Translator, step_of
from watcher.sources.files import parse_object, read_text
from watcher.sources.steps import Trail, is_summary
from watcher.sources.values import MAX_STEP, number, numbers_of, whole

CALLBACK_FORMAT = 1
# A sign of progress becomes a row only where the run logs more rarely than this.
TICK_SECONDS = 30.0
_REMEMBERED_LINES = 32
_DIGEST_BYTES = 8
_MAX_RESYNCS = 8
# What LLaMA-Factory writes on every line, with or without a metric.
_PROGRESS_KEYS = frozenset(
    {*STEPS, *LAST_STEPS, "epoch", "percentage", "elapsed_time"}
    | {"throughput", "total_tokens", "vram_allocated", "vram_reserved"}
)


class Rewritten(Exception):
    """The log no longer starts with what was read from it."""


class LogCursor(Struct, gc=False):
    """All that the lines up to an offset say, apart from their rows."""

    offset: int = 0
    last_line: tuple[int, bytes] = (0, b"")  # length and digest
    recent: bytes = b""  # digests of the latest lines, to drop repeats
    clock: str = ""
    step: int = 0
    loss_step: int = -1
    gap: int = 0  # between the last two training rows
    figures: bytes = b""  # digest of the last line's step and losses
    max_steps: int | None = None
    reached: int = 0  # the furthest step of any earlier launch
    launch: int = 0  # counts from 1; 0 until a line is understood
    elapsed: float | None = None  # since this launch began
    row_elapsed: float = 0.0
    ended: bool = False
    # Known only from the callback:
    process: Process | None = None
    previous_launch: str = ""
    began_at: float = 0.0
    resumed_from: int | None = None
    newer_format: bool = False
    # Lines that gave nothing:
    damaged: int = 0
    foreign: int = 0


class Record(Struct, gc=False):
    row: Row
    after: LogCursor


class Scan:
    """Reads on from a tail. Raises Rewritten, BadFile or OSError."""

    def __init__(
        self, path: str, tail: LogCursor, *, until: int | None = None, any_rows: bool = False
    ):
        self.tail = tail = replace(tail)
        self.records: list[Record] = []  # without those that a later launch did again
        self.cut: int | None = None  # rows past this step, read earlier, no longer hold
        # Other programs write a `logging.jsonl` too, so a plain `step` needs the user's word.
        self._step_names = [name for name in STEPS if any_rows or name != "step"]
        self._translator = Translator(Trail(clock=tail.clock))
        length, digest = tail.last_line
        data = read_text(path, tail.offset - length)
        if length and xxh3_64_digest(data[:length]) != digest:
            raise Rewritten
        lines = data[length : None if until is None else length + until - tail.offset]
        for line in lines.splitlines(keepends=True):
            entry = parse_object(line)
            if entry is None and not line.endswith((b"\n", b"\r")):
                break  # still being written
            self._take(line, entry)

    def _take(self, line: bytes, entry: dict[str, Any] | None) -> None:
        tail = self.tail
        tail.offset += len(line)
        tail.last_line = len(line), xxh3_64_digest(line)
        text = line.strip()
        digest = xxh3_64_digest(text)
        if not text or digest in tail.recent:
            return
        tail.recent = tail.recent[-_DIGEST_BYTES * (_REMEMBERED_LINES - 1) :] + digest
        if entry is None:
            tail.damaged += 1
            entry = _after_torn_line(text)
            if entry is None:
                return
        row = self._event(entry) if "v" in entry and "event" in entry else self._sidecar(entry)
        if row is not None:
            if row.loss is not None:
                tail.gap, tail.loss_step = row.step - max(0, tail.loss_step), row.step
            tail.clock = self._translator.trail.clock
            self.records.append(Record(row, replace(tail)))

    def _relaunch(self, keep_until: int) -> None:
        tail = self.tail
        tail.launch += 1
        tail.reached = max(tail.reached, tail.step)
        tail.step, tail.loss_step = max(0, keep_until), min(tail.loss_step, keep_until)
        tail.ended, tail.elapsed, tail.row_elapsed = False, None, 0.0
        self.cut = keep_until if self.cut is None else min(self.cut, keep_until)
        while self.records and self.records[-1].row.step > keep_until:
            self.records.pop()

    def _event(self, entry: dict[str, Any]) -> Row | None:
        tail, event = self.tail, entry["event"]
        if (whole(entry["v"]) or 0) > CALLBACK_FORMAT:
            tail.newer_format = True
            return None
        step, time = whole(entry.get("step")), _amount(entry.get("time"))
        launch = _text(entry.get("launch"))
        if step is None or time is None or event not in ("start", "log", "alive", "end"):
            tail.foreign += 1
            return None
        if event == "start":
            self._begin(entry, launch, time, step)
            self._relaunch(step or -1)
        elif tail.process is None or launch != tail.process.launch:
            if launch == tail.previous_launch and tail.process:
                return None  # a last word from the launch that was replaced
            self._begin(entry, launch, time, step)  # its start line is lost
            self._relaunch(step - 1)
        tail.step = step = max(step, tail.step)
        tail.max_steps = whole(entry.get("max_steps")) or tail.max_steps
        tail.elapsed = elapsed = max(0.0, time - tail.began_at)
        tail.ended = tail.ended or event == "end"
        if event == "log" and isinstance(logs := entry.get("logs"), dict):
            row = self._translator.row(step, *numbers_of(logs))
            row.memory = _with_memory(_readings(entry.get("memory")), row.memory)
        elif entry.get("phase") == "train" and elapsed - tail.row_elapsed >= TICK_SECONDS:
            row = Row(step, {})
        else:
            return None
        row.seconds = None if tail.ended or is_summary(row.values) else elapsed
        tail.row_elapsed = elapsed
        return row

    def _begin(self, entry: dict[str, Any], launch: str, time: float, step: int) -> None:
        tail = self.tail
        tail.previous_launch = tail.process.launch if tail.process else ""
        tail.process = Process(
            _text(entry.get("host")),
            whole(entry.get("pid")) or 0,
            launch,
            _amount(entry.get("started_at")),
            _text(entry.get("pid_namespace")) or None,
        )
        tail.began_at, tail.resumed_from, tail.newer_format = time, step, False

    def _sidecar(self, entry: dict[str, Any]) -> Row | None:
        tail = self.tail
        if "log_history" in entry or "last_model_checkpoint" in entry:  # ms-swift's last line
            tail.ended = bool(tail.launch)
            tail.step = max(tail.step, whole(entry.get("global_step")) or 0)
            return None
        values, nested = numbers_of(entry)
        step, total = step_of(values, self._step_names), step_of(values, LAST_STEPS) or None
        trains, measures = "loss" in values, not _PROGRESS_KEYS.issuperset(values)
        if step is None:
            if not (tail.launch and (trains or any(n.startswith("eval_") for n in values))):
                tail.foreign += 1
                return None
            step = min(MAX_STEP, tail.loss_step + (tail.gap or 1)) if trains else tail.step
            total = tail.max_steps
        elapsed = _amount(values.get("elapsed_time"))
        clock_restarted = elapsed is not None and elapsed < (tail.elapsed or 0) - 1
        # Where several ranks write a row, only their timings differ.
        losses = [item for item in values.items() if item[0].endswith("loss")]
        figures, before = xxh3_64_digest(repr((step, losses)).encode()), tail.figures
        tail.figures = figures
        if losses and figures == before and not clock_restarted:
            return None
        if trains:
            if tail.ended and not clock_restarted and step > tail.step:
                tail.ended = False
            elif not tail.launch or clock_restarted or step < tail.step or step <= tail.loss_step:
                self._relaunch(step - 1)
        elif not tail.launch:
            self._relaunch(step - 1)
        elif total != tail.max_steps or (step < tail.step and not clock_restarted):
            # An evaluation or a prediction after training counts its own batches as steps.
            step, total = tail.step, tail.max_steps
        elif clock_restarted and measures:
            self._relaunch(step or -1)
        tail.step, tail.max_steps = max(step, tail.step), total or tail.max_steps
        tail.elapsed = elapsed if elapsed is not None else tail.elapsed
        if not measures:
            # Before the last step, such a line may be an evaluation whose name the log leaves out.
            tail.ended = tail.ended or tail.step >= (tail.max_steps or tail.step + 1)
            return None
        tail.ended = tail.ended or is_summary(values)
        return self._translator.row(tail.step, values, nested)


def _after_torn_line(text: bytes) -> dict[str, Any] | None:
    """The line that a new launch appended to half of one."""
    at = 0
    for _ in range(_MAX_RESYNCS):
        at = text.find(b'{"', at + 1)
        if at < 0:
            break
        if entry := parse_object(text[at:]):
            return entry
    return None


def _text(value: Any) -> str:
    return printable(str(value)[:255]) if isinstance(value, str | int) else ""


def _amount(value: Any) -> float | None:
    found = number(value)
    return float(found) if found is not None and 0 <= found < 1e18 else None


def _readings(pools: Any) -> tuple[Memory, ...]:
    return tuple(
        Memory(name, used, _amount(pool.get("capacity")) or None, bool(pool.get("accelerator")))
        for pool in (pools if isinstance(pools, list) else [])
        if isinstance(pool, dict)
        and (name := _text(pool.get("pool")))
        and (used := _amount(pool.get("used")))
    )


def _with_memory(first: tuple[Memory, ...], second: tuple[Memory, ...]) -> tuple[Memory, ...]:
    pools = {reading.pool for reading in first}
    return first + tuple(reading for reading in second if reading.pool not in pools)
