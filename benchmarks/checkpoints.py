"""Verifying a 10 GB checkpoint, and `check` on a run with thousands of them."""

import json
import os
import struct
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.history import rows
from benchmarks.measuring import (
    WATCHER,
    at_most,
    exit_status,
    least_seconds,
    scaled,
)
from tests.support.runs import state_text
from watcher.checkpoints.weights.verify import files_of, verify

SHARDS, TENSORS, TENSOR_BYTES = 4, 100, 25_000_000
BLOCK = os.urandom(1 << 16).translate(bytes(byte & 0x3F for byte in range(256)))  # finite in bf16


def write_shard(file, names):
    """Sparse, but for the middle of each tensor."""
    spans = [[n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES] for n in range(len(names))]
    shape = [TENSOR_BYTES // 2]
    header = json.dumps(
        {
            n: {"dtype": "BF16", "shape": shape, "data_offsets": s}
            for n, s in zip(names, spans, strict=True)
        }
    ).encode()
    with file.open("wb") as out:
        start = out.write(struct.pack("<Q", len(header)) + header)
        for first, end in spans:
            out.seek(start + (first + end - len(BLOCK)) // 2)
            out.write(BLOCK)
        out.truncate(start + spans[-1][1])


def measure_verifying(folder):
    folder.mkdir()
    index = {}
    for shard in range(1, SHARDS + 1):
        file = folder / f"model-{shard:05}-of-{SHARDS:05}.safetensors"
        names = [f"layers.{shard}.{n}.weight" for n in range(TENSORS)]
        write_shard(file, names)
        index |= dict.fromkeys(names, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    start = time.process_time()
    files = files_of(str(folder))
    assert verify(str(folder), files).integrity == "verified"
    seconds, size = time.process_time() - start, sum(size for size, _ in files.values())
    print(f"a checkpoint of {size / 1e9:.0f} GB")
    at_most(0.1, seconds, " s", "verifying it")


def check_cost(run, count):
    """A row and a save at every step, so each state file is longer than the last."""
    history = rows(count)
    text = state_text(history, max_steps=count)
    head, body = text.split('"log_history": [')
    end = 0
    for row in history:
        end = body.index("}", end) + 1
        folder = run / f"checkpoint-{row['step']}"
        folder.mkdir(parents=True, exist_ok=True)
        start = head.replace(f": {count},", f": {row['step']},") + '"log_history": ['
        (folder / "trainer_state.json").write_text(
            start + body[:end] + body[body.rindex("\n  ]") :]
        )
    return least_seconds([*WATCHER, "check", run])[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_verifying(Path(scratch, "large"))
        counts = scaled(500), scaled(5000)
        few, many = (check_cost(Path(scratch, str(count)), count) for count in counts)
        print(f"`check` on {counts[1]:,} checkpoints: {many:.2f} s")
        at_most(10, many / few, "x", "against a tenth of them")
    sys.exit(exit_status())
