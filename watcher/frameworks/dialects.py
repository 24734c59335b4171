"""What each trainer calls the figures that rules know.

In each table the first match wins. The tables down to `PROGRESS` hold names as `plain` gives
them, so `train_loss` also stands for `train/loss` and `Train Loss`.
"""

import math
import re
from collections.abc import Callable
from functools import lru_cache

from watcher.frameworks.catalog import keys_for

# Where a log has both, `step` may count within an epoch.
STEPS = (
    *("global_step", "step", "current_steps", "steps", "iteration", "iter", "iter_num"),
    *("training_global_step", "trainer_global_step", "train_global_step", "train_step"),
    *("update", "num_updates"),
)
LAST_STEPS = ("max_steps", "total_steps")
# A history keeps to the earliest of these that it has shown.
LOSSES = (
    "loss",
    *keys_for("loss"),
    *("train_loss", "training_loss", "loss_train"),
    *("train_total_loss", "train_loss_total", "total_loss", "train_batch_loss", "batch_loss"),
    *("train_loss_epoch", "loss_epoch", "train_epoch_loss", "epoch_loss"),  # Lightning, Keras
    *("ppo_loss_total", "loss_policy_avg"),  # trl PPO, before 0.12 and since
)
TRAINER_LOSSES = ("loss", "loss/policy_avg")
LIKE_A_LOSS = re.compile(
    r"(?!train_loss$|.*(?<![^_])(eval|val|valid|validation|test|best|min|final|scale|weight)(_|$))"
    r"\w*loss(_\w+)?"
)
GRAD_NORMS = ("grad_norm", "train_grad_norm", "gradient_norm", *keys_for("grad_norm"))
LEARNING_RATES = (
    *("learning_rate", "lr", "train_learning_rate", "train_lr", "ppo_learning_rate"),
    *keys_for("learning_rate"),
)
EPOCHS = ("epoch", "train_epoch", "training_epoch")
DURATIONS = ("elapsed_time",)  # logged as text, such as `1:02:03`
WALL_CLOCKS = ("timestamp", "wall_time", "time")  # seconds since 1970, or ISO 8601
PROGRESS = frozenset(STEPS + LAST_STEPS + EPOCHS + DURATIONS + WALL_CLOCKS)  # these measure nothing

