"""`watcher last-good`."""

import argparse
import os
import sys

from watcher.cli.run_settings import settings_for
from watcher.cli.stderr import refuse, say
from watcher.offline.judging import judge_folder
from watcher.present.advice import caveats


def run(args: argparse.Namespace) -> int:
    judged = judge_folder(args.run, settings_for(args.run, args.config))
    checkpoint = judged.last_good()
    if checkpoint is None and judged.seen.problem:
        return refuse(judged.seen.problem, 1 if judged.seen.saving else 2)
    if checkpoint is None:
        return refuse(f"{judged.path} has no good checkpoint on disk", 1)
    for note in caveats(judged, checkpoint, training=False):
        say(f"note: {note}")
    sys.stdout.buffer.write(os.fsencode(checkpoint.path) + b"\n")
    return 0
