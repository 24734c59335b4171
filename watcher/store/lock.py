"""Keeps a second daemon out of a state folder. The lock ends with the process."""

import contextlib
import fcntl
import os
import socket
import time

from watcher.store.errors import FolderError, StateError

_NAME = "daemon.lock"
_TRIES, _PAUSE = 10, 0.05  # `is_held` takes the lock for an instant


def acquire(state_dir: str) -> int:
    """Lock the state folder, and return the descriptor that holds the lock. Raises StateError."""
    try:
        os.makedirs(state_dir, mode=0o700, exist_ok=True)
        descriptor = os.open(os.path.join(state_dir, _NAME), os.O_RDWR | os.O_CREAT, 0o644)
    except OSError as error:
        raise FolderError(
            f"cannot use the state folder {state_dir}: {error.strerror}; set `state_dir`"
        ) from error
    for _ in range(_TRIES):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_PAUSE)
            continue
        except OSError as error:
            os.close(descriptor)
            raise FolderError(
                f"cannot lock {state_dir}: {error.strerror}; set `state_dir` to a local disk"
            ) from error
        with contextlib.suppress(OSError):  # a full disk
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"pid {os.getpid()} on {socket.gethostname()}".encode())
        return descriptor
    holder = os.read(descriptor, 200).decode(errors="replace") or "pid unknown"
    os.close(descriptor)
    raise StateError(
        f"another watcher ({holder}) is already running on the state folder {state_dir};"
        " stop it, or give this one its own `state_dir`"
    )


def is_in_place(descriptor: int, state_dir: str) -> bool:
    """Return whether the locked file is still there. A deleted one keeps nobody out."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(os.path.join(state_dir, _NAME)))
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)


def is_held(state_dir: str) -> bool:
    try:
        with open(os.path.join(state_dir, _NAME), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False
