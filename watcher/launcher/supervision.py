"""Turns the daemon's loop beside the command, and gives it what only the launcher knows."""

import glob
import os
import re
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from watcher.daemon.loop import Loop
from watcher.engine.restart import patience_at
from watcher.engine.run import Run
from watcher.jobs import exit_record
from watcher.jobs.state import Child, JobEvidence, Signal, job_state
from watcher.launcher import relaunch, restarting, resuming
from watcher.launcher.any_script import AnyScript
from watcher.launcher.injected.link import PATIENCE, REPORTS
from watcher.launcher.injected.records import Began, Dropped, Ended, Saved, Stepped
from watcher.launcher.job_link import JobLink
from watcher.launcher.launcher import Launcher, say
from watcher.launcher.options import Options, folder_watch, has_daemon
from watcher.launcher.outcome_messages import OutcomeMessages, why_refused
from watcher.launcher.own_loop import close_loop, open_loop, patience
from watcher.launcher.reports import Report
from watcher.launcher.restart_log import RestartLog
from watcher.launcher.trainings import Trainings
from watcher.model.action import ActionError
from watcher.model.job import ON_PURPOSE, Failure, JobState
from watcher.model.message import Kind, Message
from watcher.model.restart import (
    EndJob,
    JobAction,
    Launch,
    Life,
    Restart,
    RestartPolicy,
    RestartState,
)
from watcher.model.snapshot import Checkpoint, Revision
from watcher.rules import stall
from watcher.scan.events import Interest, open_events
from watcher.settings import Watch

_TURN, _QUICK_TURN = 0.1, 0.02
_PAUSE = 3.0  # a longer gap between two turns was Ctrl-Z or `scontrol suspend`
_NOTE_DESCENDANTS_EVERY = 30.0
_LAST_LOOK = 20.0  # a mount may hang
_SCRIPTS = (".py", ".sh", ".yaml", ".yml")
_NEVER_BEGAN = Failure("hung", "The relaunch showed no sign of life before it began to train")


def supervise(launcher: Launcher, show: Callable[[Message], None]) -> None:
    """Watch the command, through all its restarts, until it has exited for good."""
    assert launcher.link
    finishes: list[Message] = []

    def note_and_show(message: Message) -> None:
        if message.kind is Kind.FINISHED:
            finishes.append(message)
        show(message)

    loop = open_loop(launcher, note_and_show)
    script = AnyScript(launcher, _name_of(launcher.options))
    events = open_events(bool, lambda _: loop.wake())  # the job waits for some of its reports
    events.watch(str(launcher.link.folder / REPORTS), Interest.REWRITE)
    try:
        Supervision(launcher, launcher.link, loop, script).run(finishes)
    finally:
        if not script.logs:
            script.close()
        close_loop(launcher, loop)


