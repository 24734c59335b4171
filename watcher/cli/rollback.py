"""`watcher rollback` and `watcher last-good`: getting a run back."""

import argparse
import os
import sys

from watcher.checkpoints.last_good import never_learned
from watcher.checkpoints.rollback import Rollback, copy_as
from watcher.cli.stderr import note, refuse, say
from watcher.config.locate import look_up
from watcher.frameworks.base import Framework
from watcher.frameworks.catalog import framework_of
from watcher.judging import judge_folder
from watcher.model.action import ActionError
from watcher.model.text import command_line
from watcher.present.advice import caveats
from watcher.recovery import roll_back


def run(args: argparse.Namespace) -> int:
    settings = look_up(args.config, note, about=[args.run])
    try:
        judged, rollback = roll_back(args.run, settings, dry_run=args.dry_run, force=args.force)
    except ActionError as error:
        return refuse(str(error), 1)
    framework = framework_of(judged.seen)
    for line in _account(rollback, framework, dry_run=args.dry_run):
        say(line)
    if framework.newest_name and not args.dry_run:
        try:
            copy_as(rollback, framework.newest_name)
        except ActionError as error:
            note(str(error))
    good = next(each for each in judged.checkpoints if each.step == rollback.step)
    for caveat in caveats(judged, good, training=False):
        note(str(caveat))
    sys.stdout.buffer.write(os.fsencode(rollback.path or "") + b"\n")
    return 0


def _account(rollback: Rollback, framework: Framework, *, dry_run: bool) -> list[str]:
    move, restore = ("Would move", "Would restore") if dry_run else ("Moved", "Restored")
    lines, path = [], rollback.path or ""
    name = os.path.basename(path)
    if rollback.set_aside:
        lines.append(f"{move} {', '.join(rollback.set_aside)} to {rollback.folder}.")
    if rollback.restored_from:
        lines.append(f"{restore} {name} from {rollback.restored_from}.")
    if dry_run:
        return lines or [f"{name} is already the newest; nothing would change."]
    lines = lines or [f"{name} is already the newest; nothing was changed."]
    lines.append(f"{framework.resume_argument(path)} now resumes from step {rollback.step}.")
    if rollback.set_aside:
        undo = f"mv -n {command_line(rollback.folder)}/* {command_line(rollback.home)}/"
        lines.append(f"To undo this, before you resume: {undo}")
    return lines


def last_good(args: argparse.Namespace) -> int:
    judged = judge_folder(args.run, look_up(args.config, note, about=[args.run]))
    checkpoint = judged.last_good()
    if checkpoint is None and judged.seen.problem:
        return refuse(judged.seen.problem, 1 if judged.seen.saving else 2)
    if never_learned(judged.incidents):
        return refuse(f"{judged.path} has never learned, so it has no good checkpoint", 1)
    if checkpoint is None:
        return refuse(f"{judged.path} has no good checkpoint on disk", 1)
    for caveat in caveats(judged, checkpoint, training=False):
        note(str(caveat))
    sys.stdout.buffer.write(os.fsencode(checkpoint.path) + b"\n")
    return 0
