"""`watcher status`: what needs attention, what is running, and the health of the daemon."""

import argparse
import gc
import sys
import time

from msgspec import structs

from watcher.cli.watchers import all_runs, open_watchers
from watcher.model import strict_json
from watcher.present import ranking
from watcher.present.runs_json import runs_json


def run(args: argparse.Namespace) -> int:
    now = time.time()
    gc.disable()  # statuses make no cycles, and there may be very many
    with open_watchers(args.config) as watchers:
        # That a `watcher run` has ended is worth a line only if nothing else is watching.
        healths = [
            (each.command, health)
            for each in watchers
            if (health := each.fleet.health()).running or not each.command or each is watchers[0]
        ]
        silences = [silence for each in watchers for silence in each.fleet.silences(now)]
        folds = args.format == "text" and not args.all
        runs, unwatched = all_runs(watchers, now - ranking.RECENT if folds else None)
    gc.freeze()
    gc.enable()
    if args.format == "json":
        health = ranking.least_healthy(each for _, each in healths)
        daemon = strict_json.dumps({"ok": health.ok, **structs.asdict(health)})
        sys.stdout.write(f'{{"daemon": {daemon}, "runs": ')
        sys.stdout.writelines(runs_json(ranking.ranked(runs, now)))
        print(f', "silences": {strict_json.dumps(silences)}}}')
    else:
        from watcher.cli.status_report import print_status

        print_status(
            healths,
            runs,
            silences,
            now,
            unwatched=unwatched,
            everything=args.all,
        )
    return 0
