"""What differs for a run that is known through an event file, a CSV or a script's own log."""

from watcher.model.observation import Observation
from watcher.rules.loss_kind import NO_LOSS

_ONLY_FOR_TRAINER = ("TrainingArguments", "WatcherCallback")
_LOG_IT = "log it, and name it under `keys` if `watcher rows` shows that you already do"


def reworded(blind: dict[str, str], found: Observation) -> dict[str, str]:
    """A rule's cure for its blindness is a setting of Trainer, which this run may not use."""

    def reason(why: str) -> str:
        if why == NO_LOSS and found.no_loss:
            return found.no_loss
        lack, _, cure = why.partition("; ")
        if not (found.other_trainer and any(name in cure for name in _ONLY_FOR_TRAINER)):
            return why
        setting = cure.partition(", ")[0] if cure.startswith("set rules.") else _LOG_IT
        return f"{lack}; {setting}"

    return {rule: reason(why) for rule, why in blind.items()}


def is_newly_read(before: Observation | None, found: Observation, reading_since: float) -> bool:
    """Whether an upgrade, or a new `logs` setting, has brought to light what was there before."""
    if not found.general_log or (found.progress_at or 0.0) >= reading_since:
        return False
    if before:
        return not before.general_log
    return found.other_trainer or not found.checkpoints
