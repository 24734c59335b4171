"""Made-up job logs, in the shapes that real ones have."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.job_logs import OOM, bar, raised
from watcher.jobs.output import patterns
from watcher.jobs.output.classify import failure_from, failure_in, may_tell_of_failure

SHARED = Path(__file__).parents[3] / "shared/joblogs"
TIMEOUT = "[rank0]:[E1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout\n"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4242"
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
LAUNCHED = "W0101 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable\n"


def losses(count):
    return "".join(f"{{'loss': '2.{n}', 'epoch': '0.{n}'}}\n" for n in range(count))


def slurm(why=""):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00{why} ***\n"


def torchrun(code):
    failed = (
        f"E0101 torch/distributed/elastic/api.py:869] failed (exitcode: {code}) local_rank: 1\n"
    )
    return failed + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")


def interleaved(*texts):
    rows = zip(*(text.splitlines(keepends=True) for text in texts), strict=True)
    return "".join(line for row in rows for line in row)


LOGS = {
    "an exception": (bar(0, 9) + raised("KeyError: 'x'") + bar(8, 9), "exception"),
    "a class of the user's": (raised("data.ShardMissing: shard 7"), "exception"),
    "memory on the GPU": (raised(OOM), "gpu_memory"),
    "memory on the host": (raised("MemoryError"), "host_memory"),
    "a killed worker": (
        raised("RuntimeError: DataLoader worker (pid 4) is killed by signal: Killed.")
        + CHAINED
        + raised("RuntimeError: DataLoader worker (pid(s) 4) exited unexpectedly"),
        "host_memory",
    ),
    "the kernel's kill, explained later": (
        "job.sh: line 3: 42 Killed   python train.py\nslurmstepd: error: Detected 1 oom_kill event",
        "host_memory",
    ),
    "a full disk under another error": (
        raised("OSError: [Errno 28] No space left on device") + CHAINED + raised("ValueError: x"),
        "disk_full",
    ),
    "an assert on the device": (
        "Indexing.cu:1: block: [0,0,0], thread: [3,0,0] Assertion `i < n` failed.\n"
        + raised("RuntimeError: CUDA error: device-side assert triggered"),
        "gpu_error",
    ),
    "a segfault": (bar(0, 9) + "Segmentation fault (core dumped)\n", "crash"),
    "a bare kill": (losses(3) + "Killed\n", "crash"),
    "a rank killed": (raised(LOST, "[rank0]: ") + torchrun(-9), "crash"),
    "a timeout, then an abort": (TIMEOUT + "terminate called after\n" + torchrun(-6), "collective"),
    "a timeout, then the limit": (TIMEOUT + slurm(" DUE TO TIME LIMIT"), "collective"),
    "a cause before the timeout": (raised(OOM, "[rank3]: ") + TIMEOUT + torchrun(1), "gpu_memory"),
    "a cause after the launcher's": (torchrun(1) + raised(OOM, "[rank9]: "), "gpu_memory"),
    "ranks that interleave": (
        interleaved(raised(LOST, "0: [rank0]: "), raised("KeyError: 1", "1: [rank1]: ")),
        "exception",
    ),
    "a logger's prefix": (raised(OOM, "2026-01-01 00:00:00 node1 | "), "gpu_memory"),
    "the limit, glued to a bar": (
        bar(0, 9) + slurm(" DUE TO TIME LIMIT") + bar(9, 20),
        "time_limit",
    ),
    "preemption, said second": (slurm() + slurm(" DUE TO PREEMPTION"), "preempted"),
    "a save on the way out": (slurm() + losses(4) + "{'train_runtime': 9}\n", "cancelled"),
    "losses flushed after it": (
        raised("KeyError: 1", top="_run_module_as_main") + losses(40),
        "exception",
    ),
    "the last of two attempts": (raised(OOM) + "starting\n" + raised("KeyError: 1"), "exception"),
    "the last of two launches": (
        raised(OOM, "[rank0]: ") + torchrun(1) + LAUNCHED + raised("KeyError: 1", "[rank0]: "),
        "exception",
    ),
    "an error survived, then the limit": (
        raised(OOM, top="step") + bar(9, 20) + slurm(" DUE TO TIME LIMIT"),
        "time_limit",
    ),
    "a tracker's summary": (
        raised(OOM) + "".join(f"wandb: {name}/loss 1.5\n" for name in "abc"),
        "gpu_memory",
    ),
    "a script's echo": (raised(OOM) + "Training completed at noon\n", "gpu_memory"),
    "ranks that go on for a while": (
        raised(OOM, "[rank1]: ") + bar(0, 9) + torchrun(1),
        "gpu_memory",
    ),
    "a restart by watcher": (raised(OOM) + f"watcher: [warning] {OOM}; restart 1 of 2\n", None),
    "a stack that was only printed": ('  File "a.py", line 1, in f\n    g()\nDone\n', None),
    "a kill glued to a bar with a loss": (
        " 5%|#| 9/90 [00:09<01:00, 1it/s, loss=1.2]Killed",
        "crash",
    ),
    "the script's next command": (
        raised(OOM) + raised("FileNotFoundError: weights").replace("train.py", "merge.py"),
        "gpu_memory",
    ),
    "a generated program": (
        raised("NameError: x").replace("train.py", "tmpa1.py") + losses(1),
        None,
    ),
    "an error survived": (raised(OOM, top="step") + losses(1), None),
    "an earlier attempt": (raised(OOM) + bar(0, 5), None),
    "a requeue that went on": (slurm(" DUE TO JOB REQUEUE") + "hello\n" + bar(0, 2), None),
    "a finaliser": ("Exception ignored in: <function f>\n" + raised("TypeError: x"), None),
    "a thread": (losses(2) + "Exception in thread T:\n" + raised("OSError: x", top="run"), None),
    "a warning": ("WARNING: CUDA out of memory, skipping the batch\n", None),
    "a warning's traceback": (raised("KeyError: 1", "W0101 dynamo.py:9] "), None),
    "a sample": ("prediction: the man was Killed\nAborted missions are rare\n", None),
    "a bar logged as an error": ("ERROR " + bar(0, 9).replace("\r", "\nERROR "), None),
    "nothing": ("", None),
}


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_first_cause_of_the_last_attempt(name, encoding):
    text, cause = LOGS[name]
    failure = failure_in(text.encode(encoding))
    assert (failure and failure.cause) == cause
    assert may_tell_of_failure(text.encode()) or not cause


def test_the_evidence_is_the_line_without_its_rank():
    failure = failure_in(b"\xff\xfd\n" + raised("KeyError: 'x'", "[rank1]: ").encode())
    assert failure.evidence == "KeyError: 'x'"


def test_the_place_is_the_innermost_call_in_the_users_code():
    assert failure_in(raised(OOM, top="step").encode()).place == "step (train.py:9)"


def test_only_a_traceback_from_the_top_is_certain():
    assert failure_in(raised(OOM).encode()).certain
    assert not failure_in(raised(OOM, top="training_step").encode()).certain


def test_ctrl_c_is_told_from_other_cancellations():
    assert failure_in(raised("KeyboardInterrupt").encode()).keyboard
    assert not failure_in(slurm().encode()).keyboard


def test_an_exception_that_was_being_handled_can_be_the_cause():
    assert failure_from(["ValueError: closed file", OOM]).cause == "gpu_memory"
    assert failure_from(["ValueError: no", "KeyError: 1"]).evidence == "ValueError: no"


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([text.encode() for text, _ in LOGS.values()]) | st.binary()))
def test_any_bytes_give_one_short_line_or_nothing(parts):
    failure = failure_in(b"".join(parts))
    assert failure is None or (failure.evidence.isprintable() and len(failure.evidence) < 2000)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public job logs")
def test_the_public_logs():
    labels = list(map(json.loads, (SHARED / "labels.jsonl").read_text().splitlines()))
    wrong = []
    for label in labels:
        failure = failure_in((SHARED / f"{label['log']}.log").read_bytes())
        if (failure.cause if failure else "none") not in (label["cause"], *label["also"]):
            wrong.append(label["cause"])
    assert "none" not in wrong
    assert len(wrong) <= 0.05 * len(labels)


@pytest.mark.parametrize("table", [patterns.ERRORS, patterns.ENDINGS])
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_the_quick_check_passes_every_line_that_a_table_matches(table, data):
    printable = st.characters(min_codepoint=32, max_codepoint=126)
    line = data.draw(st.one_of(st.from_regex(row[2], alphabet=printable) for row in table))
    assert may_tell_of_failure(line.encode())


ACTOR = "(Worker pid=7) "
LAST_WORDS = [
    raised("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.")
    + "\tclass_name: Worker\nThe actor is dead. (1) The process is killed by the OOM killer\n",
    "(raylet) A worker died or was killed while executing a task\n"
    + raised("ray.exceptions.RayTaskError(ActorDiedError): ray::Worker.fit() (pid=7)"),
    raised("ray.exceptions.WorkerCrashedError: The worker died unexpectedly"),
    raised("concurrent.futures.process.BrokenProcessPool: A process was terminated abruptly"),
]
EARLIER = {
    "nothing": ("", "crash"),
    "memory": (raised(OOM, ACTOR, top="fit"), "gpu_memory"),
    "an exception": (raised("KeyError: 'x'", ACTOR, top="fit"), "exception"),
    "a timeout, and others' steps": (ACTOR + TIMEOUT + losses(5), "collective"),
    "an error that was survived": (raised(OOM, ACTOR, top="fit") + losses(200), "crash"),
}


@pytest.mark.parametrize("last_words", LAST_WORDS, ids=range(len(LAST_WORDS)))
@pytest.mark.parametrize("name", EARLIER)
def test_a_launchers_last_words_never_outrank_an_earlier_failure(name, last_words):
    earlier, cause = EARLIER[name]
    failure = failure_in((losses(9) + earlier + last_words).encode())
    assert (failure.cause, failure.certain) == (cause, True)


def test_the_error_inside_rays_wrapper_is_the_cause():
    inner = '  File "/code/actor.py", line 4, in fit\nRuntimeError: CUDA error: illegal access\n'
    text = raised("ray.exceptions.RayTaskError(RuntimeError): ray::Worker.fit() (pid=7)") + inner
    assert failure_in(text.encode()).cause == "gpu_error"
