"""Tells from a printed name what its number is: a loss, a score, a step, a rate."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Literal

from watcher.frameworks import dialects

CountKind = Literal["epoch", "step", "batch", "bar"]

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GLUED_LOSS = re.compile(r"(?<=[a-z])(?=loss)|(?<=loss)(?!es)(?=[a-z])")


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


EVAL_WORDS = _set_of(
    "val valid validation validating validate eval evaluation evaluating evaluate test testing"
    " dev tel"
)
TRAIN_WORDS = frozenset({"train", "training", "trn", "tr"})
_LOSS_WORDS = frozenset({"loss", "losses"})
# These leave a loss the whole loss, where any other word makes it one term of it.
_MEANS = _set_of("avg avr ave average averaged mean running smooth smoothed ema epoch")
_WHOLE = _set_of(
    "total tot all overall batch step iter it lm cur curr current value is of the with and set"
    " reduced global info main"
)
# With one of these, the number is a setting or a record and not the loss of the moment.
_NOT_LOSS = _set_of(
    "scale scaler scaling weight weights coef coeff coefficient lambda alpha factor threshold"
    " tol window type fn func function best min minimum max maximum lowest prev previous old"
    " from to decreased improved improvement increased delta diff change ratio rate pct std var"
    " time count num target lr norm grad packet packets stop profit less path insertion"
)
# What a loss is called where no name holds the word.
_OTHER_LOSSES = _set_of(
    "trl tel total cost nll ce xent bce mse l smoothl objective elbo g ga ggan errg"
)
_SCORES = _set_of(
    "acc accuracy top f auc auroc map ap iou miou dice bleu rouge wer cer ppl perplexity psnr"
    " ssim mae mse rmse error err precision prec recall score"
)
_OF_SCORES = _MEANS | _WHOLE | _set_of("on at m macro micro token rate coco bbox box segm")
_STEPS = _set_of("step steps iter iters iteration iterations itr it update updates s")
_BATCHES = frozenset({"batch", "batches", "minibatch", "idx"})
_EPOCHS = frozenset({"epoch", "epochs", "ep", "e", "epo"})
_NOT_COUNTS = _set_of(
    "max best per warmup skipped nan size accumulation save log logging every at time sec"
)
_GRAD_NORMS = frozenset({"norm", "gnorm", "gn", "grad", "gradnorm"})


class LossName(IntEnum):
    """How surely a name is that of the training loss. The lowest wins."""

    NAMED_BY_USER = 0
    WHOLE = 1
    MEAN = 2
    TERM = 3
    GUESSED = 4


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Split a name at spaces, marks and capitals, so that `trainLoss` and `train/loss` agree."""
    return tuple(part for word in _WORDS.findall(name) for part in _GLUED_LOSS.split(word.lower()))


def as_loss(name: str, words: Sequence[str]) -> LossName | None:
    """Return how surely the name is that of a loss, or `None` if it is not."""
    rest = set(words) - TRAIN_WORDS - (EVAL_WORDS - _OTHER_LOSSES)
    if _LOSS_WORDS.isdisjoint(words):
        is_usual = "".join(w for w in words if w in rest) in _OTHER_LOSSES
        return LossName.GUESSED if is_usual or name.startswith("l_") else None
    if not _NOT_LOSS.isdisjoint(words):
        return None
    rest -= _LOSS_WORDS | _WHOLE
    if any(map(str.isdigit, name)) or (
        rest - _MEANS and dialects.plain(name) not in dialects.LOSSES
    ):
        return LossName.TERM
    return LossName.MEAN if rest & _MEANS else LossName.WHOLE


def is_score(words: Sequence[str]) -> bool:
    """Return whether the name is that of a score of the whole model, whose direction is known."""
    return not _SCORES.isdisjoint(words) and set(words) - EVAL_WORDS <= _SCORES | _OF_SCORES


def as_count(words: Sequence[str]) -> CountKind | None:
    """Return whether the name counts an "epoch", a "step" of the run, or a "batch" of an epoch."""
    words = [each for each in words if each not in TRAIN_WORDS and each not in EVAL_WORDS]
    if words[-1:] in (["num"], ["no"], ["number"], ["id"]):
        words.pop()
    if not words or not _NOT_COUNTS.isdisjoint(words[-2:]):
        return None
    *before, last = words
    # Lightning's `train_loss_step` is a loss, and no step.
    if before and (len(last) == 1 or before[-1] in _LOSS_WORDS or before[-1] in _SCORES):
        return None
    if last in _EPOCHS:
        return None if last == "epochs" and before else "epoch"
    return (
        "step" if last in _STEPS or last == "timesteps" else "batch" if last in _BATCHES else None
    )


def as_figure(name: str, words: Sequence[str]) -> str:
    """Return the name under which the rules know a figure."""
    rest = [each for each in words if each not in TRAIN_WORDS and each not in _WHOLE]
    if rest in (["lr"], ["learning", "rate"]):
        return "learning_rate"
    is_norm = rest in (["grad", "norm"], ["gradient", "norm"], ["g", "norm"])
    return "grad_norm" if is_norm or (len(rest) == 1 and rest[0] in _GRAD_NORMS) else name
