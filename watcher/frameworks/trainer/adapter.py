"""Hugging Face's Trainer, and all that is built on it."""

import os
import re
from collections.abc import Sequence

from watcher.files.run_files import RunFiles
from watcher.frameworks.base import Framework
from watcher.frameworks.trainer.endings import add_hinted_ending
from watcher.model.checkpoint_names import step_in
from watcher.model.snapshot import Checkpoint, Snapshot
from watcher.model.text import resume_argument

_RESULTS = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(train|eval|all)_results\.json|trainer_state\.json"
)


class Trainer(Framework):
    name = "trainer"
    takes_training_arguments = True
    writes_state = True
    resumes = True

    def add_ending(self, seen: Snapshot, files: RunFiles, last_epoch: float | None) -> None:
        add_hinted_ending(seen, files, last_epoch)

    def results(self, run: str) -> list[str]:
        return sorted(filter(_RESULTS.fullmatch, os.listdir(run)))

    def can_resume_from(self, checkpoint: str) -> bool:
        return step_in(checkpoint) is not None

    def resume_argument(self, checkpoint: str) -> str:
        return resume_argument(checkpoint)

    def set_aside(self, folder: str, step: int, known: Sequence[Checkpoint]) -> list[str]:
        """List the later checkpoints. Trainer takes the highest number, even of another attempt."""
        numbered = [(step_in(name), name) for name in os.listdir(folder)]
        later = [(number, name) for number, name in numbered if number and number > step]
        return [name for _, name in sorted(later)]
