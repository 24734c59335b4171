"""The bytes of a TensorBoard event file.

A record is its length (8 bytes), the length's checksum (4), an `Event`, and its checksum (4).
"""

import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from watcher.logs.protobuf import Schema

MAX_EVENT_BYTES = 256 * 1024  # a larger one is an image or a graph, and is skipped unread
HEAD = rb"(?s).{4}\0{4}.{4}\x09"  # a length, its checksum, and the field of the wall time
HEADER_BYTES, FRAME_BYTES = 12, 16

Scalar = tuple[int, int, float, str, float]  # where its record starts, step, time, tag and value

_MAX_HEADERS = 4096
_TENSOR_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}  # by TensorFlow's `DataType`
_SCHEMA = Schema(
    {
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
        # Protobuf merges messages that are joined, so these turn many events into columns at once.
        "Events": {"wall_time": (1, "double*"), "step": (2, "int64*"), "summary": (5, "Summaries")},
        "Summaries": {"value": (1, "Values")},
        "Values": {"tag": (1, "string*"), "simple_value": (2, "float*")},
        "RawSummaries": {"summary": (5, "bytes*")},
    }
)


class Framing:
    """Splits bytes into records, and checks their checksums."""

    def __init__(self) -> None:
        from google_crc32c import value

        self._crc32c: Callable[[bytes], int] = value
        self._lengths: dict[bytes, int] = {}  # of the headers that have proved sound

    def sound_records(self, data: bytes, at: int) -> tuple[list[int], list[bytes], int]:
        """Return the starts and events before the first cut, large or bad record, and its start."""
        starts: list[int] = []
        events: list[bytes] = []
        known, crc32c, checksum_at = (
            self._lengths.get,
            self._crc32c,
            struct.Struct("<I").unpack_from,
        )
        last = len(data) - 4
        while True:
            start = at + HEADER_BYTES
            length = known(data[at:start]) or self.length(data[at:start])
            end = start + length
            if end > last or not 0 < length <= MAX_EVENT_BYTES:
                break
            crc = crc32c(event := data[start:end])
            if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != checksum_at(data, end)[0]:
                break
            starts.append(at)
            events.append(event)
            at = end + 4
        return starts, events, at

    def length(self, header: bytes) -> int:
        """Return the length that a header states, or 0 if it is cut or damaged."""
        if len(header) < HEADER_BYTES:
            return 0
        length, checksum = struct.unpack("<QI", header)
        crc = self._crc32c(header[:8])
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != checksum or length >= 2**32:
            return 0
        if len(self._lengths) < _MAX_HEADERS:
            self._lengths[header] = length
        return int(length)


def next_head(data: bytes, after: int) -> int:
    """Return the offset at which to try again after damage."""
    found = re.compile(HEAD).search(data, after + 1)
    return found.start() if found else max(after + 1, len(data) - HEADER_BYTES)


def scalars(
    starts: Sequence[int], events: Sequence[bytes], take_text: Callable[[str, bytes], None]
) -> Iterable[Scalar]:
    joined = b"".join(events)
    if (merged := _SCHEMA.decode("Events", joined)) is not None:
        values = merged.summary.value
        columns = (merged.step, merged.wall_time, values.tag, values.simple_value)
        summaries = _SCHEMA.decode("RawSummaries", joined).summary
        if all(len(column) == len(events) for column in (*columns, summaries)):
            steps, times, tags, figures = (column[:] for column in columns)
            if bytes not in map(type, set(tags)):  # as protobuf gives a tag that is not UTF-8
                return zip(starts, steps, times, tags, figures, strict=True)
    return _one_by_one(starts, events, take_text)


def wall_time(event: bytes) -> float | None:
    return (
        struct.unpack_from("<d", event, 1)[0] if event[:1] == b"\x09" and len(event) > 8 else None
    )


def _one_by_one(
    starts: Sequence[int], events: Sequence[bytes], take_text: Callable[[str, bytes], None]
) -> Iterator[Scalar]:
    for start, data in zip(starts, events, strict=True):
        if (event := _SCHEMA.decode("Event", data)) is None:
            continue
        for value in event.summary.value:
            tag = value.tag if isinstance(value.tag, str) else value.tag.decode(errors="replace")
            if value.HasField("simple_value"):
                yield start, event.step, event.wall_time, tag, value.simple_value
            elif value.tensor.string_val:
                take_text(tag, value.tensor.string_val[0])
            elif (figure := _lone_number(value.tensor)) is not None:
                yield start, event.step, event.wall_time, tag, figure


def _lone_number(tensor: Any) -> float | None:
    layout = _TENSOR_FORMATS.get(tensor.dtype)
    if layout and len(tensor.tensor_content) == struct.calcsize(layout):
        return float(struct.unpack(layout, tensor.tensor_content)[0])
    listed = [*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val]
    return float(listed[0]) if len(listed) == 1 else None
