"""`step`: from a run and the latest evidence to its new state, its notices and its actions.

It is pure: it reads no file and no clock, and changes only the run that it is given.
"""

from msgspec import Struct
from msgspec.structs import replace

from watcher.engine import actions, healing, old_news, progress, stalls
from watcher.engine.ledger import Entry
from watcher.engine.old_news import Coverage
from watcher.engine.routing import LOG, Audience, Notice, route
from watcher.engine.run import Run
from watcher.frameworks.catalog import framework_of
from watcher.jobs.state import with_launch
from watcher.model.action import Action
from watcher.model.job import JobState
from watcher.model.restart import JobAction, Launch
from watcher.model.rows import Memory
from watcher.model.snapshot import Ending, Snapshot
from watcher.model.status import RunState
from watcher.rules import finished, stall, unreadable
from watcher.rules.base import Context
from watcher.rules.stall_timer import ABANDONED
from watcher.settings import Watch

_STOPPED: dict[str, RunState] = {stall.DIED: "died", stall.QUIET: "went quiet"}


class Inputs(Struct, frozen=True, kw_only=True):
    """What has been learned of a run since its last step. Any part may be missing."""

    snapshot: Snapshot | None = None
    job: JobState | None = None
    # When a scan last made sure that the run had not moved. Only this lets silence be a stall.
    looked_at: float | None = None
    memory: tuple[Memory, ...] = ()
    launch: Launch | None = None  # if `watcher run` has started the run's job
    changed: bool = False  # its ledger, by an acknowledgement or by the outcome of an action


class Finish(Struct):
    """The notice that a run has ended."""

    recipients: list[str]
    commands: list[str]  # what it should say of the commands that follow a finish


class Effects(Struct):
    """What the caller must store and do after a step."""

    changed: bool = False
    notices: list[Notice] = []
    finish: Finish | None = None
    actions: list[Action] = []
    job_action: JobAction | None = None  # for the owner of the child process
    ended: list[Entry] = []  # the incidents that have ended since the last step


def step(
    run: Run,
    inputs: Inputs,
    now: float,
    watch: Watch,
    audience: Audience = Audience(),  # noqa: B008 - frozen
    coverage: Coverage = Coverage(),  # noqa: B008
) -> Effects:
    """Update the run, and decide who is told what and what is done. Each is decided only once."""
    changed = inputs.changed or bool(inputs.snapshot or inputs.memory)
    if inputs.snapshot:
        inputs = _take_snapshot(run, inputs, now, watch, coverage)
    if inputs.memory:
        progress.take_memory(run, inputs.memory, _context(watch, run.seen), now)
    if inputs.launch:
        healing.take_launch(run, inputs.launch, now)
    elif inputs.snapshot:
        run.restarts = healing.recorded_restarts(run)
    if inputs.snapshot or inputs.job or inputs.looked_at or inputs.launch:
        changed |= _judge_job(run, inputs, now, watch)
        changed |= _judge_files(run, now, watch)
    state, run.state = run.state, _state_of(run, watch)
    effects = Effects(changed or run.state != state)
    if effects.changed or (run.active and run.ledger.open_entries()):  # a reminder may be due
        if inputs.launch or run.restarts:
            effects.job_action = healing.respond(run, inputs.launch, now)
        _decide(run, effects, now, watch, audience, coverage)
    if effects.finish and inputs.launch and inputs.launch.in_sweep:
        effects.finish.recipients = [LOG.name]  # one summary tells of all the trials
    return effects


def _state_of(run: Run, watch: Watch) -> RunState:
    """Return the run's one named state."""
    seen = run.seen
    if run.continued_in:
        return "continued"
    if run.ended:
        return "finished" if seen.ending is Ending.FINISHED else "stopped early"
    if run.dormant and seen.problem and not seen.judgement.has_rows:
        return "unreadable"
    if run.looked_at and run.overdue(watch.rules, run.looked_at) > ABANDONED:
        return "abandoned"
    if run.job.waiting:
        return "waiting"
    if run.stalled:
        return _STOPPED.get(run.stalled.incident.key, "stalled")
    if seen.ending:
        return "interrupted"
    return "abandoned" if run.dormant else "running"


def _context(watch: Watch, seen: Snapshot) -> Context:
    return Context(
        rules=watch.rules,
        custom_rules=watch.custom_rules,
        max_steps=seen.max_steps,
        takes_training_arguments=framework_of(seen).takes_training_arguments,
    )


