"""What trainers call their files and folders. Another trainer's convention is a table entry."""

import re
from fnmatch import fnmatchcase
from functools import cache

from watcher.model.checkpoint_names import CHECKPOINT, STEP
from watcher.model.paths import parts_of
from watcher.model.snapshot import KEPT_FOLDER, SET_ASIDE_FOLDER
from watcher.settings import RunLayout

RESULTS = ("train_results.json", "all_results.json")
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
)
SKIPPED = frozenset(
    {KEPT_FOLDER, SET_ASIDE_FOLDER, "_watcher-spare", "_watcher-dropped"}
    | {".git", ".hg", ".svn", ".cache", ".venv", ".tox", ".ipynb_checkpoints"}
    | {".snapshot", ".snapshots", ".zfs", "lost+found", "node_modules", "site-packages"}
    | {"__pycache__", "_watcher-stacks"}  # the last changes while a run hangs
)

HUB_CHECKPOINT = "last-checkpoint"
INCOMPLETE_MARK = "checkpoint-is-incomplete.txt"
EXIT_RECORD = "_watcher-exit.json"
TRACKER = "latest_checkpointed_iteration.txt"  # holds the step of the newest complete save
RANDOM_STATES = "random_states_0.pkl"  # accelerate's `save_state` writes it last
# In a checkpoint that never gets a state file, one of these shows that it is complete.
COMPLETE_MARKS = (
    "CHECKPOINT_COMPLETE",  # LLaMA-Factory v1
    TRACKER,  # Megatron-SWIFT
    RANDOM_STATES,
)


CHECKPOINT_FOLDERS = ("checkpoints", "checkpoint", "ckpt", "ckpts")  # of a run, beside its logs
CHECKPOINTS_LINK = "_watcher-checkpoints"  # `watcher run` leads it to those of Lightning
# What scripts call their saves. A `.pt` file of another name may as well be a data set.
SAVE_NAME = re.compile(
    r"ckpt|ch(?:ec)?kp|last|latest|best|final|model|weights|state|snapshot|save|resume|net"
    r"|epoch|step|iter|^\d+$",
    re.IGNORECASE,
)
_NO_WEIGHTS = (".", "optim", "sched", "scaler", "rng", "sampler")  # how their names begin
# tensorboard_log/PROJECT/NAME saves to checkpoints/PROJECT/NAME: verl, and Megatron's examples.
MIRRORED = re.compile(r"(.*)/tensorboard(?:_log)?/([^/]+(?:/[^/]+)?)")

LIGHTNING_VERSION = re.compile(r"/version_\d+$")


def is_saved_file(name: str) -> bool:
    """Return whether a file may be a whole checkpoint, or marks its folder as one."""
    if name.endswith((".pt", ".safetensors", ".keras", ".h5", ".msgpack")):
        is_weights = SAVE_NAME.search(name.rpartition(".")[0]) is not None
    else:
        is_weights = name.endswith((".ckpt", ".pth", ".pth.tar"))
    return name == RANDOM_STATES or (is_weights and not name.startswith(_NO_WEIGHTS))


class Naming:
    """The names that a user's `logs` and `checkpoints` add."""

    def __init__(self, layout: RunLayout) -> None:
        self.layout = layout
        self.log_globs = [[part for part in parts_of(glob) if part != "."] for glob in layout.logs]
        self.log_globs = [parts for parts in self.log_globs if parts]
        *self.checkpoints_in, name = parts_of(layout.checkpoints or "") or [""]
        wildcards = re.escape(name).replace(r"\*", ".*").replace(r"\?", ".")
        self._checkpoint = re.compile(wildcards.replace(r"\{step\}", STEP))

    def may_be_log(self, name: str) -> bool:
        return any(fnmatchcase(name, parts[-1]) for parts in self.log_globs)

    def step_of(self, name: str) -> int | None:
        """Return the step in a checkpoint's name, by Trainer's pattern or the user's."""
        match = CHECKPOINT.fullmatch(name) or self._checkpoint.fullmatch(name)
        return int(match["step"]) if match and "step" in match.re.groupindex else None


naming_of = cache(Naming)
