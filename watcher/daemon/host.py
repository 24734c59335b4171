"""Judges what many runs share: memory and disks."""

from collections.abc import Sequence

from watcher.daemon.host_incidents import HostIncidents
from watcher.engine.run import Run
from watcher.model.disk import Disk
from watcher.model.rows import Memory, Row
from watcher.rules import disk_space, memory_ceiling
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.memory_ceiling import MemoryCeiling
from watcher.settings import Watch

_MEMORY, _DISK = "memory", "disk "


class Host:
    def __init__(self, name: str, host_incidents: HostIncidents) -> None:
        self._name = name
        self._host_incidents = host_incidents
        self._memory = MemoryCeiling()
        self._unconfirmed = host_incidents.is_open(_MEMORY)  # opened before this start

    def observe_memory(self, memory: tuple[Memory, ...], rules: Rules, now: float) -> None:
        if not memory or not memory_ceiling.RULE.of(rules).enabled:
            self._memory = MemoryCeiling()
            self._host_incidents.drop(_MEMORY, "no watched run seems to train here any more", now)
            return
        row = Row(0, {}, seconds=now, memory=memory)
        faults = [each.fault for each in self._memory.judge([row], Context(rules=rules))]
        for fault in faults or ([None] if self._unconfirmed else []):
            self._host_incidents.report(_MEMORY, self._name, fault, now)
        self._unconfirmed = False

    def measure_disks(
        self, writers: Sequence[tuple[Run, Watch, Disk]], now: float, *, complete: bool
    ) -> None:
        """Judge each disk that runs save to. Until `writers` is `complete`, no incident ends."""
        mounts: dict[str, list[tuple[Run, Watch, Disk]]] = {}
        full = self._host_incidents.open_under(_DISK)
        for run, watch, disk in writers:
            # A stalled run will write nothing, unless the full disk is what stalled it.
            if disk.mount in full or not run.stalled:
                mounts.setdefault(disk.mount, []).append((run, watch, disk))
        for mount, sharing in mounts.items():
            demands = [
                disk_space.demand_of(r.name, r.seen, d, disk_space.RULE.of(w.rules))
                for r, w, d in sharing
            ]
            free = min(disk.free for _, _, disk in sharing)
            fault = disk_space.judge(mount, free, demands, was_bad=mount in full)
            if fault or complete:
                self._host_incidents.report(
                    _DISK + mount, mount, fault, now, {w.path for _, w, _ in sharing}
                )
        for mount in full - mounts.keys() if complete else ():
            self._host_incidents.drop(_DISK + mount, "no unfinished run saves there any more", now)
