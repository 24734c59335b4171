"""Frameworks for training at scale, of which watcher knows only the names that they use."""

import re
from typing import ClassVar

from watcher.frameworks.base import Convention, Framework
from watcher.model.checkpoint_names import STEP


class Megatron(Framework):
    name = "megatron"
    keys: ClassVar = {"loss": ("lm_loss",)}
    conventions = (Convention(re.compile(f"iter_{STEP}"), tracked=True),)


class Torchtitan(Framework):
    name = "torchtitan"
    keys: ClassVar = {"loss": ("loss_metrics_global_avg_loss",)}
    conventions = (Convention(re.compile(f"step-{STEP}"), inside="checkpoint", mark=".metadata"),)


class Verl(Framework):
    name = "verl"
    keys: ClassVar = {
        "loss": ("actor_pg_loss",),
        "grad_norm": ("actor_grad_norm",),
        "learning_rate": ("actor_lr",),
    }
    conventions = (Convention(re.compile(f"global_step_{STEP}"), tracked=True),)
