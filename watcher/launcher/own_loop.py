"""Opens and closes the loop that `watcher run` turns beside its command."""

import sys
import time
from collections.abc import Callable

from msgspec.structs import replace

from watcher.daemon.loop import Loop
from watcher.daemon.outputs import ListenError
from watcher.launcher import unsent
from watcher.launcher.launcher import Launcher, say
from watcher.launcher.options import has_daemon
from watcher.model.message import Message

_SLOWEST_SCAN = 5.0
_LAST_WAIT_IF_ASKED = 5.0
_POLL_SECONDS = 0.02


def open_loop(launcher: Launcher, show: Callable[[Message], None]) -> Loop:
    """Open the loop on this command's own state, with no folder watched yet."""
    config = launcher.options.settings
    interval = min(config.scan_interval, _SLOWEST_SCAN)
    settings = replace(config, watch=(), state_dir=launcher.state_dir, scan_interval=interval)
    if has_daemon(config):  # the port is its own, and a ping of ours would hide its death
        settings = replace(settings, http=None, heartbeat=None)
    try:
        return Loop(settings, show=show)
    except ListenError as error:
        say(f"no status page: {error}")
        return Loop(replace(settings, http=None), show=show)


def close_loop(launcher: Launcher, loop: Loop) -> None:
    """Wait a little for the last messages, close the loop, and hand the rest to `unsent`."""
    destinations, seconds = launcher.options.settings.destinations, unsent.patience()
    if launcher.is_asked_to_end(None):
        seconds = min(seconds, _LAST_WAIT_IF_ASKED)
    keep_waiting = patience(launcher, seconds)

    def queued() -> dict[str, list[Message]]:
        waiting = {each.name: loop.store.waiting(each.name, sys.maxsize) for each in destinations}
        return {name: [message for _, message in rows] for name, rows in waiting.items() if rows}

    with loop:
        loop.commit()
        loop.flush()
        while queued() and keep_waiting():
            time.sleep(_POLL_SECONDS)
        left = queued()
    unsent.hand_over(launcher.state_dir, destinations, left)


def patience(launcher: Launcher, seconds: float) -> Callable[[], bool]:
    """Return a test that holds for so many seconds, or until the next signal."""
    received, deadline = launcher.signals.received, time.monotonic() + seconds
    count = len(received)
    return lambda: time.monotonic() < deadline and len(received) == count
