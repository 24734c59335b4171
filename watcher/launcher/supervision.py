"""Watches each launch, and tells, rolls back and launches again as the policy says."""

import os
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from watcher.checkpoints.rollback import Rollback
from watcher.engine.run import Run
from watcher.files.errors import Unreadable
from watcher.launcher import diagnosis, nodes, policy, recovery, wording
from watcher.launcher.channel import Report
from watcher.launcher.follower import Follower
from watcher.launcher.injected.link import Resume
from watcher.launcher.launcher import Launcher, say
from watcher.launcher.monitor import Monitor
from watcher.launcher.options import has_daemon
from watcher.launcher.policy import Setback, Trouble
from watcher.launcher.screen import Topic
from watcher.model.errors import ActionError
from watcher.model.incident import Severity
from watcher.model.job import Failure
from watcher.model.message import Message
from watcher.present.alert_text import Subject
from watcher.rules import stall
from watcher.rules.stall_timer import FLOOR, MISSED_GAPS

_POLL, _QUICK_POLL = 0.1, 0.02
_NOTE_DESCENDANTS_EVERY = 30.0
_SIGNAL_COUNTS_FOR = 1800.0  # a job that lives on for longer than this has got over the signal
_LONGEST_START = 3600.0
_CATCH_UP = 10.0
_LAST_MESSAGES, _LAST_MESSAGES_IF_ENDED = 30.0, 5.0
_UNSEEN = (
    "no Trainer was seen, so only the exit status is watched. The command must use transformers'"
    " Trainer, and keep what is on PYTHONPATH. `watcher watch DIR` needs neither."
)


