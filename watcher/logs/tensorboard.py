"""Gathers the scalars of TensorBoard's event files into rows, and reads Trainer's arguments."""

from collections.abc import Iterable
from contextlib import suppress

from xxhash import xxh3_64_digest

from watcher.files.content import parse_object, read_bytes
from watcher.files.errors import BadFile
from watcher.files.values import MAX_STEP, amount, whole
from watcher.frameworks.dialects import EVALS, IGNORED
from watcher.frameworks.trainer.arguments import schedule_of
from watcher.logs import event_records
from watcher.logs.cursor import LogCursor
from watcher.logs.event_records import FRAME_BYTES, HEADER_BYTES, MAX_EVENT_BYTES, Scalar
from watcher.logs.figures import place
from watcher.logs.parser import Options, Parser
from watcher.model.text import printable

_ROW_SECONDS = 1.0  # scalars of one step that are further apart were logged separately
_MARK_BYTES = 8  # the end of a record, with its checksum
_MAX_CACHED = 20_000
_ARGUMENTS, _MODEL_CONFIG = "args/text_summary", "model_config/text_summary"
_TRAINERS_TAGS = frozenset({"train/learning_rate", "eval/runtime", "train/train_runtime"})
_TRAINERS_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}
# Trainer ends a row with its epoch, and then these if it counts tokens.
_EPOCH, _TOKENS = "train/epoch", "train/num_input_tokens_seen"
_AFTER_TOKENS = ("train/train_runtime", "train/train_tokens_per_second")


class EventParser(Parser):
    def __init__(self, cursor: LogCursor, options: Options) -> None:
        super().__init__(cursor, options)
        self.output_dir: str | None = None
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
            self.cursor.by_trainer = True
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
            keys = tuple(map(_trainers_name, keys))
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
            self.output_dir = fields["output_dir"]
            cursor.max_steps = whole(fields.get("max_steps")) or None
            cursor.epochs = amount(fields.get("num_train_epochs"))
            cursor.schedule = schedule_of(fields)


def logged_output_dir(path: str) -> str | None:
    """The `output_dir` among Trainer's arguments, as it was given, if this file has them."""
    with suppress(BadFile, OSError):
        head = read_bytes(path, count=MAX_EVENT_BYTES // 4)
        if _ARGUMENTS.encode() in head:
            parser = EventParser(LogCursor(), Options())
            parser.feed(head, is_last=True)
            return parser.output_dir
    return None


def _trainers_name(tag: str) -> str:
    """As it is in a checkpoint, before Trainer filed it under `train/` or `eval/`."""
    section, slash, name = tag.partition("/")
    return _TRAINERS_PREFIXES[section] + name if slash and section in _TRAINERS_PREFIXES else tag
