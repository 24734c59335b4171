"""All that is known about one run, and how an observation changes it."""

from collections.abc import Sequence

from msgspec import Struct, field, structs

from watcher.checkpoints.last_good import beyond_doubt, to_resume
from watcher.engine import blindness
from watcher.engine.change import Change, HighWaterMark, Move
from watcher.engine.checkpoints import keep_verifications, report_flaws
from watcher.engine.gauges import GAUGED, Gauges, unpack_gauges
from watcher.engine.ledger import Entry, Ledger
from watcher.history.backlog import Backlog
from watcher.history.curves import progress_metric
from watcher.history.history import Findings, History
from watcher.model.codec import pack, unpack
from watcher.model.incident import Incident, Severity, internal_error
from watcher.model.job import JobStatus
from watcher.model.observation import Checkpoint, Observation, Rewind
from watcher.model.rows import Memory, Row
from watcher.rules import bad_checkpoint, stall, throughput_drop
from watcher.rules.base import Context, Harm
from watcher.rules.catalog import harm, is_fatal, spec_of
from watcher.rules.settings import RuleSet
from watcher.rules.stall_timer import ProgressTimer

_LAST_ROWS = 10


class Run(Struct, kw_only=True):
    """The bulky parts stay packed between observations, so that an idle run costs little."""

    path: str
    name: str
    seen: Observation = field(default_factory=Observation)  # the latest, without its rows
    high_water: HighWaterMark = field(name="reach", default_factory=HighWaterMark)
    ledger: Ledger = field(default_factory=Ledger)
    timer: ProgressTimer = field(name="pulse", default_factory=ProgressTimer)
    # The History up to the newest checkpoint, and the same with the live rows on top, if any.
    saved_history: bytes = field(name="settled", default=b"")
    live_history: bytes = field(name="live", default=b"")
    packed_gauges: bytes = b""
    loss_step: int = 0  # of the latest loss; a checkpoint after it is only presumed healthy
    doubted_after: int | None = None  # the rows since may be the start of a fault
    last_save: Checkpoint | None = None
    problem_since: float | None = None
    blind: dict[str, str] = {}
    dormant: bool = False  # over, and told or too old to tell: no news until it moves again
    abandoned: bool = False
    finish_told: bool = False
    outran_an_end: bool = False  # it went on after its files had suggested an end
    seconds_trained: float | None = None  # in the latest launch
    job: JobStatus = JobStatus()

    @property
    def ended(self) -> bool:
        return self.seen.ended

    @property
    def active(self) -> bool:
        return not (self.ended or self.dormant or self.abandoned)

    @property
    def stalled(self) -> Entry | None:
        return next(filter(None, map(self.ledger.open_for, stall.STOPPED_KEYS)), None)

    @property
    def incidents(self) -> list[Incident]:
        return [e.incident for e in self.ledger.entries if not (e.dropped or e.dismissed)]

    @property
    def troubles(self) -> list[Incident]:
        """The open incidents that are at least warnings."""
        return [e for e in self.incidents if e.is_open and e.fault.severity > Severity.INFO]

    @property
    def resumable(self) -> Sequence[Checkpoint]:
        """The checkpoints among which to look for a good one."""
        dismissed = [each.incident for each in self.ledger.open_entries() if each.dismissed]
        cleared = any(harm(each.fault) is Harm.RUINED for each in dismissed)
        doubted_after = None if cleared else self.doubted_after
        return beyond_doubt(self.seen.checkpoints, self.incidents, doubted_after)

    @property
    def checkpoints(self) -> Sequence[Checkpoint]:
        return self.seen.checkpoints

    def last_good(self) -> Checkpoint | None:
        """The one answer to "which checkpoint do I resume from?"."""
        return to_resume(self.resumable, self.incidents)

    def overdue(self, rules: RuleSet, now: float) -> float:
        """Seconds past the point at which its silence is a stall; negative before it."""
        return self.timer.overdue(stall.RULE.of(rules), now)

    def history(self) -> History:
        packed = self.live_history or self.saved_history
        return unpack(packed, History) if packed else History()

    def findings(self) -> Findings:
        """The history without the rules' own memory, so it opens whichever release stored it."""
        packed = self.live_history or self.saved_history
        return unpack(packed, Findings) if packed else Findings()

    def gauges(self) -> Gauges:
        return unpack_gauges(self.packed_gauges) if self.packed_gauges else Gauges()

    def observe(
        self,
        found: Observation,
        context: Context,
        now: float,
        *,
        as_it_happened: bool = False,
        rejudging: bool = False,
        returned: bool = False,
        backlog: Backlog | None = None,
    ) -> None:
        """Take in one look at the run.

        `as_it_happened`: the run was under watch, so a change is from now whatever its files say.
        `rejudging`: the history comes again only because the rules have changed.
        `returned`: the run's folder had been gone.
        `backlog`: the portions that this look comes after.
        """
        context.max_steps = found.max_steps
        before = self.seen
        found = keep_verifications(before, found)
        change = self.high_water.follow(before, found, rejudging=rejudging, returned=returned)
        if not change.moved and self.ended:  # what showed the end may be tidied away
            found = structs.replace(found, ending=before.ending)
        found = self._without_false_end(found, change)
        if rejudging:
            self._drop_disabled(context, now)
        if change.starts_over:
            self._reset_gauges(change.why, now)

        history = self._judge_rows(found, context, backlog if found.after_portions else None)
        if found.step >= self.high_water.step:  # else files were deleted, which heals nothing
            self._reconcile(
                history.row_incidents.incidents, found, change, now, rejudging=rejudging
            )
        gauges = self._follow_progress(found, change, history, context, now, as_it_happened)
        self._note_problem(found, change, now)
        if bad_checkpoint.RULE.of(context.rules).enabled:
            report_flaws(self.ledger, before, found, now)

        losses = history.curves.named.get(progress_metric(history.curves.named))
        self.loss_step = losses.recent[-1][0] if losses else 0
        self.seconds_trained = _seconds_trained(found) or self.seconds_trained
        self.doubted_after = history.doubted_after()
        self.seen = structs.replace(found, rows=[], live_rows=[])
        if change.moved:
            self.dormant = self.abandoned = False
        if change.starts_over or (found.step > before.step and not self.ended):
            self.finish_told = False
        self.blind = gauges.still_blind(history.blind(context), context, clocked=history.clocked)
        guessing = self.timer.blind(stall.RULE.of(context.rules))
        if guessing and found.checkpoints and not self.ended:
            self.blind[stall.RULE.name] = guessing
        self.blind = blindness.reworded(self.blind, found)
        self._report_failures(history.failures | gauges.failures, now)

    def observe_memory(self, memory: tuple[Memory, ...], context: Context, now: float) -> None:
        """Take in what the probes attribute to this run."""
        context.max_steps = self.seen.max_steps
        gauges = self.gauges()
        gauges.observe_memory(
            Row(self.seen.step, {}, seconds=now, memory=memory), context, self.ledger, now
        )
        self.packed_gauges = pack(gauges)
        self.blind = gauges.still_blind(self.blind, context, clocked=True)

    def _without_false_end(self, found: Observation, change: Change) -> Observation:
        """An ending that comes with `end_unclear` is only suggested by the files around it."""
        if change.move is Move.NEW_RUN:
            self.outran_an_end = False
        elif self.ended and self.seen.end_unclear and change.move is Move.ADVANCED:
            self.outran_an_end, self.finish_told = True, False
        short_of_end = found.step < (found.max_steps or 0)
        if self.outran_an_end and found.end_unclear and found.ending and short_of_end:
            return structs.replace(found, ending=None)
        return found

    def _judge_rows(self, found: Observation, context: Context, backlog: Backlog | None) -> History:
        """The result holds every incident, even if they are too many to be stored."""
        if found.rewind is Rewind.EVERYTHING or found.new_run:
            self.saved_history = b""
        if found.rewind is not Rewind.NOTHING or found.rows or found.new_run:
            self.live_history = b""
        history = backlog.history if backlog else self.history()
        if backlog and backlog.saved:
            self.saved_history = backlog.saved
        if found.rows:
            history.feed(found.rows, context)
            self.saved_history = history.packed()
        if found.live_rows or backlog:
            history.feed(found.live_rows, context)
            self.live_history = history.packed()
        return history

    def _reconcile(
        self,
        incidents: list[Incident],
        found: Observation,
        change: Change,
        now: float,
        *,
        rejudging: bool,
    ) -> None:
        ledger = self.ledger
        rewritten, why = change.rewritten, change.why
        if change.move is Move.NEW_RUN:
            ledger.forgotten_until = -1
            for entry in ledger.entries:
                ledger.drop(entry, why, found.step, now)
        elif change.move is Move.RESUMED:
            ledger.forgotten_until = min(ledger.forgotten_until, found.step)
        first_new = ledger.next_id
        for entry in ledger.reconcile(incidents, now, exact=rewritten):
            if entry.incident.is_open or rewritten:
                ledger.drop(entry, why, found.step, now)

        for entry in ledger.entries:
            incident = entry.incident
            if incident.end_step is not None:
                if rejudging and entry.id >= first_new:
                    entry.done = incident.end_step <= self.seen.step
            elif change.relaunched and is_fatal(incident):
                entry.tell_again()  # the run is still dead, or dead again: that is news
                entry.actions.pop("stop", None)

    def _drop_disabled(self, context: Context, now: float) -> None:
        for entry in self.ledger.open_entries():
            settings = spec_of(entry.incident.fault.rule).of(context.rules)
            if not entry.from_rows and not settings.enabled:
                self.ledger.drop(entry, "the rule was turned off", self.seen.step, now)
                if entry.incident.key in GAUGED:
                    self._reset_gauges("the rules were changed", now)

    def _reset_gauges(self, why: str, now: float) -> None:
        self.packed_gauges, self.last_save = b"", None
        for entry in filter(None, map(self.ledger.open_for, GAUGED)):
            self.ledger.drop(entry, why, self.seen.step, now)

    def _follow_progress(
        self,
        found: Observation,
        change: Change,
        history: History,
        context: Context,
        now: float,
        as_it_happened: bool,
    ) -> Gauges:
        timer, before, moved = self.timer, self.seen, change.moved
        after = self.last_save.step if self.last_save else -1
        saves = [each for each in found.checkpoints if not each.kept and each.step > after]
        gauges = self.gauges()
        gauges.gpu_is_logged = history.judges_gpu_memory(context)
        if history.clocked:
            self.ledger.report(throughput_drop.RULE.name, None, now, found.step)
        else:
            gauges.time_saves(saves, context, self.ledger, now)
        self.packed_gauges = pack(gauges)

        # The time for which a run lay dormant is no part of its pace.
        earlier = [self.last_save] if self.last_save and not self.dormant else []
        waited = now - timer.progress_at if moved and as_it_happened and not self.dormant else None
        timer.learn_pace(before, found, earlier + saves, waited, history.longest_eval)
        self.last_save = saves[-1] if saves else self.last_save

        timer.restart(before, found, now, moved=moved, watched=as_it_happened)
        return gauges

    def _note_problem(self, found: Observation, change: Change, now: float) -> None:
        is_new = not self.seen.problem or found.saving != self.seen.saving
        if not found.problem:
            self.problem_since = None
        elif is_new or (self.problem_since is None and change.moved):
            self.problem_since = now

    def _report_failures(self, failures: dict[str, str], now: float) -> None:
        causes = "; ".join(f"{part} raised {error}" for part, error in failures.items())
        fault = internal_error(f"Watcher could not judge all of this run: {causes}.")
        self.ledger.report(fault.rule, fault if failures else None, now, self.seen.step)


def _seconds_trained(found: Observation) -> float | None:
    latest = reversed((found.live_rows or found.rows)[-_LAST_ROWS:])
    clocks = (row.seconds or row.values.get("train_runtime") for row in latest)
    return next(filter(None, clocks), None)
