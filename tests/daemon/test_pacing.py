import struct
import time

import pytest

from watcher.daemon.scanner.pacing import LONGEST_WAIT, READS_PER_SECOND, Budget, Pacer
from watcher.files.run_files import File

ROW = b'{"event":"log","step":5,"logs":{"loss":0.05,"info":1,"grad_norm":0.0}}\n'


def reads_of(count, seconds):
    """When each of so many runs is read, if all of them log once a second."""
    pacer, start = Pacer(Budget()), time.monotonic()
    reads = {str(n): [] for n in range(count)}
    for tick in range(seconds * 4):
        for run in list(reads)[tick % 4 :: 4]:
            pacer.changed(run, ())
        for run in pacer.due(start + tick / 4):
            pacer.read(run, start + tick / 4)
            reads[run].append(tick / 4)
    return list(reads.values())


def test_a_small_fleet_never_waits():
    assert {len(each) for each in reads_of(30, 60)} == {60}


def test_a_large_fleet_takes_turns_within_the_budget():
    reads = reads_of(300, 100)
    assert sum(map(len, reads)) <= READS_PER_SECOND * 100 + 300
    gaps = [b - a for each in reads for a, b in zip(each, [*each[1:], 100], strict=True)]
    assert max(gaps) <= LONGEST_WAIT


@pytest.mark.parametrize(
    ("name", "news", "is_urgent"),
    [
        ("log.jsonl", ROW, False),
        ("log.jsonl", b'{"loss": NaN}\n', True),
        ("log.jsonl", b'{"loss":0.0,"step":9}\n', True),
        ("log.jsonl", b'{"event":"end"}\n', True),
        ("metrics.csv", b"9,nan\n", True),
        ("events.out.tfevents.1", b"\x15" + struct.pack("<f", float("nan")), True),
        ("events.out.tfevents.1", b"\x15" + struct.pack("<f", 1.5), False),
    ],
)
def test_the_worst_news_does_not_wait_its_turn(tmp_path, name, news, is_urgent):
    pacer, now, log = Pacer(Budget()), time.monotonic(), tmp_path / name
    log.write_bytes(ROW)
    for _ in range(1000):
        pacer.read("run", now)
    pacer.changed("run", [File(str(log), (0, len(ROW), 0))])
    log.write_bytes(ROW + news[:-3])  # a search may come in the middle of a write
    early = pacer.due(now)
    log.write_bytes(ROW + news)
    assert early + pacer.due(now + 1) == ["run"] * is_urgent
