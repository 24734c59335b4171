"""`watcher silence`."""

import argparse
import time
from collections.abc import Sequence

from watcher.cli.stderr import refuse, say
from watcher.cli.watchers import Watcher, open_watchers, run_glob, unknown_rule
from watcher.config import quantities
from watcher.model.status import Silence
from watcher.model.text import printable
from watcher.present.status_text import muting, silenced

_LONGEST = 366 * 86400


def run(args: argparse.Namespace) -> int:
    now = time.time()
    with open_watchers(args.config, "reader" if args.list else "writer") as watchers:
        in_force = [(each, silence) for each in watchers for silence in each.fleet.silences(now)]
        if args.list:
            lines = dict.fromkeys(_describe(silence, now) for _, silence in in_force)
            print("\n".join(lines) or "No silence is in force.")
            return 0
        if args.end is None:
            return _add(args, watchers, now)
        ending = [(each, silence) for each, silence in in_force if silence.id == args.end]
        for each, silence in ending:
            each.fleet.store.end_silence(silence.id)
            which = f" ({silence.run_glob})" if len(ending) > 1 else ""
            print(printable(f"Silence {silence.id}{which} has ended."))
    if not ending:
        return refuse(f"no silence {args.end} is in force; see `watcher silence --list`")
    return 0


def _add(args: argparse.Namespace, watchers: Sequence[Watcher], now: float) -> int:
    seconds = quantities.duration(args.duration or "")
    if not seconds or not 0 < seconds <= _LONGEST:
        return refuse("--for takes a time of up to a year, such as 2h, 30m or 1h30m")
    if problem := unknown_rule(args.rule, watchers):
        return refuse(problem)
    glob = run_glob(args.run_glob)
    wanted = Silence(id=0, run_glob=glob, rule=args.rule, until=now + seconds)
    knowing = [w for w in watchers if any(silenced(r, [wanted], now) for r in w.fleet.runs())]
    added = [w.fleet.store.add_silence(glob, args.rule, wanted.until) for w in knowing or watchers]
    print("\n".join(dict.fromkeys(_describe(silence, now) for silence in added)))
    if not knowing:
        say("note: it matches no run that is known now")
    return 0


def _describe(silence: Silence, now: float) -> str:
    return printable(f"Silence {silence.id}: {muting(silence, now)}")
