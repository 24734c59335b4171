"""An action that has been decided on, the queue that it waits in, and how it fails."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from watcher.model.snapshot import Checkpoint, Process
from watcher.model.status import IncidentRecord


class _Action(Struct, frozen=True, kw_only=True):
    run: str
    watch: str  # the watched path whose settings asked for it
    entry: int | None = None  # of the incident in the run's ledger
    name: str  # under which the incident records how it went


class RunCommand(_Action, frozen=True, kw_only=True, tag="command"):
    command: str  # a fingerprint, because the arguments may be secret
    incident: IncidentRecord
    incident_id: str
    attempt: int


class Stop(_Action, frozen=True, kw_only=True, tag="stop"):
    process: Process
    reason: str


class Keep(_Action, frozen=True, kw_only=True, tag="keep"):
    """Make the run's kept copies those of these checkpoints, and remove the others."""

    checkpoints: list[Checkpoint] = []
    protect: list[str] = []  # the paths of those that a fault may need; the rest are a precaution
    judged_until: float = 0.0  # the file time of the newest save that the decision knew of
    saves_again: bool = False  # so a copy must leave room for that


class Release(_Action, frozen=True, kw_only=True, tag="release"):
    """Remove all of the run's kept copies."""


Action = RunCommand | Stop | Keep | Release


class Outcome(Struct, frozen=True):
    id: int
    action: Action
    text: str  # empty: there was nothing left to do
    failed: bool = False
    no_room: bool = False  # a kept copy was given up, so that the disk would not fill


class ActionError(Exception):
    """An action has failed. The text is the reason, in words that fit into an alert."""


class CheckpointGoneError(ActionError):
    """Rotation or a resume got there first. Nothing is wrong with the set-up."""


class NoRoomError(ActionError):
    """A kept copy was given up, so that the next save fits on the disk."""


class ActionQueue(Protocol):
    """Durable, and safe to call from any thread. An action leaves it when its outcome is stored."""

    def actions(self, after: int) -> Sequence[tuple[int, Action, bool]]:
        """Return the actions with a higher id, oldest first, each with whether it was started."""

    def mark_started(self, action_id: int) -> bool:
        """Note that the action has begun, and return whether that note reached the disk."""
