"""PyTorch Lightning."""

import re
from typing import ClassVar

from watcher.frameworks.base import Convention, Framework
from watcher.model.checkpoint_names import STEP


class Lightning(Framework):
    name = "lightning"
    keys: ClassVar = {
        "loss": ("train_loss_step", "loss_step"),
        "grad_norm": ("grad_2_0_norm_total",),
    }
    conventions = (Convention(re.compile(rf"(.*[-_])?step={STEP}([-_].*)?\.ckpt"), is_file=True),)
