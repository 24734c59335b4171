"""What went wrong with a launch, from the run's incidents, the exit status and the last output."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from watcher.checkpoints.last_good import newest_sound
from watcher.engine.run import Run
from watcher.jobs.output.classify import failure_in
from watcher.jobs.output.masking import quote
from watcher.launcher.policy import ON_PURPOSE, Setback, Trouble
from watcher.model.incident import Fault, Severity
from watcher.model.job import Failure, first_cause
from watcher.model.observation import Ending
from watcher.rules import loss, non_finite, stall
from watcher.rules.catalog import starts_actions
from watcher.settings import Rules

# What a person, a terminal or a scheduler sends. SIGKILL is as often the kernel's.
_DELIBERATE = "SIGHUP SIGINT SIGQUIT SIGTERM SIGPIPE SIGUSR1 SIGUSR2 SIGXCPU"
DELIBERATE = {signal.Signals[name] for name in _DELIBERATE.split()}


def harm_to_weights(run: Run, *, is_running: bool = False) -> Setback | None:
    """While the command runs, the final weights may be an earlier launch's, soon to be replaced."""
    for incident in run.incidents:
        fault = incident.fault
        if is_running and run.ended and fault.good_step == run.seen.step:
            continue
        if incident.is_open and fault.severity is Severity.CRITICAL and starts_actions(incident):
            if non_finite.NAME in (fault.rule, incident.key):  # in the log, or in saved weights
                return _setback(Trouble.NON_FINITE, fault, run)
            if fault.rule == loss.DIVERGENCE_RULE.name:
                return _setback(Trouble.DIVERGED, fault, run)
    return None


def hang(run: Run, rules: Rules, now: float) -> Setback | None:
    """Of a command that is still there, even if its first rank is not."""
    entry = run.stalled
    if entry and not entry.dismissed and run.overdue(rules, now) > 0:
        return _setback(Trouble.HUNG, entry.incident.fault, run)
    return None


def death(
    status: int, tail: bytes, run: Run | None, signals: Sequence[signal.Signals]
) -> Setback | None:
    """`signals`: the deliberate ones that came to watcher, and so to the job."""
    if status == 0 and (run is None or run.ended):
        return None
    own = _signal_of(status)
    printed, recorded = failure_in(tail), run.seen.failure if run else None
    if printed and not (printed.certain or own):
        printed = replace(printed, certain=status != 0)  # it was not survived after all
    known = first_cause(recorded, printed, _failure_by(own) if own else None)
    if not (known and known.cause in ON_PURPOSE):
        # Whatever the job tripped over on its way out, it was told to go.
        if asked := [*signals, *DELIBERATE.intersection([own])]:
            known = _failure_by(asked[-1])
        elif run and run.seen.ending is Ending.INTERRUPTED:
            known = Failure("preempted")
    if known is None and status == 0:
        return None
    how = f"was ended by {own.name}" if own and status < 0 else f"exited with code {status}"
    fault = stall.failed(known or Failure("crash", _last_line(tail)))
    if known is None:
        fault = replace(fault, headline=f"exit code {status}", message="", advice="")
    fault = replace(fault, message=f"The command {how}. {fault.message}".strip())
    return _setback(Trouble.DIED, fault, run)


def as_of(setback: Setback, run: Run) -> Setback:
    """With the steps and checkpoints that the job reached before it was ended."""
    return _setback(setback.trouble, setback.fault, run)


def _setback(trouble: Trouble, fault: Fault, run: Run | None) -> Setback:
    good = newest_sound(run.resumable, run.incidents) if run else None
    step = run.seen.step if run else None
    return Setback(trouble=trouble, fault=fault, step=step, good_step=good.step if good else 0)


def _signal_of(status: int) -> signal.Signals | None:
    """A shell in between turns a signal into a code."""
    number = -status if status < 0 else status - 128
    return next((each for each in signal.Signals if each == number), None)


def _failure_by(number: signal.Signals) -> Failure:
    if number in DELIBERATE:
        return Failure("cancelled", number.name, keyboard=number in (signal.SIGINT, signal.SIGQUIT))
    return Failure("crash", number.name)


def _last_line(tail: bytes) -> str | None:
    lines = tail.decode(errors="replace").strip().splitlines()
    return quote(lines[-1][-4096:]) if lines else None
