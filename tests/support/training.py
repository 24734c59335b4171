"""Starts `train.py` as real processes. Importing this needs no torch."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.waiting import wait_for
from watcher.model.snapshot import CALLBACK_LOG, Process

PATIENCE = 300  # importing torch alone can take a minute on a busy machine
_SCRIPT = Path(__file__).with_name("train.py")


class Training:
    """One launch, with a process for each rank. Leaving the `with` block kills what is left."""

    def __init__(self, run, flags, *more_flags, ranks=1, script=_SCRIPT):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115 - closed on leaving
        self._store = _loopback_store() if ranks > 1 else None
        self.processes = [
            subprocess.Popen(
                [sys.executable, script, "--output-dir", run, *flags.split(), *more_flags],
                env=os.environ | {"HF_HUB_OFFLINE": "1"} | self._rank_variables(rank, ranks),
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )
            for rank in range(ranks)
        ]

    def _rank_variables(self, rank, ranks):
        """What torchrun would set."""
        if not self._store:
            return {}
        return {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        }

    def finish(self, status=0):
        """Waits for every rank, and returns what they printed."""
        statuses = {process.wait(PATIENCE) for process in self.processes}
        assert statuses == {status}
        return self._printed()

    def _printed(self):
        self._output.seek(0)
        return self._output.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
        print(self._printed())  # pytest shows it when a test fails
        self._output.close()


def _loopback_store():
    """Left to itself, the store would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def read_log(run, event=None):
    """The callback's whole lines, which must be strict JSON."""
    path = run / CALLBACK_LOG
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    lines = [json.loads(line, parse_constant=_refuse) for line in whole_lines]
    return [line for line in lines if event in (None, line["event"])]


def _refuse(constant):
    raise AssertionError(f"a bare {constant} is not JSON")


def launch_of(run):
    start = wait_for(lambda: read_log(run, "start"), PATIENCE)[-1]
    return Process(**{name: start[name] for name in Process.__struct_fields__})


def checkpoints(run):
    return sorted(path.name for path in run.glob("checkpoint-*"))
