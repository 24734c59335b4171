"""Counts, and can delay, the calls that shared storage would answer from its metadata server."""

import os
import time
from contextlib import contextmanager

CALLS = ("stat", "lstat", "statvfs", "scandir", "listdir", "access", "readlink", "open")


def intercept(under, before_call):
    """Returns the functions that it replaced."""
    originals, under = {name: getattr(os, name) for name in CALLS}, str(under)

    def intercepted(original):
        def call(path=".", *args, **options):
            if not isinstance(path, int) and os.fsdecode(path).startswith(under):
                before_call(os.fsdecode(path))
            return original(path, *args, **options)

        return call

    for name, original in originals.items():
        setattr(os, name, intercepted(original))
    return originals


@contextmanager
def intercepted_calls(under, before_call):
    originals = intercept(under, before_call)
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(os, name, original)


@contextmanager
def counted_calls(under):
    """The path of each call."""
    calls = []
    with intercepted_calls(under, calls.append):
        yield calls


def shared_storage(under, delay=0.0, record=None, unless=None):
    """For a daemon's prelude: no file events, a wait at each call, and a line in `record`.

    There is no wait while the file `unless` exists.
    """
    from watchdog.observers.inotify_c import InotifyFD

    InotifyFD.handle_event = lambda *_: None
    lines = os.open(record or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def before_call(path):
        os.write(lines, os.fsencode(path) + b"\n")
        if not (unless and os.path.exists(unless)):
            time.sleep(delay)

    intercept(under, before_call)
