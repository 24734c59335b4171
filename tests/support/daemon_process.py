"""Runs the real daemon for `Daemon`, and makes it look at every run when it gets SIGUSR1."""

import pickle
import runpy
import signal
import sys

import structlog

from watcher.daemon.loop import Loop

LOOKED = "looked for the test"


def main():
    asked, loops, turn = [], set(), Loop.turn

    def ask(*_):
        asked.append(True)
        for loop in loops:
            loop.wake()

    def look_and_turn(loop, *args):
        loops.add(loop)
        while asked:
            asked.pop()
            loop.look_now()
            while loop.is_looking:
                turn(loop)
            structlog.get_logger().info(LOOKED)
        turn(loop, *args)

    signal.signal(signal.SIGUSR1, ask)
    if prelude := pickle.loads(bytes.fromhex(sys.argv.pop())):
        prelude()
    Loop.turn = look_and_turn
    runpy.run_module("tests.support.loopback", run_name="__main__")


if __name__ == "__main__":
    main()
