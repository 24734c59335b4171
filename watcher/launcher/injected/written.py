"""Tells watcher which logs and saves a Python process of the job writes, wherever they are.

Each path goes once to a file beside this package, ended by a zero byte.
"""

from __future__ import annotations

import os
import stat
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

PATHS = "written"
SAVES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl", ".keras", ".h5")
_LOGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".txt", ".out", ".wandb", ".db")
_WRITES = os.O_WRONLY | os.O_RDWR
_MOST_IN_A_FOLDER, _MOST_FOLDERS = 100, 1000  # a job may also write a data set

_told: dict[str, set[str]] = {}


def is_of_interest(path: str) -> bool:
    return path.endswith(_LOGS + SAVES) or "tfevents" in path or "/metrics/" in path


def start() -> None:
    """Have each printed line leave the process at once, and hear of the files that it opens."""
    sys.addaudithook(_hear)
    if sys.stdout and hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)
        if stat.S_ISREG(os.fstat(1).st_mode):  # the command may hold a `> train.log`
            _tell(os.path.realpath("/proc/self/fd/1"))


def patch(serialization: Any) -> None:
    """Hear of `torch.save` too, which opens its file outside Python."""
    import functools

    save = serialization.save

    @functools.wraps(save)
    def telling_save(*given: Any, **named: Any) -> Any:
        _tell(given[1] if len(given) > 1 else named.get("f"))
        return save(*given, **named)

    serialization.save = telling_save


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if (event == "open" and arguments[2] & _WRITES) or event == "sqlite3.connect":
        _tell(arguments[0])


def _tell(file: Any) -> None:
    try:
        path = os.path.abspath(os.fsdecode(file))
        folder, name = os.path.split(path)
        if not is_of_interest(path) or (folder not in _told and len(_told) >= _MOST_FOLDERS):
            return
        told = _told.setdefault(folder, set())
        if name not in told and len(told) < _MOST_IN_A_FOLDER:
            told.add(name)
            here = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
            with open(os.path.join(here, PATHS), "ab", buffering=0) as paths:
                paths.write(os.fsencode(path) + b"\0")
    except Exception:  # it is no path, or watcher's folder is gone; the job must not notice
        pass
