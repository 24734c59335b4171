"""Finds runs under a root, at any depth."""

import os
import re
from collections import deque
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from watcher.model.observation import STATE_FILE
from watcher.model.paths import is_glob
from watcher.sources.errors import BadFile, Unreadable, reason_of
from watcher.sources.files import parse_object, read_text
from watcher.sources.folders import snapshot
from watcher.sources.folders.listing import CHECKPOINT, HUB_CHECKPOINT, SKIPPED, Listing, Listings
from watcher.sources.folders.snapshot import File, RunFiles, Stamp, stamp_of

__all__ = ["Finder", "RunFiles", "Sweep", "find_targets"]

# Beside numbered checkpoints, a state file in such a folder is a copy of one, not another run.
_COPY = re.compile(r"checkpoint|ckpt|^(best|last|latest|final|merged)(\b|_)", re.IGNORECASE)
_SIGN_DEPTH = 2  # TensorBoard writes to runs/<launch>/
_SNIFFED_BYTES = 65536


class Sweep(Struct):
    runs: dict[str, RunFiles] = {}
    roots: list[str] = []
    lost: dict[str, str] = {}  # path: why it cannot be listed


class _Seen(Struct, gc=False):
    listing: Listing
    paths: list[str]
    stamps: list[Stamp | None]
    activity_at: float
    files: RunFiles


class Finder:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._listings = Listings()
        self._seen: dict[str, _Seen] = {}
        self._routes: dict[str, str] = {}  # real path of a root or link: how it was reached

    def sweep(self) -> Sweep:
        sweep = Sweep()
        self._listings.begin()
        routes: dict[str, str] = {}
        visited: set[str] = set()
        # Links wait until real folders are done, so that a run goes by its own name if it can.
        links: deque[tuple[str, str]] = deque()
        for path in self._expand(sweep):
            root, found_as = os.path.realpath(path), path
            if CHECKPOINT.fullmatch(os.path.basename(root)):
                root = found_as = os.path.dirname(root)
            try:
                self._listings.of(root)
            except OSError as error:
                sweep.lost[path] = reason_of(error)
                continue
            if root not in routes:
                routes[root] = found_as
                sweep.roots.append(root)
                self._walk(root, found_as, visited, links, sweep)
        while links:
            link, found_as = links.popleft()
            real = os.path.realpath(link)
            leads_up = link.startswith(real.rstrip("/") + "/")
            name = os.path.basename(real)
            if not (leads_up or real in visited or name in SKIPPED or CHECKPOINT.fullmatch(name)):
                routes[real] = found_as
                if os.path.isdir(real):
                    self._walk(real, found_as, visited, links, sweep)
        self._routes = routes
        self._seen = {run: seen for run, seen in self._seen.items() if run in sweep.runs}
        return sweep

    def look(self, folder: str) -> RunFiles | None:
        """One run, given its folder or one of its checkpoints."""
        real = os.path.realpath(folder)
        if CHECKPOINT.fullmatch(os.path.basename(real)):
            real = os.path.dirname(real)
        try:
            listing = self._listings.of(real)
            if not listing.is_run:
                return None
            if real in self._seen:
                return self._snapshot(real, self._seen[real].files.found_as, listing)
            above = [route for route in self._routes if f"{real}/".startswith(f"{route}/")]
            route = max(above, key=len, default=os.path.dirname(real))
            parts = real[len(route) :].split("/")
            if any(part in SKIPPED or CHECKPOINT.fullmatch(part) for part in parts):
                return None
            if real != route and self._is_copy(real, listing):
                return None
            return self._snapshot(real, self._routes.get(route, route) + "/".join(parts), listing)
        except OSError:
            return None

    def _expand(self, sweep: Sweep) -> list[str]:
        pattern = self._pattern
        if not is_glob(pattern) or os.path.lexists(pattern):
            return [pattern]
        reason = "no folder matches"
        try:
            matches = [path for path in Path("/").glob(pattern.lstrip("/")) if os.path.isdir(path)]
        except (OSError, ValueError) as error:
            matches, reason = [], reason_of(error)
        if not matches:
            sweep.lost[pattern] = reason
        return sorted(str(path) for path in matches if path.name not in SKIPPED)

    def _walk(
        self,
        top: str,
        top_found_as: str,
        visited: set[str],
        links: deque[tuple[str, str]],
        sweep: Sweep,
    ) -> None:
        pending = [(top, top_found_as)]
        while pending:
            folder, found_as = pending.pop()
            if folder in visited:
                continue
            visited.add(folder)
            try:
                listing = self._listings.of(folder)
                if listing.is_run and (folder == top or not self._is_copy(folder, listing)):
                    sweep.runs[folder] = self._snapshot(folder, found_as, listing)
            except (FileNotFoundError, NotADirectoryError):
                continue  # removed since its parent was listed
            except OSError as error:
                sweep.lost[folder] = reason_of(error)
                continue
            if listing.folders or listing.links:
                at, via = folder.rstrip("/"), found_as.rstrip("/")
                pending += [(f"{at}/{name}", f"{via}/{name}") for name in listing.folders[::-1]]
                links.extend((f"{at}/{name}", f"{via}/{name}") for name in listing.links)

    def _is_copy(self, folder: str, listing: Listing) -> bool:
        if listing.checkpoints:
            return False
        parent, name = os.path.split(folder)
        return bool(_COPY.search(name) and self._listings.of(parent).checkpoints)

    def _snapshot(self, folder: str, found_as: str, listing: Listing) -> RunFiles:
        seen = self._seen.get(folder)
        same_names = seen is not None and seen.listing is listing
        paths = seen.paths if seen and same_names else snapshot.watched_paths(folder, listing)
        stamps = list(map(stamp_of, paths))
        activity_at = self._activity_below(folder, listing, _SIGN_DEPTH)
        if (
            seen is not None
            and (seen.stamps, seen.paths, seen.activity_at) == (stamps, paths, activity_at)
            and seen.files.found_as == found_as
            and None not in stamps
            and not seen.files.unfinished
            and (not seen.files.kept or seen.files.kept == snapshot.kept_stamps(folder))
        ):
            seen.listing = listing
            return seen.files
        by_path = dict(zip(paths, stamps, strict=True))
        files = snapshot.take(folder, found_as, listing, by_path, activity_at)
        self._seen[folder] = _Seen(listing, paths, stamps, activity_at, files)
        return files

    def _activity_below(self, folder: str, listing: Listing, depth: int) -> float:
        newest = 0.0
        for name in listing.folders:
            path = f"{folder}/{name}"
            try:
                below = self._listings.of(path)
            except OSError:
                continue
            if below.is_run:
                continue
            stamps = [stamp_of(f"{path}/{sign}") for sign in below.signs]
            newest = max([newest, *(stamp[0] / 1e9 for stamp in stamps if stamp)])
            if name == "completions":  # trl adds a file at every log
                newest = max(newest, below.changed_at)
            if depth > 1:
                newest = max(newest, self._activity_below(path, below, depth - 1))
        return newest


