import struct
import time
from collections import Counter
from itertools import pairwise

import pytest

from tests.support.clocks import StillClock
from watcher.daemon.roots import HUNG_FOR
from watcher.scan.discovery import Finder
from watcher.scan.polling import Poller
from watcher.scan.schedule import (
    LONGEST_WAIT,
    READS_PER_SECOND,
    ROUND_SCANS,
    Budget,
    Look,
    Schedule,
)
from watcher.settings import RunLayout

ROW = b'{"event":"log","step":5,"logs":{"loss":0.05,"info":1,"grad_norm":0.0}}\n'


@pytest.fixture
def clock():
    return StillClock()


@pytest.fixture
def schedule(clock):
    return Schedule(10, Budget(), clock)


def test_looks_come_due_in_order_and_the_sooner_of_two_counts(schedule, clock):
    for run, seconds in (("b", 9), ("a", 5), ("b", 2), ("a", 7), ("gone", 1), ("c", 60)):
        schedule.add_in(Look.READ, run, seconds)
    schedule.add(Look.BACKLOG, "wakes nobody")
    schedule.forget("gone")
    assert (schedule.next_at(), schedule.take(Look.READ)) == (clock.now + 2, [])
    clock.now += 10
    assert schedule.take(Look.READ) == ["b", "a"]
    assert schedule.next_at() == clock.now + 50


def test_a_read_that_fails_is_tried_ever_more_rarely_until_its_files_change(schedule, clock):
    def wait_after(**outcome):
        schedule.was_read("run", **outcome)
        before, clock.now = clock.now, schedule.next_at()
        return round(clock.now - before, 2)

    waits = [wait_after(failed=True, is_same=True) for _ in range(14)]
    assert waits[:4] == [0.05, 0.05, 0.1, 0.2] and waits[-2:] == [60, 60]
    assert wait_after(failed=True, is_same=False) == 0.05
    assert wait_after(failed=False, is_same=True) == float("inf")


def test_every_path_has_a_turn_in_each_round_though_others_come_and_go(schedule):
    steady, turns = [f"run-{n}" for n in range(50)], Counter()
    for scan in range(ROUND_SCANS):
        schedule.begin_scan()
        turns.update(schedule.share([*steady, *map(str, range(scan * 37 % 400))], few=8))
    assert all(turns[path] for path in steady)


def reads_of(schedule, clock, count, seconds):
    """When each of so many runs is read, if all of them log once a second."""
    start, reads = clock.now, {str(n): [] for n in range(count)}
    for tick in range(seconds * 4):
        clock.now = start + tick / 4
        for run in list(reads)[tick % 4 :: 4]:
            schedule.log_grew(run)
        for run in schedule.take(Look.GLANCE):
            schedule.was_read(run, failed=False, is_same=False)
            reads[run].append(tick / 4)
    return list(reads.values())


def test_a_small_fleet_never_waits(schedule, clock):
    assert {len(each) for each in reads_of(schedule, clock, 30, 60)} == {60}


def test_a_large_fleet_takes_turns_within_the_budget(schedule, clock):
    reads = reads_of(schedule, clock, 300, 100)
    assert sum(map(len, reads)) <= READS_PER_SECOND * 100 + 300
    assert max(b - a for each in reads for a, b in pairwise([*each, 100])) <= LONGEST_WAIT


@pytest.mark.parametrize(
    ("name", "news", "is_urgent"),
    [
        ("log.jsonl", ROW, False),
        ("log.jsonl", b'{"loss": NaN}\n', True),
        ("log.jsonl", b'{"loss":0.0,"step":9}\n', True),
        ("_watcher_log.jsonl", b'{"event":"end"}\n', True),
        ("metrics.csv", b"9,nan\n", True),
        ("events.out.tfevents.1", b"\x15" + struct.pack("<f", float("nan")), True),
        ("events.out.tfevents.1", b"\x15" + struct.pack("<f", 1.5), False),
    ],
)
def test_the_worst_news_does_not_wait_its_turn(tmp_path, schedule, clock, name, news, is_urgent):
    def due_a_second_later():
        clock.now += 1
        for each in schedule.take(Look.PEEK):
            schedule.peeked(each, is_urgent=poller.peek(each))
        return schedule.take(Look.GLANCE)

    run, log = str(tmp_path), tmp_path / name
    log.write_bytes(ROW)
    finder = Finder(run, RunLayout(logs=(name,)))
    finder.locate()
    poller = Poller(finder, schedule)
    assert [each.path for each in poller.inspect(run).logs] == [str(log)]
    for n in range(1000):
        schedule.log_grew(f"other-{n}")
        schedule.forget(f"other-{n}")
    schedule.was_read(run, failed=False, is_same=False)
    schedule.log_grew(run)
    log.write_bytes(ROW + news[:-3])  # a peek may come in the middle of a write
    early = due_a_second_later()
    log.write_bytes(ROW + news)
    assert early + due_a_second_later() == [run] * is_urgent


def test_the_rest_after_a_very_slow_scan_is_too_short_to_pass_for_a_hang():
    schedule = Schedule(10.0, Budget(), time)
    schedule.scanned("/runs", began=0.0, cost=1000.0)
    assert 1000 < schedule.next_at() < 1000 + HUNG_FOR
