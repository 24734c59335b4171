"""What the passing of time does to a run. `check` has no clock, so it never comes here."""

from watcher.engine.run import Run
from watcher.incidents.wording import DIED
from watcher.model.incident import Fault
from watcher.model.observation import Ending
from watcher.rules import stall, unreadable
from watcher.settings import Rules

LONG_DEAD = 3600.0  # past its stall limit, for a run that stopped before watching began
ABANDONED = 3 * 86400.0


def tick(run: Run, rules: Rules, now: float, process_alive: bool | None = None) -> bool:
    """Call only straight after a look at the run. Returns whether anything changed."""
    now = max(now, run.pulse.progress_at)
    overdue = run.pulse.overdue(rules.stall, now)
    changed = run.abandoned != (abandoned := not run.ended and overdue > ABANDONED)
    run.abandoned = abandoned

    watching = rules.stall.enabled and not run.ended
    death: Fault | None = None
    silence: Fault | None = None
    interrupted = run.seen.ending is Ending.INTERRUPTED
    was_dead, was_silent = run.ledger.open_for(DIED), run.ledger.open_for("stall")
    if watching and was_dead and run.pulse.progress_at <= was_dead.opened_at:
        death = was_dead.incident.fault
    elif watching and was_silent and run.pulse.progress_at <= was_silent.opened_at:
        silence = was_silent.incident.fault  # only progress ends it, and a later death is no news
    elif watching and run.seen.process and process_alive is False and not interrupted:
        death = stall.died(run.seen.process)
    elif watching and overdue > 0:
        silence = stall.stalled(run.pulse, now, interrupted=interrupted, process_alive=process_alive)

    for cause, fault in ((DIED, death), ("stall", silence), ("unreadable", _bad_file(run, rules, now))):
        changed |= run.ledger.report(cause, fault, now, run.seen.step)
    return changed


def meet(run: Run, rules: Rules, watching_since: float, now: float, process_alive: bool | None) -> None:
    """On first sight: what was over before watching began is nobody's news."""
    if run.pulse.alive_at >= watching_since:
        return
    gone = process_alive is False or run.seen.ending is Ending.INTERRUPTED
    run.dormant = run.ended or gone or run.pulse.overdue(rules.stall, now) > LONG_DEAD
    for entry in run.ledger.entries:
        entry.done = not entry.incident.is_open


def shift(run: Run, seconds: float) -> None:
    """The clock jumped or the machine slept: that time does not count against the run."""
    run.pulse.progress_at += seconds
    run.pulse.activity_at += seconds
    if run.problem_since is not None:
        run.problem_since += seconds
    run.ledger.shift(seconds)


def _bad_file(run: Run, rules: Rules, now: float) -> Fault | None:
    seen = run.seen
    if not (rules.unreadable.enabled and seen.problem and run.problem_since is not None):
        return None
    since = max(run.problem_since, run.pulse.activity_at) if seen.saving else run.problem_since
    waiting = now - since < unreadable.patience(rules.unreadable, saving=seen.saving)
    if waiting and not run.ledger.open_for("unreadable"):
        return None
    return unreadable.bad_file(seen.problem, saving=seen.saving)