def find_targets(path: str) -> list[RunFiles]:
    """The runs that a file, a checkpoint, a run or a tree stands for."""
    given = os.path.abspath(path)
    if os.path.basename(given) == STATE_FILE and os.path.lexists(given):
        folder = os.path.dirname(given)
        files = _as_of(folder) or Finder(folder).sweep().runs.get(os.path.realpath(folder))
        if files:
            return [files]
    try:
        status = os.stat(given)
    except (OSError, ValueError) as error:
        raise Unreadable(f"{path}: {reason_of(error)}") from None
    if not os.path.isdir(given):
        if not os.path.isfile(given):
            raise Unreadable(f"{path}: not a regular file")
        file = File(os.path.realpath(given), (status.st_mtime_ns, status.st_size, 0))
        lone = RunFiles(file.path, given, as_of=file.path)
        return [replace(lone, logs=(file,)) if _is_log(given) else replace(lone, states=(file,))]
    if files := _as_of(given):
        return [files]
    if CHECKPOINT.fullmatch(os.path.basename(os.path.realpath(given))):
        raise Unreadable(f"{path}: the checkpoint is incomplete or has no {STATE_FILE}")
    sweep = Finder(given).sweep()
    if not sweep.runs:
        for folder, reason in sweep.lost.items():
            raise Unreadable(f"{folder}: {reason}")
        raise Unreadable(f"{path}: holds no run (no {STATE_FILE}, checkpoint or training log)")
    # A folder that cannot be listed may hide runs, so reading it reports the cause.
    lost = [
        RunFiles(folder, folder, (File(folder, (0, 0, 0)),), as_of=folder) for folder in sweep.lost
    ]
    return sorted([*sweep.runs.values(), *lost], key=lambda files: files.run)


def _as_of(folder: str) -> RunFiles | None:
    """The run as it stood when it saved this folder, if the folder is a checkpoint."""
    for path in (folder, os.path.realpath(folder)):
        parent, name = os.path.split(path)
        if CHECKPOINT.fullmatch(name) or name == HUB_CHECKPOINT:
            run = os.path.realpath(parent)
            state = f"{run}/{name}/{STATE_FILE}"
            files = Finder(run).look(run)
            if files and any(file.path == state for file in files.states):
                return RunFiles(run, parent, files.states, kept=files.kept, as_of=state)
    return None


def _is_log(path: str) -> bool:
    """Whether the file holds one JSON object a line, rather than one document."""
    try:
        head = read_text(path, count=_SNIFFED_BYTES)
    except (BadFile, OSError):
        return False
    for line in head.splitlines()[:20]:
        if line.strip() in (b"[", b"{") or b'"log_history"' in line:
            return False
        if any("step" in key for key in parse_object(line) or ()):
            return True
    return False
