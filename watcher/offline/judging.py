"""Judges runs as they lie on disk: the daemon's engine with no clock, probe or memory."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from watcher.checkpoints.weights.verifier import Verifier
from watcher.config.watch_paths import name_of, watch_for
from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.engine.step import Evidence, step
from watcher.files.errors import Unreadable
from watcher.files.run_files import RunFiles
from watcher.history.read import read
from watcher.offline.dismissals import dismissed_in
from watcher.rules import bad_checkpoint
from watcher.scan.discovery import find_targets
from watcher.settings import Settings, Watch


class SeveralRuns(Unreadable):
    """The path stands for more than one run."""


def judge(
    files: RunFiles, under: str, settings: Settings | None = None, dismissed: Sequence[Entry] = ()
) -> Run:
    watch = watch_of(files, settings)
    verifier = Verifier(waits=False)
    run = Run(path=files.run, name=name_of(files.found_as, under))
    snapshot = read(files, watch, None, verifier, at_rest=True)
    only_judging = replace(watch, command=(), stop=(), keep_last_good=False)
    step(run, Evidence(snapshot=snapshot), 0.0, only_judging)
    run.ledger.copy_dismissals(dismissed)
    verifies = bad_checkpoint.RULE.of(watch.rules).enabled
    while verifies and (good := run.last_good()) and good.verification is None:
        checked = verifier.checked(good)
        run.seen.checkpoints = [checked if each == good else each for each in run.checkpoints]
    return run


def judge_folder(path: str, settings: Settings | None = None) -> Run:
    files = one_run(path, settings)
    return judge(files, path, settings, dismissed_in(files.run, settings))


def targets_of(path: str, settings: Settings | None = None) -> list[RunFiles]:
    """The runs that a path stands for, each by its watched path's layout. Raises Unreadable."""
    watches = settings.watch if settings else ()
    return find_targets(path, lambda at: (watch_for(at, watches) or Watch(path=at)).layout)


def one_run(path: str, settings: Settings | None = None) -> RunFiles:
    """The one run that a path stands for. Raises Unreadable."""
    targets = targets_of(path, settings)
    itself = [each for each in targets if each.run == os.path.realpath(path)]
    if len(itself or targets) > 1:
        raise SeveralRuns(f"{path} holds {len(targets)} runs; name one, such as {targets[0].run}")
    return (itself or targets)[0]


def watch_of(files: RunFiles, settings: Settings | None) -> Watch:
    """The settings that apply to a run, which may lie under no watched path."""
    if settings is None:
        return Watch(path=files.run)
    watch = watch_for(files.found_as, settings.watch) or watch_for(files.run, settings.watch)
    return watch or Watch(path=files.run, rules=settings.rules, custom_rules=settings.custom_rules)
