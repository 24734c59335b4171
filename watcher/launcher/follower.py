"""Follows one launch until it exits or needs ending."""

import time
from collections import deque

from watcher.launcher import recovery
from watcher.launcher.channel import Channel, Report
from watcher.launcher.injected.link import PATIENCE
from watcher.launcher.monitor import Monitor, Status
from watcher.launcher.policy import Setback

_LOOK_EVERY = 0.5


class Follower:
    """Takes the job's reports, and answers each when the daemon has caught up with it."""

    def __init__(self, channel: Channel, monitor: Monitor) -> None:
        self.starts: list[Report] = []
        self._channel, self._monitor = channel, monitor
        self._waiting: deque[tuple[Report, float]] = deque()
        self._look_at = 0.0

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    @property
    def training(self) -> Report | None:
        """The latest, where this node has its first rank."""
        return next((each for each in reversed(self.starts) if each.is_main), None)

    def take_reports(self) -> None:
        for report in self._channel.new_reports():
            if report.event == "start":
                self.starts.append(report)
            if report.event == "start" and report.is_main:
                recovery.note_scale(report)
                self._monitor.watch(report.folder)
            if report.is_main:
                self._waiting.append((report, time.monotonic() + PATIENCE))
        while self._waiting and self._is_dealt_with(*self._waiting[0]):
            report, _ = self._waiting.popleft()
            if report.event == "start":
                self._monitor.unmute(report.folder)
            self._channel.answer(report.offset)

    def setback(self) -> Setback | None:
        """What the daemon finds wrong with the training that is under way."""
        training, now = self.training, time.monotonic()
        if training is None or now < self._look_at:
            return None
        self._look_at = now + _LOOK_EVERY
        status = self._monitor.status(training.folder)
        return status.setback if status and _has_seen(status, training) else None

    def _is_dealt_with(self, report: Report, deadline: float) -> bool:
        if time.monotonic() > deadline or not self._monitor.is_alive:
            return True
        status = self._monitor.status(report.folder)
        if status is None:
            return False
        if report.event == "start":
            return _has_seen(status, report) and not status.is_keeping
        saved = any(each.step >= report.step for each in status.seen.checkpoints)
        return saved and not status.is_keeping


def _has_seen(status: Status, start: Report) -> bool:
    """Else its incidents are those of the launch before."""
    return status.seen.process is not None and status.seen.process.pid == start.pid
