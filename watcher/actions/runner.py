"""Threads that empty the stored queue of actions."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from watcher.actions.command import outlive_watcher, run_command
from watcher.actions.stop import request_stop
from watcher.checkpoints.keep import hold, let_go, release
from watcher.engine.actions import fingerprint
from watcher.model.action import (
    Action,
    ActionError,
    ActionQueue,
    Keep,
    NoRoomError,
    Outcome,
    Release,
    RunCommand,
    Stop,
)
from watcher.settings import Settings

_COMMANDS_AT_ONCE = 8  # a full disk can break a thousand runs in one scan

_Job = tuple[int, Action, bool]


class Runner:
    """Carries out queued actions.

    File work is safe to do twice, so a crash repeats it. A command is never started twice.
    """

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
        self._kept: dict[str, Keep] = {}  # the latest of each run

    def wake(self) -> None:
        """Start the new actions. File work goes in order, and a hung mount holds up no other."""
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
        letting_go = threading.Thread(target=self._let_go, name="action", daemon=True)
        letting_go.start()
        letting_go.join(timeout)  # a mount may hang

    def _let_go(self) -> None:
        for action in list(self._kept.values()):
            with suppress(OSError):
                let_go(action)

    def _work(self, jobs: SimpleQueue[_Job]) -> None:
        while True:
            id_, action, started = jobs.get()
            with self._changed:
                if self._stopping:
                    return
                self._running[id_] = action
            try:
                outcome = Outcome(id_, action, self._carry_out(id_, action, started))
            except ActionError as error:
                outcome = Outcome(id_, action, str(error), True, isinstance(error, NoRoomError))
            except Exception as error:
                text = f"The action raised {type(error).__name__}: {error}"
                outcome = Outcome(id_, action, text, failed=True)
            with self._changed:
                self._report(outcome)
                del self._running[id_]
                self._changed.notify()

    def _carry_out(self, id_: int, action: Action, started: bool) -> str:
        match action:
            case Keep():
                self._kept[action.run] = action
                hold(action)
                return f"Keeping the checkpoints of steps {[c.step for c in action.checkpoints]}."
            case Release():
                self._kept.pop(action.run, None)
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
