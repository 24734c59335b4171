"""Decides which checkpoints `keep_last_good` holds.

A copy is made of hard links, so it takes no space until rotation deletes the original. A healthy
run has copies only of checkpoints that are still there, since its quota cannot be seen. A copy
outlives its original only while a fault may need it.
"""

from collections.abc import Sequence

from watcher.checkpoints import last_good
from watcher.engine.ledger import Entry
from watcher.engine.records import good_before
from watcher.engine.run import Run
from watcher.frameworks.catalog import framework_of
from watcher.model.action import Action, Keep, Outcome, Release
from watcher.model.incident import KEEP_LAST_GOOD
from watcher.model.snapshot import Checkpoint
from watcher.settings import Watch

_PRECAUTIONS = 2  # trouble can begin before the newest checkpoint and be noticed after it
_SAVE_IS_NEAR = 0.75  # of the steps from one save to the next
_ROOM_SECONDS = 30.0  # others fill the disk too


def decide(run: Run, watch: Watch, entries: Sequence[Entry], now: float) -> list[Action]:
    """Ask for the copies that the run needs now. `entries` are its incidents that count."""
    state = run.actions.copies
    troubles = [each for each in entries if last_good.worth_going_back(each.incident)]
    copies = [each for each in run.checkpoints if each.kept]
    final = run.seen.final_weights
    ended_well = run.ended and not (troubles or (final and final.arriving))
    if ended_well or not (watch.keep_last_good and framework_of(run.seen).resumes):
        # With keeping off, the copies may be those of another watcher.
        holds = state.holds or (state.asked is None and watch.keep_last_good and copies)
        state.asked, state.holds = 0, False
        return [Release(run=run.path, watch=watch.path, name=KEEP_LAST_GOOD)] if holds else []
    if run.dormant and not state.holds:
        return []

    named = [(e, good_before(run, e.incident)) for e in troubles]
    for entry, good in named:
        if good and (text := _account(run, good, state.failure)):
            entry.actions[KEEP_LAST_GOOD] = text
    needed = {each.step for each in (*(good for _, good in named), _in_doubt(run)) if each}
    wanted = needed | _precautions(run)
    # An original is named where there is one, so that files that came late are linked too. Of two,
    # the later is Lightning's `last.ckpt`, which the next save overwrites.
    sound = [each for each in run.checkpoints if each.step in wanted and each.integrity != "bad"]
    chosen = {c.step: c for c in sorted(sound, key=lambda c: (c.step, not c.kept, -c.written_at))}
    linked = {each.step for each in sound if each.kept}
    missing = tuple(each for step, each in chosen.items() if step not in linked)
    surplus = tuple(each.step for each in copies if each.step not in wanted)
    saves_again = any(each.kept for each in chosen.values()) and _saves_again(run)
    room_check = (run.checkpoints[-1].step, now // _ROOM_SECONDS) if saves_again else None
    protected = sorted(needed)

    asked = hash((missing, surplus, room_check, *protected))
    # The runner must learn of copies from before a restart too, to remove them when it stops.
    is_new = protected != state.protected or (chosen and not state.holds)
    is_due = asked != state.asked and (missing or surplus or room_check or is_new)
    state.asked, state.protected = asked, protected
    if not is_due:
        return []
    state.holds = True
    return [
        Keep(
            run=run.path,
            watch=watch.path,
            name=KEEP_LAST_GOOD,
            checkpoints=list(chosen.values()),
            protect=[each.path for step, each in chosen.items() if step in needed],
            judged_until=max([run.seen.last_write, *(c.written_at for c in run.checkpoints)]),
            saves_again=saves_again,
        )
    ]


def note(run: Run, outcome: Outcome) -> str | None:
    """Record how keeping went, and return what must be said in a message of its own.

    A healthy run needs no message, and an alert has told of a failure that was known before it.
    """
    troubles = [e for e in run.ledger.open_entries() if last_good.worth_going_back(e.incident)]
    if outcome.no_room:
        for entry in troubles:
            entry.actions[KEEP_LAST_GOOD] = outcome.text
        return outcome.text if troubles else None
    state = run.actions.copies
    earlier, state.failure = state.failure, outcome.text if outcome.failed else None
    good = run.last_good()
    if troubles and good and not good.kept and state.failure and not earlier:
        return _account(run, good, state.failure)
    return None


def _account(run: Run, good: Checkpoint, failure: str | None) -> str | None:
    if good.kept:
        return f"Kept the checkpoint of step {good.step} from rotation."
    if failure is None or run.seen.schedule.never_rotates or run.ended:
        return None
    return (
        f"keep_last_good cannot keep the checkpoint of step {good.step} from rotation: {failure}."
        " Copy it now."
    )


def _precautions(run: Run) -> set[int]:
    """Return the steps of the newest sound originals, less any that rotation is about to delete."""
    if run.dormant:
        return set()
    count = min(run.seen.schedule.save_total_limit or _PRECAUTIONS, _PRECAUTIONS)
    originals = [each for each in run.checkpoints if not each.kept and each.is_step_exact]
    newest = sorted({each.step for each in originals})[-count:]
    sound = (each for each in originals if last_good.newest_sound([each], run.incidents))
    return {each.step for each in sound if each.step in newest}


def _in_doubt(run: Run) -> Checkpoint | None:
    """Return the last good checkpoint, if a later one may yet turn out to be harmed.

    A doubt is no fault, so it holds nothing once the next save is near.
    """
    seen, newest = run.seen, run.checkpoints[-1:]
    is_unread = seen.problem is not None and not seen.saving
    is_flawed = any(each.flaw for each in newest)
    if not (newest and (seen.judgement.doubted_after is not None or is_unread or is_flawed)):
        return None
    every = seen.schedule.save_steps if seen.schedule.save_strategy in (None, "steps") else None
    is_near = seen.saving or (every and seen.step - newest[0].step >= _SAVE_IS_NEAR * every)
    return None if is_near and not run.stalled else run.last_good()


def _saves_again(run: Run) -> bool:
    """Return whether the job has more to write that is worth more than a copy."""
    if run.dormant or run.stalled:
        return False
    if not run.ended:
        return True
    newest_is_sound = last_good.newest_sound(run.checkpoints[-1:], run.incidents) is not None
    return newest_is_sound and run.seen.final_weights is None
