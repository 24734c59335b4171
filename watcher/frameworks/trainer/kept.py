"""Finds the checkpoints that `keep_last_good` saved from rotation."""

import os

from watcher.files.kept import intact_manifest, opened
from watcher.model.observation import KEPT_FOLDER, Checkpoint


def kept_checkpoints(run: str) -> list[Checkpoint]:
    """By step; only copies that are complete and were not rewritten since. Never raises."""
    folder = os.path.join(run, KEPT_FOLDER)
    try:
        with opened(folder) as kept:
            manifests = {name: intact_manifest(kept, name) for name in os.listdir(kept)}
    except (OSError, ValueError):
        return []
    found = [
        Checkpoint(os.path.join(folder, name), manifest.step, manifest.written_at, kept=True)
        for name, manifest in manifests.items()
        if manifest
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.step)
