"""TensorBoard's event files: which run they belong to, and how their scalars make rows."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace
from xxhash import xxh3_64_digest

from watcher.files.content import parse_object, read_bytes
from watcher.files.names import LIGHTNING_VERSION
from watcher.files.values import MAX_STEP, amount
from watcher.frameworks.catalog import TRAINER
from watcher.frameworks.dialects import EVALS, IGNORED
from watcher.logs import event_records
from watcher.logs.base import HEAD_BYTES, Folders, Format, Head, Log
from watcher.logs.cursor import LogCursor
from watcher.logs.event_records import FRAME_BYTES, HEADER_BYTES, MAX_EVENT_BYTES, Scalar
from watcher.logs.figures import place
from watcher.logs.job_config import take_config, trainers_name
from watcher.logs.parser import ByteParser, ParserOptions
from watcher.model.text import printable

_ROW_SECONDS = 1.0  # scalars of one step that are further apart were logged separately
_MARK_BYTES = 8  # the end of a record, with its checksum
_MAX_CACHED = 20_000
_ARGUMENTS, _MODEL_CONFIG = "args/text_summary", "model_config/text_summary"
_TRAINERS_TAGS = frozenset({"train/learning_rate", "eval/runtime", "train/train_runtime"})
# Trainer ends a row with its epoch, and then these if it counts tokens.
_EPOCH, _TOKENS = "train/epoch", "train/num_input_tokens_seen"
_AFTER_TOKENS = ("train/train_runtime", "train/train_tokens_per_second")

# The path of a folder of event files, less such an ending, is the path of their run.
_TRAINER_LAUNCH = re.compile(r"/runs/[A-Z][^/]{1,8}\d\d_\d\d-\d\d-\d\d[^/]*$")
_LOG_FOLDER = re.compile(
    r"/(train|validation)$"  # Keras
    r"|/tb/\d{8}-\d{4}(/rank_0)?$"  # torchtitan
    r"|/(tensorboard|tensorboard_logs?|tb|tb_logs|logs|runs)$"  # Megatron, SWIFT, by hand
)
# Event files here only repeat or annotate those of a run.
_SIDE_FOLDER = re.compile(
    r"/tb/\d{8}-\d{4}/rank_[1-9]\d*$"  # torchtitan's other ranks
    r"|/\d{10}\.\d+$"  # `add_hparams`
)
# Keras, and `add_scalars`, give training and validation the same tags in two folders.
_VALIDATION = re.compile(r"(?<![a-z])(validation|valid|val|eval|test)$", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])(train|training)$", re.IGNORECASE)
_CREATED = re.compile(r"tfevents\.(\d+)")
_WRITER = re.compile(r"tfevents\.\d+\.(.+\.\d+)\.\d+$")  # host and pid
_SHORT_BYTES = 256


class EventCursor(LogCursor):
    in_damage: bool = False  # so a stretch of damage is counted once


class EventParser(ByteParser):
    """Gathers the scalars of one step into a row, and reads Trainer's arguments."""

    cursor_class = EventCursor
    cursor: EventCursor

    def __init__(self, cursor: LogCursor, options: ParserOptions) -> None:
        super().__init__(cursor, options)
        self._framing = event_records.Framing()
        self._kept_tags: set[str] = set()
        self._keys: dict[tuple[str, ...], tuple[str, ...]] = {}  # a row's tags: their keys
        self._scalars: dict[str, float] = {}  # of the row being gathered
        self._step, self._time = 0, 0.0
        self._data, self._base = b"", 0

    def feed(self, data: bytes, *, is_last: bool) -> None:
        cursor, at = self.cursor, 0
        self._data, self._base = data, cursor.offset
        while True:
            starts, events, at = self._framing.sound_records(data, at)
            if events:
                cursor.in_damage = False
                cursor.began_at = cursor.began_at or amount(event_records.wall_time(events[0])) or 0
                self._gather(event_records.scalars(starts, events, self._take_text))
            length = self._framing.length(data[at : at + HEADER_BYTES])
            if length > MAX_EVENT_BYTES:
                self._move_to(at)
                at += length + FRAME_BYTES
            elif at + (length + FRAME_BYTES if length else HEADER_BYTES) > len(data):
                break
            elif is_last and not data[at + (HEADER_BYTES + length if length else 0) :].strip(b"\0"):
                break  # shared storage shows zeros until the data arrives
            else:
                self._move_to(at)
                cursor.damaged += not cursor.in_damage
                cursor.in_damage, at = True, event_records.next_head(data, at)
            self._move_to(at)
        if self._scalars and not is_last and cursor.offset > self._base:
            self._scalars, at = {}, cursor.offset - self._base  # the chunk may have cut this row
        self._move_to(at)

    def next_file(self) -> None:
        super().next_file()
        self.cursor.began_at = 0.0

    def _gather(self, found: Iterable[Scalar]) -> None:
        scalars, kept, row_step, row_time = self._scalars, self._kept_tags, self._step, self._time
        for start, step, time, tag, figure in found:
            if not ((tag in kept or self._keeps(tag)) and 0 <= step < MAX_STEP):
                continue
            if scalars and (
                step != row_step
                or tag in scalars
                or (_EPOCH in scalars and self._follows_a_trainer_row(tag))
                or (time - row_time > _ROW_SECONDS and not self.cursor.by_trainer)
            ):
                self._end_row(start, row_step, row_time)
                scalars = self._scalars
            scalars[tag], row_step, row_time = figure, step, time
        self._step, self._time = row_step, row_time

    def _keeps(self, tag: str) -> bool:
        if not tag or IGNORED.search(tag):
            return False
        if len(self._kept_tags) < _MAX_CACHED:
            self._kept_tags.add(tag)
        return True

    def _follows_a_trainer_row(self, tag: str) -> bool:
        self._note_trainer()
        counts_tokens = tag == _TOKENS or (tag in _AFTER_TOKENS and _TOKENS in self._scalars)
        return self.cursor.by_trainer and not counts_tokens

    def _note_trainer(self) -> None:
        if _EPOCH in self._scalars and not _TRAINERS_TAGS.isdisjoint(self._scalars):
            self._set_by_trainer()

    def _set_by_trainer(self) -> None:
        if not self.cursor.by_trainer:
            self.cursor.framework = TRAINER.name
            self._keys.clear()

    def _move_to(self, end: int) -> None:
        if self._scalars:
            self._end_row(end, self._step, self._time)
        self.cursor.offset = self._base + end
        self._mark(end)

    def _mark(self, end: int) -> None:
        if _MARK_BYTES <= end <= len(self._data):
            digest = xxh3_64_digest(self._data[end - _MARK_BYTES : end])
            self.cursor.last_read = self._base + end - _MARK_BYTES, _MARK_BYTES, digest

    def _end_row(self, end: int, step: int, time: float) -> None:
        values = self._scalars
        self.cursor.offset = self._base + end
        if self.options.marks_rows:
            self._mark(end)
        tags = tuple(values)
        keys = self._keys.get(tags) or self._name(tags)
        if keys != tags:
            values = dict(zip(keys, values.values(), strict=True))
        self._scalars = {}
        if row := place(self, values, step, time if 0 < time < 1e12 else None):
            self.add(row)

    def _name(self, tags: tuple[str, ...]) -> tuple[str, ...]:
        self._note_trainer()
        keys = tuple(map(printable, tags))
        if self.options.evaluates:
            keys = tuple(key if EVALS.search(key) else f"validation/{key}" for key in keys)
        elif self.cursor.by_trainer or self.options.beside_trainer:
            keys = tuple(map(trainers_name, keys))
        if len(self._keys) < _MAX_CACHED:
            self._keys[tags] = keys
        return keys

    def _take_text(self, tag: str, text: bytes) -> None:
        cursor = self.cursor
        fields = (parse_object(text) or {}) if tag in (_ARGUMENTS, _MODEL_CONFIG) else {}
        if tag == _MODEL_CONFIG and "transformers_version" in fields:
            self._set_by_trainer()
        elif isinstance(fields.get("output_dir"), str) and "logging_steps" in fields:
            self._set_by_trainer()
            take_config(cursor, fields)


