"""The real daemon in a thread of the launcher, on the folders that the job reports."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from watcher.daemon.loop import Daemon
from watcher.daemon.outputs import ListenError
from watcher.daemon.supervisor import Supervisor
from watcher.engine.routing import LOG
from watcher.engine.run import Run
from watcher.launcher import diagnosis
from watcher.launcher.launcher import say
from watcher.launcher.options import Options, has_daemon, watch_of
from watcher.launcher.policy import Setback
from watcher.launcher.screen import Screen, Topic
from watcher.model.action import Keep
from watcher.model.message import Fact, Kind, Message
from watcher.model.observation import Observation
from watcher.rules import stall
from watcher.rules.catalog import spec_of
from watcher.settings import Watch
from watcher.store.store import Store

T = TypeVar("T")

_SLOWEST_SWEEP = 5.0
_PAUSE = 3.0  # the daemon takes a turn every second unless it is held up
_PATIENCE = 10.0


class Status(Struct, frozen=True, kw_only=True):
    """One run, as the daemon has it."""

    seen: Observation
    is_keeping: bool  # a checkpoint is still being linked
    has_no_progress_due: bool  # it has ended or stalled, or is not timed
    setback: Setback | None

    def has_caught_up_with(self, run: Run) -> bool:
        same = _outline(self.seen) == _outline(run.seen)
        return same and self.has_no_progress_due and not self.is_keeping


def _outline(seen: Observation) -> object:
    steps = {each.step for each in seen.checkpoints if not each.kept}
    return seen.step, seen.ending, steps, seen.final_weights is None


class Monitor:
    """Call it from one thread. If the daemon fails, calls do nothing."""

    def __init__(self, options: Options, state_dir: str, show: Callable[[Message], None]) -> None:
        self._config = settings = options.settings
        self._own_destinations, self._show = options.own_destinations, show
        self._watches: dict[str, Watch] = {}  # by folder
        self._settings = replace(
            settings,
            watch=(),
            state_dir=state_dir,
            scan_interval=min(settings.scan_interval, _SLOWEST_SWEEP),
        )
        if has_daemon(settings):  # the port is its own, and a ping of ours would hide its death
            self._settings = replace(self._settings, http=None, heartbeat=None)
        self._screen = Screen()
        self._screen.healing = options.heals
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._turn_at = math.inf
        self._restarts = 0
        self._daemon = Daemon(lambda: self._settings, show)
        self._thread = threading.Thread(target=self._serve, name="daemon", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def watch(self, folder: str) -> None:
        watch = watch_of(folder, self._config)
        watch = replace(watch, keep_last_good=watch.keep_last_good or self._screen.healing)
        if has_daemon(self._config, folder):  # which sends the alerts and runs the commands
            watch = replace(watch, notify=self._own_destinations, command=())
        self.mute(folder, Topic.HISTORY)
        self._watches = self._watches | {folder: watch}
        self._settings = replace(self._settings, watch=tuple(self._watches.values()))
        self.sweep()

    def sweep(self) -> None:
        self._daemon.reload()

    def status(self, folder: str) -> Status | None:
        return self._call(lambda: self._status(folder))

    def mute(self, folder: str, topic: Topic) -> None:
        self._call(lambda: self._screen.mute(folder, topic))

    def unmute(self, folder: str) -> None:
        self._call(lambda: self._screen.unmute(folder))

    def stop_healing(self, folder: str | None, rule: str) -> None:
        """The job goes on with a fault of this rule, of which the launcher has told."""
        self._screen.healing = False
        if folder:
            self.unmute(folder)
            self._call(lambda: self._screen.note_told(folder, rule))

    def tell(self, message: Message, *, only_here: bool = False, by_daemon: bool = False) -> None:
        """The launcher's own. A notice is of a restart, which is told even if its rule is off.

        `by_daemon`: the config's daemon tells the same to the destinations that it knows.
        """
        self._call(lambda: self._release(math.inf))  # what came first is told first
        self._show(message)
        self._restarts += message.kind is Kind.NOTICE
        is_on = spec_of(message.rule).of(watch_of(message.run, self._config).rules).enabled
        if not only_here and (is_on or message.kind is Kind.NOTICE):
            self._call(lambda: self._send(message, by_daemon))

    def stop(self, keep_waiting: Callable[[], bool]) -> dict[str, str]:
        """Sends what is left. Returns the destinations that did not get it all, with why."""
        self._call(lambda: self._release(math.inf))
        self._call(self._daemon.flush)
        while (unsent := self._call(self._unsent)) and keep_waiting():
            time.sleep(0.05)
        self._daemon.stop()
        self._thread.join(_PATIENCE)
        if unsent is None:
            return {each.name: "watcher failed" for each in self._config.destinations}
        return unsent

    def _call(self, task: Callable[[], T]) -> T | None:
        """Only the daemon's thread touches its state."""
        future: Future[T] = Future()
        self._tasks.put((task, future))
        self._daemon.wake()
        deadline = time.monotonic() + _PATIENCE
        while self.is_alive and time.monotonic() < deadline:
            with suppress(TimeoutError):
                return future.result(0.1)
        return None

    # The rest runs in the daemon's thread.

    def _serve(self) -> None:
        try:
            try:
                self._daemon.serve(self)
            except ListenError as error:
                say(f"no status page: {error}")
                self._settings = replace(self._settings, http=None)
                self._daemon.serve(self)
        except Exception as error:
            say(f"watching has failed, and training goes on: {type(error).__name__}: {error}")

    def screen(self, recipients: Sequence[str], message: Message) -> Sequence[str]:
        # Alertmanager holds what is firing, so it must hear of every start and end.
        trackers = {each.name for each in self._settings.destinations if each.alertmanager}
        people = [name for name in recipients if name not in trackers]
        passes = self._screen.passes(people, message, time.monotonic())
        if message.kind is Kind.RESOLVED:  # a page left open would swallow the next one
            trackers |= {each.name for each in self._settings.destinations if each.is_pager}
        return recipients if passes else [name for name in recipients if name in trackers]

    def take_turn(self, supervisor: Supervisor, store: Store, now: float) -> None:
        self._supervisor, self._store = supervisor, store
        if (paused := time.monotonic() - self._turn_at) > _PAUSE:
            supervisor.shift(paused)  # Ctrl-Z or `scontrol suspend` held the job up too
        self._turn_at = time.monotonic()
        while not self._tasks.empty():
            task, future = self._tasks.get()
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
        self._release(time.monotonic())

    def _release(self, now: float) -> None:
        runs = filter(None, map(self._supervisor.run_at, self._watches))
        is_dying = any(run.ledger.open_for(stall.DIED) for run in runs)
        for recipients, message, _ in self._screen.due(now, is_dying=is_dying):
            if message.kind is Kind.FINISHED and self._restarts:
                message = replace(
                    message, facts=[Fact("Restarts", str(self._restarts)), *message.facts]
                )
            self._supervisor.dispatcher.send_unscreened(recipients, message)

    def _status(self, folder: str) -> Status | None:
        run = self._supervisor.run_at(folder)
        if run is None:
            return None
        queued = [action for _, action, _ in self._store.actions(0)]
        actions = [*queued, *self._supervisor.dispatcher.changes.actions]
        rules = self._watches[folder].rules
        is_timed = stall.RULE.of(rules).enabled
        return Status(
            seen=run.seen,
            is_keeping=any(isinstance(each, Keep) for each in actions),
            has_no_progress_due=bool(run.stalled or run.seen.ending or not is_timed),
            setback=diagnosis.harm_to_weights(run, is_running=True)
            or diagnosis.hang(run, rules, time.time()),
        )

    def _send(self, message: Message, by_daemon: bool) -> None:
        dispatcher = self._supervisor.dispatcher
        watch = watch_of(message.run, self._config)
        if by_daemon:
            watch = replace(watch, notify=self._own_destinations)
        wanting = dispatcher.audience(watch, [message.run], time.time()).wanting(
            message.rule, message.severity
        )
        is_tracked = self._supervisor.run_at(message.run) is not None
        names = [r.name for r in wanting if r != LOG and not (r.tracks_alerts and is_tracked)]
        dispatcher.send_unscreened(names, message)

    def _unsent(self) -> dict[str, str]:
        queued = {name for name, _ in self._supervisor.dispatcher.changes.messages}
        return {
            each.name: each.error or "no answer in time"
            for each in self._store.destinations([d.name for d in self._settings.destinations])
            if each.waiting or each.name in queued
        }
