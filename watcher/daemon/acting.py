"""Decides on the opt-in actions, and carries them out away from the main loop."""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import structlog
from msgspec import structs

from watcher.actions.command import run_command
from watcher.actions.errors import ActionError, CheckpointGoneError
from watcher.actions.keep import keep, release
from watcher.actions.stop import request_stop
from watcher.daemon.reports import Acted, Inbox
from watcher.engine.run import Run
from watcher.engine.views import good_before, run_record
from watcher.incidents import last_good
from watcher.incidents.ledger import Entry
from watcher.model.incident import SIDE_NAN, Fault, Severity
from watcher.model.observation import Checkpoint
from watcher.model.status import IncidentRecord
from watcher.settings import Command, Settings, Watch

_KEEP = "keep_last_good"
_WORTH_GOING_BACK = (*last_good.DAMAGING, "eval_regression")
_COMMANDS_AT_ONCE = 8  # a full disk can break a thousand runs in one sweep

Job = Callable[[], None]
Work = Callable[[], str]  # returns how it went, or raises ActionError

log = structlog.get_logger()


class Actions:
    def __init__(self, inbox: Inbox, settings: Settings) -> None:
        self.settings = settings
        self._inbox = inbox
        self._due: list[tuple[str | None, Acted, Work]] = []
        self._lanes: dict[str | None, SimpleQueue[Job]] = {}
        self._pinned: dict[str, list[Checkpoint]] = {}

    def consider(self, run: Run, watch: Watch) -> None:
        if watch.keep_last_good:
            self._pin(run, watch)
        elif run.ledger.open_for(_KEEP):
            self._inbox.put(Acted(path=run.path, entry=None, action=_KEEP, outcome="Turned off."))
        for entry in [] if run.dormant else _actionable(run):
            rule = entry.incident.fault.rule
            if rule in watch.stop and "stop" not in entry.actions and not run.ended:
                self._stop(run, watch, entry)
            for number, command in enumerate(watch.command):
                if rule in command.rules and set(entry.acted_as).isdisjoint(command.rules):
                    action = f"command {number} for {rule}"
                    text = self._command(command, run_record(run, entry), entry.id, action)
                    entry.actions[action] = text
            if rule not in entry.acted_as:
                entry.acted_as.append(rule)

    def on_finish(self, run: Run, watch: Watch) -> list[str]:
        good = last_good.to_resume(run.resumable, run.incidents)
        finish = IncidentRecord(
            run=run.path,
            rule="finished",
            severity=Severity.INFO,
            step=run.seen.step,
            end_step=run.seen.step,
            metric=None,
            value=None,
            message=f"Training ended at step {run.seen.step}.",
            last_good_checkpoint=good.path if good else None,
        )
        commands = [command for command in watch.command if finish.rule in command.rules]
        return [self._command(command, finish, None, "command") for command in commands]

    def launch(self, *, stored: bool) -> None:
        """Call once the decisions are committed: a crash may skip an action, never repeat it."""
        due, self._due = self._due, []
        for lane, blank, work in due:
            job = partial(self._carry_out, blank, work if stored or lane else _refuse_unstored)
            if lane not in self._lanes:
                self._lanes[lane] = jobs = SimpleQueue[Job]()
                for _ in range(1 if lane else _COMMANDS_AT_ONCE):
                    threading.Thread(target=_work, args=[jobs], name="action", daemon=True).start()
            self._lanes[lane].put(job)

    def note(self, run: Run, report: Acted, now: float) -> bool:
        """Record how an action went. Returns whether its failure needs a message of its own."""
        (log.warning if report.failed else log.info)("action", run=run.path, outcome=report.outcome)
        if report.action == _KEEP:
            fault = Fault(
                rule=_KEEP,
                severity=Severity.WARNING,
                message=report.outcome,
                advice="Rotation can delete the last good checkpoint; raise `save_total_limit`.",
            )
            run.ledger.report(_KEEP, fault if report.failed else None, now, run.seen.step)
            return False
        for entry in run.ledger.entries:
            if entry.id == report.entry:
                entry.actions[report.action] = report.outcome
        return report.failed

    def forget(self, path: str) -> None:
        self._pinned.pop(path, None)

    def _pin(self, run: Run, watch: Watch) -> None:
        checkpoints = run.seen.checkpoints
        troubles = [e for e in _actionable(run) if e.incident.fault.rule in _WORTH_GOING_BACK]
        if run.ended and not troubles:
            holding = self._pinned.get(run.path, [each for each in checkpoints if each.kept])
            if holding:
                self._pinned[run.path] = []
                self._queue(watch.path, run.path, None, _KEEP, partial(_release, run.path))
            return
        named = [(entry, good_before(run, entry.incident)) for entry in troubles]
        for entry, good in named:
            if good and good.kept:
                entry.actions[_KEEP] = f"Kept the checkpoint of step {good.step} from rotation."
        newest = last_good.newest_sound(checkpoints, run.incidents)
        proven = last_good.newest_sound(run.resumable, run.incidents, run.loss_step)
        wanted = {each for each in (*(good for _, good in named), proven, newest) if each}
        loose = sorted((each for each in wanted if not each.kept), key=lambda each: each.step)
        protect = [each.path for each in wanted if each.kept]
        if loose and not run.dormant:
            for checkpoint in loose:
                if checkpoint not in self._pinned.get(run.path, ()):
                    work = partial(_keep, run.path, checkpoint, protect)
                    self._queue(watch.path, run.path, None, _KEEP, work)
            self._pinned[run.path] = loose

    def _stop(self, run: Run, watch: Watch, entry: Entry) -> None:
        process = run.seen.process
        if process is None:
            entry.actions["stop"] = "Could not stop the run: it does not use WatcherCallback."
            return
        entry.actions["stop"] = asked = "Asked the run to stop."
        path, reason = run.path, entry.incident.fault.rule

        def work() -> str:
            request_stop(path, process, reason)
            return asked

        self._queue(watch.path, path, entry.id, "stop", work)

    def _command(
        self, command: Command, incident: IncidentRecord, entry: int | None, action: str
    ) -> str:
        settings = self.settings
        secrets = [each.url for each in (*settings.destinations, settings.heartbeat) if each]
        secrets += [settings.http.token] if settings.http and settings.http.token else []
        work = partial(run_command, command, incident, [each.reveal() for each in secrets])
        self._queue(None, incident.run, entry, action, work)
        return f"Started the command {os.path.basename(command.run[0])}."

    def _queue(
        self, lane: str | None, path: str, entry: int | None, action: str, work: Work
    ) -> None:
        """File work goes in order in its watched path's lane; commands share the lane `None`."""
        self._due.append((lane, Acted(path=path, entry=entry, action=action, outcome=""), work))

    def _carry_out(self, blank: Acted, work: Work) -> None:
        try:
            outcome, failed = work(), False
        except CheckpointGoneError:
            return  # rotated away, so a newer one is on its way
        except ActionError as error:
            outcome, failed = str(error), True
        except Exception as error:
            outcome, failed = f"The action raised {type(error).__name__}: {error}", True
        self._inbox.put(structs.replace(blank, outcome=outcome, failed=failed))


def _refuse_unstored() -> str:
    raise ActionError(
        "The command was not run: watcher cannot write its state, so a restart might repeat it."
    )


def _actionable(run: Run) -> list[Entry]:
    """A NaN in one metric beside healthy training is no reason to end the job."""
    return [entry for entry in run.ledger.open_entries() if entry.incident.key != SIDE_NAN]


def _work(jobs: SimpleQueue[Job]) -> None:
    while True:
        jobs.get()()


def _keep(run: str, checkpoint: Checkpoint, protect: list[str]) -> str:
    return f"Kept {keep(run, checkpoint, protect)}."


def _release(run: str) -> str:
    release(run)
    return "Released the kept checkpoints."
