"""Why rules are blind to a run of another trainer."""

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
