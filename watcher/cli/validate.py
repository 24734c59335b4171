"""`watcher validate` and `watcher schema`: what a config may hold, and what is wrong with one."""

import argparse
import glob
import json
import shutil
from collections.abc import Iterator

from watcher.cli.stderr import say
from watcher.config.load import load_config
from watcher.config.schema import json_schema
from watcher.model.text import printable
from watcher.settings import Settings


def run(args: argparse.Namespace) -> int:
    settings = load_config(args.config)
    for note in dict.fromkeys(_notes(settings)):
        say(f"note: {note}")
    print(printable(f"{args.config} is valid"))
    for watch in settings.watch:
        print(printable(f"  watch   {watch.path}"))
    for destination in settings.destinations:
        print(printable(f"  notify  {destination.name} (from {destination.min_severity})"))
    print(printable(f"  state   {settings.state_dir}"))
    return 0


def _notes(settings: Settings) -> Iterator[str]:
    for watch in settings.watch:
        if next(glob.iglob(watch.path, recursive=True), None) is None:
            yield f"{watch.path} does not exist yet; it is watched once it does"
        if watch.notify == ():
            yield f"{watch.path} has no destination, so its alerts only reach the log"
        for command in watch.command:
            if not shutil.which(command.run[0]):
                yield f"the command {command.run[0]} is not found, or is not executable"
    if not settings.destinations:
        yield "there is no destination, so alerts only reach the log; add one under `notify`"


def schema(args: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0
