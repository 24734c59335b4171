"""What a job's logged config says of its run, and the names that Trainer logs under."""

from collections.abc import Mapping
from typing import Any

from watcher.files.values import amount, whole
from watcher.frameworks.catalog import TRAINER
from watcher.frameworks.trainer.arguments import schedule_of
from watcher.logs.cursor import LogCursor

_OUTPUT_KEYS = ("output_dir", "out_dir", "save_dir", "checkpoint_dir", "ckpt_dir")
CONFIG_KEYS = (
    *_OUTPUT_KEYS,
    *("logging_steps", "max_steps", "num_train_epochs"),
    *("save_strategy", "save_steps", "save_total_limit"),
)
_TRAINERS_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}


def take_config(cursor: LogCursor, config: Mapping[str, Any]) -> None:
    """Note where the job saves and, if these are Trainer's arguments, how long it is to run."""
    named = (config[key] for key in _OUTPUT_KEYS if isinstance(config.get(key), str))
    cursor.output_dir = next(filter(None, named), cursor.output_dir)
    if "output_dir" in config and "logging_steps" in config:
        cursor.framework = TRAINER.name
        cursor.max_steps = whole(config.get("max_steps")) or None
        cursor.epochs = amount(config.get("num_train_epochs"))
        cursor.schedule = schedule_of(config)


def trainers_name(logged: str) -> str:
    """Return the name that a checkpoint has for what Trainer filed under `train/` or `eval/`."""
    section, slash, name = logged.partition("/")
    return _TRAINERS_PREFIXES[section] + name if slash and section in _TRAINERS_PREFIXES else logged
