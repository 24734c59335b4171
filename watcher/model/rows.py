"""One logged row, in the single vocabulary that rules see."""

from msgspec import Struct

GIB = 1024**3


class Memory(Struct, frozen=True, gc=False):
    """A reading of one pool of memory, in bytes."""

    pool: str  # as users read it: "GPU memory", "GPU 3 memory", "host RAM", "cgroup memory"
    used: float
    capacity: float | None = None
    accelerator: bool = True  # `memory_ceiling.limit` applies to these only
    with_cache: bool = False  # `used` counts what torch holds for reuse, as the driver sees it
    outside: float | None = None  # of the card, what torch's allocator neither holds nor can get
    alloc_retries: int | None = None  # how often the allocator has had to empty its cache so far


class RlKeys(Struct, frozen=True, gc=False):
    """Where in `values` a row of an RL or preference run keeps each figure.

    Rows with the same keys share one of these, so that it costs nothing a row.
    """

    reward: str | None = None  # the mean over the sampled completions
    margin: str | None = None  # DPO and its kin: the chosen answer's reward less the other's
    spread: str | None = None  # of the rewards for one prompt
    tied: str | None = None  # the share of prompts whose completions all got one reward
    kl: str | None = None  # from the reference model
    entropy: str | None = None
    cut_off: str | None = None  # the share of completions that ran into the length limit
    length: str | None = None  # of a completion, in the mean
    parts: tuple[str, ...] = ()  # the mean of each reward function
    kl_is_sum: bool = False  # over a completion's tokens, and not their mean


class Row(Struct, gc=False):
    """`None` means not logged, which is not the same as NaN."""

    step: int
    values: dict[str, float]  # every number, under the name it was logged with
    loss: float | None = None  # training loss; never the summary's `train_loss`
    grad_norm: float | None = None
    epoch: float | None = None
    learning_rate: float | None = None
    evals: dict[str, float] | None = None  # `eval_*` losses and quality; no timing or memory
    eval_seconds: float | None = None  # how long the evaluation in this row took
    seconds: float | None = None  # since this launch; only differences mean anything
    tokens: float | None = None  # cumulative; only differences mean anything
    work: float | None = None  # of one step, in any unit: its batch size times its length
    rate: float | None = None  # speed over this row's window alone, in any unit; higher is faster
    memory: tuple[Memory, ...] = ()
    rl: RlKeys | None = None
    nan_weight: str | None = None  # one that held NaN when training ended
