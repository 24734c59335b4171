"""`watcher completion`."""

import argparse

import shtab

from watcher.cli.main import build_parser

_PATHS = {
    "config": shtab.FILE,
    "paths": shtab.FILE,
    "html": shtab.FILE,
    "folders": shtab.DIRECTORY,
    "run": shtab.DIRECTORY,
}


def run(args: argparse.Namespace) -> int:
    parser = build_parser()
    _mark_paths(parser)
    print(shtab.complete(parser, shell=args.shell))
    return 0


def _mark_paths(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        if action.dest in _PATHS:
            vars(action)["complete"] = _PATHS[action.dest]
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_paths(command)
