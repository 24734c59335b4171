"""The times and sizes of one run's files. Nothing here opens a file."""

import os
from contextlib import suppress

from msgspec import Struct

from watcher.model.observation import KEPT_FOLDER, STATE_FILE
from watcher.sources.folders.listing import CHECKPOINT, LOGS, RESULTS, WEIGHTS, Listing

INCOMPLETE_MARK = "checkpoint-is-incomplete.txt"
UNNUMBERED = 2**62  # sorts after every numbered checkpoint

Stamp = tuple[int, int, int]  # modified (ns), size, changed (ns)


class File(Struct, frozen=True, gc=False):
    path: str
    stamp: Stamp
    number: int = UNNUMBERED  # from the name of its checkpoint folder
    in_checkpoint: bool = False

    @property
    def written_at(self) -> float:
        return self.stamp[0] / 1e9


class Unfinished(Struct, frozen=True, gc=False):
    """A checkpoint folder that is being written, or whose save died."""

    path: str
    number: int
    written_at: float
    empty: bool


class RunFiles(Struct, frozen=True, gc=False):
    """Equal snapshots mean that nothing changed."""

    run: str
    found_as: str
    states: tuple[File, ...] = ()
    unfinished: tuple[Unfinished, ...] = ()
    logs: tuple[File, ...] = ()
    results: tuple[File, ...] = ()  # final weights and result files
    activity_at: float | None = None
    kept: tuple[Stamp | None, ...] = ()  # empty without a kept folder
    as_of: str | None = None  # the one file that the user asked about
    # Complete saves of trainers that write no state file. The path is what to resume from.
    other_checkpoints: tuple[File, ...] = ()
    keys: tuple[tuple[str, str], ...] = ()  # `RunLayout.keys`


def stamp_of(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ctime_ns


def watched_paths(folder: str, listing: Listing) -> list[str]:
    """The files whose stamps, with the listing, decide a run's snapshot."""
    return [
        *(f"{folder}/{name}/{STATE_FILE}" for name in listing.checkpoints),
        *(f"{folder}/{name}" for name in (*listing.named, *listing.signs)),
    ]


def kept_stamps(folder: str) -> tuple[Stamp | None, ...]:
    kept = f"{folder}/{KEPT_FOLDER}"
    names: list[str] = []
    with suppress(OSError):
        names = sorted(os.listdir(kept))
    return stamp_of(kept), *(stamp_of(f"{kept}/{name}/{STATE_FILE}") for name in names)


def take(
    folder: str,
    found_as: str,
    listing: Listing,
    stamps: dict[str, Stamp | None],
    activity_at: float,
) -> RunFiles:
    def files(names: tuple[str, ...]) -> tuple[File, ...]:
        paths = [f"{folder}/{name}" for name in names if name in listing.named]
        return tuple(File(p, stamp) for p in paths if (stamp := stamps[p] or _broken(p)))

    states, stateless = list(files((STATE_FILE,))), []
    for name in listing.checkpoints:
        match = CHECKPOINT.fullmatch(name)
        number, staged = (int(match[2]), bool(match[1])) if match else (UNNUMBERED, False)
        path = f"{folder}/{name}/{STATE_FILE}"
        stamp = stamps[path] or _broken(path)
        if stamp and not staged and not os.access(f"{folder}/{name}/{INCOMPLETE_MARK}", os.F_OK):
            states.append(File(path, stamp, number, in_checkpoint=True))
        else:
            stateless.append((f"{folder}/{name}", number))
    saved_at = max((state.written_at for state in states), default=0.0)
    unfinished = [found for place in stateless if (found := _unfinished(*place, saved_at))]
    results = files(RESULTS + WEIGHTS)
    activity_at = max(
        activity_at,
        0.0,
        *(stamp[0] / 1e9 for name in listing.signs if (stamp := stamps[f"{folder}/{name}"])),
        *(file.written_at for file in results),
        *(save.written_at for save in unfinished),
    )
    return RunFiles(
        folder,
        found_as,
        tuple(states),
        tuple(unfinished),
        files(LOGS),
        results,
        activity_at or None,
        kept_stamps(folder) if KEPT_FOLDER in listing.named else (),
    )


def _broken(path: str) -> Stamp | None:
    """A stamp for a file that is there but cannot be reached, so that its reader says why."""
    try:
        status = os.lstat(path)
    except PermissionError:
        return stamp_of(os.path.dirname(path))
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ctime_ns


def _unfinished(path: str, number: int, saved_at: float) -> Unfinished | None:
    stamp = stamp_of(path)
    if stamp is None:
        return None
    if stamp[0] / 1e9 < saved_at:  # left behind, so its weights are of no interest
        return Unfinished(path, number, stamp[0] / 1e9, empty=False)
    # DeepSpeed and FSDP write their shards one level down.
    inside = [stamp_of(f"{at}/{name}") for at, _, names in os.walk(path) for name in names]
    times = [found[0] for found in inside if found]
    return Unfinished(path, number, max(times, default=stamp[0]) / 1e9, empty=not times)
