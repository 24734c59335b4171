"""What a rule is."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Generic, TypeVar

from msgspec import Struct

from watcher.model.curve import CurveKind, Point
from watcher.model.incident import Verdict
from watcher.model.rows import Row
from watcher.rules.settings import CustomRule, RuleSet, RuleSettings

S = TypeVar("S", bound=RuleSettings, covariant=True)

MAX_FOLLOWED = 64  # metrics, terms of a loss or pools of memory, by one rule in one run

_LOG_IT = "log it, and name it under `keys` if `watcher rows` shows that you already do"
_LOG_THE_LOSS = (
    "set logging_strategy='steps' and a logging_steps well below the run's length in"
    " TrainingArguments"
)


class Context(Struct, kw_only=True):
    """What a rule may know besides the rows."""

    rules: RuleSet = RuleSet()
    custom_rules: tuple[CustomRule, ...] = ()
    max_steps: int | None = None
    plotted: dict[str, tuple[CurveKind, list[Point]]] = {}
    takes_training_arguments: bool = True  # as the run's framework does
    no_loss: str | None = None  # what to set, if the log has keys but none known as a loss

    def blindness(self, lack: str, cure_in_trainer: str, setting: str = "") -> str:
        """Say what a rule lacks, with a cure that fits the run. A `setting` fits any run."""
        if not self.takes_training_arguments:
            return f"{lack}; {setting or _LOG_IT}"
        return (
            f"{lack}; {setting}, or {cure_in_trainer}" if setting else f"{lack}; {cure_in_trainer}"
        )

    def without_loss(self) -> str:
        """Say why a rule that needs the training loss is blind."""
        return self.no_loss or self.blindness("no training loss has been logged", _LOG_THE_LOSS)

    def curve(self, kind: CurveKind, name: str) -> list[Point]:
        """The list that takes this batch's points of a series. Loss and evals plot themselves."""
        return self.plotted.setdefault(name, (kind, []))[1]


class Rule(Struct):
    """The fields are all that a rule remembers of one run: bounded, and stored as MessagePack.

    Rows come in batches for speed only. However a history is cut into batches, and whether or not
    the rule was stored in between, the verdicts must be the same.
    """

    def judge(self, rows: Sequence[Row], context: Context) -> Iterable[Verdict]:
        """Verdicts in row order, and only where something changes. Heeds `enabled` itself."""
        raise NotImplementedError

    def blind(self, context: Context) -> dict[str, str]:
        """For each enabled rule name that cannot judge this run: why, and the setting to change."""
        return {}

    def doubted_after(self) -> int | None:
        """The last good step, while the newest rows may be the start of harm to the weights."""
        return None

    def sound_from(self) -> int | None:
        """The step from which the weights are fine again, though its incident is still open."""
        return None


class Harm(Enum):
    """What a rule's fault does to the weights saved after its `good_step`."""

    NONE = "none"
    WORSE = "worse"  # usable, but the checkpoint from before is the one to go back to
    RUINED = "ruined"  # never resume from them


class RuleSpec(Struct, Generic[S], frozen=True, kw_only=True):
    """All that the rest of watcher knows about a rule."""

    name: str
    about: str
    defaults: S
    judge: type[Rule] | None = None  # for a rule that judges rows; two names may share one
    harm: Harm = Harm.NONE
    # An incident that an open one explains needs no message. Either side may declare it.
    explains: tuple[str, ...] = ()
    explained_by: tuple[str, ...] = ()
    fatal: bool = False  # no row means anything now, so what it explains opens no incident
    curve: str = "loss"  # shown where the fault's own metric has no curve
    keys: tuple[str, ...] = ()  # of its incidents, besides its name
    minor_keys: tuple[str, ...] = ()  # of incidents that explain nothing and start no action
    always_news: bool = False  # it happens now, however old the run

    def of(self, rules: RuleSet) -> S:
        return getattr(rules, self.name, self.defaults)
