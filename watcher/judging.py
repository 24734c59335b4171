"""Judges runs once, as they lie on disk, for commands such as `check` and `rollback`."""

import contextlib
import os
import time

from msgspec.structs import replace

from watcher.checkpoints.weights.verifier import Verifier
from watcher.config.locate import look_up, state_folders
from watcher.config.watch_paths import name_of, watch_of
from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.engine.step import Inputs, step
from watcher.files.errors import Unreadable
from watcher.files.run_files import RunFiles
from watcher.history.earlier_runs import earlier_incidents
from watcher.history.read import read
from watcher.jobs.evidence import in_files
from watcher.jobs.output.logs import LogFinder
from watcher.jobs.state import JobEvidence, job_state
from watcher.rules import bad_checkpoint, stall
from watcher.rules.stall_timer import ProgressTimer
from watcher.scan.discovery import find_targets
from watcher.settings import Settings, Watch
from watcher.store.errors import StateError


class SeveralRuns(Unreadable):
    """The path stands for more than one run."""


def judge(
    files: RunFiles,
    under: str,
    settings: Settings,
    finder: LogFinder | None = None,
) -> Run:
    """Read and step a run once. A death that its files show is a stall, and silence is not."""
    watch = watch_of(settings, files.found_as, files.run)
    verifier = Verifier(waits=False)
    run = stepped(files, watch, name_of(files.found_as, under), verifier)
    if files.as_of is None or files.logs:  # the job's end is no part of an earlier checkpoint
        evidence = in_files(files.run, run.seen, watch.layout.job_logs, time.time(), finder)
        overdue = timer_by_files(run, evidence).overdue(stall.RULE.of(watch.rules), evidence.now)
        job = job_state(replace(evidence, presumed_over=overdue > 0))
        step(run, Inputs(job=job), 0.0, _without_actions(watch))
    if run.incidents:
        run.ledger.copy_dismissals(_dismissed_in(run.path, settings))
    verifies = bad_checkpoint.RULE.of(watch.rules).enabled
    while verifies and (good := run.last_good()) and good.verification is None:
        checked = verifier.checked(good)
        run.seen.checkpoints = [checked if each == good else each for each in run.checkpoints]
    return run


def stepped(files: RunFiles, watch: Watch, name: str, verifier: Verifier | None = None) -> Run:
    """Return a run that has taken in one snapshot of its files, and knows nothing of its job."""
    run, snapshot = Run(path=files.run, name=name), read(files, watch, None, verifier, at_rest=True)
    snapshot.judgement.incidents[:0] = earlier_incidents(files, watch, snapshot)
    step(run, Inputs(snapshot=snapshot), 0.0, _without_actions(watch))
    return run


def timer_by_files(run: Run, evidence: JobEvidence) -> ProgressTimer:
    """Return the run's stall timer, set by when its files and its job's output were written."""
    written_at = max([run.seen.last_write, *(each.written_at for each in evidence.output)])
    return replace(
        run.timer, progress_at=run.seen.progress_at or evidence.now, activity_at=written_at
    )


def _without_actions(watch: Watch) -> Watch:
    return replace(watch, command=(), stop=(), keep_last_good=False)


def judge_folder(path: str, settings: Settings | None = None) -> Run:
    """Judge the one run at a path, by the config that is found for it unless one is given."""
    settings = settings or look_up(None, lambda _: None, about=[path])
    return judge(one_run(path, settings), path, settings)


def targets_of(path: str, settings: Settings) -> list[RunFiles]:
    """Return the runs that a path stands for, by the watched paths' layouts. Raises Unreadable."""
    return find_targets(path, lambda at: watch_of(settings, at).layout)


def one_run(path: str, settings: Settings) -> RunFiles:
    """Return the one run that a path stands for. Raises Unreadable."""
    targets = targets_of(path, settings)
    itself = [each for each in targets if each.run == os.path.realpath(path)]
    if len(itself or targets) > 1:
        raise SeveralRuns(f"{path} holds {len(targets)} runs; name one, such as {targets[0].run}")
    return (itself or targets)[0]


def _dismissed_in(run: str, settings: Settings) -> list[Entry]:
    """Return the false alarms of a run, from wherever `watcher ack` writes them."""
    dismissed = []
    for folder in state_folders(settings):
        from watcher.store.fleet import StoredFleet  # SQLite is loaded only when needed
        from watcher.store.store import Store

        with contextlib.suppress(StateError), Store(folder.path, "reader") as store:
            known = StoredFleet(store).run(run)
            entries = known.ledger.entries if known else []
            dismissed += [each for each in entries if each.dismissed and not each.dropped]
    return dismissed
