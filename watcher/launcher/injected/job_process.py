"""Holds the link for one process of the job, and reports what it does outside any training."""

from __future__ import annotations

import atexit
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .link import Link
from .records import Crashed, Imported, OtherWork, Training

_IN_CHECKPOINT = re.compile(r"checkpoint-\d+/|\.ckpt$")
_MOST_OTHER_WORK = 100


@contextmanager
def harmless(task: str) -> Iterator[None]:
    """Keeps a failure of watcher's own from reaching the training."""
    try:
        yield
    except Exception as error:
        print(f"watcher: cannot {task}, and training goes on: {error}", file=sys.stderr)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, replacement)


def patch(optimizer_module: Any) -> None:
    """Reports a training loop in a process with no framework, such as one stage of a pipeline."""
    link, is_reported = Link(), False

    def report(*_: Any) -> None:
        nonlocal is_reported
        if not (is_reported or JobProcess.instance):
            is_reported = True
            link.send(OtherWork())

    if link.heals:
        optimizer_module.register_optimizer_step_post_hook(report)


class JobProcess:
    instance: JobProcess | None = None

    def __init__(self, link: Link) -> None:
        self.link = link
        self.latest: Training | None = None
        self._pid = os.getpid()
        self._trainings_under_way = 0
        self._other_work: set[OtherWork] = set()
        self._step_hook: Any = None
        atexit.register(self._report_crash)
        self.count_training(0)
        torch: Any = sys.modules.get("torch")
        if link.heals and torch:
            wrap(torch.serialization, "save", self._save)
            torch.save = torch.serialization.save  # pickle wants both names to be one function
        if link.heals and hasattr(sys.modules.get("safetensors.torch"), "serialize_file"):
            wrap(sys.modules["safetensors.torch"], "serialize_file", self._save)

    @classmethod
    def attach(cls, framework: str) -> JobProcess:
        """Returns the one instance, and reports that the framework has been imported."""
        cls.instance = cls.instance or cls(Link())
        cls.instance.link.send(Imported(framework))
        return cls.instance

    def count_training(self, change: int) -> None:
        """Notes that a training begins or ends. Optimizer steps are heard only between them."""
        self._trainings_under_way += change
        self._other_work.clear()  # each training tells of its own
        if self._step_hook:
            self._step_hook.remove()
        module = sys.modules.get("torch.optim.optimizer")
        if module and self.link.heals and not self._trainings_under_way:
            self._step_hook = module.register_optimizer_step_post_hook(
                lambda *_: self._report_once(OtherWork())
            )

    def _save(self, save: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        target = given[1] if len(given) > 1 else named.get("f")
        with suppress(TypeError):  # it is a buffer in memory
            name: Any = (
                target if isinstance(target, os.PathLike) else getattr(target, "name", target)
            )
            path = os.path.realpath(os.fsdecode(name))
            is_ours = path.startswith(os.path.realpath(self.link.weights_folder))
            if not (is_ours or _IN_CHECKPOINT.search(path)):
                self._report_once(OtherWork(path))
        return save(*given, **named)

    def _report_once(self, work: OtherWork) -> None:
        if work not in self._other_work and len(self._other_work) < _MOST_OTHER_WORK:
            self._other_work.add(work)
            self.link.send(work)

    def _report_crash(self) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, Exception) and os.getpid() == self._pid:
            self.link.send(Crashed(self.latest, type(error).__name__))
