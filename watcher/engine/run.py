"""All that is known about one run, and how an observation changes it."""

from itertools import pairwise

from msgspec import Struct, field, structs

from watcher.engine.gauges import Gauges
from watcher.engine.history import History
from watcher.incidents.ledger import REMEMBERED, Entry, Ledger
from watcher.incidents.wording import DIED
from watcher.model.codec import pack, unpack
from watcher.model.incident import Fault, Incident, Severity
from watcher.model.observation import Checkpoint, Ending, Observation, Rewind
from watcher.model.rows import Memory, Row
from watcher.rules import stall
from watcher.rules.base import Context

_ROWS_FOR_RHYTHM = 10


class Run(Struct, kw_only=True):
    """The bulky parts stay packed between observations, so that an idle run costs little."""

    path: str
    name: str
    seen: Observation = field(default_factory=Observation)  # the latest, without its rows
    ledger: Ledger = field(default_factory=Ledger)
    pulse: stall.Pulse = field(default_factory=stall.Pulse)
    settled: bytes = b""  # the History up to the newest checkpoint
    live: bytes = b""  # the same with the live rows on top, if there are any
    packed_gauges: bytes = b""
    loss_step: int = 0  # of the latest loss; a checkpoint after it is only presumed healthy
    last_save: Checkpoint | None = None
    problem_since: float | None = None
    blind: dict[str, str] = {}
    dormant: bool = False  # it was already over when watching began, so nobody is told
    abandoned: bool = False
    finish_told: bool = False

    @property
    def ended(self) -> bool:
        return self.seen.ending in (Ending.FINISHED, Ending.STOPPED_EARLY)

    @property
    def active(self) -> bool:
        return not (self.ended or self.dormant or self.abandoned)

    @property
    def stalled(self) -> Entry | None:
        return self.ledger.open_for(DIED) or self.ledger.open_for("stall")

    @property
    def incidents(self) -> list[Incident]:
        return [entry.incident for entry in self.ledger.entries if not entry.dropped]

    def history(self) -> History:
        return _history(self.live or self.settled)

    def gauges(self) -> Gauges:
        return unpack(self.packed_gauges, Gauges) if self.packed_gauges else Gauges()

    def observe(
        self,
        found: Observation,
        context: Context,
        now: float,
        *,
        as_it_happened: bool = False,
        rejudging: bool = False,
    ) -> None:
        """Take in one look at the run.

        `as_it_happened`: the run was under watch, so a change is from now whatever its files say.
        `rejudging`: the history comes again only because the rules have changed.
        """
        context.max_steps = found.max_steps
        newer = (found.progress_at or 0) > (self.seen.progress_at or 0)
        rewritten = found.new_run or (found.rewind is Rewind.EVERYTHING and not rejudging)
        moved = newer or found.step > self.seen.step or found.new_run
        if self.ended and not moved:  # the file that showed the end may have been tidied away
            found = structs.replace(found, ending=self.seen.ending)
        went_back = found.new_run or ((moved or rewritten) and found.step < self.seen.step)
        if went_back or rejudging:
            self._reset_gauges(found, now, went_back)

        history = self._judge_rows(found, context, now, rewritten, went_back, rejudging)
        saves = self._new_saves(found)
        gauges = self.gauges()
        if not history.clocked:
            gauges.time_saves(saves, context, self.ledger, now)
        elif self.ledger.open_for("throughput_drop"):
            self.ledger.report("throughput_drop", None, now, found.step)
        self.packed_gauges = pack(gauges)
        self._feel_pulse(found, saves, history, now, moved, as_it_happened)
        self._note_problem(found, now)

        losses = history.curves.named.get("loss")
        self.loss_step = losses.recent[-1][0] if losses else 0
        self.last_save = saves[-1] if saves else self.last_save
        stepped = found.step != self.seen.step
        self.seen = structs.replace(found, rows=[], live_rows=[])
        if went_back or (stepped and not self.ended):
            self.finish_told = False
        if moved:
            self.dormant = self.abandoned = False
        self.blind = history.blind(context)
        self._see_by_gauges(gauges, context, history.clocked)
        guessing = self.pulse.least == stall.UNKNOWN_RHYTHM and context.rules.stall.after is None
        if guessing and context.rules.stall.enabled and found.checkpoints and not self.ended:
            self.blind["stall"] = stall.NO_RHYTHM
        self.report_failures(history.failures | gauges.failures, now)

    def report_failures(self, failures: dict[str, str], now: float) -> None:
        """Watcher's own bugs are incidents too, or its silence could not be trusted."""
        causes = "; ".join(f"{part} raised {error}" for part, error in failures.items())
        fault = Fault(
            rule="internal_error",
            severity=Severity.WARNING,
            message=f"Watcher could not judge all of this run: {causes}.",
            advice="Faults may be missed here. Please report this as a bug in watcher.",
        )
        self.ledger.report(fault.rule, fault if failures else None, now, self.seen.step)

    def weigh(self, memory: tuple[Memory, ...], context: Context, now: float) -> None:
        """Take in what the probes attribute to this run."""
        context.max_steps = self.seen.max_steps
        gauges = self.gauges()
        gauges.weigh(Row(self.seen.step, {}, seconds=now, memory=memory), context, self.ledger, now)
        self.packed_gauges = pack(gauges)
        self._see_by_gauges(gauges, context, clocked=True)

    def _judge_rows(
        self,
        found: Observation,
        context: Context,
        now: float,
        rewritten: bool,
        went_back: bool,
        rejudging: bool,
    ) -> History:
        if found.rewind is Rewind.EVERYTHING or found.new_run:
            self.settled = b""
        if found.rewind is not Rewind.NOTHING or found.rows or found.new_run:
            self.live = b""
        history = self.history()
        incidents = history.book.incidents
        if found.rows:
            history.feed(found.rows, context)
            self.settled = _packed(history)
        if found.live_rows:
            history.feed(found.live_rows, context)
            self.live = _packed(history)

        ledger = self.ledger
        why = _why_dropped(found, rewritten or went_back, rejudging)
        if found.new_run:
            ledger.forgotten_until = -1
            for entry in ledger.entries:
                ledger.drop(entry, why, found.step, now)
        elif went_back:
            ledger.forgotten_until = min(ledger.forgotten_until, found.step)
        first_new = ledger.next_id
        for entry in ledger.reconcile(incidents, now, exact=rewritten):
            if entry.incident.is_open or rewritten or went_back:
                ledger.drop(entry, why, found.step, now)
        for entry in ledger.entries:
            end_step = entry.incident.end_step
            if rejudging and entry.id >= first_new and end_step is not None:
                entry.done = end_step <= self.seen.step
            elif went_back and entry.incident.is_open and entry.incident.fault.good_step:
                entry.told.clear()  # the resume did not get behind the trouble: say so again
        return history

    def _reset_gauges(self, found: Observation, now: float, went_back: bool) -> None:
        self.packed_gauges = b""
        if went_back:
            self.last_save = None
        for cause in ("throughput_drop", "memory_ceiling"):
            if entry := self.ledger.open_for(cause):
                self.ledger.drop(entry, _why_dropped(found, went_back, True), found.step, now)

    def _new_saves(self, found: Observation) -> list[Checkpoint]:
        after = self.last_save.step if self.last_save else -1
        return [each for each in found.checkpoints if not each.kept and each.step > after]

    def _feel_pulse(
        self,
        found: Observation,
        saves: list[Checkpoint],
        history: History,
        now: float,
        moved: bool,
        as_it_happened: bool,
    ) -> None:
        pulse = self.pulse
        if found.new_run or found.live_log != self.seen.live_log:
            pulse.gaps = []
        if found.process:  # the callback's signs of progress come far more often than its rows
            if moved and as_it_happened and found.process == self.seen.process:
                pulse.learn([now - pulse.progress_at])
        elif found.live_log:
            latest = (found.live_rows or found.rows)[-_ROWS_FOR_RHYTHM:]
            clock = [row.seconds for row in latest if row.seconds is not None]
            waited = [now - pulse.progress_at] if moved and as_it_happened else []
            pulse.learn([later - earlier for earlier, later in pairwise(clock)] or waited)
        else:
            times = [each.written_at for each in (self.last_save, *saves) if each]
            pulse.learn([later - earlier for earlier, later in pairwise(times)])

        pulse.evaluation = 0.0 if found.process else history.longest_eval
        pulse.least = stall.FLOOR
        if not found.live_log and not pulse.gaps:
            pulse.least = stall.UNKNOWN_RHYTHM
        elif found.live_log and not found.process and not pulse.evaluation:
            pulse.least = stall.UNSEEN_EVALUATION

        def when(file_time: float | None) -> float:
            return now if as_it_happened else min(now, file_time or now)

        if moved or not pulse.progress_at:
            pulse.progress_at = when(found.progress_at or found.activity_at)
        if (found.activity_at or 0) > (self.seen.activity_at or 0):
            pulse.activity_at = when(found.activity_at)

    def _note_problem(self, found: Observation, now: float) -> None:
        if not found.problem:
            self.problem_since = None
        elif self.problem_since is None or found.saving != self.seen.saving:
            self.problem_since = now

    def _see_by_gauges(self, gauges: Gauges, context: Context, clocked: bool) -> None:
        kinds = {curve.kind for curve in gauges.curves.named.values()}
        if not clocked and gauges.saves.measured:
            self.blind.pop("throughput_drop", None)
        if "memory" in kinds and not gauges.memory.blind(context):
            self.blind.pop("memory_ceiling", None)


def _history(packed: bytes) -> History:
    return unpack(packed, History) if packed else History()


def _packed(history: History) -> bytes:
    book = structs.replace(history.book)
    book.prune(REMEMBERED)
    return pack(structs.replace(history, book=book))


def _why_dropped(found: Observation, resumed: bool, rejudging: bool) -> str:
    if found.new_run:
        return "the folder now holds a new run"
    if resumed:
        return f"the run was resumed from an earlier point and is now at step {found.step}"
    return "the rules were changed" if rejudging else "the checkpoint's fuller rows do not show it"
