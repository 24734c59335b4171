"""`watcher last-good`."""

import argparse
import os
import sys

from watcher.cli.judging import judge, settings_from
from watcher.cli.stderr import refuse
from watcher.incidents.last_good import to_resume
from watcher.sources.errors import Unreadable
from watcher.sources.folders.discovery import find_targets


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args.config)
    try:
        targets = find_targets(args.run)
    except Unreadable as error:
        return refuse(str(error))
    itself = [each for each in targets if each.run == os.path.realpath(args.run)]
    if len(itself or targets) > 1:
        return refuse(f"{args.run} holds {len(targets)} runs; name one, such as {targets[0].run}")
    judged = judge((itself or targets)[0], args.run, settings)
    checkpoint = to_resume(judged.resumable, judged.incidents)
    if checkpoint is None and judged.seen.problem:
        return refuse(judged.seen.problem, 1 if judged.seen.saving else 2)
    if checkpoint is None:
        return refuse(f"{judged.path} has no good checkpoint on disk", 1)
    sys.stdout.buffer.write(os.fsencode(checkpoint.path) + b"\n")
    return 0
