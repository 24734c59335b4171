"""Writes TensorBoard event files byte for byte as torch's `SummaryWriter` does."""

import json
import struct

import google_crc32c

from tests.support.run_folders import T0, put


def varint(number):
    encoded = b""
    while number > 127:
        encoded, number = encoded + bytes([number & 127 | 128]), number >> 7
    return encoded + bytes([number])


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(content, step=0, at=0.0):
    """`at` is in seconds after T0."""
    event = (
        b"\x09" + struct.pack("<d", T0 + at) + (b"\x10" + varint(step) if step else b"") + content
    )
    length = struct.pack("<Q", len(event))
    return length + checksum(length) + event + checksum(event)


def summary(tag, content, step, at):
    return record(field(5, field(1, field(1, tag.encode()) + content)), step, at)


def opening(at=0.0):
    return record(field(3, b"brain.Event:2"), at=at)


def scalars(step, figures, at=None):
    """By default a step takes ten seconds."""
    at = step * 10 if at is None else at
    pairs = figures.items()
    return b"".join(summary(tag, b"\x15" + struct.pack("<f", x), step, at) for tag, x in pairs)


def tensor(step, tag, figure, at):
    """A scalar as TensorFlow 2 writes it."""
    return summary(tag, field(8, b"\x08\x01" + field(4, struct.pack("<f", figure))), step, at)


def image(step, size):
    return summary("samples", field(4, field(4, b"\x89" * size)), step, step * 10)


def arguments(at=0.0, **more):
    given = {"output_dir": "out", "logging_steps": 10, "max_steps": 300} | more
    text = field(8, b"\x08\x07" + field(8, json.dumps(given).encode()))
    return summary("args/text_summary", text, 0, at)


def trainer_row(row, at=None):
    """Trainer files each key under a section, and logs the epoch last."""
    figures = {
        f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}": figure
        for name, figure in row.items()
        if name not in ("step", "epoch")
    }
    return scalars(row["step"], figures | {"train/epoch": row["step"] / 128}, at)


def write(folder, content, at, created=0):
    """Appends to the file of the launch that began at `created`."""
    path = folder / f"events.out.tfevents.{T0 + created}.node.7.0"
    return put(path, content if path.exists() else opening(created) + content, at, "ab")
