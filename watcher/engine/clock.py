"""What the passing of time does to a run. `check` has no clock, so it never comes here."""

from watcher.engine.run import Run
from watcher.model.incident import Fault
from watcher.model.observation import Ending
from watcher.rules import stall, unreadable
from watcher.rules.stall import DIED
from watcher.rules.stall_timer import ABANDONED, LONG_DEAD
from watcher.settings import Rules


def tick(
    run: Run,
    rules: Rules,
    now: float,
    *,
    looked_at: float | None = None,
    process_alive: bool | None = None,
) -> bool:
    """Returns whether anything changed.

    Silence counts only up to `looked_at`, when a sweep last made sure of it. Without that, a stall
    can end but not begin.
    """
    timer, ledger = run.timer, run.ledger
    overdue = timer.overdue(stall.RULE.of(rules), looked_at or timer.progress_at)
    was_abandoned = run.abandoned
    if looked_at:
        run.abandoned = overdue > ABANDONED

    faults: dict[str, Fault | None] = {DIED: None, "stall": None}
    interrupted = run.seen.ending is Ending.INTERRUPTED
    stalled = run.stalled
    if run.ended or not stall.RULE.of(rules).enabled:
        pass
    elif stalled and timer.progress_at <= stalled.opened_at:
        # Only progress ends it, and that a hung process has since died is no news.
        faults[stalled.incident.key] = stalled.incident.fault
    elif run.seen.process and process_alive is False and not interrupted:
        faults[DIED] = stall.died(run.seen.process)
    elif overdue > 0:
        faults["stall"] = stall.stalled(timer, now, interrupted=interrupted, alive=process_alive)
    faults["unreadable"] = _bad_file(run, rules, now)

    news = [ledger.report(key, fault, now, run.seen.step) for key, fault in faults.items()]
    return any(news) or run.abandoned != was_abandoned


def first_seen(
    run: Run, rules: Rules, watching_since: float, now: float, process_alive: bool | None
) -> None:
    """On first sight: what was over before watching began is nobody's news."""
    if run.timer.alive_at >= watching_since:
        return
    gone = process_alive is False or run.seen.ending is Ending.INTERRUPTED
    long_dead = not process_alive and run.timer.overdue(stall.RULE.of(rules), now) > LONG_DEAD
    run.dormant = run.ended or gone or long_dead
    if run.dormant:
        run.problem_since = None
    for entry in run.ledger.entries:
        entry.done = not entry.incident.is_open


def shift(run: Run, seconds: float) -> None:
    """The clock jumped or the machine slept: that time does not count against the run."""
    run.timer.shift(seconds)
    if run.problem_since is not None:
        run.problem_since += seconds
    run.ledger.shift(seconds)


def discount_outage(run: Run, seconds: float, now: float) -> None:
    """The run's storage was away for so long. That time does not count towards a new stall."""
    if not run.stalled:
        run.timer.discount(seconds, now)


def _bad_file(run: Run, rules: Rules, now: float) -> Fault | None:
    seen = run.seen
    if not (unreadable.RULE.of(rules).enabled and seen.problem and run.problem_since is not None):
        return None
    since = max(run.problem_since, run.timer.activity_at) if seen.saving else run.problem_since
    waiting = now - since < unreadable.patience(unreadable.RULE.of(rules), saving=seen.saving)
    if waiting and not run.ledger.open_for("unreadable"):
        return None
    return unreadable.bad_file(seen.problem, saving=seen.saving)
