"""Sends what only the launcher can tell: how a relaunch or a `--resume` really went."""

import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from watcher.daemon.loop import Loop
from watcher.engine.routing import LOG
from watcher.engine.run import Run
from watcher.launcher.injected.records import Ended, Refused
from watcher.launcher.launcher import say
from watcher.launcher.options import Options, folder_watch, has_daemon
from watcher.launcher.trainings import Trainings
from watcher.model.incident import ACTION, Severity
from watcher.model.job import JobState
from watcher.model.message import DestinationKind, Fact, Message
from watcher.model.restart import Reason, Restart, RestartState
from watcher.model.text import number
from watcher.present import alert_text, messages, restarts
from watcher.present.views import View

_LONGEST_WAIT = 120.0  # for a relaunch's first step, before its restart is told anyway
_UNSEEN = (
    "no loss shows in the job's output or in a log that it writes, so only its exit is watched."
    " If the loss has another name, give that under `keys` in a config."
)
_FIRST_WORD = 60.0  # seconds after which a job with no metrics is said to have none
_LONGEST_START = 3600.0
_REFUSALS = {
    "other_training": "The script now trains something else in this folder",
    "ranks": "Some rank cannot see the checkpoint, or watcher's state folder (`state_dir`)",
    "checkpoint_gone": "The checkpoint is no longer on disk",
}


class OutcomeMessages:
    """Words and sends each outcome once, beside the alerts that the loop sends."""

    def __init__(self, loop: Loop, options: Options) -> None:
        self._loop, self._options = loop, options
        self._started_at = time.monotonic()
        self._alert: Message | None = None  # for the fault behind the latest restart
        self._has_source = False
        self._said: set[object] = set()

    def prepare(self, run: Run, restart: Restart) -> None:
        """Word the fault now, since the rollback takes it out of the run's history."""
        host, now = self._loop.dispatcher.host, self._loop.now()
        self._alert = messages.about_setback(run, View(run), restart, host, now)

    def has_told(self, restart: Restart) -> bool:
        return restart.at in self._said

    def tell_of_plan(self, made: Sequence[Restart], trainings: Trainings, *, exited: bool) -> None:
        """Tell of the latest restart once its outcome is known, and of a plan that went amiss."""
        if made and self._alert:
            self._tell_of_restart(made[-1], self._alert, is_over=exited or bool(trainings.ended))
        elif trainings.plan:
            self._tell_of_resume(trainings)
        elif not (self._has_source or trainings.is_other_node):
            waited = time.monotonic() - self._started_at
            if waited > _FIRST_WORD and not trainings.only_loading and self._is_new(_UNSEEN):
                say(f"no metrics yet: {_UNSEEN}", apart=True)
            if waited > _LONGEST_START:
                self._notify(os.getcwd(), "training has not begun", f"After an hour, {_UNSEEN}")
        if (refused := trainings.refused) and not refused.exits:  # else its end is the alert
            self._notify(refused.training.folder, "did not resume", f"{why_refused(refused)}.")

    def tell_of_exit(
        self, trainings: Trainings, outcome: JobState, made: Sequence[Restart]
    ) -> None:
        if self._alert and not (self._has_source or outcome.failure):  # no run tells of its end
            self._send(restarts.finish_without_run(made, self._alert))
        is_known = outcome.failure or self._has_source or trainings.is_other_node or self._alert
        if not is_known and self._is_new(_UNSEEN):
            say(f"no metrics: {_UNSEEN}")

    def tell_of_source(self, source: str) -> None:
        """Say on the terminal, the first time, where the job's metrics were found."""
        if not self._has_source:
            self._has_source = True
            say(f"watching {source}", apart=True)

    def tell_of_sweep(self, finishes: Sequence[Message], trainings: Trainings) -> None:
        """Send one summary in place of a notice for each trial."""
        if finishes and trainings.count == 1:  # the sweep launches each trial apart
            self._send(finishes[-1], but=[LOG.name])
        elif finishes:
            named, failed = by_trial(finishes, trainings.endings)
            self._send(restarts.sweep_summary(named, failed, trainings.count))

    def tell_what_the_daemon_cannot(self, run: Run) -> None:
        """Where a daemon sends the run's alerts, add why there is no restart."""
        options = self._options
        for entry in run.ledger.open_entries():
            reason = entry.not_restarted
            if reason and reason is not Reason.ON_PURPOSE and self._is_new((entry.id, reason)):
                text = restarts.why_not(run, entry)
                if text and run.has_folder and has_daemon(options.settings, run.path):
                    self._notify(run.path, "not restarted", text, but=options.own_destinations)

    def _tell_of_restart(self, restart: Restart, alert: Message, *, is_over: bool) -> None:
        if restart.state is RestartState.FAILED:
            return  # the fault's own alert goes out
        is_training = restart.state is RestartState.TRAINING and not is_over
        is_under_way = is_training or restart.state is RestartState.LAUNCHED
        is_known = not is_under_way or restart.lr_scale is not None or restart.plan.by_words
        if not is_known and self._loop.now() - restart.at < _LONGEST_WAIT:
            return
        if self._is_new(restart.at):
            self._send(restarts.message(restart, alert))
            self._said |= {(restart.at, "outcome")} if is_known else set()
        elif is_known and self._is_new((restart.at, "outcome")):
            is_news = restart.state is not RestartState.NEVER_BEGAN  # which has its own alert
            if is_news and not restarts.went_as_planned(restart):
                self._send(restarts.message(restart, alert))

    def _tell_of_resume(self, trainings: Trainings) -> None:
        plan, began, stepped = trainings.plan, trainings.latest, trainings.stepped
        if not (plan and began and stepped and not trainings.refused):
            return
        folder, wanted = plan.training.folder, plan.lr_scale
        if began.plan and wanted and not restarts.is_same_scale(stepped.lr_scale, wanted):
            text = (
                f"It trains at {number(stepped.lr_scale)} times the script's rate, and not at"
                f" {number(wanted)} times: watcher cannot change this schedule."
            )
            self._notify(folder, "learning rate not changed", text)
        elif began.training.folder == folder and trainings.count == 1 and not began.step:
            text = f"Training began at step 0, and not from {plan.checkpoint}."
            self._notify(folder, "did not resume", text)

    def _notify(self, folder: str, headline: str, text: str, but: Sequence[str] = ()) -> None:
        if self._is_new((folder, headline, text)):
            host, now = self._loop.dispatcher.host, self._loop.now()
            subject = alert_text.Subject(folder, os.path.basename(folder), host)
            self._send(alert_text.notice_message(subject, ACTION, headline, text, now), but)

    def _send(self, message: Message, but: Sequence[str] = ()) -> None:
        dispatcher, watch = self._loop.dispatcher, folder_watch(message.run, self._options.settings)
        audience = dispatcher.audience(watch, [message.run], self._loop.now())
        wanting = audience.wanting(message.rule, Severity.WARNING)
        names = [r.name for r in wanting if r == LOG or r.kind is not DestinationKind.ALERTMANAGER]
        names = [each for each in names if each not in but]
        dispatcher.send(names, replace(message, created_at=self._loop.now()))

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._said
        self._said.add(key)
        return is_new