def _take_snapshot(
    run: Run, inputs: Inputs, now: float, watch: Watch, coverage: Coverage
) -> Inputs:
    """Take in the snapshot, less what is old news. Returns the evidence that is left to judge."""
    assert inputs.snapshot
    found, is_new = inputs.snapshot, not run.has_folder
    has_old_logs = old_news.are_logs_newly_read(None if is_new else run, found, coverage)
    if run.followed and found.step != run.seen.step:
        run.ledger.known = []
    progress.take_snapshot(run, found, _context(watch, found), now)
    if is_new:
        old_news.skip_the_past(run, watch, coverage, now, inputs.job or JobState())
        if coverage.state_lost:
            old_news.wake_after_loss(run, now)
    if has_old_logs:
        old_news.skip_old_logs(run, watch, now)
    if is_new and run.dormant:  # now, or the next scan would do it to thousands at once
        return replace(inputs, looked_at=now)
    # Of a run in progress, a scan gives the job's state once it has waited for the cause.
    return replace(inputs, job=None) if run.active else inputs


def _judge_job(run: Run, inputs: Inputs, now: float, watch: Watch) -> bool:
    """Open, refine or end the run's `stall`. Returns whether anything changed."""
    if inputs.job:
        run.timer.follow_job(inputs.job, now, stalled=run.stalled is not None)
    run.looked_at = inputs.looked_at or run.looked_at
    overdue = run.overdue(watch.rules, inputs.looked_at or run.timer.progress_at)
    known = run.job
    job = _present_job(run, inputs.job)
    changed = (job.slurm, job.waiting) != (known.slurm, known.waiting)
    if launch := inputs.launch:
        job = with_launch(job, launch, run.seen, now - run.timer.alive_at)
        overdue = 0.0 if healing.is_at_work(run, launch, overdue, now) else overdue
    # A death is restarted even where nobody is to be told of it.
    is_judged = stall.RULE.of(watch.rules).enabled or (launch and launch.outcome)
    if run.continued_in or not is_judged:
        return stalls.end_all(run, now) or changed
    return stalls.judge(run, job, now, overdue=overdue > 0) or changed


def _present_job(run: Run, job: JobState | None) -> JobState:
    """Return what is known of the job as of the run's latest progress."""
    seen = run.seen
    if job:
        run.job = JobState(
            state="waiting" if job.waiting else "unknown",
            as_of=job.as_of,
            slurm=job.slurm,
            restarted=job.restarted,
        )
        if job.as_of == seen.progress_at:
            return job
    if run.job.as_of != seen.progress_at:
        run.job = JobState(as_of=seen.progress_at, slurm=run.job.slurm)
    return run.job


def _judge_files(run: Run, now: float, watch: Watch) -> bool:
    """Report files that have been unreadable for too long. Returns whether that is news."""
    seen, name, settings = run.seen, unreadable.RULE.name, unreadable.RULE.of(watch.rules)
    fault = None
    if settings.enabled and seen.problem and run.problem_since is not None:
        since = max(run.problem_since, run.timer.activity_at) if seen.saving else run.problem_since
        is_late = now - since >= unreadable.patience(settings, saving=seen.saving)
        if is_late or run.ledger.open_for(name):
            fault = unreadable.bad_file(seen.problem, saving=seen.saving)
    return run.ledger.report(name, fault, now, seen.step)


def _decide(
    run: Run, effects: Effects, now: float, watch: Watch, audience: Audience, coverage: Coverage
) -> None:
    """Fill in the actions and the notices, and mark them in the ledger."""
    ledger = run.ledger
    remind_after = audience.remind_after if run.active and run.state != "abandoned" else None
    audience = replace(audience, remind_after=remind_after, dormant=run.dormant)
    if not stall.RULE.of(watch.rules).enabled:
        audience = replace(audience, muted={*audience.muted, stall.RULE.name})
    if effects.changed:
        if ledger.known:
            old_news.mark_known_incidents(run, audience, now)
        if coverage.state_lost:
            old_news.skip_commands(run, watch)
        effects.actions = actions.decide(run, watch, run.actions, now)
    over = (each for each in ledger.entries if not each.incident.is_open)
    # One that was over at first sight is done with at once, but still belongs in the history.
    effects.ended = [each for each in over if not each.done or each.ended_at == now]
    effects.notices = route(ledger, audience, now)
    run.dormant |= run.state == "continued"
    if healing.is_undecided(run):
        return
    if run.ended and not ledger.finish_told:
        ledger.finish_told = True
        if not run.dormant:
            commands, due = actions.on_finish(run, watch, run.actions)
            effects.actions += due
            is_wanted = finished.RULE.of(watch.rules).enabled
            effects.finish = Finish(audience.of_finish(), commands) if is_wanted else None
    run.dormant = run.dormant or run.ended or run.state == "abandoned"


def shift(run: Run, seconds: float) -> None:
    """Move the run's times on, because the clock jumped or the machine slept."""
    run.timer.shift(seconds)
    run.looked_at = run.looked_at and run.looked_at + seconds
    if run.problem_since is not None:
        run.problem_since += seconds
    run.ledger.shift(seconds)


def discount_outage(run: Run, seconds: float, now: float) -> None:
    """Keep the time for which the run's storage was away from counting towards a new stall."""
    if not run.stalled:
        run.timer.discount(seconds, now)