NAMED_LEARNING_RATES = re.compile(r"^lr[-/]|^epoch_learning_rate$")  # Lightning, torchtitan, Keras
TRAINER_STEPS = ("step", "global_step", "current_steps")
STEP_OF_TOTAL = "global_step/max_steps"  # ms-swift's "17/124"
# What LLaMA-Factory writes on every line, with or without a metric.
SIDECAR_PROGRESS = frozenset(
    {*TRAINER_STEPS, *LAST_STEPS, "epoch", "percentage", "elapsed_time"}
    | {"throughput", "total_tokens", "vram_allocated", "vram_reserved"}
)
SIDECAR_CLOSING = frozenset({"log_history", "last_model_checkpoint"})  # ms-swift's last line
SIDECAR_MARKS = SIDECAR_CLOSING | {"current_steps", STEP_OF_TOTAL}  # no other log has these
# Beside one of these, `train_loss` is the average that Trainer logs when it is done.
SUMMARY_KEYS = ("train_runtime", "train_samples_per_second", "total_flos")
TRAINER_EVALS = re.compile(r"^eval_")
EVALS = re.compile(
    r"^(eval|evaluation|val|valid|validation)[_/ .-]"  # and verl's `val-core/`
    r"|[_/ ](eval|val|valid|validation)( ppl)?$"  # Megatron's `lm loss validation`
    r"|^(?!train)(.*[^a-z])?(?-i:mAP|AP)(?![a-z])"  # a detector is scored only in evaluation
    r"|^metrics/(map|precision|recall|accuracy_top)",  # YOLO
    re.IGNORECASE,
)
EVAL_TIMES = re.compile(r"^eval[_/].*runtime$|^timing_s/testing$")
TIMING_SUFFIXES = ("_runtime", "(iter/s)")  # of figures that depend on the wall clock
NOT_QUALITY = re.compile(
    r"(runtime|_time|_per_second|_per_sec_per_gpu|num_tokens|tokens_seen|\(tps\))$"
    r"|^val/(ratio|clipfrac|num_eos)"  # trl PPO's `val` is its value function
    r"|^eval_(samples|steps)$|_mem_(cpu|gpu)_|memory[/_].*\((gi?b|%)\)$|memory\(gib\)$",
    re.IGNORECASE,
)
# Their step counts something else, and each has a twin whose step does not.
IGNORED = re.compile(
    r" vs samples$"  # Megatron
    r"|_vs_iterations$"  # Keras
    r"|^(val|valid|validation|test)[_/].*_step$|^hp_metric$"  # Lightning
)
ENVELOPES = ("data", "metrics", "logs")  # hold a line's figures, as in verl's file logger
# Seconds since the launch, from the logged figure and the step.
CLOCKS: dict[str, Callable[[float, int], float]] = {
    "train_runtime": lambda seconds, step: seconds,  # transformers
    "elapsed_time": lambda seconds, step: seconds,  # LLaMA-Factory, ms-swift
    "train_speed(iter/s)": lambda average, step: step / average if average else math.nan,
    "train_speed(s/it)": lambda average, step: step * average,
}
TOKENS = (
    "num_input_tokens_seen",  # transformers
    "total_tokens",  # LLaMA-Factory
    "tokens/total",  # axolotl
    "num_tokens",  # trl
)
# Speeds over one row's window. Averages since the launch hide a slowdown and do not belong here.
RATES: dict[str, Callable[[float], float]] = {
    "tokens/train_per_sec_per_gpu": lambda rate: rate,  # axolotl
    "tokens_per_second_per_gpu": lambda rate: rate,
    "step_time": lambda seconds: 1 / seconds,  # trl
    "throughput(tps)": lambda rate: rate,  # torchtitan
    "perf/throughput": lambda rate: rate,  # verl
    "iteration-time": lambda seconds: 1 / seconds,  # Megatron
}
# What makes one step more work than another. A row's are multiplied.
BATCH_SIZES = ("global_batch_size", "batch_size", "train_batch_size", "batch_samples")  # as `plain`
LENGTHS = ("seq_len", "seq_length", "seqlen", "sequence_length")  # likewise
# In GiB, whatever the name says. The largest in a row is the closest to the ceiling.
MEMORY_USED = (
    "memory_gib",  # for `keys`
    "memory(GiB)",  # ms-swift
    "vram_allocated",  # LLaMA-Factory
    "vram_reserved",
    "memory/max_mem_active(gib)",  # axolotl 0.12
    "memory/max_mem_allocated(gib)",
    "memory/device_mem_reserved(gib)",
    "memory/max_active (GiB)",  # axolotl from 0.13
    "memory/max_allocated (GiB)",
    "memory/device_reserved (GiB)",
    "memory_allocated (GB)",  # optimum-habana
    "max_memory_allocated (GB)",
    "memory/max_reserved(GiB)",  # torchtitan
    "perf/max_memory_reserved_gb",  # verl
)
# In GiB, from the logged figure and the memory in use.
MEMORY_CAPACITY: dict[str, Callable[[float, float], float]] = {
    "total_memory_available (GB)": lambda capacity, used: capacity,  # optimum-habana
    "memory/max_reserved(%)": lambda percent, used: round(100 * used / percent, 2),  # torchtitan
}
# Of an RL or preference run, by the fields of `RlKeys`.
RL_FIGURES = {
    "reward": (
        "reward",  # trl GRPO and RLOO, ms-swift, LLaMA-Factory PPO
        "objective/scores",  # trl PPO
        "env/reward_mean",  # trl PPO before 0.12
        "ppo/mean_scores",
        "critic/score/mean",  # verl
        "critic/rewards/mean",
    ),
    "margin": ("rewards/margins",),
    "spread": ("reward_std", "env/reward_std", "ppo/std_scores", "critic/advantages/max"),
    "tied": ("frac_reward_zero_std",),
    "kl": ("kl", "objective/kl", "actor/kl_loss", "actor/reward_kl_penalty", "critic/kl"),
    "entropy": ("entropy", "policy/entropy_avg", "ppo/policy/entropy", "actor/entropy"),
    "length": ("completion_length", "completions/mean_length", "response_length/mean"),
    "cut_off": ("completions/clipped_ratio", "response_clip_ratio", "response_length/clip_ratio"),
}
SUMMED_KLS = ("objective/kl",)
REWARD_PARTS = re.compile(r"rewards/(?!(chosen|rejected|margins|accuracies)$)[^/]+(/mean)?")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Return a logged name in lower case, with one underscore for each run of punctuation."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")
