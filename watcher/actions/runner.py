"""Threads that empty the stored queue of actions."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from watcher.actions.command import outlive_watcher, run_command
from watcher.actions.stop import request_stop
from watcher.checkpoints.keep import keep, release
from watcher.engine.actions import fingerprint
from watcher.model.action import Action, ActionQueue, Keep, Outcome, Release, RunCommand, Stop
from watcher.model.errors import ActionError, CheckpointGoneError
from watcher.settings import Settings

_COMMANDS_AT_ONCE = 8  # a full disk can break a thousand runs in one sweep

_Job = tuple[int, Action, bool]


class Runner:
    """File work is safe to do twice, so a crash repeats it. A command is never started twice."""

    def __init__(
        self, queue: ActionQueue, settings: Settings, report: Callable[[Outcome], None]
    ) -> None:
        self.settings = settings
        self._queue = queue
        self._report = report
        self._last_id = 0
        self._workers: dict[str | None, SimpleQueue[_Job]] = {}  # by watched path; None: commands
        self._changed = threading.Condition()
        self._running: dict[int, Action] = {}
        self._stopping = False

    def wake(self) -> None:
        """There are new actions. File work goes in order, and a hung mount holds up no other."""
        for job in self._queue.actions(after=self._last_id):
            self._last_id, action, _ = job
            key = None if isinstance(action, RunCommand) else action.watch
            if key not in self._workers:
                self._workers[key] = jobs = SimpleQueue[_Job]()
                for _ in range(1 if key else _COMMANDS_AT_ONCE):
                    threading.Thread(
                        target=self._work, args=[jobs], name="action", daemon=True
                    ).start()
            self._workers[key].put(job)

    def stop(self, timeout: float) -> None:
        """Start nothing more, and wait this long for what has started. The rest stays queued."""
        with self._changed:
            self._stopping = True
            self._changed.wait_for(lambda: not self._running, timeout)
            for id_, action in self._running.items():
                if isinstance(action, RunCommand):
                    text = "The command was still running when watcher stopped."
                    self._report(Outcome(id_, action, text))
        outlive_watcher()

    def _work(self, jobs: SimpleQueue[_Job]) -> None:
        while True:
            id_, action, started = jobs.get()
            with self._changed:
                if self._stopping:
                    return
                self._running[id_] = action
            try:
                text, failed = self._carry_out(id_, action, started), False
            except CheckpointGoneError:
                text, failed = "", False  # rotated away, so a newer one is on its way
            except ActionError as error:
                text, failed = str(error), True
            except Exception as error:
                text, failed = f"The action raised {type(error).__name__}: {error}", True
            with self._changed:
                self._report(Outcome(id_, action, text, failed))
                del self._running[id_]
                self._changed.notify()

    def _carry_out(self, id_: int, action: Action, started: bool) -> str:
        match action:
            case Keep():
                return f"Kept {keep(action.run, action.checkpoint, action.protect)}."
            case Release():
                release(action.run)
                return "Released the kept checkpoints."
            case Stop():
                request_stop(action.run, action.process, action.reason)
                return "Asked the run to stop."
            case RunCommand():
                return self._run(id_, action, started)

    def _run(self, id_: int, action: RunCommand, started: bool) -> str:
        if started:
            raise ActionError(
                f"Watcher was killed while it ran the command for {action.incident.rule}, so the"
                " outcome is unknown. It is not run again."
            )
        settings = self.settings
        commands = [
            command
            for watch in sorted(settings.watch, key=lambda each: each.path != action.watch)
            for command in watch.command
            if fingerprint(command) == action.command and action.incident.rule in command.rules
        ]
        if not commands:
            raise ActionError("The command was not run: it left the config while it waited.")
        if not self._queue.mark_started(id_):
            raise ActionError(
                "The command was not run: watcher cannot write its state, so a restart might"
                " repeat it."
            )
        secrets = [each.url for each in (*settings.destinations, settings.heartbeat) if each]
        secrets += [settings.http.token] if settings.http and settings.http.token else []
        return run_command(commands[0], action, [each.reveal() for each in secrets])
