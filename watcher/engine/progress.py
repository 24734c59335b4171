"""The part of `step` that takes in a snapshot: it updates the run's incidents, pace and gauges."""

from msgspec.structs import replace

from watcher.engine import checkpoints
from watcher.engine.change import Change, Move
from watcher.engine.gauges import GAUGED, Gauges
from watcher.engine.run import Run
from watcher.model.codec import pack
from watcher.model.incident import internal_error
from watcher.model.rows import Memory, Row
from watcher.model.snapshot import Snapshot
from watcher.rules import bad_checkpoint, stall, throughput_drop
from watcher.rules.base import Context
from watcher.rules.catalog import is_fatal, spec_of, starts_actions


def take_snapshot(run: Run, found: Snapshot, context: Context, now: float) -> Change:
    """Make `found` the run's latest snapshot, and return how it differs from the one before."""
    before, judgement, ledger = run.seen, found.judgement, run.ledger
    change = run.high_water.follow(before, found)
    found = _with_true_ending(run, found, change)
    if change.judged_again:
        _drop_disabled(run, context, now)
    if change.move is Move.NEW_RUN and _ended_well(run):
        run.actions.attempts = {}  # a requeue from scratch looks like a new run too
    if change.starts_over:
        _reset_gauges(run, change.why, now)
    if found.step >= run.high_water.step:  # else files were deleted, which heals nothing
        _reconcile(run, found, change, now)
    gauges = _follow_pace(run, found, change, context, now)
    _note_problem(run, found, change, now)
    if bad_checkpoint.RULE.of(context.rules).enabled:
        checkpoints.report_flaws(ledger, before, found, now)

    run.seen, run.followed = found, True
    run.high_water.ending, run.high_water.process = found.ending, found.process
    run.dormant = run.dormant and not change.moved
    if change.starts_over or (found.step > before.step and not run.ended):
        ledger.finish_told = False
    run.blind = gauges.still_blind(judgement.blind, context, clocked=judgement.clocked)
    run.blind = run.blind | checkpoints.blind(found)
    guessing = run.timer.blind(stall.RULE.of(context.rules), context)
    if guessing and found.checkpoints and not run.ended:
        run.blind[stall.RULE.name] = guessing
    _report_failures(run, judgement.failures | gauges.failures, now)
    return change


def take_memory(run: Run, memory: tuple[Memory, ...], context: Context, now: float) -> None:
    """Judge the memory that the probes attribute to this run."""
    gauges, reading = run.gauges(), Row(run.seen.step, {}, seconds=now, memory=memory)
    gauges.observe_memory(reading, context, run.ledger, now)
    run.packed_gauges = pack(gauges)
    run.blind = gauges.still_blind(run.blind, context, clocked=True)


def _with_true_ending(run: Run, found: Snapshot, change: Change) -> Snapshot:
    """Keep an ending whose files were tidied away, and doubt a kind that has misled before."""
    mark = run.high_water
    if not change.moved and run.ended and found.ending is not run.seen.ending:
        found = replace(found, ending=run.seen.ending)
    if change.move is Move.NEW_RUN:
        mark.outran_an_end = False
    elif run.ended and run.seen.end_unclear and change.move is Move.ADVANCED:
        mark.outran_an_end, run.ledger.finish_told = True, False
    short_of_end = found.step < (found.max_steps or 0)
    if mark.outran_an_end and found.end_unclear and found.ending and short_of_end:
        return replace(found, ending=None)
    return found


def _ended_well(run: Run) -> bool:
    return run.ended and not any(each.is_open and starts_actions(each) for each in run.incidents)


def _reconcile(run: Run, found: Snapshot, change: Change, now: float) -> None:
    """Line the ledger up with the incidents that the rules find in the rows."""
    ledger = run.ledger
    if change.move is Move.NEW_RUN:
        ledger.forgotten_until = -1
        for entry in ledger.entries:
            ledger.drop(entry, change.why, found.step, now)
    elif change.move is Move.RESUMED:
        ledger.forgotten_until = min(ledger.forgotten_until, found.step)
    first_new = ledger.next_id
    for entry in ledger.reconcile(found.judgement.incidents, now, exact=change.rewritten):
        is_reached = entry.incident.step <= found.step
        if (entry.incident.is_open and is_reached) or change.rewritten:
            ledger.drop(entry, change.why, found.step, now)

    for entry in ledger.entries:
        incident = entry.incident
        if incident.end_step is not None:
            if change.judged_again and entry.id >= first_new:
                entry.done = incident.end_step <= run.seen.step
        elif change.relaunched and is_fatal(incident):
            entry.tell_again()  # the run is still dead, or dead again: that is news
            entry.actions.pop("stop", None)


def _drop_disabled(run: Run, context: Context, now: float) -> None:
    for entry in run.ledger.open_entries():
        settings = spec_of(entry.incident.fault.rule).of(context.rules)
        if not entry.from_rows and not settings.enabled:
            run.ledger.drop(entry, "the rule was turned off", run.seen.step, now)
            if entry.incident.key in GAUGED:
                _reset_gauges(run, "the rules were changed", now)


def _reset_gauges(run: Run, why: str, now: float) -> None:
    run.packed_gauges, run.last_save = b"", None
    for entry in filter(None, map(run.ledger.open_for, GAUGED)):
        run.ledger.drop(entry, why, run.seen.step, now)


def _follow_pace(run: Run, found: Snapshot, change: Change, context: Context, now: float) -> Gauges:
    """Time the new checkpoints, and teach the stall timer how often the run moves."""
    timer, before, judgement = run.timer, run.seen, found.judgement
    after = run.last_save.step if run.last_save else -1
    saves = [each for each in found.checkpoints if not each.kept and each.step > after]
    gauges = run.gauges()
    gauges.gpu_is_logged = judgement.judges_gpu_memory
    if judgement.clocked:
        run.ledger.report(throughput_drop.RULE.name, None, now, found.step)
    else:
        gauges.time_saves(saves, context, run.ledger, now)
    run.packed_gauges = pack(gauges)

    # The time for which a run lay dormant is no part of its pace.
    earlier = [run.last_save] if run.last_save and not run.dormant else []
    waited = now - timer.progress_at if change.moved and run.followed and not run.dormant else None
    if change.move is Move.NEW_RUN:
        timer.gaps = []
    row_gaps = judgement.row_gaps if change.has_rows else []
    timer.learn_pace(before, found, earlier + saves, waited, row_gaps)
    run.last_save = saves[-1] if saves else run.last_save
    timer.restart(before, found, now, moved=change.moved, watched=run.followed)
    return gauges


def _note_problem(run: Run, found: Snapshot, change: Change, now: float) -> None:
    is_new = not run.seen.problem or found.saving != run.seen.saving
    if not found.problem:
        run.problem_since = None
    elif is_new or (run.problem_since is None and change.moved):
        run.problem_since = now


def _report_failures(run: Run, failures: dict[str, str], now: float) -> None:
    causes = "; ".join(f"{part} raised {error}" for part, error in failures.items())
    fault = internal_error(f"Watcher could not judge all of this run: {causes}.")
    run.ledger.report(fault.rule, fault if failures else None, now, run.seen.step)
