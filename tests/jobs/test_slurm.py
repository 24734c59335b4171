"""Slurm's answers, as recorded from 22.05, and the matching of jobs to runs."""

import os

import pytest
from msgspec.structs import replace

from watcher.jobs.probes.slurm import Queue, Slurm
from watcher.jobs.probes.slurm_match import match
from watcher.jobs.probes.slurm_states import ending_of, is_waiting
from watcher.model.job import SlurmJob
from watcher.model.snapshot import Process, Snapshot

ANSWER = """\
2|2|N/A|FAILED|NonZeroExitCode|0|768|100|160|1-02:03:04|0|root|n1|a b|/w|(null)|/w/%x-%4j.out|e.%N|
7|3|1|RUNNING|None|0|0|100|NONE|UNLIMITED|0|root|n1|sbatch|/w|/w/j.sh|/w/slurm-7.out|/w/slurm-7.out|
1|1|N/A|PENDING|BeginTime|1|0|900|1200|5:00|0|root|n/a|sbatch|/w|(null)|/w/1.out|/w/1.out|
"""
JOB = SlurmJob(id="1", state="RUNNING", started_at=100, owner=5, folder="/w")


def test_one_answer_gives_every_job_with_its_real_log(tmp_path, monkeypatch):
    (tmp_path / "answer").write_text(ANSWER.replace("|", "\x1f"))
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n/bin/cat {tmp_path}/answer\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    jobs = Slurm().ask([os.getuid()]).jobs
    assert jobs["2"].logs == ("/w/a b-0002.out", "/w/e.n1")
    assert jobs["2"].time_limit == 93784
    assert ending_of(jobs["2"]).evidence == "Slurm job 2 ended as FAILED, with exit code 3"
    assert (jobs["7"].logs, jobs["7"].ends_at) == (("/w/slurm-3_1.out",), None)
    assert [is_waiting(job) for job in jobs.values()] == [False, False, True]


@pytest.mark.parametrize(
    ("codes", "said"),
    [
        (("256", "1:0"), "with exit code 1"),
        (("9", "0:9"), "by signal 9"),
        (("35072", "137:0"), "by signal 9"),
    ],
)
def test_an_exit_code_means_the_same_in_every_release(tmp_path, monkeypatch, codes, said):
    failed = ANSWER.splitlines()[0].replace("|", "\x1f")
    monkeypatch.setenv("PATH", str(tmp_path))
    for code in codes:
        (tmp_path / "squeue").write_text(f"#!/bin/sh\necho '{failed.replace('768', code)}'\n")
        (tmp_path / "squeue").chmod(0o755)
        assert ending_of(Slurm().ask([os.getuid()]).jobs["2"]).evidence.endswith(said)


@pytest.mark.parametrize(
    ("changes", "told_to_stop", "cause"),
    [
        ({"state": "OUT_OF_MEMORY"}, False, "host_memory"),
        ({"state": "FAILED", "wait_status": 35072}, False, "crash"),
        ({"state": "COMPLETED"}, False, "none"),
        ({"state": "COMPLETED", "ends_at": 3670, "time_limit": 3600}, True, "time_limit"),
        ({"state": "PENDING", "reason": "launch failed requeued held"}, False, "preempted"),
    ],
)
def test_a_state_gives_a_cause(changes, told_to_stop, cause):
    assert ending_of(replace(JOB, **changes), told_to_stop=told_to_stop).cause == cause


def matched(*scripts, process=None, **changes):
    jobs = {str(n): replace(JOB, id=str(n), **changes) for n in range(len(scripts))}
    queue = Queue(0.0, frozenset([5]), jobs, dict(zip(jobs, scripts, strict=True)))
    job = match("/w/runs/gpt", 5, Snapshot(progress_at=200, process=process), queue)
    return job and int(job.id)


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (["python train.py"], 0),
        (["python train.py", "python other.py"], None),
        (["python train.py", "python train.py --output_dir runs/gpt"], 1),
        (["python train.py --output_dir $SCRATCH/gpt", "python train.py"], 0),
        (["python train.py --output_dir runs/gpt-large"], None),
        (["python train.py", "python eval.py --model runs/gpt --output_dir scores"], 0),
        (["python a.py runs/gpt", "python b.py /w/runs/gpt/"], None),
        (["tar xf data.tar"], None),
    ],
)
def test_a_job_is_matched_by_its_script_and_folder_unless_in_doubt(scripts, expected):
    assert matched(*scripts) == expected


@pytest.mark.parametrize(
    "changes", [{"started_at": 300}, {"state": "FAILED", "ends_at": 150}, {"owner": 6}]
)
def test_a_job_that_cannot_have_made_the_last_progress_is_not_matched(changes):
    assert matched("python train.py --output_dir runs/gpt", **changes) is None


def test_the_callbacks_word_is_final():
    scripts = ("python train.py --output_dir runs/gpt", "")
    assert matched(*scripts, process=Process("n1", 9, "a", ranks=1, slurm_job="1")) == 1
    assert matched(*scripts, process=Process("n1", 9, "a", ranks=1)) is None
