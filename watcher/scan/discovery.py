"""Finds runs under a root, at any depth."""

import os
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from watcher.files.errors import BadFile, Unreadable, reason_of
from watcher.files.names import HUB_CHECKPOINT, Naming, naming_of
from watcher.files.run_files import File, RunFiles
from watcher.logs.formats import is_log, logs_with
from watcher.model.clock import Clock
from watcher.model.paths import is_under
from watcher.model.snapshot import STATE_FILE
from watcher.scan.inspection import Inspection
from watcher.scan.job_output import has_usual_name
from watcher.scan.listing import NO_FOLDER, Listing, Listings
from watcher.scan.ownership import Ownership
from watcher.scan.tree import Tree
from watcher.settings import RunLayout

LayoutAt = Callable[[str], RunLayout]  # for a folder
_USUAL = RunLayout()


class Scan(Struct):
    """Holds what one pass over a watched path has found."""

    runs: dict[str, RunFiles]
    roots: list[str]
    lost: dict[str, str]  # path: why it cannot be listed


class Finder:
    """Remembers the folders, and looks at the storage only where it is asked to."""

    def __init__(
        self,
        pattern: str,
        layout: RunLayout | LayoutAt = _USUAL,
        answered: Callable[[], None] = lambda: None,
        clock: Clock = time,
    ) -> None:
        """`answered` is called after each answer of the storage, to show that it is not hung."""
        self._pattern = pattern
        if isinstance(layout, RunLayout):
            naming = naming_of(layout)
            self.listings = Listings(lambda _: naming, answered, clock)
        else:
            self.listings = Listings(lambda folder: naming_of(layout(folder)), answered, clock)
        self.ownership = Ownership(self.listings)
        self.tree = Tree(self.listings)
        self.runs: dict[str, tuple[str, ...]] = {}  # with their logs, but for those of RUN_NAMES
        self.found_as: dict[str, str] = {}  # the path by which each run was reached

    def locate(self) -> None:
        """Bring `tree` and `runs` in line with the listings."""
        self.listings.outdated = False
        try:
            self.tree = Tree(self.listings).expanded(self._pattern)
            self.runs = self.ownership.runs(self.tree)
        except Exception:
            self.listings.outdated = True
            raise
        self.listings.runs = self.runs.keys()
        self.found_as = {run: self.tree.found_as(run) for run in self.runs}

    def scan(self) -> Scan:
        """Look at every folder and run afresh."""
        for path in list(self.listings.targets):
            self.listings.refresh_target(path)
        for folder in list(self.listings.known):
            self.listings.refresh(folder)
        for log in self.ownership.opened:
            self.ownership.reconsider(log)
        self.locate()
        runs = {run: files for run in self.runs if (files := self.look(run))}
        return Scan(runs, list(self.tree.roots), self.tree.lost)

    def look(self, run: str, before: RunFiles | None = None) -> RunFiles | None:
        """Return the files of one of the `runs`, or `None` if it is gone."""
        if run not in self.runs:
            return None
        listing = self.listings.refresh(run) if run in self.tree.folders else NO_FOLDER
        if not (isinstance(listing, Listing) and (listing.is_run or self.runs[run])):
            return None
        inspection = Inspection(run, listing, self.listings, self.ownership.saves_in.get(run))
        files = inspection.files(self.found_as[run], self.runs[run], before)
        return files if files.logs or listing is not NO_FOLDER else None


