"""Large state files are compared by their ends, with the same answers."""

import os

import pytest

from tests.support.run_folders import dump, history, put, read, save, state, steps


def bytes_read(work):
    def count():
        with open("/proc/thread-self/io") as file:
            return int(file.readline().split()[1])

    before = count()
    result = work()
    return result, count() - before


@pytest.mark.parametrize("at", [None, 5], ids=["as written", "times flattened by a copy"])
def test_older_checkpoints_are_not_read_whole(tmp_path, at):
    files = [save(tmp_path, history(step), at) for step in range(20_000, 40_001, 1000)]
    os.utime(files[0], ns=(0, files[0].stat().st_mtime_ns + 1))
    seen, count = bytes_read(lambda: read(tmp_path))
    assert steps(seen.checkpoints) == list(range(20_000, 40_001, 1000))
    assert count < sum(file.stat().st_size for file in files) / 3


def test_an_abandoned_attempt_is_still_told_apart(tmp_path):
    shared = history(10_000)
    save(tmp_path, shared, 1000)
    save(tmp_path, shared + history(11_000, first=10_010, offset=1), 2000)
    save(tmp_path, shared + history(13_000, first=10_010, offset=1), 3000)
    save(tmp_path, history(12_000), 4000)
    assert steps(read(tmp_path).checkpoints) == [10_000, 12_000]


@pytest.mark.parametrize("cut", [-2, -60, -61, -100_000])
def test_half_a_file_is_known_by_its_end(tmp_path, cut):
    file = put(tmp_path / "trainer_state.json", dump(state(history(40_000)))[:cut])
    seen, count = bytes_read(lambda: read(tmp_path))
    assert "cut short" in seen.problem and count < file.stat().st_size / 3
