"""Keeps watcher quiet about what happened before it was watching, or was told before a loss."""

from msgspec import Struct

from watcher.engine.actions import triggers
from watcher.engine.routing import Audience
from watcher.engine.run import Run
from watcher.frameworks.catalog import framework_of
from watcher.model.incident import Severity
from watcher.model.job import JobState
from watcher.model.snapshot import Ending, Snapshot
from watcher.rules import stall
from watcher.rules.stall_timer import LONG_DEAD
from watcher.settings import Watch

_RECENT = 3 * 86400.0


class Coverage(Struct, frozen=True):
    """Since when a watched path has been watched. By default all that happened there is news."""

    since: float = 0.0
    logs_since: float = 0.0  # with its present `logs` setting
    state_lost: bool = False  # it has not been scanned since the stored state was lost


def are_logs_newly_read(known: Run | None, found: Snapshot, coverage: Coverage) -> bool:
    """Return whether an upgrade or a new `logs` setting has brought old logs to light.

    That does not count for a run that was watched and thought alive: what it did since is news.
    """
    if not found.general_log or (found.progress_at or 0.0) >= coverage.logs_since:
        return False
    if known:
        return not known.seen.general_log and (known.dormant or known.stalled is not None)
    return not (framework_of(found).writes_state and found.checkpoints)


def skip_old_logs(run: Run, watch: Watch, now: float) -> None:
    """Leave as news only the open faults of a run that may still be training."""
    run.dormant = run.ended or run.overdue(watch.rules, now) > 0
    for entry in run.ledger.entries:
        entry.done = entry.done or not (entry.incident.is_open or entry.told)


def skip_the_past(run: Run, watch: Watch, coverage: Coverage, now: float, job: JobState) -> None:
    """At first sight, mark as old whatever was over before watching began."""
    if run.timer.alive_at >= coverage.since:
        return
    stopped = run.seen.failure is not None or run.seen.ending is Ending.INTERRUPTED
    long_dead = job.state != "alive" and run.overdue(watch.rules, now) > LONG_DEAD
    process_is_gone = job.over and run.seen.process is not None
    run.dormant = run.ended or process_is_gone or stopped or long_dead
    if run.dormant:
        run.problem_since = None
    for entry in run.ledger.entries:
        entry.done = not entry.incident.is_open


def wake_after_loss(run: Run, now: float) -> None:
    """Count a recent run as news when the whole state was lost: its alert may have waited."""
    entries = run.ledger.open_entries()
    critical = any(each.incident.fault.severity is Severity.CRITICAL for each in entries)
    if now - run.timer.alive_at < _RECENT and (critical or not run.ended):
        run.dormant, run.ledger.finish_told = False, run.ended


def skip_commands(run: Run, watch: Watch) -> None:
    """Run no command after such a loss. A message may come twice, but a command may not."""
    for entry in run.ledger.open_entries():
        fault = entry.incident.fault
        entry.acted_as = triggers(fault)
        if any(fault.rule in command.rules for command in watch.command):
            entry.actions["command"] = "Ran no command: it may have run before the state was lost."


def mark_known_incidents(run: Run, audience: Audience, now: float) -> None:
    """Count the incidents in `ledger.known` as told and acted on, as they turn up again."""
    for entry in run.ledger.entries:
        incident, fault = entry.incident, entry.incident.fault
        # The history has a death under the key of the stall as which it began.
        keys = (stall.DIED, stall.RULE.name) if incident.key == stall.DIED else (incident.key,)
        for known in reversed(run.ledger.known):
            if known.key in keys and known.step in (incident.step, None):
                run.ledger.known.remove(known)
                entry.first_key = known.key
                entry.id, entry.done = known.id, known.ended and not incident.is_open
                told = [each.name for each in audience.wanting(fault.rule, fault.severity)]
                entry.told = dict.fromkeys(told, (fault.rule, fault.severity))
                entry.told_at, entry.routed, entry.acted_as = now, fault.severity, triggers(fault)
                break
