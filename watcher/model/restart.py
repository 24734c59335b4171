"""The types of `watcher run --restarts`: what went wrong, what to do, and what came of it."""

from enum import Enum
from typing import Literal

from msgspec import Struct

from watcher.model.incident import Fault
from watcher.model.job import JobState
from watcher.model.snapshot import Checkpoint

# The signs of life are a step, output, data read and a stack that moves. `fading`: there has been
# none for most of the time that makes a stall. `none`: for all of it. `busy`: none but CPU use.
Life = Literal["alive", "busy", "fading", "none"]


class Trouble(Enum):
    DIED = "died"
    HUNG = "hung"
    NON_FINITE = "non-finite"
    DIVERGED = "diverged"


class Rise(Struct, frozen=True, kw_only=True):
    """The shape of a rise in the loss, by which a later one is known to be the same."""

    height: float  # of its first rows over the normal loss, as the logarithm of their ratio
    is_recovering: bool


class Setback(Struct, frozen=True, kw_only=True):
    """What went wrong with one launch of the command."""

    trouble: Trouble
    fault: Fault
    step: int | None = None  # the last that was seen; `None` if no training had begun
    onset: int | None = None  # the step at which the fault showed
    leeway: int = 0  # steps by which the onset of the same fault may differ, as logs are coarse
    rise: Rise | None = None
    after_rise: bool = False  # the loss was already up when it turned NaN
    in_step: bool = False  # a training step raised it, so `onset` names one batch
    lr_scale: float = 1.0  # of the script's own rate, at the time

    @property
    def is_nan(self) -> bool:
        """Whether the weights are dead. A loss that is only stuck at zero may be right."""
        is_zero = self.fault.value == 0 and not self.fault.lower_rate  # Trainer logs NaN as 0
        return self.trouble is Trouble.NON_FINITE and not is_zero

    @property
    def harms_weights(self) -> bool:
        return self.trouble in (Trouble.NON_FINITE, Trouble.DIVERGED)


class RestartPlan(Struct, frozen=True, kw_only=True):
    """How the command is to be launched again."""

    checkpoint: Checkpoint | None = None  # `None` is from the start, or as `--resume-with` has it
    lr_scale: float = 1.0  # of the script's own rate
    drops_updates: bool = False  # those that are not finite
    skip_steps: tuple[int, ...] = ()  # whose batches run out of memory
    by_words: bool = False  # the command resumes through `--resume-with`, and not through watcher
    restores_rate: bool = False  # it only undoes a cut, so `--restarts` does not count it

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


class Reason(Enum):
    """Why the command is not launched again."""

    # These three can give way to a plan as the job goes on.
    UNDECIDED = "undecided"  # evidence is about to arrive, and the alert goes out with the decision
    SHOWS_LIFE = "shows life"
    RECOVERING = "recovering"

    NOT_ASKED = "not asked"
    ON_PURPOSE = "on purpose"
    SEVERAL_NODES = "several nodes"
    TRAINING_OVER = "training over"
    TRIAL = "trial"
    MOVED_ON = "moved on"
    EARLIER_TRAINING = "earlier training"
    CANNOT_RESUME = "cannot resume"
    NO_CHECKPOINT_TO_NAME = "no checkpoint to name"
    WOULD_RESUME_HARM = "would resume harm"
    WOULD_OVERWRITE = "would overwrite"
    WOULD_LOSE_BEST = "would lose best"
    WOULD_DIVERGE_AGAIN = "would diverge again"
    SAME_RISE = "same rise"
    SAME_STEP = "same step"
    SAME_ERROR = "same error"
    NOT_THE_DATA = "not the data"
    NO_PROGRESS = "no progress"
    USED_UP = "used up"
    PLAN_REFUSED = "plan refused"
    FAILED = "failed"


class RestartState(Enum):
    DECIDED = "decided"
    FAILED = "failed"  # the command was not launched again
    LAUNCHED = "launched"
    TRAINING = "training"  # the relaunch has taken up the run
    NEVER_BEGAN = "never began"  # the relaunch exited, or hung, before it trained
    MOVED_ON = "moved on"  # the relaunch trains something else, such as the next trial


class Restart(Struct, frozen=True, kw_only=True):
    """The action that restarts a run, and afterwards the record of what the relaunch did."""

    run: str
    at: float
    number: int  # counted against `--restarts`
    allowed: int
    setback: Setback
    plan: RestartPlan
    replaced: str | None = None  # the `Process.launch` that had the setback
    picks_its_own: bool = False  # the script chooses its checkpoint, so the plan's is a guess
    state: RestartState = RestartState.DECIDED
    error: str = ""  # why it failed
    set_aside: tuple[str, ...] = ()  # the names of later checkpoints, and of final weights
    set_aside_in: str = ""
    continued_in: str | None = None  # the relaunch's folder, if the script chose another
    began_at: int | None = None  # the step from which the relaunch trained
    fresh_optimizer: bool = False  # its checkpoint held only the model
    stepped_at: float | None = None  # when it had taken its first step
    lr_scale: float | None = None  # as the job measured it
    dropped: tuple[int, ...] = ()  # its steps that changed no weights
    examples: str | None = None  # the folder that holds their batches

    @property
    def steps_lost(self) -> int | None:
        if self.setback.step is None or self.began_at is None:
            return None
        return max(0, self.setback.step - self.began_at)


class EndJob(Struct, frozen=True):
    """The action that ends a job which can come to nothing, and is not restarted."""

    setback: Setback


JobAction = Restart | EndJob


class RestartPolicy(Struct, frozen=True, kw_only=True):
    """What the user has allowed."""

    restarts: int = 0
    lr_scale: float | None = None
    resume_with: bool = False  # `--resume-with` was given
    names_checkpoint: bool = False  # its words need the path of a checkpoint


class Launch(Struct, frozen=True, kw_only=True):
    """What `watcher run` knows of its command's present launch, besides the run's files."""

    policy: RestartPolicy = RestartPolicy()
    restarts_used: int = 0  # by all the script's trainings
    earlier: tuple[Restart, ...] = ()  # of the present one
    running: bool = False
    outcome: JobState | None = None  # once it has exited, or has hung before it trained
    on_purpose: bool = False  # a person, the scheduler or the script itself is ending it
    life: Life = "alive"
    several_nodes: bool = False
    began_at: int | None = None  # the step from which its present training began, if one has
    pid: int | None = None  # of that training
    old_step: int = 0  # the last that a script with no framework had logged at its relaunch
    resumable: bool = False  # watcher can make that training, or the one it awaits, resume
    only_loading: bool = False  # the script is one that watcher can resume, and has not trained
    other_work: bool = False  # it has trained or saved weights in a way that no plan covers
    keeps_its_best: bool = False  # it overwrites a file of its own, perhaps only when it improves
    compares_rates: bool = False  # its rate is one of several that the script lists
    unsaved_stage: bool = False  # an earlier training of the script would have to be run again
    is_trial: bool = False  # of a search, whose library decides what a relaunch would train
    in_sweep: bool = False  # it is such a trial, or repeats the last training with other settings
    moved_on: bool = False  # the script passed over the plan of the last restart
    plan_refused: bool = False  # the job ended itself, since it could not take its plan
    # One that no run's folder shows: a plan's in another folder, or a save of a job with no run.
    checkpoint_elsewhere: Checkpoint | None = None
    lr_scale: float = 1.0  # in force
    can_drop: bool = False  # watcher can keep a step from changing the weights
    over_budget_from: int | None = None  # the step since which there were too many to drop
    failed_step: int | None = None  # that raised an exception
    error: str | None = None  # the class of the exception that ended it
