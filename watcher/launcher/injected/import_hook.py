"""Patches libraries if and when the job imports them."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

# The module of this package that patches each.
_PATCHES = {
    "transformers.trainer": "trainer_patch",
    "lightning.pytorch.trainer.trainer": "lightning_patch",
    "pytorch_lightning.trainer.trainer": "lightning_patch",
    "torch.optim.optimizer": "job_process",
    "torch.serialization": "written",
    "mlflow.store.tracking.sqlalchemy_store": "written",
    "wandb": "trackers",
    "mlflow.tracking.client": "trackers",
}


class _Finder:
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATCHES or self.searching:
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
            if module.__name__ == name:  # a zip has one loader for all its modules
                _patch(module)

        loader.exec_module = execute_and_patch
        return spec


def _patch(module: Any) -> None:
    from importlib import import_module

    try:
        import_module(f".{_PATCHES[module.__name__]}", __package__).patch(module)
    except Exception as error:
        text = f"watcher: cannot attach to {module.__name__}, and training goes on: {error}"
        print(text, file=sys.stderr)


if __name__.startswith("_watcher_job."):
    sys.meta_path.insert(0, _Finder())
