"""The adapter between watcher and a training framework."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec import Struct

from watcher.files.run_files import RunFiles
from watcher.model.snapshot import Checkpoint, Snapshot


class Convention(Struct, frozen=True):
    """How a framework that writes no state file names its checkpoints.

    `step-1` might as well be a folder of runs, so a folder's name counts only with more evidence.
    """

    name: re.Pattern[str]  # has a group called `step`
    inside: str | None = None  # the name of the folder that holds them
    tracked: bool = False  # a file beside them holds the step of the newest complete one
    mark: str | None = None  # the file that is written last


class Framework:
    """What watcher knows of one framework. This base class describes a script that uses none."""

    name = "plain"

    # Keys. For `loss`, `grad_norm` and `learning_rate`, the names that only this framework logs.
    keys: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    logs_everything = False  # under `watcher run`, so that its own logs have nothing to add
    takes_training_arguments = False  # so a blind rule's cure can be one of those

    # Checkpoints.
    conventions: tuple[Convention, ...] = ()
    checkpoints_ahead_of_log = 0  # by this many steps
    writes_state = False  # a checkpoint is complete only once it has a state file

    # Resuming. Watcher keeps and rolls back only the checkpoints that it knows how to resume from.
    resumes = False
    newest_name: str | None = None  # of a file that scripts resume from, as their newest checkpoint

    def wrote(self, checkpoint: str) -> bool:
        """Return whether a checkpoint without a state file shows that it is this framework's."""
        return any(each.name.fullmatch(os.path.basename(checkpoint)) for each in self.conventions)

    def add_ending(self, seen: Snapshot, files: RunFiles, last_epoch: float | None) -> None:
        """Set `seen.ending` if the files around the log show an end that the log does not."""

    def results(self, run: str) -> list[str]:
        """List the files in the run's folder that a training writes when it ends."""
        return []

    def can_resume_from(self, checkpoint: str) -> bool:
        """Return whether the framework resumes from checkpoints with such a name."""
        return False

    def resume_argument(self, checkpoint: str) -> str:
        """Return what the user gives the script to resume from the checkpoint at this path."""
        return checkpoint

    def set_aside(self, folder: str, step: int, known: Sequence[Checkpoint]) -> list[str]:
        """List the names in a folder of checkpoints that a resume from this step must not find.

        `known` are the checkpoints of the run's present history. Raises OSError.
        """
        return []
