"""Words the faults of `not_learning`: the sign that it saw, and the likely cause."""

from functools import partial
from math import exp

from watcher.model.incident import Fault, Severity
from watcher.model.text import number
from watcher.rules.not_learning.guessing import Evaluated, guessed_classes, guesses_tokens
from watcher.rules.series import Series

NAME = "not_learning"

_warning = partial(Fault, rule=NAME, severity=Severity.WARNING)
_critical = partial(Fault, rule=NAME, severity=Severity.CRITICAL)

_FROZEN = (
    "The weights are probably frozen or cut off from the loss. Check that some parameters have "
    "requires_grad, that the optimizer holds them, and that nothing detaches the output."
)
_STUCK = (
    "The likely causes are a learning rate that is far too high or too low, labels that do not "
    "match the inputs, and frozen weights. Start a new run once a few examples can be overfitted."
)


def zero_rate(since: int, *, from_start: bool) -> Fault:
    fault = _critical if from_start else _warning
    return fault(
        headline="the learning rate is 0",
        message=f"The learning rate has been 0 since step {since:,}, so the weights do not change.",
        never_learned=from_start,
        metric="learning_rate",
        value=0.0,
        onset_step=since,
        advice=(
            "Check learning_rate and the scheduler. With fp16, every update may be skipped for "
            "overflow: use bf16. Then start a new run."
            if from_start
            else "The schedule probably ended before the run: check the number of steps that the "
            "scheduler was given."
        ),
    )


def zero_gradient(since: int, *, rewarded: bool, from_start: bool) -> Fault:
    despite = ", though the rewards differ" if rewarded else ""
    return _warning(
        headline="there is no gradient",
        message=f"The gradient norm has been 0 since step {since:,}{despite}.",
        never_learned=from_start,
        metric="grad_norm",
        value=0.0,
        onset_step=since,
        advice=_FROZEN,
    )


def fixed_loss(loss: float, since: int, *, preference: bool) -> Fault:
    meaning = ", which is ln 2: the model prefers neither answer" if preference else ""
    return _critical(
        headline="the loss never changes",
        never_learned=True,
        message=f"Loss has been {number(loss)} on every row for a while{meaning}.",
        metric="loss",
        value=loss,
        onset_step=since,
        advice=(
            "Check that the answers are not cut off by the length limit, that chosen and rejected "
            "differ, and that the reference model is not the model being trained."
            if preference
            else "The output does not depend on the input. Check that the weights were loaded, "
            "and that they are not all zero or frozen."
        ),
    )


def repeated_losses(loss: float, since: int) -> Fault:
    return _warning(
        headline="the losses repeat",
        never_learned=True,
        message=f"Since step {since:,}, each loss has repeated an earlier one to the last digit.",
        metric="loss",
        value=loss,
        onset_step=since,
        advice=_FROZEN,
    )


def flat_loss(logs: Series, since: int, step: int, *, evaluated: bool) -> Fault:
    classes, start, level = guessed_classes(logs), exp(logs.start), exp(logs.recent)
    if guesses_tokens(logs):
        meaning = ", about what guessing tokens scores"
    else:
        meaning = f", about what guessing among {classes} classes scores" if classes else ""
    return _warning(
        headline="the loss is not falling",
        never_learned=True,
        message=(
            f"Loss was {number(start)} at the start and {number(level)} at step "
            f"{step:,}{meaning}{', and no eval metric has clearly improved' if evaluated else ''}."
        ),
        metric="loss",
        value=level,
        normal=start,
        onset_step=since,
        advice=_STUCK,
    )


def still_eval(metric: Evaluated, since: int) -> Fault:
    return _warning(
        headline="the eval loss barely moves",
        never_learned=True,
        message=(
            f"{metric.name} was {number(metric.first)} at first and {number(metric.latest)} at "
            f"step {metric.steps[-1]:,}, and the training loss has not fallen beyond its noise."
        ),
        metric=metric.name,
        value=metric.latest,
        normal=metric.first,
        onset_step=since,
        advice="The updates are too small to matter. Check which parameters are trainable, and "
        "start a new run with a higher learning rate.",
    )


def frozen_eval(metric: Evaluated, *, loss_falls: bool) -> Fault:
    return _of_eval(
        metric,
        "evaluations repeat exactly",
        "to the last digit" + (", though the training loss has fallen" if loss_falls else ""),
        "Evaluation probably sees other weights than training: check for an adapter that is "
        "merged or switched off, and for a cached result."
        if loss_falls
        else _FROZEN,
        never_learned=not loss_falls and metric.repeats() == metric.settled,
    )


def one_class(metric: Evaluated) -> Fault:
    return _of_eval(
        metric,
        "every prediction is the same",
        "as when a model predicts one class for everything",
        "The likely causes are too high a learning rate and unbalanced classes. Start a new run "
        "with a tenth of the rate and a warm-up, or weight the classes.",
        never_learned=True,
    )


def at_chance(metric: Evaluated, since: int) -> Fault:
    return _warning(
        headline="the score is at chance",
        never_learned=True,
        message=(
            f"{metric.name} was {number(metric.first)} at first and {number(metric.latest)} at "
            f"step {metric.steps[-1]:,}, which is little better than guessing."
        ),
        metric=metric.name,
        value=metric.latest,
        normal=metric.first,
        onset_step=since,
        advice=f"{_STUCK} If the training loss falls, the model only memorises: check the labels.",
    )


def all_wrong(metric: Evaluated, since: int) -> Fault:
    return _warning(
        headline="nothing is transcribed",
        never_learned=True,
        message=f"{metric.name} was still {number(metric.latest)} at step {metric.steps[-1]:,}.",
        metric=metric.name,
        value=metric.latest,
        onset_step=since,
        advice="The model probably outputs only blanks. Check the vocabulary, the padding token "
        "and the sampling rate, or start a new run with a lower learning rate.",
    )


def _of_eval(
    metric: Evaluated, headline: str, meaning: str, advice: str, *, never_learned: bool
) -> Fault:
    since = metric.steps[-metric.repeats()]
    return _warning(
        headline=headline,
        never_learned=never_learned,
        message=(
            f"{metric.name} has been {number(metric.latest)} at every evaluation since step "
            f"{since:,}, {meaning}."
        ),
        metric=metric.name,
        value=metric.latest,
        onset_step=since,
        advice=advice,
    )
