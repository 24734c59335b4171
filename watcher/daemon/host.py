"""Watches what many runs share: memory, disks, the destinations and watcher's own state."""

import threading
from collections.abc import Container, Mapping, Sequence

import structlog

from watcher.daemon.host_incidents import DELIVERY, HostIncidents
from watcher.daemon.reports import Inbox
from watcher.engine.run import Run
from watcher.model.disk import Disk
from watcher.model.incident import Fault, Severity
from watcher.model.observation import Observation
from watcher.model.rows import Memory, Row
from watcher.model.status import DestinationHealth
from watcher.model.text import duration
from watcher.probes.host import Probes
from watcher.rules import disk_space, memory_ceiling
from watcher.rules.base import Context
from watcher.rules.memory_ceiling import MemoryCeiling
from watcher.settings import Rules, Watch

FAILING_WARNING, FAILING_CRITICAL = 60.0, 15 * 60.0
_FASTEST_PROBE = 1.0
_MEMORY, _DISK = "memory", "disk "

log = structlog.get_logger()


class Prober(threading.Thread):
    def __init__(self, active: dict[str, Observation], interval: float, inbox: Inbox) -> None:
        super().__init__(name="prober", daemon=True)
        self._active = active
        self._interval = max(interval, _FASTEST_PROBE)
        self._inbox = inbox
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        probes, blind = Probes(), None
        while not self._stopping.wait(self._interval):
            try:
                readings = probes.read({p: seen.process for p, seen in self._active.copy().items()})
            except Exception:
                log.exception("probing the host failed")
                continue
            if readings.blind and readings.blind != blind:
                log.info("GPU memory is not probed", cause=(blind := readings.blind))
            self._inbox.put(readings)


class Host:
    def __init__(self, name: str, host_incidents: HostIncidents) -> None:
        self._name = name
        self._host_incidents = host_incidents
        self._memory = MemoryCeiling()
        self._unconfirmed = host_incidents.is_open(_MEMORY)  # opened before this start

    def observe_memory(self, memory: tuple[Memory, ...], rules: Rules, now: float) -> None:
        if not memory or not memory_ceiling.RULE.of(rules).enabled:
            self._memory = MemoryCeiling()
            if self._host_incidents.is_open(_MEMORY):
                self._host_incidents.drop(
                    _MEMORY, "no watched run seems to train here any more", now
                )
            return
        row = Row(0, {}, seconds=now, memory=memory)
        faults = [each.fault for each in self._memory.judge([row], Context(rules=rules))]
        for fault in faults or ([None] if self._unconfirmed else []):
            self._host_incidents.report(_MEMORY, self._name, fault, now)
        self._unconfirmed = False

    def measure_disks(
        self, writers: Sequence[tuple[Run, Watch, Disk]], now: float, *, complete: bool
    ) -> None:
        """Until the picture is `complete`, an incident can open but not end."""
        mounts: dict[str, list[tuple[Run, Watch, Disk]]] = {}
        open_keys = self._host_incidents.keys(_DISK)
        for run, watch, disk in writers:
            # A stalled run will write nothing, unless the full disk is what stalled it.
            if _DISK + disk.mount in open_keys or not run.stalled:
                mounts.setdefault(disk.mount, []).append((run, watch, disk))
        for mount, sharing in mounts.items():
            demands = [
                disk_space.Demand(
                    r.name, d.checkpoint_bytes, disk_space.RULE.of(w.rules).checkpoints
                )
                for r, w, d in sharing
            ]
            free = min(disk.free for _, _, disk in sharing)
            fault = disk_space.judge(mount, free, demands, was_bad=_DISK + mount in open_keys)
            if fault or complete:
                self._host_incidents.report(
                    _DISK + mount, mount, fault, now, {w.path for _, w, _ in sharing}
                )
        for key in open_keys:
            if complete and key.removeprefix(_DISK) not in mounts:
                self._host_incidents.drop(key, "no unfinished run saves there any more", now)

    def check_destinations(
        self, destinations: Mapping[str, DestinationHealth], tried: Container[str], now: float
    ) -> None:
        """One that was failing before a restart is not reported until it has been `tried` again."""
        for name, health in destinations.items():
            failing = now - (health.failing_since or now)
            fault = Fault(
                rule="delivery",
                severity=Severity.CRITICAL if failing >= FAILING_CRITICAL else Severity.WARNING,
                message=f"Messages to {name} have failed for {duration(failing)}: {health.error}"
                f" ({health.waiting} waiting).",
                advice="They are kept and retried. `watcher test-notify` tries each destination.",
            )
            if (failing >= FAILING_WARNING and name in tried) or health.failing_since is None:
                bad = fault if health.failing_since else None
                self._host_incidents.report(DELIVERY + name, f"{self._name} to {name}", bad, now)
        for key in self._host_incidents.keys(DELIVERY):
            if key.removeprefix(DELIVERY) not in destinations:
                self._host_incidents.drop(key, "the destination has left the config", now)

    def check_state(self, path: str, unwritable: str | None, now: float) -> list[str]:
        """Returns the problems."""
        fault = Fault(
            rule="state",
            severity=Severity.WARNING,
            message=f"Cannot write {path}: {unwritable}. Watching and alerts go on from memory.",
            advice="Free some space there. Until then, a restart may repeat recent messages.",
        )
        self._host_incidents.report("state", self._name, fault if unwritable else None, now)
        return [fault.message] if unwritable else []
