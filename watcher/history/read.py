"""`read`: from a run's files to a whole snapshot of it. Every command and the daemon use this."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from watcher import __version__
from watcher.checkpoints.weights.verifier import Verifier, is_in_progress
from watcher.files.content import bytes_or_empty
from watcher.files.run_files import RunFiles
from watcher.frameworks.catalog import framework_of
from watcher.history.cursor import Cursor, RowBatch
from watcher.history.curves import progress_metric
from watcher.history.history import History
from watcher.history.run_reader import read_rows
from watcher.model.codec import pack, unpack
from watcher.model.rows import Row
from watcher.model.snapshot import RESTART_LOG, Cache, Judgement, Snapshot
from watcher.rules import bad_checkpoint
from watcher.rules.base import Context
from watcher.settings import Watch

T = TypeVar("T")

_LONGEST_RESTART_LOG = 1024 * 1024
_LATEST_ROWS = 10  # give the run's pace and its training time


def read(
    files: RunFiles,
    watch: Watch,
    earlier: Snapshot | None = None,
    verifier: Verifier | None = None,
    *,
    at_rest: bool = False,
    now: float | None = None,
) -> Snapshot:
    """Return how the run stands now, with its rows judged and its weights verified.

    Bad files raise nothing: the snapshot's `problem` says what is wrong. `earlier` only saves
    work, since the read goes on from where that one stopped. `at_rest` says that no later read
    will come, so a last line counts even if it is not closed.
    """
    judged_with = fingerprint(watch)
    usable = earlier if earlier and earlier.cache.judged_with == judged_with else None
    snapshot = None
    if usable:
        with suppress(_UnusableCache):
            snapshot = _judged(files, watch, judged_with, usable, at_rest=at_rest)
    snapshot = snapshot or _judged(files, watch, judged_with, None, at_rest=at_rest)

    if snapshot.process:
        log = os.path.join(files.run, RESTART_LOG)
        snapshot.restart_log = bytes_or_empty(log, count=_LONGEST_RESTART_LOG)
    if usable and usable.revision.rewrites == snapshot.revision.rewrites:
        _keep_latest_steps(usable, snapshot)
    settings = bad_checkpoint.RULE.of(watch.rules)
    is_due = at_rest or is_in_progress(snapshot, now)
    if verifier and settings.enabled and (is_due or verifier.due_at):
        verifier.verify(files.run, snapshot, settings.after, now)
    if earlier:
        _keep_verifications(earlier, snapshot)
    return snapshot


def fingerprint(watch: Watch) -> str:
    """Return what a cache must have been made with, to be of use under these settings."""
    return xxh3_64_hexdigest(pack((__version__, watch.rules, watch.custom_rules, watch.layout)))


class _UnusableCache(Exception):
    """The earlier snapshot's cache does not decode."""


def _judged(
    files: RunFiles, watch: Watch, judged_with: str, earlier: Snapshot | None, *, at_rest: bool
) -> Snapshot:
    cursor = _decoded(earlier.cache.cursor, Cursor) if earlier else None
    judge = _Judge(watch, earlier)
    snapshot, cursor = read_rows(files, cursor, judge, at_rest=at_rest)
    judge.fill_in(snapshot, judged_with, pack(cursor))
    return snapshot


def _decoded(packed: bytes, kind: type[T]) -> T:
    try:
        return unpack(packed, kind)
    except ValueError:
        raise _UnusableCache from None


