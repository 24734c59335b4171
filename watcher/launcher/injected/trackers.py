"""Makes a relaunch log to the wandb and MLflow runs of the launch before, not to new ones."""

from __future__ import annotations

import collections
import functools
import json
import os
import sys
from contextlib import suppress
from typing import Any

from . import identity
from .job_process import harmless, wrap
from .link import Link
from .records import Training

_FILE = "tracker-runs.jsonl"


class _Runs:
    """The ids of tracker runs, over all launches, each under a key that a relaunch comes to too.

    A run that a training opens goes by that training. One that the script opens goes by the
    arguments of the call, and by how many such calls came before it.
    """

    def __init__(self) -> None:
        self.opened: dict[str, str] = {}  # the latest id, by tracker
        self.training: str | None = None  # the key of the one under way
        self.resumes: set[str] = set()  # the trackers whose run it has yet to take up again
        self._calls: collections.Counter[str] = collections.Counter()

    def key(self, tracker: str, *arguments: Any) -> str | None:
        if self.training:
            resumes, self.resumes = tracker in self.resumes, self.resumes - {tracker}
            return self.training if resumes else None
        context = sys.argv[0], os.environ.get("RANK"), identity.current_trial()
        call = identity.digest(identity.without_stamps(repr([tracker, context, arguments])))
        self._calls[call] += 1
        return f"{call} {self._calls[call]}"

    def earlier_id(self, tracker: str, key: str | None) -> str | None:
        found = None
        with suppress(OSError, ValueError), open(self._path(), encoding="ascii") as file:
            for number, *names, run_id in map(json.loads, file):
                found = run_id if number < _link().number and names == [tracker, key] else found
        return found

    def note(self, tracker: str, key: str | None, run_id: str) -> None:
        self.opened[tracker] = run_id
        with suppress(OSError), open(self._path(), "a", encoding="ascii") as file:
            if key:
                file.write(json.dumps([_link().number, tracker, key, run_id]) + "\n")

    def _path(self) -> str:
        return os.path.join(_link().folder, _FILE)


_runs = _Runs()
_link = functools.cache(Link)
_logged_params: dict[str, set[str]] = {}  # of each MLflow run that was taken up again


def training_starts(training: Training, *, resumes: bool) -> None:
    _runs.training = f"{identity.without_stamps(training.folder)} {training.place}"
    _runs.resumes = {"wandb", "mlflow"} if resumes else set()


def note_open_runs() -> None:
    """Notes the runs that the training logs to, whoever opened them."""
    for tracker, run_id in list(_runs.opened.items()):
        _runs.note(tracker, _runs.training, run_id)


def training_ended() -> None:
    _runs.training = None


def patch(module: Any) -> None:
    if not _link().heals:
        return
    if module.__name__ == "wandb":
        wrap(module, "init", _wandb_init)
    else:
        wrap(module.MlflowClient, "create_run", _create_run)
        wrap(module.MlflowClient, "log_batch", _log_batch)
        wrap(module.MlflowClient, "log_param", _log_param)


def _wandb_init(init: Any, /, *given: Any, **named: Any) -> Any:
    key = None
    has_own_id = any(map(named.get, ("id", "resume_from", "fork_from")))
    with harmless("go on with the wandb run"):
        config = named.get("config") or {}
        numbers = identity.numbers_in(getattr(config, "__dict__", None) or config)
        key = _runs.key("wandb", *map(named.get, ("project", "group", "name")), numbers)
        run_id = _runs.earlier_id("wandb", key)
        if run_id and not (has_own_id or os.environ.get("WANDB_RUN_ID")):
            named = {**named, "id": run_id, "resume": "allow"}
    run = init(*given, **named)
    with harmless("note the wandb run"):
        _runs.note("wandb", key, run.id)
    return run


def _create_run(create: Any, client: Any, /, experiment_id: str, *more: Any, **named: Any) -> Any:
    key = run = None
    with harmless("go on with the MLflow run"):
        name = named.get("run_name") or (named.get("tags") or {}).get("mlflow.runName")
        key = _runs.key("mlflow", experiment_id, name)
        if run_id := _runs.earlier_id("mlflow", key):
            client.update_run(run_id, status="RUNNING")
            run = client.get_run(run_id)
            _logged_params[run_id] = set(run.data.params)
    run = run or create(client, experiment_id, *more, **named)
    _runs.note("mlflow", key, run.info.run_id)
    return run


def _log_batch(
    log: Any,
    client: Any,
    /,
    run_id: str,
    metrics: Any = (),
    params: Any = (),
    *more: Any,
    **named: Any,
) -> Any:
    """Keeps a parameter's first value: MLflow raises for a second, such as a new timestamp."""
    params = [each for each in params if each.key not in _logged_params.get(run_id, ())]
    return log(client, run_id, metrics, params, *more, **named)


def _log_param(
    log: Any, client: Any, /, run_id: str, key: str, value: Any, *more: Any, **named: Any
) -> Any:
    is_logged = key in _logged_params.get(run_id, ())
    return value if is_logged else log(client, run_id, key, value, *more, **named)
