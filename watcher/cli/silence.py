"""`watcher silence`."""

import argparse
import os
import sys
import time

from watcher.cli.stderr import refuse
from watcher.config import quantities
from watcher.config.load import load_config
from watcher.incidents.routing import muted_rules
from watcher.model.incident import OWN_RULE_NAMES
from watcher.model.status import Silence
from watcher.model.text import printable
from watcher.rules.catalog import BY_NAME
from watcher.settings import Settings
from watcher.store.store import Store
from watcher.web.wording import muting

_LONGEST = 366 * 86400


def run(args: argparse.Namespace) -> int:
    settings = load_config(args.config, secrets=False)
    now = time.time()
    with Store(settings.state_dir, "reader" if args.list else "writer") as store:
        silences = store.silences(now)
        if args.list:
            print("\n".join(_describe(each, now) for each in silences) or "No silence is in force.")
            return 0
        if args.end is not None:
            if args.end not in [each.id for each in silences]:
                return refuse(f"no silence {args.end} is in force; see `watcher silence --list`")
            store.end_silence(args.end)
            print(f"Silence {args.end} has ended.")
            return 0
        seconds = quantities.duration(args.duration or "")
        if not seconds or not 0 < seconds <= _LONGEST:
            return refuse("--for takes a time of up to a year, such as 2h, 30m or 1h30m")
        if args.rule not in (None, *(known := _rule_names(settings))):
            return refuse(f"there is no rule {args.rule}; choose from {', '.join(known)}")
        relative = args.run_glob == "." or args.run_glob.startswith(("./", "../"))
        run_glob = os.path.realpath(args.run_glob) if relative else args.run_glob
        silence = store.add_silence(run_glob, args.rule, now + seconds)
        print(_describe(silence, now))
        if not any(muted_rules([silence], status.run) for status in store.runs()):
            print("note: it matches no run that is known now", file=sys.stderr)
    return 0


def _rule_names(settings: Settings) -> list[str]:
    custom = [rule.name for each in settings.watch for rule in each.custom_rules]
    return list(dict.fromkeys([*BY_NAME, *custom, *OWN_RULE_NAMES]))


def _describe(silence: Silence, now: float) -> str:
    return printable(f"Silence {silence.id}: {muting(silence, now)}")