def find_targets(path: str, layout: RunLayout | LayoutAt = _USUAL) -> list[RunFiles]:
    """Return the runs that a file, a checkpoint, a run or a tree stands for."""
    given = os.path.abspath(path)
    try:
        real = os.path.realpath(given)
    except ValueError as error:
        raise Unreadable(f"{path}: {reason_of(error)}") from None
    layout_at = _also_as_given(layout, given, real)
    if os.path.basename(given) == STATE_FILE and os.path.lexists(given):
        folder = os.path.dirname(given)
        if files := _as_of(folder, layout_at) or _run_in(os.path.realpath(folder), layout_at):
            return [files if files.as_of else replace(files, found_as=folder)]
    naming = naming_of(layout_at(os.path.dirname(given)))
    try:
        if within := _runs_within(given, real, naming):
            return within
        status = os.stat(given)
    except (BadFile, OSError) as error:
        raise Unreadable(f"{path}: {reason_of(error)}") from None
    if not os.path.isdir(given):
        if not os.path.isfile(given):
            raise Unreadable(f"{path}: not a regular file")
        if naming.may_be_log(os.path.basename(given)) or is_log(given):
            return [_lone_run(real, given, naming)]
        state = File(real, (status.st_mtime_ns, status.st_size, 0))
        return [RunFiles(real, given, (state,), as_of=real, keys=naming.layout.keys)]
    if files := _as_of(given, layout_at):
        return [files]
    if naming.step_of(os.path.basename(real)) is not None:
        raise Unreadable(f"{path}: the checkpoint is incomplete or has no {STATE_FILE}")
    scan = Finder(given, layout_at).scan()
    if not scan.runs:
        for folder, reason in scan.lost.items():
            raise Unreadable(f"{folder}: {reason}")
        raise Unreadable(
            f"{path}: holds no run (no {STATE_FILE}, checkpoint or training log);"
            " a log of another name needs `logs` in the config"
        )
    # A folder that cannot be listed may hide runs, so reading it reports the cause.
    lost = [
        RunFiles(folder, folder, (File(folder, (0, 0, 0)),), as_of=folder) for folder in scan.lost
    ]
    return sorted([*scan.runs.values(), *lost], key=lambda files: files.run)


def _runs_within(given: str, real: str, naming: Naming) -> list[RunFiles]:
    """Return the runs in a file that holds many, or those that `FILE/NAME` or `FILE/ID` means."""
    holder, name = os.path.split(real)
    if os.path.isfile(holder):
        logs = [log for log in logs_with(holder) if name in _names_of(log)]
        return [_lone_run(log, log, naming) for log in logs]
    logs = logs_with(real) if os.path.isfile(real) else []
    return [_lone_run(log, log.replace(real, given, 1), naming) for log in logs]


def _names_of(part: str) -> tuple[str, ...]:
    """Return what the user may call a run whose path ends in `NAME-ID`."""
    whole = os.path.basename(part)
    return whole, *whole.rsplit("-", 1)


def _lone_run(log: str, found_as: str, naming: Naming) -> RunFiles:
    """Return the run of one log that the user has named."""
    folder, name = os.path.split(log)
    listings = Listings(lambda _: naming, lambda: None, time)
    inspection = Inspection(log, NO_FOLDER, listings, folder if has_usual_name(name) else None)
    return replace(inspection.files(found_as, (log,), None), as_of=log)


def _also_as_given(layout: RunLayout | LayoutAt, given: str, real: str) -> LayoutAt:
    """Return a lookup that finds a folder's layout by its real path or by the user's link."""

    def layout_at(folder: str) -> RunLayout:
        if isinstance(layout, RunLayout):
            return layout
        for one, other in ((real, given), (given, real)):
            if is_under(folder, one) and layout(folder) == _USUAL:
                return layout(other + folder[len(one) :])
        return layout(folder)

    return layout_at


def _run_in(folder: str, layout: LayoutAt) -> RunFiles | None:
    finder = Finder(folder, layout)
    finder.locate()
    return finder.look(folder)


def _as_of(folder: str, layout: LayoutAt) -> RunFiles | None:
    """Return the run as it stood when it saved this folder, if the folder is a checkpoint."""
    for path in (folder, os.path.realpath(folder)):
        parent, name = os.path.split(path)
        if name == HUB_CHECKPOINT or naming_of(layout(parent)).step_of(name) is not None:
            run = os.path.realpath(parent)
            state = f"{run}/{name}/{STATE_FILE}"
            files = _run_in(run, layout)
            if files and any(file.path == state for file in files.states):
                return RunFiles(
                    run, parent, files.states, kept=files.kept, as_of=state, keys=files.keys
                )
    return None