class Supervision:
    """Hands the loop the facts of each launch, and carries out the restarts that it decides."""

    def __init__(self, launcher: Launcher, link: JobLink, loop: Loop, script: AnyScript) -> None:
        self._launcher, self._link, self._loop = launcher, link, loop
        self._options = options = launcher.options
        self._policy = RestartPolicy(
            restarts=options.restarts,
            lr_scale=options.lr_scale,
            resume_with=options.resume_with is not None,
            names_checkpoint=relaunch.needs_checkpoint(options.resume_with or ""),
        )
        self._script = script
        self._messages = OutcomeMessages(loop, options)
        # It stands for the command while no folder is known.
        self._command = Run(path=os.getcwd(), name=_name_of(options))
        self._folder: str | None = None  # of the present run
        self._restarts = RestartLog()
        self._steps_at: dict[float, int] = {}  # the run's step when each signal came
        self._action: JobAction | None = None  # decided, and not yet carried out
        self._is_sweep = False
        self._turned_at = self._noted_at = time.monotonic()
        self._begin_launch()

    def run(self, finishes: Sequence[Message]) -> None:
        """Follow the command to its last exit. `finishes` fills up with the finish notices."""
        while True:
            if self._action:
                self._act(self._action)
            elif self._launcher.poll() is None:
                self._follow()
            elif not self._judge_exit():
                break
        if self._is_sweep:
            self._messages.tell_of_sweep(finishes, self._trainings)

    def _begin_launch(self) -> None:
        self._trainings = Trainings(self._launcher.plans)
        self._waiting: tuple[Report, float] | None = None  # the job does, until this deadline
        self._outcome: JobState | None = None
        self._ended_for: Failure | None = None
        self._last_save: Checkpoint | None = None  # of a job with no run, once it has exited
        self._old_rows: Revision | None = None  # of a script that takes no plans, at its relaunch
        self._old_step = 0  # the last of those rows

    def _follow(self) -> None:
        """Take one turn beside the running job."""
        self._take_reports()
        self._follow_script()
        self._look_for_life()
        self._turn(_QUICK_TURN if self._waiting else _TURN)
        if self._waiting and not self._action:
            report, deadline = self._waiting
            if time.monotonic() > deadline or self._is_settled():
                self._link.answer(report)
                self._waiting = None

    def _judge_exit(self) -> bool:
        """Judge the run with the exit status as evidence. Returns whether a restart follows."""
        self._take_reports()
        self._follow_script(has_exited=True)
        self._link.restore()
        if self._policy.names_checkpoint and not (self._folder or self._trainings.only_loading):
            self._last_save = self._script.last_save()
        self._loop.look_now()
        self._settle()
        if self._action:  # its last rows were reason enough
            return True
        run, ending = self._run, self._launcher.exit()
        signals = (Signal(n, at, self._steps_at.get(at)) for n, at in ending.received)
        if (refused := self._trainings.refused) and refused.exits:
            self._ended_for = Failure("none", why_refused(refused), by_watcher=True)
        child = Child(ending.status, ending.tail, tuple(signals), self._ended_for)
        seen = run.seen
        if ending.status and self._restarts.all and not self._trainings.latest:
            seen = replace(seen, failure=None)  # that is the record of the launch before
        self._outcome = job_state(JobEvidence(seen=seen, now=time.time(), child=child))
        if self._outcome.failure and self._outcome.failure.cause not in ON_PURPOSE:
            self._launcher.forget_signals()
        self._restarts.note_outcome(RestartState.NEVER_BEGAN)
        if run.has_folder and (self._outcome.failure or not run.ended):
            exit_record.write(run.path, run.seen, self._outcome)
        self._messages.tell_of_exit(self._trainings, self._outcome, self._restarts.all)
        self._settle()
        return self._action is not None

    def _act(self, action: JobAction) -> None:
        """End the job, and launch it again if that is the plan."""
        keep_waiting = patience(self._launcher, _LAST_LOOK)
        while self._loop.is_keeping and keep_waiting():  # a rollback would race it
            self._turn(_QUICK_TURN)
        run, trainings = self._run, self._trainings
        seen = None if run is self._command else run.seen
        self._ended_for = None
        if self._launcher.poll() is None:
            self._ended_for = restarting.ended_for(action.setback)
        if isinstance(action, EndJob):
            try:
                restarting.end_job(self._launcher, run.path, seen, action.setback)
            except ActionError as error:
                say(f"cannot end the job: {error}")
        else:
            self._messages.prepare(run, action)
            self._restarts.all.append(
                restarting.restart_job(self._launcher, action, seen, trainings)
            )
        self._action, self._turned_at = None, time.monotonic()
        if isinstance(action, Restart) and self._restarts.last_is(RestartState.LAUNCHED):
            self._begin_launch()
            if self._folder == self._script.folder:
                if self._launcher.output:
                    self._launcher.output.catch_up()
                self._loop.look_now()
                self._settle()
                self._old_rows, self._old_step = self._run.seen.revision, self._run.seen.step

    def _settle(self) -> None:
        """Turn until all that is on disk is judged and kept, or an action on the job begins."""
        keep_waiting = patience(self._launcher, _LAST_LOOK)
        self._turn(0)
        while not (self._action or self._is_settled()) and keep_waiting():
            self._turn(_QUICK_TURN)

    def _is_settled(self) -> bool:
        return not (self._loop.is_looking or self._loop.is_keeping)

    def _turn(self, wait: float) -> None:
        """Give the loop the launch as it stands, let it judge, and note what it has decided."""
        loop = self._loop
        if (paused := time.monotonic() - self._turned_at) > _PAUSE:
            loop.shift(paused)  # the job was held up too
        if not self._action:
            self._messages.tell_of_plan(
                self._restarts.all, self._trainings, exited=self._outcome is not None
            )
            self._give_launch()
        loop.turn(wait)
        self._turned_at = time.monotonic()
        self._action = self._action or loop.runs.take_job_action()
        if self._old_rows and self._run.seen.revision != self._old_rows:
            self._restarts.note_outcome(RestartState.TRAINING)
        self._messages.tell_what_the_daemon_cannot(self._run)

    def _give_launch(self) -> None:
        runs = self._loop.runs
        launch, now = self._launch(), self._loop.now()
        if self._folder:
            runs.follow(self._folder, launch, now)
        has_news = self._outcome and (self._outcome.failure or self._command.ledger.entries)
        if has_news and self._run is self._command:
            runs.follow_command(self._command, self._watch(None), launch, now)

    @property
    def _run(self) -> Run:
        return (self._folder and self._loop.run_at(self._folder)) or self._command

    def _launch(self) -> Launch:
        trainings, launcher, run = self._trainings, self._launcher, self._run
        began, refused = trainings.latest, trainings.refused
        is_lost = run is self._command and self._outcome is not None
        return Launch(
            policy=self._policy,
            restarts_used=self._restarts.used,
            earlier=tuple(map(self._as_told, self._restarts.present)),
            running=self._outcome is None or launcher.poll() is None,
            outcome=self._outcome,
            on_purpose=trainings.ended_on_purpose
            or (self._outcome is None and launcher.is_asked_to_end(run.seen.progress_at)),
            life=self._life(),
            several_nodes=trainings.several_nodes or self._options.obstacle is not None,
            began_at=began.step if began else 0 if self._script_trains else None,
            old_step=self._old_step,
            pid=began.pid if began else None,
            resumable=(began.can_resume and not is_lost) if began else trainings.plan is not None,
            only_loading=trainings.only_loading and self._folder != self._script.folder,
            other_work=trainings.other_work,
            keeps_its_best=trainings.keeps_its_best,
            compares_rates=began is not None and began.compares_rates,
            unsaved_stage=trainings.has_unsaved_stage,
            is_trial=began is not None and began.is_trial,
            in_sweep=trainings.in_sweep,
            moved_on=self._restarts.last_is(RestartState.MOVED_ON),
            plan_refused=refused is not None and refused.exits,
            checkpoint_elsewhere=self._last_save or trainings.checkpoint_elsewhere,
            lr_scale=trainings.lr_scale,
            can_drop=began is not None and began.can_drop,
            over_budget_from=trainings.over_budget_from,
            failed_step=trainings.failed_step,
            error=trainings.error,
        )

    @property
    def _script_trains(self) -> bool:
        """Whether a script that takes no plans has logged rows in the present launch."""
        is_new = self._old_rows is None or self._restarts.last_is(RestartState.TRAINING)
        return self._folder == self._script.folder and is_new

    def _as_told(self, restart: Restart) -> Restart:
        """Return a restart as still under way until it is told, so that no alert overtakes it."""
        if restart.state is RestartState.TRAINING and not self._messages.has_told(restart):
            return replace(restart, state=RestartState.LAUNCHED)
        return restart

    def _take_reports(self) -> None:
        for report in self._link.new_reports():
            before = self._trainings.latest
            self._trainings.take(report)
            match report:
                case Began(is_main=True):
                    self._begin_training(report, before)
                case Stepped() if began := self._trainings.latest:
                    resuming.note_scale(report.training.folder, began.pid, report.lr_scale)
                    self._restarts.note_progress(report)
                case Dropped():
                    self._restarts.note_progress(report)
                case Ended():  # so that it is judged before the script's next training begins
                    self._loop.look_now()
            if isinstance(report, Saved) or (isinstance(report, Began) and report.is_main):
                self._loop.look_now()
                self._waiting = report, time.monotonic() + PATIENCE
        for _, at in self._launcher.signals.received:
            self._steps_at.setdefault(at, self._run.seen.step)

    def _begin_training(self, began: Began, before: Began | None) -> None:
        folder, restarts = began.training.folder, self._restarts
        is_next = before is not None and before.training != began.training
        if is_next:
            restarts.begin_next_training()
        restarts.note_beginning(began, had_plan=self._trainings.plan is not None)
        if self._folder and self._folder != folder:
            earlier = tuple(each for each in restarts.all if each.run == self._folder)
            left = Launch(earlier=earlier, running=True, life="busy", in_sweep=self._is_sweep)
            self._loop.runs.unfollow(self._folder, left, self._loop.now())
        if restarts.last_is(RestartState.MOVED_ON):
            restarts.begin_next_training()
        self._is_sweep = self._trainings.in_sweep or (self._is_sweep and before is not None)
        self._folder, self._outcome = folder, None
        self._script.close()
        self._messages.tell_of_source(f"the run in {folder}")
        resuming.note_scale(folder, began.pid, began.lr_scale)
        self._loop.add_watch(self._watch(folder))

    def _follow_script(self, *, has_exited: bool = False) -> None:
        """Watch what the job prints and writes, as long as no framework has reported a run."""
        script = self._script
        script.look(has_exited=has_exited)
        if script.logs and self._folder is None and not self._trainings.is_other_node:
            log = script.structured_log
            # A daemon may see a log, but never what is printed.
            settings = self._options.settings
            watch = (
                self._watch(os.path.dirname(log)) if log else folder_watch(os.getcwd(), settings)
            )
            self._folder = script.folder
            path = glob.escape(script.folder)
            self._loop.add_watch(replace(watch, path=path, keep_last_good=False, stop=()))
            self._messages.tell_of_source(f"the loss from {script.source}")
        if self._folder == script.folder and script.list_files(self._run.seen.judgement.incidents):
            self._loop.look_now()

    def _watch(self, folder: str | None) -> Watch:
        """Return the settings for a run's folder, or for the command itself."""
        options = self._options
        watch = folder_watch(folder or self._command.path, options.settings)
        if folder is None:  # of several nodes, that of rank 0 tells
            notify = () if self._trainings.is_other_node else watch.notify
            return replace(watch, notify=notify, command=(), keep_last_good=False)
        if has_daemon(options.settings, folder):  # which sends the alerts and runs the commands
            watch = replace(watch, notify=options.own_destinations, command=())
        return replace(watch, keep_last_good=watch.keep_last_good or options.heals)

    def _look_for_life(self) -> None:
        trainings, job = self._trainings, self._launcher.job
        began = trainings.latest
        self._launcher.life.look(
            step=self._run.seen.step if began or self._script_trains else None,
            has_stepped=trainings.stepped is not None or self._script_trains,
            pids=[began.pid] if began and began.host == self._loop.dispatcher.host else [],
            run=self._folder,
        )
        if (
            self._restarts.last_is(RestartState.LAUNCHED)
            and self._folder
            and self._life() == "none"
        ):
            self._outcome = JobState(state="ended", failure=_NEVER_BEGAN)
            self._restarts.note_outcome(RestartState.NEVER_BEGAN)
        if self._options.heals and time.monotonic() - self._noted_at > _NOTE_DESCENDANTS_EVERY:
            self._noted_at = time.monotonic()
            job.note_descendants()

    def _life(self) -> Life:
        run, life = self._run, self._launcher.life
        after = run.timer.limit(stall.RULE.of(folder_watch(run.path, self._options.settings).rules))
        after *= patience_at(run.seen.step, self._restarts.present)
        if life.is_hung(after / 2):
            return "none" if life.is_hung(after) else "fading"
        return "busy" if life.lifeless_for > after / 2 else "alive"


def _name_of(options: Options) -> str:
    """Name a command by its script. Its other arguments may hold secrets."""
    words = re.split(r"""[\s;&|"']+""", " ".join(options.command))  # as in `bash -c`
    scripts = [each for each in words if each.endswith(_SCRIPTS) and "=" not in each]
    return os.path.basename((scripts or options.command)[0])
