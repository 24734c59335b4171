"""Parses TensorBoard's event files: scalars, and the arguments that Trainer logs.

A record is its length (8 bytes), the length's checksum (4), an `Event`, and its checksum (4).
"""

import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from xxhash import xxh3_64_digest

from watcher.model.observation import Schedule
from watcher.model.text import printable
from watcher.sources.dialects import EVALS, IGNORED
from watcher.sources.errors import BadFile
from watcher.sources.files import parse_object, read_bytes
from watcher.sources.logs.cursor import LogCursor
from watcher.sources.logs.figures import place
from watcher.sources.logs.parser import Options, Parser
from watcher.sources.values import MAX_STEP, amount, whole

MAX_EVENT_BYTES = 256 * 1024  # a larger one is an image or a graph, and is skipped unread
HEAD = rb"(?s).{4}\0{4}.{4}\x09"  # a length, its checksum, and the field of the wall time

_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4
_NEXT_HEAD = re.compile(HEAD)
_ROW_SECONDS = 0.5  # scalars of one step that are further apart were logged separately
_ARGUMENTS, _MODEL_CONFIG = "args/text_summary", "model_config/text_summary"
_TRAINERS_TAGS = frozenset({"train/learning_rate", "eval/runtime", "train/train_runtime"})
# Trainer ends a row with its epoch, and then these if it counts tokens.
_TOKENS_TAG = "train/num_input_tokens_seen"
_AFTER_TOKENS = ("train/train_runtime", "train/train_tokens_per_second")
_TRAINERS_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}
_TENSOR_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}  # by TensorFlow's `DataType`
_MAX_CACHED = 20_000


class EventParser(Parser):
    def __init__(self, cursor: LogCursor, options: Options) -> None:
        super().__init__(cursor, options)
        self._lengths: dict[bytes, int] = {}  # of the headers that have proved sound
        self._names: dict[str, str] = {}  # tag: its key, or nothing if it is ignored
        self._scalars: dict[str, float] = {}  # of the row being gathered
        self._step, self._time = 0, 0.0
        self._output_dir: str | None = None

    def feed(self, data: bytes, *, is_last: bool) -> None:
        """A row that the chunk may have cut in two is left for the next."""
        from google_crc32c import value as crc32c

        decode, checksum_at = _event_type().FromString, struct.Struct("<I").unpack_from
        cursor, lengths = self.cursor, self._lengths
        base, at, size = cursor.offset, 0, len(data)
        last = (0, 0)  # where the latest sound record lies
        while at + _HEADER_BYTES <= size:
            start = at + _HEADER_BYTES
            length = lengths.get(data[at:start]) or self._length(data[at:start], crc32c)
            end = start + length + _CHECKSUM_BYTES
            if length > MAX_EVENT_BYTES:
                self._finish(data, base, last, at)
                last, at = (at, start), end
                continue
            if end > size:
                break
            payload, event = data[start : start + length], None
            if length and _masked(crc32c(payload)) == checksum_at(data, start + length)[0]:
                with suppress(_decode_error()):
                    event = decode(payload)
            if event is None:
                if is_last and not data[at:].strip(b"\0"):
                    break  # shared storage shows zeros until the data arrives
                found = _NEXT_HEAD.search(data, at + 1)
                self._finish(data, base, last, at)
                cursor.damaged += not cursor.in_damage
                cursor.in_damage = True
                at = found.start() if found else max(at + 1, size - _HEADER_BYTES)
                continue
            cursor.in_damage = False
            step, time = event.step, event.wall_time
            if not cursor.began_at:
                cursor.began_at = amount(time) or 0.0
            for value in event.summary.value:
                tag = value.tag
                figure = self._tensor(value) if value.HasField("tensor") else None
                if value.HasField("simple_value"):
                    figure = value.simple_value
                if figure is None or not self._name(tag) or not 0 <= step < MAX_STEP:
                    continue
                if self._scalars and self._starts_a_row(tag, step, time):
                    self._finish(data, base, last, at)
                if not self._scalars:
                    self._step, self._time = step, time
                self._scalars[tag] = figure
            last, at = (at, end), end
        if self._scalars and not is_last and cursor.offset > base:
            self._scalars = {}
        else:
            self._finish(data, base, last, at)

    def next_file(self) -> None:
        super().next_file()
        self.cursor.began_at = 0.0

    def _length(self, header: bytes, crc32c: Callable[[bytes], int]) -> int:
        """0 if the header is damaged."""
        length, checksum = struct.unpack("<QI", header)
        if _masked(crc32c(header[:8])) != checksum or length >= 2**32:
            return 0
        if len(self._lengths) < _MAX_CACHED:
            self._lengths[header] = length
        return int(length)

    def _name(self, tag: str) -> str:
        name = self._names.get(tag)
        if name is None:
            name = "" if IGNORED.search(tag) else printable(tag)
            if name and self.options.evaluates and not EVALS.search(name):
                name = f"validation/{name}"
            if len(self._names) < _MAX_CACHED:
                self._names[tag] = name
        return name

    def _starts_a_row(self, tag: str, step: int, time: float) -> bool:
        scalars = self._scalars
        if step != self._step or tag in scalars:
            return True
        if "train/epoch" in scalars and self._is_trainers():
            return tag != _TOKENS_TAG and not (tag in _AFTER_TOKENS and _TOKENS_TAG in scalars)
        return time - self._time > _ROW_SECONDS and not self.cursor.by_trainer

    def _is_trainers(self) -> bool:
        cursor, scalars = self.cursor, self._scalars
        if not cursor.by_trainer and "train/epoch" in scalars:
            cursor.by_trainer = not _TRAINERS_TAGS.isdisjoint(scalars)
        return cursor.by_trainer

    def _finish(self, data: bytes, base: int, last: tuple[int, int], end: int) -> None:
        """Move the cursor to `end`, past the row that was gathered."""
        cursor = self.cursor
        cursor.offset = base + end
        if last[1]:
            cursor.last_read = (
                base + last[0],
                last[1] - last[0],
                xxh3_64_digest(data[last[0] : last[1]]),
            )
        if not self._scalars:
            return
        name = _trainers_name if self._is_trainers() or self.options.beside_trainer else str
        values = {name(self._name(tag)): figure for tag, figure in self._scalars.items()}
        self._scalars = {}
        time = self._time if math.isfinite(self._time) else None
        if (row := place(self, values, self._step, time)) is not None:
            self.add(row)

    def _tensor(self, value: Any) -> float | None:
        tensor = value.tensor
        if value.tag in (_ARGUMENTS, _MODEL_CONFIG) and tensor.string_val:
            self._take_text(value.tag, tensor.string_val[0])
        layout = _TENSOR_FORMATS.get(tensor.dtype)
        if layout and len(tensor.tensor_content) == struct.calcsize(layout):
            return float(struct.unpack(layout, tensor.tensor_content)[0])
        listed = [*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val]
        return float(listed[0]) if len(listed) == 1 else None

    def _take_text(self, tag: str, text: bytes) -> None:
        cursor, fields = self.cursor, parse_object(text) or {}
        if tag == _MODEL_CONFIG:
            cursor.by_trainer = cursor.by_trainer or "transformers_version" in fields
        elif isinstance(fields.get("output_dir"), str) and "logging_steps" in fields:
            strategy = fields.get("save_strategy")
            self._output_dir, cursor.by_trainer = fields["output_dir"], True
            cursor.max_steps = whole(fields.get("max_steps")) or None
            cursor.epochs = amount(fields.get("num_train_epochs"))
            cursor.schedule = Schedule(
                printable(strategy[:20]) if isinstance(strategy, str) else None,
                whole(fields.get("save_total_limit")) or None,
                whole(fields.get("save_steps")) or None,
            )


