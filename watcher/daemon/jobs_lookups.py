"""Questions about jobs that can block, asked in threads so that no sweep waits for them."""

import threading
import time
from collections.abc import Collection

import structlog

from watcher.probes import slurm
from watcher.probes.host import Probes
from watcher.probes.slurm import ASK_EVERY_SECONDS, Queue, Slurm, SlurmError
from watcher.probes.trainers import Trainer, find_trainers

_WANTED_FOR_SECONDS = 300.0
_FIRST_ANSWER_SECONDS = 1.0
_SEARCH_SPACING = 300  # searching /proc takes at most 0.3% of a core

log = structlog.get_logger()


class SlurmPoller:
    """One for the whole daemon. It asks only while some run is in progress."""

    def __init__(self) -> None:
        self._slurm = Slurm()
        self._installed: bool | None = None
        self._wanted: dict[tuple[int, bool], float] = {}  # owner, and whether scripts too: until
        self._queue: Queue | None = None
        self._answered = threading.Event()
        self._starting = threading.Lock()

    def queue(self, owner: int, *, scripts: bool) -> Queue | None:
        """The latest answer; `None` without Slurm, or while it does not answer."""
        self._wanted[owner, scripts] = time.monotonic() + _WANTED_FOR_SECONDS
        with self._starting:
            if self._installed is None:
                self._installed = slurm.is_installed()
                if self._installed:
                    threading.Thread(target=self._poll, name="slurm", daemon=True).start()
                    self._answered.wait(_FIRST_ANSWER_SECONDS)
        return self._queue

    def _poll(self) -> None:
        blind = False
        while True:
            began = time.monotonic()
            wanted = [key for key, until in self._wanted.copy().items() if until > began]
            owners, unmatched = {o for o, _ in wanted}, {o for o, scripts in wanted if scripts}
            try:
                self._queue, blind = self._slurm.ask(owners, unmatched), False
            except Exception as error:
                self._queue = None
                if not blind:
                    report = log.warning if isinstance(error, SlurmError) else log.exception
                    report("Slurm does not answer, so jobs' states are unknown", cause=str(error))
                blind = True
            self._answered.set()
            time.sleep(max(1.0, began + ASK_EVERY_SECONDS - time.monotonic()))


class TrainerSearch:
    """Finds the processes of runs that have no callback to name them."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._found: dict[str, list[Trainer]] = {}
        self._thread: threading.Thread | None = None
        self._not_before = 0.0

    def begin(self, runs: Collection[str]) -> bool:
        """Returns whether it is not too soon."""
        if time.monotonic() < self._not_before or (self._thread and self._thread.is_alive()):
            return False
        self._thread = threading.Thread(target=self._search, args=(runs,), daemon=True)
        self._thread.start()
        self._thread.join(_FIRST_ANSWER_SECONDS)
        return True

    def take(self, run: str) -> list[Trainer] | None:
        return self._found.pop(run, None)

    def _search(self, runs: Collection[str]) -> None:
        began = time.thread_time()
        self._found = find_trainers(self._probes, runs)
        self._not_before = time.monotonic() + _SEARCH_SPACING * (time.thread_time() - began)
