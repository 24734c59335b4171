"""The speed and memory rules on real logs, through the real reader."""

from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.run_folders import read_run
from tests.support.scenario import incidents, judge
from watcher.model.rows import GIB, Row
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.memory_ceiling import MemorySettings
from watcher.rules.throughput_drop import ThroughputDrop
from watcher.scan.discovery import find_targets

SHARED = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


def read(path):
    (files,) = find_targets(str(SHARED / path))
    seen, _ = read_run(files, None)
    assert seen.problem is None
    return seen.rows + seen.live_rows, seen.max_steps


def spans(rule, path, **context):
    rows, max_steps = read(path)
    found = incidents(rows, max_steps=max_steps, **context)
    return [(step, end) for name, _, step, end in found if name == rule]


def test_the_swift_slowdown_hidden_in_an_average():
    steps = [step for step, _ in spans("throughput_drop", "samples/swift.json")]
    assert 28_000 <= steps[0] <= 29_500
    assert len(steps) <= 3


def test_swift_memory_is_blind_until_a_limit_is_set():
    assert "limit" in judge(read("samples/swift.json")[0]).blind(Context())["memory_ceiling"]
    rules = Rules(memory_ceiling=MemorySettings(limit=6 * GIB))
    assert spans("memory_ceiling", "samples/swift.json", rules=rules) == [(500, None)]


def test_gaudi_is_full_from_its_first_row():
    assert spans("memory_ceiling", "samples/gaudi-titled.txt") == [(10, None)]


def test_of_the_recorded_logs_only_slow_is_slow():
    states = (SHARED / "recorded").glob("*/checkpoint-*/trainer_state.json")
    slow = {path.parent for path in states if spans("throughput_drop", path)}
    assert slow == {SHARED / f"recorded/slow/checkpoint-{step}" for step in (250, 300)}


def test_of_the_recorded_checkpoint_times_only_slow_is_slow():
    saves = defaultdict(list)
    for line in (SHARED / "recorded/mtimes.tsv").read_text().splitlines():
        path, time = line.split("\t")
        if "/checkpoint-" in path and path.endswith("trainer_state.json"):
            run, folder, _ = path.split("/")
            saves[run].append(Row(int(folder.removeprefix("checkpoint-")), {}, seconds=float(time)))
    opened = []
    for run, rows in saves.items():
        rows.sort(key=lambda row: row.step)
        verdicts = ThroughputDrop(coarse=True).judge(rows, Context())
        opened += [(run, rows[verdict.index].step) for verdict in verdicts]
    assert opened == [("slow", 300)]
