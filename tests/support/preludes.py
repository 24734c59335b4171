"""Functions that a `Daemon` calls first, to change the world around it."""

import functools
import sqlite3
from unittest.mock import patch

import structlog

from watcher.daemon.loop import Loop
from watcher.delivery.timing import Timing

QUICK = Timing(first_delay=0.05, storm_windows=(0.2,))
SQLITE_GAVE_UP = "SQLite gave up waiting for a lock"


def quick_delivery():
    patch.object(Loop, "__init__", functools.partialmethod(Loop.__init__, timing=QUICK)).start()


def impatient_sqlite():
    """SQLite waits only a moment for a lock, and logs each time that it gives up."""

    class Connection(sqlite3.Connection):
        def __init__(self, *args, **options):
            super().__init__(*args, **options | {"timeout": 0.05})

        def execute(self, *args):
            try:
                return super().execute(*args)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    structlog.get_logger().info(SQLITE_GAVE_UP)
                raise

    sqlite3.connect = functools.partial(sqlite3.connect, factory=Connection)


def sqlite_without_serialize():
    class Connection(sqlite3.Connection):
        serialize = deserialize = property()

    sqlite3.connect = functools.partial(sqlite3.connect, factory=Connection)


def login_node():
    """The daemon cannot see the jobs' processes."""
    from watcher.jobs.probes.procfs import ProcFs

    patch.object(ProcFs, "pids", lambda self: []).start()
