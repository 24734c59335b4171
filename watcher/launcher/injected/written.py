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
DATABASES = (".db", ".sqlite", ".sqlite3")
MLFLOW_RUN = "/mlflow/metrics/"  # with a run's id after it, this stands for a run in a database
_LOGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".txt", ".out", ".wandb")
_WRITES = os.O_WRONLY | os.O_RDWR
_MOST_IN_A_FOLDER, _MOST_FOLDERS = 100, 1000  # a job may also write a data set

_told: dict[str, set[str]] = {}


def is_of_interest(path: str) -> bool:
    return path.endswith(_LOGS + SAVES + DATABASES) or "tfevents" in path or "/metrics/" in path


def start() -> None:
    """Have each printed line leave the process at once, and hear of the files that it opens."""
    sys.addaudithook(_hear)
    if sys.stdout and hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)
        if stat.S_ISREG(os.fstat(1).st_mode):  # the command may hold a `> train.log`
            _tell(os.path.realpath("/proc/self/fd/1"))


def patch(module: Any) -> None:
    """Hear of what no opened file shows: `torch.save`, and the run of MLflow's SQL store."""
    if module.__name__ == "torch.serialization":
        _listen(module, "save", "f", lambda file: file)
    else:
        for name in ("log_metric", "log_batch"):
            _listen(module.SqlAlchemyStore, name, "run_id", lambda id_: f"{MLFLOW_RUN}{id_}")


def _listen(owner: Any, name: str, second: str, path_of: Any) -> None:
    """Wrap a function, and tell of its second parameter at each call."""
    import functools

    original = getattr(owner, name)

    @functools.wraps(original)
    def telling(*given: Any, **named: Any) -> Any:
        _tell(path_of(given[1] if len(given) > 1 else named.get(second)))
        return original(*given, **named)

    setattr(owner, name, telling)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if (event == "open" and arguments[2] & _WRITES) or event == "sqlite3.connect":
        _tell(arguments[0])
    elif event == "os.rename":  # a careful script saves under another name first
        _tell(arguments[1])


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
