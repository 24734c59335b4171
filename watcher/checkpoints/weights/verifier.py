"""Decides which of a run's checkpoints to verify, and when to look at one again."""

import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh32_intdigest

from watcher.checkpoints.weights.verify import files_of, verify
from watcher.files.content import status_of
from watcher.files.kept import FileStamps
from watcher.model.snapshot import Checkpoint, Snapshot
from watcher.model.verification import Flaw, Verification

NEWEST = 32  # older checkpoints are verified only when one is to be resumed from
# How long files must have been unchanged before a flaw counts. A bucket shows nothing of a file
# until all of it has arrived.
_PATIENCE: dict[Flaw | None, float] = {Flaw.DAMAGED: 30.0, Flaw.MISSING: 300.0}
# Callbacks rewrite weights after the state file, which no scan notices. So a young or bad
# checkpoint is listed again, ever more rarely.
_FIRST_WAIT, _YOUNG_SECONDS = 0.5, 600.0
_JUST_ENDED_SECONDS, _IN_PROGRESS_SECONDS = 3600.0, 3 * 86400.0
_COPIED = 1.0  # a copy of a run writes its files in any order
_OUT_OF_DATE = Verification("bad", "its original has changed since", Flaw.MISSING, arriving=True)


class _Result(Struct, gc=False):
    written_at: float
    since: float | None  # for the final weights: older files are those of an earlier attempt
    files: frozenset[int]  # a hash of each name, size and time, which a hard-linked copy shares
    changed_at: float
    verification: Verification
    due_at: float | None


class Verifier:
    """Verifies the checkpoints of one run, and reads the same files only once."""

    def __init__(self, *, waits: bool) -> None:
        """Begin with no results. With `waits`, files that may still be arriving are given time."""
        self._waits = waits
        self._after: float | None = None
        self._results: dict[str, _Result] = {}
        self._latest: tuple[str, ...] = ()  # the newest checkpoint, and the final weights
        self._has_weights = False  # some checkpoint held them under a known name

    def verify(
        self, run: str, found: Snapshot, after: float | None = None, now: float | None = None
    ) -> None:
        """Fill in the verifications. `after` replaces the usual wait for files that may arrive."""
        now, checkpoints, self._after = now or time.time(), found.checkpoints, after
        newest = {each.path for each in checkpoints[-NEWEST:]}
        present = {run, *(each.path for each in checkpoints)}
        self._results = {path: each for path, each in self._results.items() if path in present}
        self._latest = (run, *(each.path for each in checkpoints[-1:]))
        found.checkpoints = self._compare_copies(
            [
                self.checked(each, now)
                if each.path in newest or each.path in self._results
                else each
                for each in checkpoints
            ]
        )
        if found.ended:
            saved_at = checkpoints[-1].written_at if checkpoints else 0.0
            saved_at = max(saved_at, (found.process and found.process.started_at) or 0.0)
            found.final_weights = self._result(run, found.activity_at or 0.0, now, since=saved_at)
        else:
            self._results.pop(run, None)

    @property
    def due_at(self) -> float | None:
        """The time at which `recheck` should next be called, if at all."""
        return min((each.due_at for each in self._followed().values() if each.due_at), default=None)

    def recheck(self, now: float) -> bool:
        """List the files that are due again, and return whether the run must be read again."""
        return any(
            self._result(path, known.written_at, now, since=known.since) != known.verification
            for path, known in self._followed().items()
        )

    def checked(self, checkpoint: Checkpoint, now: float | None = None) -> Checkpoint:
        """Return the checkpoint with its verification."""
        verification = self._result(checkpoint.path, checkpoint.written_at, now or time.time())
        return replace(checkpoint, verification=verification)

    def _followed(self) -> dict[str, _Result]:
        return {
            path: each
            for path, each in self._results.items()
            if path in self._latest or each.verification.flaw in _PATIENCE
        }

    def _result(
        self, path: str, written_at: float, now: float, *, since: float | None = None
    ) -> Verification | None:
        known = self._results.get(path)
        if known and known.written_at == written_at and not (known.due_at and known.due_at <= now):
            return known.verification
        files = files_of(path, final=since is not None)
        if since is not None and not any(at / 1e9 > since - _COPIED for _, at in files.values()):
            self._results.pop(path, None)
            return None
        stamps = frozenset(xxh32_intdigest(ascii(each).encode()) for each in files.items())
        # A change of permissions shows in no stamp.
        earlier = (each for each in self._results.values() if not each.verification.forbidden)
        same = next((each.verification for each in earlier if each.files == stamps), None)
        verification = same or verify(path, files, expects_weights=self._has_weights)
        self._has_weights |= verification.integrity == "verified"

        changed_at = (
            known.changed_at if known and known.files == stamps else _changed_at(path, files, now)
        )
        quiet = now - changed_at
        patience = _PATIENCE.get(verification.flaw)
        left = (self._after or patience) - quiet if patience and self._waits else 0.0
        wait = min(max(_FIRST_WAIT, quiet), _YOUNG_SECONDS, left if left > 0 else _YOUNG_SECONDS)
        due_at = now + wait if quiet < _YOUNG_SECONDS or patience else None
        verification = replace(verification, files=sum(stamps), arriving=left > 0)
        self._results[path] = _Result(written_at, since, stamps, changed_at, verification, due_at)
        return verification

    def _compare_copies(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Mark each kept copy that lacks what its sound original has gained, to be linked again."""
        files = {
            each.path: result.files
            for each in checkpoints
            if (result := self._results.get(each.path))
        }
        originals = {
            (each.step, each.written_at): files[each.path]
            for each in checkpoints
            if not each.kept and each.path in files and each.integrity != "bad"
        }
        return [
            replace(each, verification=_OUT_OF_DATE)
            if each.kept and not originals.get((each.step, each.written_at), mine) <= mine
            else each
            for each in checkpoints
            for mine in [files.get(each.path, frozenset())]
        ]


def _changed_at(path: str, files: FileStamps, now: float) -> float:
    """Return when the files last changed.

    A sync can preserve the files' times, but moves the folder's. A server's clock may be ahead.
    """
    folder = status_of(path)
    times = [folder.st_mtime if folder else 0.0, *(written / 1e9 for _, written in files.values())]
    return min(now, max(times))


def is_in_progress(found: Snapshot, now: float | None = None) -> bool:
    """Return whether a run is recent enough for its weights to be worth reading."""
    age = (now or time.time()) - found.last_write
    return age < (_JUST_ENDED_SECONDS if found.ended else _IN_PROGRESS_SECONDS)
