"""Real processes, on a clock that the test turns."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from itertools import count

import psutil
import pytest

from tests.support.waiting import wait_for
from watcher.launcher.job import Job
from watcher.launcher.liveness import LifeSign, Liveness
from watcher.model.snapshot import STACKS_FOLDER

AFTER = 3
DEADLOCK = "threading.Event().wait()"
SPIN = "while True: pass"
POLLING_THREAD = f"""
def poll():
    while not time.sleep(0.01): open("/proc/self/comm").read()
threading.Thread(target=poll).start()
{DEADLOCK}
"""


class Watched:
    def __init__(self, folder, job):
        self.job, self.folder, self.now, self.printed = job, folder, 0.0, False
        self.life = Liveness(job, lambda: self.printed, lambda: self.now)
        self.options = {"step": 5, "has_stepped": True, "pids": [job.process.pid]}
        self.life.look(run=str(folder), **self.options)

    def seconds_until_hung(self, each_second=lambda: None):
        """None if it is not hung in many times the usual wait."""
        for second in range(1, 8 * AFTER):
            each_second()
            self.now += 1.01
            self.life.look(run=str(self.folder), **self.options)
            if self.life.is_hung(AFTER):
                return second
        return None

    def wait_for(self, measure, more):
        process = self.job.processes()[-1]
        goal = measure(process) + more
        wait_for(lambda: measure(process) > goal)

    def use_cpu(self):
        self.wait_for(lambda each: sum(each.cpu_times()[:2]), 0.02)

    def read(self):
        self.wait_for(lambda each: each.io_counters().read_chars, 0)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr("watcher.launcher.liveness._BUSY_SHARE", 0.015)  # to keep the test short

    @contextmanager
    def running(source):
        script = "import subprocess, sys, threading, time\n"
        script += f"def ready(): open({str(tmp_path / 'ready')!r}, 'w').close()\n{source}"
        job = Job([sys.executable, "-S", "-c", script], None, None)
        try:
            wait_for((tmp_path / "ready").exists)
            yield Watched(tmp_path, job)
        finally:
            assert job.end()

    (tmp_path / STACKS_FOLDER).mkdir()
    with ExitStack() as stack:
        yield lambda source: stack.enter_context(running(source))


def test_a_deadlock_is_a_hang_whatever_its_other_threads_poll(start):
    job = start(f"ready()\n{POLLING_THREAD}")
    assert job.seconds_until_hung(job.read) <= AFTER + 3


def test_output_a_moving_stack_and_a_pause_are_each_a_sign_of_life(start, tmp_path):
    job = start(f"ready()\n{DEADLOCK}")
    job.printed = True
    assert (job.seconds_until_hung(), job.life.sign) == (None, LifeSign.OUTPUT)
    job.printed = False
    mark, times = tmp_path / STACKS_FOLDER / "1.moving", count(1)
    mark.touch()
    assert job.seconds_until_hung(lambda: os.utime(mark, (0, next(times)))) is None
    assert job.life.sign is LifeSign.STACK
    job.job.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: job.job.processes()[0].status() == psutil.STATUS_STOPPED)
    assert (job.seconds_until_hung(), job.life.sign) == (None, LifeSign.PAUSED)
    job.job.process.send_signal(signal.SIGCONT)
    assert job.seconds_until_hung() >= AFTER - 1


def test_reading_data_is_a_sign_of_life(start):
    job = start("ready()\nwhile not time.sleep(0.01): open('/dev/zero', 'rb', 0).read(10)")
    assert (job.seconds_until_hung(job.read), job.life.sign) == (None, LifeSign.DATA)


def test_a_silent_benchmark_in_a_subprocess_is_a_sign_of_life(start):
    job = start(f"p = subprocess.Popen([sys.executable, '-S', '-c', {SPIN!r}]); ready(); p.wait()")
    assert (job.seconds_until_hung(job.use_cpu), job.life.sign) == (None, LifeSign.SUBPROCESS)


def test_one_long_call_gets_more_time_and_any_time_before_the_first_step(start):
    job = start("ready(); sum(range(10**15))")
    job.options["has_stepped"] = False
    assert job.seconds_until_hung(job.use_cpu) is None
    job.options["has_stepped"] = True
    assert job.seconds_until_hung(job.use_cpu) > 4 * AFTER


def test_a_rank_that_spins_waiting_for_the_others_is_hung(start, tmp_path):
    (tmp_path / STACKS_FOLDER / "0.stuck").write_text(
        "Thread 0x1 (most recent call first):\n"
        '  File "/lib/site-packages/torch/distributed/distributed_c10d.py", line 9 in barrier\n'
        '  File "train.py", line 3 in <module>\n'
    )
    job = start(f"ready()\n{SPIN}")
    assert job.seconds_until_hung(job.use_cpu) <= AFTER + 3
