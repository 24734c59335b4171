"""The records that pass between `watcher run` and its job: plans go in, and reports come out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Training:
    """Identifies one call of `train()`, so that a relaunch can tell it from the script's others."""

    folder: str  # a real path
    # How many trainings of the launch had ended in that folder, or in one that differs from it
    # only by a timestamp. `None` is any.
    place: int | None = None
    # Digests of what it trains and how, by name. Empty for `--resume`, which knows only the folder.
    traits: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Says how one training is taken up again. It is used once, by every rank or by none."""

    training: Training
    checkpoint: str | None = None  # `None` is from the start
    # Of the script's own rate, so 1 undoes earlier cuts. `None` keeps what the checkpoint has.
    lr_scale: float | None = None
    finished: bool = False  # the training had ended, and `checkpoint` holds its final weights
    drop_budget: int = 0  # how many updates may be dropped for not being finite
    skip_steps: tuple[int, ...] = ()  # steps whose batches are not trained on


@dataclass(frozen=True)
class Imported:
    """A process of the job has imported a framework that watcher can resume."""

    framework: str


@dataclass(frozen=True)
class OtherWork:
    """The script does work that no plan covers. It is reported only under `--restarts`."""

    # A file outside any checkpoint that it wrote with torch.save or safetensors, each one once.
    # `None`: an optimizer has stepped outside any training.
    saved: str | None = None


@dataclass(frozen=True)
class Began:
    """A training is about to take its first step. Rank 0 waits until this is answered.

    The first rank of each node sends it. A training's other reports come from rank 0.
    """

    training: Training
    step: int
    host: str
    pid: int
    max_steps: int = 0
    is_main: bool = True  # whether it comes from rank 0
    several_nodes: bool = False
    plan: Plan | None = None  # the one that it took
    lr_scale: float = 1.0  # in force, as far as shows before a step
    is_trial: bool = False  # of Optuna, Ray Tune, a wandb sweep or `hyperparameter_search`
    compares_rates: bool = False  # its rate is one of several that the script lists
    continues: bool = False  # an earlier training has trained this very model
    can_resume: bool = True  # whether a plan could reach it, and its checkpoints can be loaded
    can_drop: bool = False  # whether a plan could drop or skip its updates
    saves_optimizer: bool = True


@dataclass(frozen=True)
class Refused:
    """A plan for this training's folder was not taken.

    `other_training`: its traits differ. `ranks`: some rank lacks the plan or cannot see the
    checkpoint. `checkpoint_gone`: it is no longer on disk.
    """

    training: Training
    plan: Plan
    reason: Literal["other_training", "ranks", "checkpoint_gone"]
    differences: tuple[str, ...] = ()  # names of traits
    exits: bool = False  # the job ends itself, since it would have overwritten the checkpoints


@dataclass(frozen=True)
class Stepped:
    """The first step is done. It shows which rate is really in force."""

    training: Training
    step: int
    rate: float | None  # the optimizer's largest
    lr_scale: float  # measured, where the plan changed it


@dataclass(frozen=True)
class Saved:
    """A checkpoint is complete. The next save waits until this is answered."""

    training: Training
    step: int


@dataclass(frozen=True)
class Ended:
    """`train()` returned or raised. The script may catch the exception and go on.

    A training that began and sends no `Ended` was killed, or still runs.
    """

    training: Training
    step: int
    # `finished` includes early stopping; `stopped` is at watcher's request.
    how: Literal["finished", "stopped", "sys_exit", "pruned", "interrupted", "exception"]
    exit_code: int | None = None  # of `sys_exit`
    error: str | None = None  # the name of the exception's class
    began: bool = True  # false if it raised before `Began`
    final_weights: str | None = None  # for a later `Plan.finished`


@dataclass(frozen=True)
class Replayed:
    """A finished training got its final weights from a plan. It sends no other report."""

    training: Training
    plan: Plan


@dataclass(frozen=True)
class StepFailed:
    """The forward or backward pass of a step raised. Any rank sends it."""

    training: Training
    step: int  # as `Plan.skip_steps` counts


@dataclass(frozen=True)
class Crashed:
    """A process is exiting on an uncaught exception, whatever a pipe may hide."""

    training: Training | None  # its latest
    error: str  # the name of the exception's class


@dataclass(frozen=True)
class Dropped:
    """A step's update was dropped, so it changed no weights."""

    training: Training
    step: int
    reason: Literal["non_finite", "out_of_memory"]
    examples: str | None = None  # the folder with a file of its batches for each rank
    over_budget: bool = False  # the plan allowed no more, so this update and all later ones stand
