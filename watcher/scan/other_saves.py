"""Finds the checkpoints of Lightning, and of scripts that follow no framework's convention.

Such a checkpoint is one file, like `ckpt.pt`, or a folder of weights, like those of accelerate's
`save_state`. Its name, or the file itself, may tell its step.
"""

import os
from collections.abc import Callable, Iterator

from watcher.files.names import CHECKPOINT_FOLDERS, RANDOM_STATES, SAVE_NAME, WEIGHTS
from watcher.files.run_files import UNNUMBERED, File, stamp_of
from watcher.frameworks.single_files import step_of
from watcher.scan.listing import Listing, join

_MAX_FOLDERS = 64


def other_saves(
    folder: str, listing: Listing, listing_of: Callable[[str], Listing | None]
) -> Iterator[File]:
    """Yield the checkpoints in a folder, which may itself be one."""
    yield from _saves_of(folder, listing)
    named = [name for name in listing.folders if SAVE_NAME.search(name)]
    for name in sorted(named, key=lambda name: (len(name), name))[-_MAX_FOLDERS:]:
        inner = listing_of(path := join(folder, name))
        if inner is None or inner.is_run or inner.logs:
            continue
        if name in CHECKPOINT_FOLDERS and inner.folders:
            yield from other_saves(path, inner, listing_of)
        else:
            weights = [each for each in WEIGHTS if each in inner.named]
            is_plain = weights and RANDOM_STATES not in inner.saved_files
            yield from _stamped(path, weights[0]) if is_plain else _saves_of(path, inner)


def _saves_of(folder: str, listing: Listing) -> Iterator[File]:
    if RANDOM_STATES in listing.saved_files:
        yield from _stamped(folder, RANDOM_STATES)
        return
    for name in listing.saved_files:
        if not os.path.islink(path := join(folder, name)):  # else it is another's second name
            yield from _stamped(path)


def _stamped(path: str, last_written: str | None = None) -> Iterator[File]:
    stamp = stamp_of(join(path, last_written) if last_written else path)
    if stamp and stamp[1]:
        step = step_of(path)
        yield File(path, stamp, UNNUMBERED if step is None else step)
