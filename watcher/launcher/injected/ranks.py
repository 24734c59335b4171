"""Lets the ranks of a job agree, through torch's key-value store, so that nothing can hang."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable

# On one node every rank has watcher's code, and the wait is only for one that is slow.
_ONE_NODE_PATIENCE, _PATIENCE = 1800.0, 60.0
_meetings = itertools.count()


class Ranks:
    """The ranks of one training. All of them must make the same calls, in the same order."""

    def __init__(self) -> None:
        distributed = sys.modules.get("torch.distributed")
        self.rank, self.count = 0, 1
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
            self._store = distributed.distributed_c10d._get_default_store()
        self.several_nodes = int(os.environ.get("LOCAL_WORLD_SIZE", self.count)) < self.count
        local = os.environ.get("LOCAL_RANK", str(self.rank)) if self.count > 1 else "0"
        self.leads_node = local == "0"
        self._patience = _ONE_NODE_PATIENCE if self._share_a_launcher() else _PATIENCE

    def agree(self, decide: Callable[[], str], *, willing: bool = True) -> str | None:
        """Waits for every rank, and returns to each what rank 0 then decides.

        Returns `None` to each if one is unwilling or stays away. The first verdict to reach the
        store stands, so a rank that comes late gets the same answer as the others.
        """
        if self.count == 1:
            return decide() if willing else None
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store may outlive one
        store, key = self._store, f"watcher/{attempt}/{next(_meetings)}"
        deadline = time.monotonic() + self._patience
        store.add(f"{key}/present", int(willing))
        verdict = "-"
        while willing and time.monotonic() < deadline and not store.add(f"{key}/decided", 0):
            if self.rank == 0 and store.add(f"{key}/present", 0) == self.count:
                verdict = "+" + decide()
                break
            time.sleep(0.02)
        verdict = store.compare_set(f"{key}/verdict", "", verdict).decode()
        store.add(f"{key}/decided", 1)
        return verdict[1:] if verdict.startswith("+") else None

    def _share_a_launcher(self) -> bool:
        return os.environ.get("LOCAL_WORLD_SIZE") == str(self.count)
