"""PyTorch Lightning. What runs inside its jobs is in `launcher/injected/lightning_patch.py`."""

import os
from collections.abc import Sequence
from typing import ClassVar

from watcher.frameworks.base import Framework
from watcher.frameworks.single_files import contents_of
from watcher.model.snapshot import Checkpoint
from watcher.model.text import resume_argument


class Lightning(Framework):
    name = "lightning"
    keys: ClassVar = {
        "loss": ("train_loss_step", "loss_step"),
        "grad_norm": ("grad_2_0_norm_total",),
    }
    logs_everything = True
    checkpoints_ahead_of_log = 1  # its loggers count from 0
    resumes = True
    newest_name = "last.ckpt"

    def wrote(self, checkpoint: str) -> bool:
        return self.can_resume_from(checkpoint) and contents_of(checkpoint).by_lightning

    def can_resume_from(self, checkpoint: str) -> bool:
        return checkpoint.endswith(".ckpt")

    def resume_argument(self, checkpoint: str) -> str:
        return resume_argument(checkpoint, "ckpt_path")

    def set_aside(self, folder: str, step: int, known: Sequence[Checkpoint]) -> list[str]:
        """List the run's own later checkpoints. Other runs may save to the same folder."""
        later = [os.path.split(each.path) for each in known if each.step > step]
        return [name for parent, name in later if parent == folder]
