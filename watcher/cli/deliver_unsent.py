"""The command by which `watcher run` starts a courier. It is not for users."""

import argparse

from watcher.launcher import courier


def run(args: argparse.Namespace) -> int:
    courier.deliver(args.folder)
    return 0
