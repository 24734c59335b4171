"""How `job_state` weighs a command's exit, and how its answer reaches other commands."""

import os
from signal import SIGALRM, SIGTERM, SIGUSR1

import pytest

from tests.support.job_logs import OOM, raised
from watcher.files.names import EXIT_RECORD
from watcher.jobs import exit_record
from watcher.jobs.evidence import in_files
from watcher.jobs.state import Child, JobEvidence, Signal, is_asked_to_end, job_state
from watcher.model.job import Failure
from watcher.model.snapshot import Ending, Process, Snapshot

TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025 DUE TO TIME LIMIT ***\n"
NOW = 1000.0
UNSEEN = Snapshot()
TRAINING = Snapshot(step=50, process=Process("node", 7, "a", ranks=1))


def cause_of(status, tail="", signals=(), seen=UNSEEN):
    job = job_state(JobEvidence(seen=seen, now=NOW, child=Child(status, tail.encode(), signals)))
    assert job.state == "ended"
    return job.failure and job.failure.cause


@pytest.mark.parametrize(
    ("status", "tail", "signals", "cause"),
    [
        (0, "", [], None),
        (0, raised("KeyError: 'labels'"), [], None),
        (1, raised("KeyError: 'labels'"), [], "exception"),
        (1, raised(OOM, top="main"), [], "gpu_memory"),
        (-9, "", [], "crash"),
        (139, "", [], "crash"),
        (3, "giving up\n", [], "exception"),
        (-15, "", [], "cancelled"),
        (130, "", [], "cancelled"),
        (-15, TIME_LIMIT, [SIGTERM], "time_limit"),
        (1, raised("RuntimeError: DataLoader worker exited"), [SIGTERM], "cancelled"),
        (-9, "", [SIGTERM], "cancelled"),
    ],
)
def test_the_cause_of_an_exit(status, tail, signals, cause):
    assert cause_of(status, tail, tuple(Signal(each, NOW - 1) for each in signals)) == cause


@pytest.mark.parametrize(
    ("received", "cause"),
    [
        (Signal(SIGUSR1, NOW - 1, 50), "gpu_memory"),
        (Signal(SIGTERM, NOW - 10, 20), "gpu_memory"),
        (Signal(SIGTERM, NOW - 60, 49), "cancelled"),
    ],
)
def test_a_signal_that_the_job_got_over_excuses_no_crash(received, cause):
    assert cause_of(1, raised(OOM), (received,), TRAINING) == cause


@pytest.mark.parametrize(
    ("recorded", "ending", "cause"),
    [
        pytest.param(Failure("gpu_memory", OOM), None, "gpu_memory", id="an error before a pipe"),
        pytest.param(None, None, "crash", id="a kill before a pipe"),
        pytest.param(Failure("none"), None, None, id="sys.exit(0)"),
        pytest.param(None, Ending.FINISHED, None, id="the last step"),
    ],
)
def test_exit_code_0_in_a_run(recorded, ending, cause):
    seen = Snapshot(step=50, process=TRAINING.process, failure=recorded, ending=ending)
    assert cause_of(0, seen=seen) == cause


def test_a_death_waits_for_the_commands_exit():
    running = Child(None)
    assert job_state(JobEvidence(seen=TRAINING, child=running)).state == "alive"
    assert (
        job_state(JobEvidence(seen=TRAINING, process_alive=False, child=running)).state == "ending"
    )


def test_watchers_own_kill_is_not_cancelled_and_counts_for_its_launch_only(tmp_path):
    (tmp_path / "_watcher-stacks").mkdir()
    (tmp_path / "_watcher-stacks/0.sigterm").write_text("a stack")

    def cause(seen):
        return job_state(in_files(str(tmp_path), seen, (), NOW)).failure.cause

    assert cause(TRAINING) == "cancelled"
    child = Child(-SIGTERM, ended_for=Failure("hung", "no sign of life"))
    exit_record.write(str(tmp_path), TRAINING, job_state(JobEvidence(seen=TRAINING, child=child)))
    assert cause(TRAINING) == "hung"
    assert cause(Snapshot(step=9, process=Process("node", 8, "b", ranks=1))) == "cancelled"


def test_a_recorded_exit_lapses_once_a_run_with_no_callback_moves(tmp_path):
    run, seen = str(tmp_path), Snapshot(step=5, progress_at=1.0)
    job = job_state(JobEvidence(seen=seen, child=Child(-9)))
    exit_record.write(run, seen, job)
    assert os.listdir(run) == []
    (tmp_path / "ckpt.pt").touch()
    exit_record.write(run, seen, job)
    assert exit_record.read(run, seen).exit_status == -9
    assert exit_record.read(run, Snapshot(step=1, progress_at=2.0**40)) is None
    (tmp_path / EXIT_RECORD).write_bytes(b'{"failure": \xff')
    assert exit_record.read(run, seen) is None


def test_a_request_to_save_is_over_once_the_job_trains_on():
    assert is_asked_to_end([(SIGUSR1, 100)], 90, 101)
    assert not is_asked_to_end([(SIGUSR1, 100)], 100.5, 101)


def test_a_request_to_stop_holds_for_a_long_shutdown_and_no_longer():
    assert is_asked_to_end([(SIGTERM, 100)], 500, 600)
    assert not is_asked_to_end([(SIGTERM, 100)], 500, 6000)
    assert not is_asked_to_end([(SIGALRM, 100)], None, 101)
