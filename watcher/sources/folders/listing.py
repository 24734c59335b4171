"""What a folder holds, by name alone, remembered while the folder does not change."""

import os
import re
import time

from msgspec import Struct

from watcher.model.observation import CALLBACK_LOG, KEPT_FOLDER, SET_ASIDE_FOLDER, STATE_FILE
from watcher.sources.files import status_of

LOGS = (CALLBACK_LOG, "trainer_log.jsonl", "logging.jsonl")
RESULTS = ("train_results.json", "all_results.json")
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
)
HUB_CHECKPOINT = "last-checkpoint"
CHECKPOINT = re.compile(r"(tmp-)?checkpoint-([0-9]{1,18})")
SKIPPED = frozenset(
    {KEPT_FOLDER, SET_ASIDE_FOLDER}
    | {".git", ".hg", ".svn", ".cache", ".venv", ".tox", ".ipynb_checkpoints"}
    | {".snapshot", ".snapshots", ".zfs", "lost+found", "node_modules", "site-packages"}
    | {"__pycache__", "wandb"}  # wandb keeps writing while a run hangs
)
# Written once, so not worth a look at every sweep.
_STATIC = re.compile(
    r"\.|_watcher|tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|README"
    r"|.*(config\.json|\.(safetensors|bin|pt|pth|gguf|model|py|sh|yaml|yml))$"
)
_EVENTS = "events.out.tfevents"
_MAX_SIGNS = 32
# File times are coarse, so a folder can change again without its time moving.
_STABLE_AFTER_SECONDS = 2.0
_SURELY_OLD_SECONDS = 3600.0


class Listing(Struct, gc=False):
    version: tuple[int, int, int]
    changed_at: float
    first_seen: float
    stable: bool
    folders: tuple[str, ...]
    links: tuple[str, ...]  # may lead to folders, now or later
    checkpoints: tuple[str, ...]
    named: tuple[str, ...]  # the state file, logs, results, final weights and the kept folder
    signs: tuple[str, ...]  # other files, whose times show that the run is alive
    is_run: bool


class Listings:
    def __init__(self) -> None:
        self._earlier: dict[str, Listing] = {}
        self._current: dict[str, Listing] = {}

    def begin(self) -> None:
        """Start a sweep, and forget the folders that the last one did not visit."""
        self._earlier, self._current = self._current, {}

    def of(self, folder: str) -> Listing:
        """Raises OSError."""
        status = os.stat(folder)
        version = (status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        listing = self._current.get(folder) or self._earlier.get(folder)
        if listing is None or listing.version != version:
            listing = _list(folder, version, time.monotonic())
        elif not listing.stable:
            listing = _list(folder, version, listing.first_seen)
        self._current[folder] = listing
        return listing


def _list(folder: str, version: tuple[int, int, int], first_seen: float) -> Listing:
    changed_at = version[0] / 1e9
    stable = (
        time.monotonic() - first_seen > _STABLE_AFTER_SECONDS
        or time.time() - version[1] / 1e9 > _SURELY_OLD_SECONDS
    )
    folders, links, checkpoints, named, files = [], [], [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name in _NAMED:
                named.append(name)
            elif entry.is_file(follow_symlinks=False):
                files.append(name)
            elif CHECKPOINT.fullmatch(name):
                checkpoints.append(name)
            elif name in SKIPPED or name.startswith(".Trash"):
                continue
            elif entry.is_symlink():
                links.append(name)
            elif entry.is_dir():
                folders.append(name)
    if HUB_CHECKPOINT in folders and not checkpoints:
        folders.remove(HUB_CHECKPOINT)
        checkpoints.append(HUB_CHECKPOINT)
    is_run = bool(checkpoints) or any(name in named for name in (STATE_FILE, *LOGS))
    if is_run:
        signs = [name for name in files if not _STATIC.match(name)]
    else:
        signs = [name for name in files if name.startswith(_EVENTS) or name.endswith(".log")]
    if len(signs) > _MAX_SIGNS:
        signs = sorted(signs, key=lambda name: _time(f"{folder}/{name}"))[-_MAX_SIGNS:]
    return Listing(
        version,
        changed_at,
        first_seen,
        stable,
        folders=tuple(sorted(folders)),
        links=tuple(sorted(name for name in links if not _is_alias(f"{folder}/{name}"))),
        checkpoints=tuple(sorted(checkpoints)),
        named=tuple(sorted(named)),
        signs=tuple(sorted(signs)),
        is_run=is_run,
    )


_NAMED = frozenset({STATE_FILE, KEPT_FOLDER, *LOGS, *RESULTS, *WEIGHTS})


def _time(path: str) -> float:
    return status.st_mtime if (status := status_of(path)) else 0.0


def _is_alias(link: str) -> bool:
    """Whether this link is a file, or only another name for a checkpoint, like `last`."""
    try:
        target = os.readlink(link)
    except OSError:
        return True
    return bool(CHECKPOINT.fullmatch(os.path.basename(target.rstrip("/")))) or os.path.isfile(link)
