"""Patches transformers if and when the job imports it. Other Pythons load nothing more."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_TRAINER = "transformers.trainer"


class _Finder:
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _TRAINER or self.searching:
            return None
        from importlib.util import find_spec

        self.searching = True  # other hooks also ask all the finders
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        execute = loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            if module.__name__ == _TRAINER:  # a zip has one loader for all its modules
                _patch(module)

        loader.exec_module = execute_and_patch
        return spec


def _patch(module: Any) -> None:
    try:
        from .trainer_patch import patch

        patch(module)
    except Exception as error:
        print(f"watcher: cannot attach to Trainer, and training goes on: {error}", file=sys.stderr)


if __name__.startswith("_watcher_job."):
    sys.meta_path.insert(0, _Finder())