def logged_output_dir(path: str) -> str | None:
    """The `output_dir` among Trainer's arguments, as it was given, if this file has them."""
    parser = EventParser(LogCursor(), Options())
    with suppress(BadFile, OSError):
        head = read_bytes(path, count=MAX_EVENT_BYTES)
        if (at := head.find(_ARGUMENTS.encode())) >= 0:
            parser.feed(head[: at + MAX_EVENT_BYTES // 4], is_last=True)
    return parser._output_dir


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _trainers_name(tag: str) -> str:
    """As it is in a checkpoint, before Trainer filed it under `train/` or `eval/`."""
    section, slash, name = tag.partition("/")
    return _TRAINERS_PREFIXES[section] + name if slash and section in _TRAINERS_PREFIXES else tag


@cache
def _decode_error() -> type[Exception]:
    from google.protobuf.message import DecodeError

    return DecodeError


@cache
def _event_type() -> Any:
    """The few fields of TensorFlow's `Event` that are read. Protobuf loads only now."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    messages = {
        "Event": {"wall_time": (1, "double"), "step": (2, "int64"), "summary": (5, "Summary")},
        "Summary": {"value": (1, "Value*")},
        "Value": {"tag": (1, "string"), "simple_value": (2, "float"), "tensor": (8, "Tensor")},
        "Tensor": {
            "dtype": (1, "int32"),
            "tensor_content": (4, "bytes"),
            "float_val": (5, "float*"),
            "double_val": (6, "double*"),
            "int_val": (7, "int32*"),
            "string_val": (8, "bytes*"),
            "int64_val": (10, "int64*"),
        },
    }
    file = descriptor_pb2.FileDescriptorProto(name="event.proto")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for member, (number, kind) in fields.items():
            added = message.field.add(name=member, number=number)
            added.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            kind = kind.rstrip("*")
            if kind in messages:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))
