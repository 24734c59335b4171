"""How what is known of a job opens, refines and holds back a stall."""

import pytest
from msgspec.structs import replace

from tests.support import stepping
from watcher.engine.routing import Audience, Recipient
from watcher.engine.run import Run
from watcher.model.incident import Severity
from watcher.model.job import Failure, JobState, SlurmJob
from watcher.model.message import Kind
from watcher.model.snapshot import Checkpoint, Process, SaveSchedule
from watcher.present.alert_text import incident_message
from watcher.present.messages import subject_of
from watcher.present.views import View
from watcher.rules.catalog import starts_actions

START, HOUR = 1_000_000, 3600
OOM = Failure("gpu_memory", "CUDA out of memory")


def observe(run, at, step=100, **more):
    fields = {"step": step, "progress_at": START + at, "live_log": True} | more
    stepping.observe(run, START + at, followed=at > 0, **fields)
    return run


def started(**more):
    return observe(Run(path="/runs/gpt", name="gpt"), 0, **more)


def scan(run, at, **job):
    status = JobState(as_of=run.seen.progress_at, **job)
    stepping.advance(run, START + at, looked_at=START + at, job=status)
    return run.stalled and run.stalled.incident.fault


@pytest.mark.parametrize(
    ("failure", "severity"),
    [
        (Failure("cancelled", "KeyboardInterrupt", keyboard=True), Severity.INFO),
        *((Failure(c, "x"), Severity.WARNING) for c in ("cancelled", "preempted", "time_limit")),
        *((Failure(c, "x"), Severity.CRITICAL) for c in ("crash", "disk_full", "collective")),
    ],
)
def test_the_cause_sets_the_severity(failure, severity):
    fault = scan(started(), 1, state="ended", failure=failure)
    assert (fault.severity, fault.cause) == (severity, failure.cause)


def test_an_end_that_was_seen_before_the_latest_progress_does_not_count():
    run = started()
    stale = JobState(as_of=START - 5, state="ended", failure=OOM)
    stepping.advance(run, START + 1, looked_at=START + 1, job=stale)
    assert not run.stalled


def test_a_cause_that_comes_to_light_later_stays_in_the_same_incident():
    run = started()
    assert scan(run, 2 * HOUR).cause == "none"
    assert scan(run, 3 * HOUR, state="ended", failure=OOM).cause == "gpu_memory"
    assert len(run.ledger.entries) == 1


def test_the_recovery_names_the_incident_as_its_alert_did_though_a_death_came_to_light():
    """A pager resolves by that name."""
    run, named = started(), []

    def tell(at, **evidence):
        pager = Audience([Recipient("pager")])
        for notice in stepping.advance(run, START + at, audience=pager, **evidence).notices:
            message = incident_message(notice, subject_of(run, "node"), START)
            named.append((message.kind, message.incident))

    tell(2 * HOUR, looked_at=START + 2 * HOUR)
    death = JobState(as_of=START, state="ended", failure=OOM)
    tell(3 * HOUR, looked_at=START + 3 * HOUR, job=death)
    assert View(run).status().state == "died"
    tell(4 * HOUR, snapshot=replace(run.seen, step=200, progress_at=START + 4 * HOUR))
    assert named == [(Kind.OPENED, "stall"), (Kind.RESOLVED, "stall")]


def test_a_reminder_has_todays_figure():
    run = started()
    scan(run, 2 * HOUR)
    assert scan(run, 5 * HOUR).message == "No progress for 5h."


def test_ctrl_c_on_a_hung_job_is_neither_a_recovery_nor_news():
    process = Process("node", 1, "a", ranks=1)
    run = started(process=process)
    assert scan(run, HOUR, state="alive").cause == "hung"
    observe(run, HOUR + 9, process=process, failure=Failure("cancelled", "x", keyboard=True))
    assert [(e.incident.fault.cause, e.incident.is_open) for e in run.ledger.entries] == [
        ("hung", True)
    ]


def test_a_relaunch_that_dies_between_two_scans_is_a_new_incident():
    run = started(process=Process("node", 1, "a"), failure=OOM)
    observe(run, 9, process=Process("node", 2, "b"), failure=OOM)
    assert [each.incident.is_open for each in run.ledger.entries] == [False, True]


def test_time_in_the_queue_and_growing_output_are_no_silence():
    run = started()
    assert not scan(run, 24 * HOUR, state="waiting")
    assert not scan(run, 24.5 * HOUR, restarted=True)
    assert not scan(run, 26 * HOUR, output_grew=True)
    assert scan(run, 28 * HOUR)


def test_files_that_show_no_end_go_quiet_until_a_failure_shows():
    run = started(end_unclear="its log has no end marker")
    fault = scan(run, 2 * HOUR)
    assert (fault.severity, fault.headline) == (Severity.WARNING, "went quiet")
    assert not starts_actions(run.stalled.incident)
    assert scan(run, 3 * HOUR, state="ended", failure=OOM).severity is Severity.CRITICAL
    assert starts_actions(run.stalled.incident)


def test_a_log_that_never_trained_does_not_go_quiet():
    assert not scan(started(step=0, end_unclear="it only tests"), 48 * HOUR)


@pytest.mark.parametrize(
    ("max_steps", "save_steps", "warns"),
    [(9000, 5000, True), (9000, 500, False), (7000, 5000, False)],
)
def test_a_time_limit_that_will_lose_much_work_is_foreseen(max_steps, save_steps, warns):
    """At a step a second, the limit comes at step 7,300."""
    job = SlurmJob(
        id="7", state="RUNNING", started_at=START - 9, ends_at=START + 2 * HOUR, time_limit=2 * HOUR
    )
    more = {"max_steps": max_steps, "schedule": SaveSchedule("steps", save_steps=save_steps)}
    run = started(**more)
    scan(run, 1, slurm=job)
    observe(run, 900, step=1000, checkpoints=[Checkpoint("c", 500, START + 400)], **more)
    assert not scan(run, 901, slurm=job)
    messages = [each.fault.message for each in run.incidents]
    assert ["near step 7300 of 9000, and loses 38m 20s" in each for each in messages] == [
        True
    ] * warns

    scan(run, 2 * HOUR, state="ended", failure=Failure("time_limit", "x"))
    assert [each.fault.cause for each in run.incidents] == ["time_limit"]