class _Judge:
    """A `RowSink` that feeds the rules.

    Live rows are judged on top of the history as of the newest checkpoint. That history is kept
    too, because the next checkpoint takes the live rows back and gives them again in full.
    """

    def __init__(self, watch: Watch, earlier: Snapshot | None) -> None:
        self._watch, self._earlier = watch, earlier
        self._context = Context(rules=watch.rules, custom_rules=watch.custom_rules)
        cache = earlier.cache if earlier else Cache()
        self._whole = cache.history
        self._saved = cache.history if cache.saved_history is None else cache.saved_history
        self._history: History | None = None
        self._is_ahead = False  # `_history` has live rows that `_whole` lacks
        self._latest: Sequence[Row] = ()

    def clear(self) -> None:
        self._whole = self._saved = b""
        self._history, self._is_ahead, self._latest = History(), False, ()

    def add(self, batch: RowBatch, max_steps: int | None) -> None:
        self._context.max_steps = max_steps
        if batch.replaces_live_rows or (batch.rows and self._whole is not self._saved):
            self._whole, self._history, self._is_ahead = self._saved, None, False
            self._load()
        if batch.rows:
            self._load().feed(batch.rows, self._context)
            self._whole = self._saved = self._load().packed()
        if batch.live_rows:
            self._load().feed(batch.live_rows, self._context)
            self._is_ahead = True
        self._latest = (batch.live_rows or batch.rows)[-_LATEST_ROWS:] or self._latest

    def fill_in(self, snapshot: Snapshot, judged_with: str, cursor: bytes) -> None:
        """Give the snapshot what the rules found, and its cache."""
        earlier = self._earlier
        if earlier and self._history is None and earlier.max_steps == snapshot.max_steps:
            snapshot.judgement = earlier.judgement
        else:
            snapshot.judgement = self._judgement(snapshot)
        whole = self._load().packed() if self._is_ahead else self._whole
        saved = None if whole is self._saved else self._saved
        snapshot.cache = Cache(judged_with, cursor, whole, saved)

    def _load(self) -> History:
        if self._history is None:
            self._history = _decoded(self._whole, History) if self._whole else History()
        return self._history

    def _judgement(self, snapshot: Snapshot) -> Judgement:
        history, context = self._load(), self._context
        context.takes_training_arguments = framework_of(snapshot).takes_training_arguments
        context.no_loss = snapshot.no_loss
        curves = history.curves.named
        progress, losses = curves.get(progress_metric(curves)), curves.get("loss")
        times = [row.seconds for row in self._latest if row.seconds is not None]
        clocks = (row.seconds or row.values.get("train_runtime") for row in reversed(self._latest))
        before = self._earlier.judgement.seconds_trained if self._earlier else None
        return Judgement(
            has_rows=bool(self._whole or self._is_ahead),
            incidents=[replace(each, trace=[]) for each in history.row_incidents.incidents],
            blind=history.blind(context),
            failures=history.failures,
            first_loss=losses.start if losses else None,
            loss_step=progress.latest[0] if progress else 0,
            doubted_after=history.doubted_after(),
            clocked=history.clocked,
            judges_gpu_memory=history.judges_gpu_memory(context),
            longest_eval=history.longest_eval,
            row_gaps=[later - sooner for sooner, later in pairwise(times)],
            seconds_trained=next(filter(None, clocks), before),
        )


def _keep_latest_steps(earlier: Snapshot, snapshot: Snapshot) -> None:
    """Date each checkpoint that names no step by the first row that was logged after it."""
    dated = {
        (each.path, each.written_at): each.step
        for each in earlier.checkpoints
        if not each.is_step_exact and each.written_at <= (earlier.progress_at or 0.0)
    }
    if dated:
        found = snapshot.checkpoints
        found = [replace(c, step=dated.get((c.path, c.written_at), c.step)) for c in found]
        snapshot.checkpoints = sorted(found, key=lambda each: (each.step, each.written_at))


def _keep_verifications(earlier: Snapshot, snapshot: Snapshot) -> None:
    """Carry over what was found of files that were not verified again, such as an ended run's."""
    known = {(c.path, c.written_at): c.verification for c in earlier.checkpoints if c.verification}
    snapshot.checkpoints = [
        replace(each, verification=found)
        if not each.verification and (found := known.get((each.path, each.written_at)))
        else each
        for each in snapshot.checkpoints
    ]
    if (snapshot.ending, snapshot.activity_at) == (earlier.ending, earlier.activity_at):
        snapshot.final_weights = snapshot.final_weights or earlier.final_weights
