"""`watcher last-good`."""

import argparse
import os
import sys

from watcher.cli.judging import judge
from watcher.incidents.last_good import to_resume
from watcher.model.text import printable
from watcher.sources.discovery import find_targets
from watcher.sources.errors import Unreadable


def run(args: argparse.Namespace) -> int:
    settings = None
    if args.config:
        from watcher.config.load import load_config

        settings = load_config(args.config, secrets=False)
    try:
        targets = find_targets(args.run)
    except Unreadable as error:
        return _refuse(str(error), 2)
    itself = [each for each in targets if each.run == os.path.realpath(args.run)]
    if len(itself or targets) > 1:
        return _refuse(
            f"{args.run} holds {len(targets)} runs; name one, such as {targets[0].run}", 2
        )
    judged = judge((itself or targets)[0], args.run, settings)
    checkpoint = to_resume(judged.resumable, judged.incidents)
    if checkpoint is None and judged.seen.problem:
        return _refuse(judged.seen.problem, 1 if judged.seen.saving else 2)
    if checkpoint is None:
        return _refuse(f"{judged.path} has no good checkpoint on disk", 1)
    sys.stdout.buffer.write(os.fsencode(checkpoint.path) + b"\n")
    return 0


def _refuse(reason: str, code: int) -> int:
    print(printable(reason), file=sys.stderr)
    return code
