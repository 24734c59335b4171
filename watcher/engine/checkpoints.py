"""Turns what the verifying of a run's checkpoints found into incidents."""

import os

from watcher.engine.ledger import Entry, Ledger
from watcher.model.snapshot import Checkpoint, Snapshot
from watcher.model.verification import Flaw, Verification
from watcher.rules import bad_checkpoint
from watcher.rules.catalog import is_fatal


def report_flaws(ledger: Ledger, before: Snapshot, found: Snapshot, now: float) -> None:
    """Open an incident at each new bad checkpoint, and end it at the next sound one."""
    known = {(c.step, c.written_at) for c in before.checkpoints if _is_bad(c.verification)}
    if not before.judgement.has_rows:  # the last snapshot may have been lost with the cache
        told = [
            e.incident for e in ledger.entries if e.incident.fault.rule == bad_checkpoint.RULE.name
        ]
        known |= {
            (c.step, c.written_at)
            for c in found.checkpoints
            if any(each.step <= c.step <= (each.end_step or -1) for each in told)
        }
    has_spare = False
    for checkpoint in found.checkpoints:
        verification, step = checkpoint.verification, checkpoint.step
        if verification and _is_bad(verification):
            if (step, checkpoint.written_at) not in known:
                name = os.path.basename(checkpoint.path)
                _report(ledger, verification, name, step, step - 1, now, has_spare=has_spare)
            known.add((step, checkpoint.written_at))
        elif verification and not verification.flaw:
            for entry in _open(ledger):
                # Only sampled values show that NaN is gone.
                is_of_files = entry.incident.key == bad_checkpoint.RULE.name
                is_sound = checkpoint.integrity == "verified" or is_of_files
                if is_sound and step > (entry.incident.fault.good_step or 0):
                    ledger.report(entry.incident.key, None, now, step)
        has_spare = has_spare or checkpoint.integrity != "bad"

    final = found.final_weights
    if final and _is_bad(final) and not _is_bad(before.final_weights):
        _report(ledger, final, "The final model", found.step, found.step, now, has_spare=False)
    if not (final and final.flaw) and not any(map(_has_flaw, found.checkpoints)):
        for entry in _open(ledger):
            ledger.drop(entry, "the bad files are no longer there", found.step, now)


def blind(found: Snapshot) -> dict[str, str]:
    """Say why `bad_checkpoint` cannot judge the run, if watcher may not read its newest weights."""
    newest = [*(each.verification for each in found.checkpoints[-1:]), found.final_weights]
    for verification in newest:
        if verification and verification.forbidden:
            cure = "run watcher as the user who trains, or under the shipped system unit"
            return {bad_checkpoint.RULE.name: f"{verification.reason}; {cure}"}
    return {}


def _report(
    ledger: Ledger,
    verification: Verification,
    name: str,
    step: int,
    good_step: int,
    now: float,
    *,
    has_spare: bool,
) -> None:
    logged = (each.incident for each in ledger.open_entries() if each.from_rows)
    if verification.flaw is Flaw.NON_FINITE and any(
        is_fatal(each) and (each.fault.good_step or 0) < step for each in logged
    ):
        return  # the log has already said so
    fault = bad_checkpoint.fault_of(verification, name, good_step, has_spare=has_spare)
    ledger.report(bad_checkpoint.key_of(verification), fault, now, step)


def _open(ledger: Ledger) -> list[Entry]:
    entries = (each for each in ledger.open_entries() if not each.from_rows)
    return [each for each in entries if each.incident.fault.rule == bad_checkpoint.RULE.name]


def _has_flaw(checkpoint: Checkpoint) -> bool:
    return checkpoint.integrity == "bad"


def _is_bad(verification: Verification | None) -> bool:
    return verification is not None and verification.flaw is not None and not verification.arriving