class EventFormat(Format):
    parser = EventParser
    # Not rsync's temporary copy, nor the markers that profilers and uploaders leave.
    names = r"(?!\.).*tfevents.*(?<!-empty)(?<!-uploaded)"
    is_text = False
    unreadable_head = Head(is_log=True, is_final=False)  # so that reading it reports the cause
    urgent = (rb"\x15\x00\x00[\x80\xc0][\x7f\xff]",)  # a 32-bit NaN or infinity

    def recognizes(self, start: bytes) -> bool:
        return bool(re.match(event_records.HEAD, start))

    def read(self, path: str, offset: int, count: int) -> bytes:
        return read_bytes(path, offset, count)

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        output_dir = None
        for name in names:  # by time, so a file with no arguments follows its launch
            if _is_aside(folder, name, around):
                continue
            path = os.path.join(folder, name)
            if not (run := _run_by_place(folder, around)) and around.head(path).is_log:
                output_dir = around.head(path).output_dir or output_dir
                run = _run_by_content(folder, output_dir, around)
            if run:
                yield run, path

    def read_head(self, log: Log, known: int) -> Head:
        head, size = read_bytes(log.file.path, count=MAX_EVENT_BYTES // 4), log.file.stamp[1]
        # The first record only names the format.
        if size < _SHORT_BYTES and size <= FRAME_BYTES + int.from_bytes(head[:8], "little"):
            return Head(is_log=False, may_become_log=True, is_final=False)
        output_dir = None
        if _ARGUMENTS.encode() in head:  # Trainer's come first, and take about 5 kB
            parser = EventParser(LogCursor(), ParserOptions())
            parser.feed(head, is_last=True)
            output_dir = parser.cursor.output_dir
        return Head(True, is_final=bool(output_dir) or size >= HEAD_BYTES, output_dir=output_dir)

    def series(self, names: Sequence[str], has_loss: Callable[[str], bool]) -> list[list[str]]:
        """Group event files, one to a launch: those with a loss as one log, the rest by folder."""
        series = defaultdict(list)
        for name in sorted(names, key=_launch_order):
            is_main = len(names) == 1 or has_loss(name)
            series[None if is_main else os.path.dirname(name)].append(name)
        return list(series.values())

    def options(self, name: str, others: Collection[str], options: ParserOptions) -> ParserOptions:
        evaluates = _VALIDATION.search(os.path.dirname(name)) and any(
            _TRAINING.search(os.path.dirname(other)) for other in others
        )
        return replace(options, evaluates=True) if evaluates else options


def _is_aside(folder: str, name: str, around: Folders) -> bool:
    """Return whether the file only annotates a main one, as those of `add_scalars` do."""
    if _SIDE_FOLDER.search(folder):
        return True
    writer = _WRITER.search(name)
    if not writer or around.is_run(folder):
        return False
    return any(f".{writer[1]}." in other for other in around.logs_in(os.path.dirname(folder)))


def _run_by_place(folder: str, around: Folders) -> str | None:
    """Return the run in the usual cases, which need no file opened."""
    if around.is_run(folder) or LIGHTNING_VERSION.search(folder):
        return folder
    ending = _TRAINER_LAUNCH.search(folder) or _LOG_FOLDER.search(folder)
    run = folder[: ending.start()] if ending else None
    return run if run and around.is_run(run) else None


def _run_by_content(folder: str, output_dir: str | None, around: Folders) -> str | None:
    """Return the run of a folder of scalars. Only Trainer's have an `output_dir`."""
    # A bare SummaryWriter names its folders as Trainer does, but each is another experiment.
    launch = _TRAINER_LAUNCH.search(folder) if output_dir is not None else None
    # Trainer's default place tells more than its arguments, which a copy or a rename outdates.
    if output_dir and not launch and (run := around.output_folder(output_dir, folder)):
        return run
    ending = launch or _LOG_FOLDER.search(folder)
    if ending and around.is_searched(run := folder[: ending.start()]):
        return run
    beside_checkpoints = around.has_checkpoints(os.path.dirname(folder))
    return None if beside_checkpoints and output_dir is None else folder


def _launch_order(name: str) -> tuple[int, list[int], str]:
    """Return a key to sort by: a name holds the second of creation, and ends in a count."""
    created = _CREATED.search(os.path.basename(name))
    numbers = re.findall(r"\.([0-9]{1,18})(?![^.])", os.path.basename(name))
    return int(created[1][:18]) if created else 0, list(map(int, numbers)), name
