"""The words for a restart, and for the reason why there is none."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from watcher.engine.ledger import Entry
from watcher.engine.restart import FAILURES_WITHOUT_PROGRESS
from watcher.engine.run import Run
from watcher.model.incident import Severity
from watcher.model.message import Fact, Kind, Message
from watcher.model.restart import Reason, Restart, RestartState
from watcher.model.text import duration, number, printable

_MOST_LISTED = 20
_SAME_SCALE = 0.01  # a relative difference that is only rounding
_FRESH_OPTIMIZER = Fact("Optimizer", "began afresh, since checkpoints hold only the model")

_WHY_NOT = {
    Reason.SHOWS_LIFE: "the command still shows signs of life. It is restarted if they stop",
    Reason.RECOVERING: "the loss is falling again. It is restarted if that changes",
    Reason.ON_PURPOSE: "it was ended on purpose",
    Reason.SEVERAL_NODES: "it runs on several nodes, and watcher can end only its own processes",
    Reason.TRAINING_OVER: "training itself had finished",
    Reason.TRIAL: "it is one trial of a sweep, which is left to go on with the others",
    Reason.MOVED_ON: "the last relaunch went on to another training, and did not resume",
    Reason.EARLIER_TRAINING: "watcher has no copy of an earlier stage's final weights, so a"
    " relaunch would train that stage again",
    Reason.CANNOT_RESUME: "watcher cannot make this command resume, and a fresh start could"
    " overwrite its work. Give --resume-with the words that make it resume, or '' if it does so"
    " unasked",
    Reason.NO_CHECKPOINT_TO_NAME: "no checkpoint from before the fault is known",
    Reason.WOULD_RESUME_HARM: "it would resume from a checkpoint saved after the fault. With"
    " {checkpoint} in --resume-with, watcher can name the good one",
    Reason.WOULD_OVERWRITE: "it has no checkpoint to resume from, and a fresh start would"
    " overwrite the weights that it saves by itself",
    Reason.WOULD_LOSE_BEST: "it saves weights under a fixed name of its own, and a relaunch could"
    " replace its best with worse ones. If that cannot happen, give --resume-with=''",
    Reason.WOULD_DIVERGE_AGAIN: "it would only diverge again, unless --lr-scale can lower its rate",
    Reason.SAME_RISE: "the same rise came back at the same step, so it is left to run",
    Reason.SAME_STEP: "the fault came back at the same step, so it is in the data or the code",
    Reason.SAME_ERROR: "the same error came back at the same point, and would again",
    Reason.NOT_THE_DATA: "more steps fail than a few bad batches explain, so it is not the data",
    Reason.NO_PROGRESS: f"the same happened {FAILURES_WITHOUT_PROGRESS} times with no progress",
    Reason.USED_UP: "the restarts that --restarts allows are used up",
    Reason.PLAN_REFUSED: "the relaunch could not resume, and stopped before it overwrote anything",
}


def why_not(run: Run, entry: Entry) -> str:
    """Say why an incident leads to no restart. It is empty if nobody expects one."""
    reason = entry.not_restarted
    if reason is Reason.FAILED and run.restarts:
        text = run.restarts[-1].error
    elif reason in _WHY_NOT and entry.incident.fault.severity > Severity.INFO:
        text = _WHY_NOT[reason]
    else:
        return ""
    return f"{'Watcher ended the job. ' * entry.ended_the_job}Not restarted: {text}."


def message(restart: Restart, alert: Message) -> Message:
    """Turn the alert for a fault into the one warning that tells of the fault and its restart."""
    what = f"restart {restart.number} of {restart.allowed}"
    what += "" if restart.began_at is None or went_as_planned(restart) else ", not as planned"
    what = "restarted at its old rate" if restart.plan.restores_rate else what
    return replace(
        alert,
        kind=Kind.NOTICE,
        title=f"{alert.title}; {what}",
        summary=printable(f"{account(restart)} {alert.summary}"),
        facts=[*(Fact(f.label, printable(f.text), f.role) for f in facts(restart)), *alert.facts],
        incident=f"restart at {restart.at}",
    )


def account(restart: Restart) -> str:
    """Say what a restart has really done so far."""
    attempt = (
        "" if restart.plan.restores_rate else f", attempt {restart.number} of {restart.allowed}"
    )
    meant = f"resume from {_start(restart)}" if restart.plan.checkpoint else "train"
    if restart.plan.by_words and restart.began_at is None:
        meant = meant if restart.plan.checkpoint and not restart.picks_its_own else "resume"
        return f"Launched the command again{attempt}, to {meant} as --resume-with says."
    if restart.state is RestartState.NEVER_BEGAN:
        return f"Launched the command again{attempt}, but it did not begin to {meant}."
    if restart.state is RestartState.MOVED_ON:
        return (
            f"Launched the command again{attempt}, but it went on to another training."
            " This one was not resumed."
        )
    if restart.began_at is None:
        return f"Launched the command again{attempt}. It has not yet been seen to {meant}."
    if restart.plan.checkpoint and restart.began_at != restart.plan.step:
        return (
            f"Launched the command again{attempt}, but it did not resume as planned:"
            f" it began at step {restart.began_at}, and not at {restart.plan.step}."
        )
    text = f"Restarted from {_start(restart)}{attempt}."
    if restart.plan.restores_rate:
        text = f"The same rise came back at a lower rate, so it is in the data. {text}"
    return text if restart.steps_lost is None else f"{text} Steps lost: {restart.steps_lost}."


def facts(restart: Restart) -> list[Fact]:
    """List what a restart has changed."""
    found = _rate(restart)
    if restart.fresh_optimizer:
        found.append(_FRESH_OPTIMIZER)
    if restart.plan.drops_updates:
        found.append(Fact("Drops", "any update that is not finite"))
    if restart.plan.skip_steps:
        found.append(Fact("Skips", f"{_steps(restart.plan.skip_steps)}, for lack of memory"))
    if restart.set_aside:
        found.append(
            Fact("Set aside", f"{', '.join(restart.set_aside)}, in {restart.set_aside_in}")
        )
    if restart.continued_in and restart.setback.step is not None:
        found.append(Fact("Continued in", restart.continued_in))
    return found


def went_as_planned(restart: Restart) -> bool:
    began_elsewhere = restart.plan.checkpoint and restart.began_at != restart.plan.step
    return restart.state is RestartState.TRAINING and not began_elsewhere and took_its_rate(restart)


def took_its_rate(restart: Restart) -> bool:
    return restart.lr_scale is None or is_same_scale(restart.lr_scale, restart.plan.lr_scale)


def is_same_scale(measured: float, planned: float) -> bool:
    return abs(measured / planned - 1) < _SAME_SCALE


def summary(restarts: Sequence[Restart]) -> list[Fact]:
    """Say what broke, what watcher did, what that cost, and what it changed in the training."""
    done = [each for each in restarts if each.state is not RestartState.FAILED]
    if not done:
        return []
    found = [
        Fact("Restarts", str(len(done))),
        *map(_one_line, done, [None, *done]),
        *_rate(done[-1]),
    ]
    if any(each.fresh_optimizer for each in done):
        found.append(_FRESH_OPTIMIZER)
    dropped: list[int] = []
    for each in done:  # a rollback undoes what came after its checkpoint
        dropped = [step for step in dropped if step <= each.plan.step] + list(each.dropped)
    if dropped:
        examples = next(filter(None, (each.examples for each in reversed(done))), None)
        where = f"; the examples are in {examples}" if examples else ""
        found.append(Fact("Dropped", f"{_steps(dropped)}{where}"))
    return found


def finish_without_run(restarts: Sequence[Restart], alert: Message) -> Message:
    """Say that a command which shows no loss has got past the fault of this alert."""
    return Message(
        kind=Kind.FINISHED,
        rule=Kind.FINISHED.value,
        severity=Severity.INFO,
        run=alert.run,
        name=alert.name,
        host=alert.host,
        title=f"{alert.name}: finished",
        summary="The command has exited with no error.",
        facts=summary(restarts),
    )


def sweep_summary(finishes: Sequence[Message], failed: Sequence[Fact], trials: int) -> Message:
    """Sum up a sweep in one message, from the notices that its trials' finishes would have been."""
    last = finishes[-1]
    sound = [each for each in finishes if each.severity is Severity.INFO]
    scored = [(each.score, each) for each in sound if each.score]
    scored.sort(key=lambda pair: -pair[0].value if pair[0].higher_is_better else pair[0].value)
    lines = [Fact(each.name, f"{score.metric} {number(score.value)}") for score, each in scored]
    lines += [Fact(each.name, each.summary) for each in finishes if each not in sound]
    is_named = len({each.name for each in finishes}) == len(finishes)
    best = f" The best is {scored[0][1].name}." if scored and is_named else ""
    folder = os.path.commonpath([each.run for each in finishes])
    name = os.path.basename(folder) or last.name
    return Message(
        kind=Kind.FINISHED,
        rule=last.rule,
        severity=Severity.INFO,
        run=folder,
        name=name,
        host=last.host,
        title=f"{name}: sweep finished",
        summary=f"{len(sound)} of {trials} trials ended with no incident open.{best}",
        facts=[*failed, *lines][:_MOST_LISTED],
    )


