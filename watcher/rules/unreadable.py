"""`unreadable`: watcher cannot see a run or a root, so its silence would mean nothing."""

from typing import Annotated

from watcher.model.incident import Fault, Severity
from watcher.rules.base import RuleSpec
from watcher.rules.settings import RuleSettings, Seconds, about

WRITING_A_FILE = 30.0
SAVING_A_CHECKPOINT = 10 * 60.0  # since any of its files last grew


class UnreadableSettings(RuleSettings, frozen=True, kw_only=True):
    after: Annotated[
        Seconds | None, about("How long a file may stay bad; by default, enough for a slow write")
    ] = None


def patience(settings: UnreadableSettings, *, saving: bool) -> float:
    return settings.after or (SAVING_A_CHECKPOINT if saving else WRITING_A_FILE)


def bad_file(problem: str, *, saving: bool) -> Fault:
    advice = (
        "The save did not complete: check the job and the free space. Do not resume from it."
        if saving
        else "Watcher goes on from what it knew. Check the file, its permissions and the disk."
    )
    return Fault(
        rule="unreadable", severity=Severity.WARNING, message=_sentence(problem), advice=advice
    )


def lost_root(path: str, reason: str, running: int) -> Fault:
    message = _sentence(f"Cannot watch {path}: {reason}")
    if running:
        message += f" Unfinished runs out of sight: {running}."
    return Fault(
        rule="unreadable",
        severity=Severity.CRITICAL if running else Severity.WARNING,
        message=message,
        advice="Check the mount and its permissions. Watching resumes by itself when it is back.",
    )


def _sentence(text: str) -> str:
    return text.rstrip(".") + "."


RULE = RuleSpec(
    name="unreadable",
    about="State that cannot be read",
    defaults=UnreadableSettings(),
    always_news=True,
)
