"""Talking to systemd: the sd_notify protocol, and priorities for the journal."""

import contextlib
import os
import socket


def notify(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


def watchdog_period() -> float | None:
    """Return how often to tell systemd that the loop is alive, well within its limit."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    for_us = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 / 4 if microseconds.isdecimal() and for_us else None


def with_priority(priority: int, text: str) -> str:
    """Prefix each line with its priority, if stderr goes to the journal."""
    with contextlib.suppress(OSError):
        stream = os.environ.get("JOURNAL_STREAM")
        if stream and stream == f"{(status := os.fstat(2)).st_dev}:{status.st_ino}":
            return "\n".join(f"<{priority}>{line}" for line in text.split("\n"))
    return text
