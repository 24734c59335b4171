"""Chooses the checkpoint to go back to."""

from collections.abc import Sequence

from msgspec.structs import replace

from watcher.model.incident import Incident
from watcher.model.snapshot import Checkpoint
from watcher.rules import non_finite
from watcher.rules.base import Harm
from watcher.rules.catalog import harm


def worth_going_back(incident: Incident) -> bool:
    return harm(incident.fault) is not Harm.NONE


def never_learned(incidents: Sequence[Incident]) -> bool:
    return any(each.is_open and each.fault.never_learned for each in incidents)


def newest_sound(
    checkpoints: Sequence[Checkpoint], incidents: Sequence[Incident], until: int | None = None
) -> Checkpoint | None:
    """Return the newest checkpoint that was not saved while the weights were in trouble.

    One that lacks files for a resume is chosen only if all do.
    """
    damaging = [each for each in incidents if harm(each.fault) is Harm.RUINED]
    checkpoints = [_dated_by_nan(each, damaging) for each in checkpoints]
    sound = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.integrity != "bad"
        and (until is None or checkpoint.row_step <= until)
        and not any(_taints(incident, checkpoint.row_step) for incident in damaging)
    ]
    # Of two copies the kept one is safe from rotation.
    return max(
        sound, key=lambda c: (not _is_stripped(c), c.step, c.kept, c.written_at), default=None
    )


def without_spare_copies(checkpoints: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
    """Leave out the kept copies whose originals are still there, and not bad."""
    originals = {(c.step, c.written_at) for c in checkpoints if not c.kept and c.integrity != "bad"}
    return [c for c in checkpoints if not (c.kept and (c.step, c.written_at) in originals)]


def beyond_doubt(
    checkpoints: Sequence[Checkpoint], incidents: Sequence[Incident], doubted_after: int | None
) -> Sequence[Checkpoint]:
    """Leave out the checkpoints that the next rows may condemn, unless no other is sound."""
    if doubted_after is None:
        return checkpoints
    earlier = [each for each in checkpoints if each.row_step <= doubted_after]
    return earlier if newest_sound(earlier, incidents) else checkpoints


def before(
    incident: Incident, checkpoints: Sequence[Checkpoint], incidents: Sequence[Incident]
) -> Checkpoint | None:
    """Return the newest sound checkpoint from before this trouble began."""
    if incident.fault.never_learned:
        return None
    good_step = incident.fault.good_step
    onset_step = incident.fault.onset_step or incident.step
    return newest_sound(checkpoints, incidents, onset_step if good_step is None else good_step)


def to_resume(
    checkpoints: Sequence[Checkpoint], incidents: Sequence[Incident]
) -> Checkpoint | None:
    """Return the best checkpoint during an eval regression, and otherwise the newest sound one.

    A run that has never learned has none.
    """
    if never_learned(incidents):
        return None
    for incident in incidents:
        if incident.is_open and harm(incident.fault) is Harm.WORSE:
            return before(incident, checkpoints, incidents) or newest_sound(checkpoints, incidents)
    return newest_sound(checkpoints, incidents)


def _dated_by_nan(checkpoint: Checkpoint, incidents: Sequence[Incident]) -> Checkpoint:
    """Lower a step that is only a bound: finite weights were saved before the run turned NaN."""
    if checkpoint.is_step_exact or checkpoint.integrity != "verified":
        return checkpoint
    steps = [
        each.fault.good_step or 0
        for each in incidents
        if each.is_open and each.key == non_finite.NAME and each.fault.value != 0
    ]
    return replace(checkpoint, step=min([checkpoint.step, *steps]))


def _is_stripped(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.verification and checkpoint.verification.stripped)


def _taints(incident: Incident, step: int) -> bool:
    good_step = incident.fault.good_step
    began = good_step is not None and step > good_step
    over_at = incident.sound_from or incident.end_step
    return began and (over_at is None or step < over_at)
