"""Delivers the messages that were still unsent when `watcher run` exited.

They wait as files, in one folder for each destination, and a detached process goes on trying. If
that is killed, as at the end of a Slurm job, the next `watcher run` with the same destination
starts another. The URL reaches the process through a pipe, and is never stored.
"""

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from watcher.launcher.launcher import say
from watcher.launcher.state_folders import temporary_folders
from watcher.model.codec import pack, unpack
from watcher.model.message import Kind, Message
from watcher.model.secret import Secret
from watcher.settings import Destination
from watcher.store import lock
from watcher.store.errors import StateError

COMMAND = "deliver-unsent"
_FOLDER = "unsent"
_TRIES_FOR = 86400.0
_WAIT, _WAIT_IN_SLURM = 10.0, 30.0
_LOOK_EVERY = 0.25  # less than the wait for a lock, so that one process takes over from another


def patience() -> float:
    """Return how long an exit waits for its messages. Slurm ends a detached process too."""
    return _WAIT_IN_SLURM if "SLURM_JOB_ID" in os.environ else _WAIT


def hand_over(
    state_dir: str, destinations: Sequence[Destination], unsent: Mapping[str, Sequence[Message]]
) -> None:
    """Leave each destination's unsent messages to a detached process, and say so."""
    for destination in destinations:
        if not (messages := unsent.get(destination.name)):
            continue
        try:
            _start(destination, _spool(os.path.dirname(state_dir), destination, messages))
        except OSError as error:
            say(f"the last messages for {destination.name} are lost: {error.strerror}")
        else:
            say(f"{destination.name} will get its last messages once it answers again")


def take_over(base: str, destinations: Sequence[Destination]) -> None:
    """Start sending any messages that an earlier run left, and that nobody is sending."""
    if not any(Path(base, _FOLDER).glob("*/*.message")):
        return
    for destination in destinations:
        spool = _Spool(_folder_of(destination, base))
        if spool.files() and not lock.is_held(str(spool.folder)):
            with suppress(OSError):
                _start(destination, spool)


def deliver(folder: str) -> None:
    """Send what waits in the folder to the destination given on standard input."""
    from watcher.delivery.senders import Senders

    name, url, alertmanager = unpack(sys.stdin.buffer.read(), tuple[str, str, bool])
    try:
        lock.acquire(folder)
    except StateError:
        if lock.is_held(folder):
            return
    spool, deadline = _Spool(Path(folder)), time.monotonic() + _TRIES_FOR
    destination = Destination(name=name, url=Secret(url), alertmanager=alertmanager)
    senders = Senders([destination], spool, spool.firing)
    senders.start()
    while spool.files() and time.monotonic() < deadline:
        senders.flush()
        time.sleep(_LOOK_EVERY)
    senders.stop(_LOOK_EVERY)


class _Spool:
    """An outbox with one file for each message, named by its time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.message"))

    def add(self, messages: Sequence[Message]) -> None:
        """Add all of them or none. Raises OSError."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        staged = [self.folder / f"{id_}.new" for id_, _ in enumerate(messages, time.time_ns())]
        try:
            for file, message in zip(staged, messages, strict=True):
                file.write_bytes(pack(message))
            for file in staged:
                file.rename(file.with_suffix(".message"))
        finally:
            for file in staged:
                file.unlink(missing_ok=True)

    def waiting(self, destination: str, limit: int) -> list[tuple[int, Message]]:
        messages = []
        for file in self.files()[:limit]:
            with suppress(OSError, ValueError):
                messages.append((int(file.stem), unpack(file.read_bytes(), Message)))
        return messages

    def firing(self, destination: str) -> list[Message]:
        waiting = self.waiting(destination, sys.maxsize)
        latest = {(each.run, each.rule): each for _, each in waiting}
        over = (Kind.RESOLVED, Kind.FINISHED, Kind.NOTICE)
        return [each for each in latest.values() if each.kind not in over]

    def mark_sent(self, destination: str, ids: Sequence[int], now: float) -> None:
        for id_ in ids:
            (self.folder / f"{id_}.message").unlink(missing_ok=True)

    def mark_failed(self, destination: str, error: str, now: float) -> None:
        (self.folder / "last-error.txt").write_text(f"{destination}: {error}\n", encoding="utf-8")

    def mark_skipped(self, destination: str, error: str) -> None:
        self.mark_failed(destination, error, time.time())


def _folder_of(destination: Destination, base: str) -> Path:
    """Return a destination's folder. Its name is a slow hash, which gives no password away."""
    url, salt = os.fsencode(destination.url.reveal()), os.fsencode(os.path.realpath(base))
    return Path(base, _FOLDER, hashlib.scrypt(url, salt=salt, n=2**14, r=8, p=1, dklen=12).hex())


def _spool(base: str, destination: Destination, messages: Sequence[Message]) -> _Spool:
    """Store the messages under `base`, or elsewhere if that is full. Raises OSError."""
    elsewhere = temporary_folders()
    while True:
        spool = _Spool(_folder_of(destination, base))
        try:
            spool.add(messages)
        except OSError:
            if not (base := next(elsewhere, "")):
                raise
        else:
            return spool


def _start(destination: Destination, spool: _Spool) -> None:
    this_program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    process = subprocess.Popen(
        [sys.executable, *this_program, COMMAND, str(spool.folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    with process.stdin as pipe:
        pipe.write(pack((destination.name, destination.url.reveal(), destination.alertmanager)))