def _one_line(restart: Restart, before: Restart | None) -> Fact:
    fault, step = restart.setback.fault, restart.setback.onset
    broke = (fault.headline or fault.rule) + ("" if step is None else f" at step {step}")
    if restart.began_at is None:
        how = " with --resume-with" if restart.plan.by_words else ", but that did not resume it"
        did = f"launched again{how}"
    else:
        did = f"resumed from step {restart.began_at}" if restart.began_at else "started again"
    costs = [f"{lost} step{'s' * (lost > 1)}"] if (lost := restart.steps_lost) else []
    if restart.stepped_at and restart.plan.checkpoint:
        since = max(restart.plan.checkpoint.written_at, (before and before.stepped_at) or 0.0)
        costs.append(duration(restart.stepped_at - since))
    cost = f", which cost {' and '.join(costs)}" if costs else ""
    label = "Rate restored" if restart.plan.restores_rate else f"Restart {restart.number}"
    return Fact(label, f"{broke}; {did}{cost}")


def _rate(restart: Restart) -> list[Fact]:
    measured, planned = restart.lr_scale, restart.plan.lr_scale
    if measured is None or not (min(measured, planned) < 1 or restart.plan.restores_rate):
        return []
    text = "the script's own" if measured == 1 else f"{number(measured)} times the script's own"
    if not took_its_rate(restart):
        text += f", since watcher could not set it to {number(planned)} times"
    return [Fact("Learning rate", text)]


def _steps(steps: Sequence[int]) -> str:
    more = f" and {len(steps) - _MOST_LISTED} more" if len(steps) > _MOST_LISTED else ""
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:_MOST_LISTED]))}{more}"


def _start(restart: Restart) -> str:
    if restart.plan.checkpoint:
        return os.path.basename(restart.plan.checkpoint.path)
    return f"step {restart.began_at}" if restart.began_at else "the start"