class Supervision:
    def __init__(self, launcher: Launcher, show: Callable[[Message], None]) -> None:
        self._launcher, self._options = launcher, launcher.options
        self._settings = launcher.options.settings
        self._healing = self._options.heals
        self._monitor = Monitor(self._options, launcher.state_dir, show)
        self._earlier: list[Setback] = []
        self._start_took: float | None = None  # from the launch to the first step

    def run(self) -> None:
        try:
            while self._supervise_launch():
                pass
        finally:
            self._send_the_rest()

    def _supervise_launch(self) -> bool:
        """Returns whether there is another."""
        assert self._launcher.channel
        self._follower = Follower(self._launcher.channel, self._monitor)
        self._obstacle = self._options.obstacle
        found = self._follow()
        run = recovery.judged(self._follower.training, self._settings)
        setback = self._diagnose(run, found)
        if setback is None:
            if not self._follower.starts:
                say(_UNSEEN)
            self._let_daemon_catch_up(run)
            return False
        if run:
            topic = Topic.SETBACK if found or setback.harms_weights else Topic.DEATH
            self._monitor.mute(run.path, topic)
            if setback.trouble is Trouble.DIED and not run.ended:
                recovery.note_death(run, setback.fault)
        refused = self._refusal(setback)
        if self._healing and not refused and not (refused := self._restart(run, setback)):
            return True
        self._tell_ending(run, setback, refused, ended=found is not None)
        self._let_daemon_catch_up(run)
        return False

    def _follow(self) -> Setback | None:
        """Until the command exits. Returns the setback if that is why it was ended."""
        job, follower = self._launcher.job, self._follower
        noted_at, warned = job.started_at, False
        while self._launcher.poll() is None:
            known = len(follower.starts)
            follower.take_reports()
            for start in follower.starts[known:]:
                self._check_resumed(start)
            now = time.monotonic()
            if follower.starts:
                self._start_took = self._start_took or now - job.started_at
            elif not warned and now - job.started_at > _LONGEST_START:
                warned = True
                fault = wording.never_began(now - job.started_at, Severity.WARNING, _UNSEEN)
                self._monitor.tell(wording.plain(self._subject(None), fault))
            if self._healing and now - noted_at > _NOTE_DESCENDANTS_EVERY:
                noted_at = now
                job.note_descendants()
            setback = self._healing and (follower.setback() or self._stuck_at_start())
            if setback and not self._deliberate_signals() and self._end_job(setback):
                return setback
            time.sleep(_QUICK_POLL if follower.is_awaited else _POLL)
        follower.take_reports()
        return None

    def _check_resumed(self, start: Report) -> None:
        checkpoint, scale = self._launcher.resumes.get(start.folder, (None, 1.0))
        here = [each for each in self._follower.starts if each.folder == start.folder]
        if here == [start] and ((checkpoint and not start.step) or start.lr_scale > scale):
            fault = wording.not_resumed(start.step, start.lr_scale, checkpoint, scale)
            subject = Subject(start.folder, os.path.basename(start.folder), start.host)
            self._monitor.tell(wording.plain(subject, fault), only_here=not start.is_main)

    def _stuck_at_start(self) -> Setback | None:
        """A first launch may take any time to load, but a later one has that to go by."""
        waited = time.monotonic() - self._launcher.job.started_at
        if self._follower.starts or self._start_took is None:
            return None
        if waited < max(FLOOR, MISSED_GAPS * self._start_took):
            return None
        return Setback(trouble=Trouble.HUNG, fault=wording.never_began(waited, Severity.CRITICAL))

    def _end_job(self, setback: Setback) -> bool:
        """Returns whether it did. If not, the job is left to itself from now on."""
        setback, training = self._in_context(setback, None), self._follower.training
        refused = self._refusal(setback)
        if training:
            self._monitor.mute(training.folder, Topic.SETBACK)
        if policy.ends_job(setback, refused):
            if not self._launcher.job.end():
                self._obstacle = "some of its processes would not end"
            return True
        run = recovery.judged(training, self._settings)
        self._tell_ending(run, setback, refused, ended=False)
        self._healing = False
        self._monitor.stop_healing(training.folder if training else None, setback.fault.rule)
        return False

    def _diagnose(self, run: Run | None, found: Setback | None) -> Setback | None:
        tail, signals = self._launcher.take_tail(), self._deliberate_signals()
        status = self._launcher.poll() or 0
        death = None if found else diagnosis.death(status, tail, run, signals)
        on_purpose = signals or (death and death.fault.cause in policy.ON_PURPOSE)
        # The last steps may have been quicker than the daemon, or the job may have died of them.
        harm = diagnosis.harm_to_weights(run) if run and self._healing and not on_purpose else None
        if found and run and not harm:
            found = diagnosis.as_of(found, run)
        setback = harm or found or death
        return self._in_context(setback, run) if setback else None

    def _in_context(self, setback: Setback, run: Run | None) -> Setback:
        starts, obstacle = self._follower.starts, self._obstacle
        stages = {(each.folder, each.stage) for each in starts}
        if any(each.several_nodes or not each.is_main for each in starts):
            obstacle = nodes.SEVERAL_NODES
        elif len(stages) > len({each.folder for each in starts}):
            obstacle = "it trains more than once in one folder, so a resume could mix them up"
        elif run and run.ended and setback.trouble is Trouble.DIED:
            obstacle = "training itself had finished"
        if not setback.good_step and (elsewhere := self._resumed_from_elsewhere()):
            setback = replace(setback, good_step=int(elsewhere.rpartition("-")[2]))
        return replace(setback, obstacle=obstacle)

    def _resumed_from_elsewhere(self) -> str | None:
        """The checkpoint that this launch was given, unless it is the present run's own."""
        training, resumes = self._follower.training, self._launcher.resumes
        if not resumes or (training and (training.folder in resumes or not training.step)):
            return None
        return list(resumes.values())[-1][0]

    def _refusal(self, setback: Setback) -> str | None:
        if self._deliberate_signals():
            return policy.ENDED_ON_PURPOSE
        return policy.refusal(
            setback, self._earlier, self._options.restarts, self._options.lr_scale
        )

    def _restart(self, run: Run | None, setback: Setback) -> str | None:
        """Returns why it could not."""
        if not self._launcher.job.end():
            return "some of its processes would not end"
        if run:
            self._monitor.mute(run.path, Topic.SETBACK)
        try:
            resumes, rollback = self._roll_back(run, setback)
        except (ActionError, Unreadable) as error:
            return str(error)
        if self._deliberate_signals():
            return policy.ENDED_ON_PURPOSE
        self._earlier.append(setback)
        attempt = f"{len(self._earlier)} of {self._options.restarts}"
        scale = list(resumes.values())[-1][1] if resumes else 1.0
        subject = self._subject(run)
        self._monitor.tell(wording.restart(subject, run, setback, attempt, rollback, scale))
        try:
            self._launcher.launch(resumes)
        except OSError as error:
            return f"the command could not be started again: {error.strerror or error}"
        return None

    def _roll_back(
        self, run: Run | None, setback: Setback
    ) -> tuple[dict[str, Resume], Rollback | None]:
        """The run that failed comes last."""
        training = self._follower.training
        if training is None:
            return dict(self._launcher.resumes), None
        if run is None:
            raise ActionError(f"{training.folder} cannot be read")
        resumes = {
            each.folder: (recovery.last_checkpoint(each.folder, self._settings), each.lr_scale)
            for each in self._follower.starts
            if each.folder != training.folder
        }
        is_here = any(each.step == setback.good_step for each in run.checkpoints)
        rollback = recovery.go_back(run, setback.good_step if is_here else 0, self._settings)
        checkpoint = rollback.path if rollback.step else self._resumed_from_elsewhere()
        scale = policy.next_scale(setback, training.lr_scale, self._options.lr_scale)
        return resumes | {training.folder: (checkpoint, scale)}, rollback

    def _tell_ending(
        self, run: Run | None, setback: Setback, refused: str | None, *, ended: bool
    ) -> None:
        expected = self._options.restarts > 0 and setback.fault.severity > Severity.INFO
        if run and self._launcher.poll() is not None:  # so that the advice is for a stopped run
            run.ledger.report(stall.DIED, stall.failed(Failure("none")), time.time(), run.seen.step)
        message = wording.ending(
            self._subject(run), run, setback, refused if expected else None, ended
        )
        # Another node's watcher, or the daemon, is telling the same.
        on_other_node = bool(self._follower.starts) and not self._follower.training
        by_daemon = run and not run.ended and not expected and has_daemon(self._settings, run.path)
        self._monitor.tell(message, only_here=on_other_node, by_daemon=bool(by_daemon))

    def _subject(self, run: Run | None) -> Subject:
        return wording.subject_of(run, self._options.command)

    def _deliberate_signals(self) -> list[signal.Signals]:
        launcher, since = self._launcher, time.monotonic() - _SIGNAL_COUNTS_FOR
        closed = [signal.SIGPIPE] if launcher.output and launcher.output.is_closed else []
        recent = [number for number, at in launcher.signals.received if at > since]
        return closed + [each for each in recent if each in diagnosis.DELIBERATE]

    def _let_daemon_catch_up(self, run: Run | None) -> None:
        """So that the last incidents are told, stored and acted on."""
        if run is None:
            return
        self._monitor.sweep()
        keep_waiting = self._patience(_CATCH_UP)
        while self._monitor.is_alive and keep_waiting():
            status = self._monitor.status(run.path)
            if status and status.has_caught_up_with(run):
                return
            time.sleep(_QUICK_POLL)

    def _send_the_rest(self) -> None:
        seconds = _LAST_MESSAGES_IF_ENDED if self._deliberate_signals() else _LAST_MESSAGES
        for name, why in self._monitor.stop(self._patience(seconds)).items():
            say(f"not every message reached {name}: {why}")

    def _patience(self, seconds: float) -> Callable[[], bool]:
        """Ends early at another signal."""
        received, deadline = self._launcher.signals.received, time.monotonic() + seconds
        count = len(received)
        return lambda: time.monotonic() < deadline and len(received) == count