def by_trial(
    finishes: Sequence[Message], endings: Sequence[Ended]
) -> tuple[list[Message], list[Fact]]:
    """Number the finishes of trials that share a folder, and list the trials that raised."""
    named, failed = list(finishes), []
    for folder in dict.fromkeys(each.training.folder for each in endings):
        here = [each for each in endings if each.training.folder == folder]
        name = os.path.basename(folder)
        names = [f"{name} (training {n + 1})" if here[1:] else name for n in range(len(here))]
        trials = list(zip(names, here, strict=True))
        failed += [
            Fact(label, f"{e.error} at step {e.step}")
            for label, e in trials
            if e.how == "exception"
        ]
        returned = [label for label, each in trials if each.how != "exception"]
        places = [at for at, each in enumerate(finishes) if each.run == folder]
        if here[1:] and len(places) == len(returned):  # else a finish went unseen
            for at, label in zip(places, returned, strict=True):
                named[at] = replace(finishes[at], name=label)
    return named, failed


def why_refused(refused: Refused) -> str:
    text = _REFUSALS[refused.reason]
    text += f" ({', '.join(refused.differences)})." if refused.differences else "."
    then = "stopped before it overwrote anything" if refused.exits else "went on without it"
    return f"{text} The job did not take up {refused.plan.checkpoint or 'the run'}, and {then}"
