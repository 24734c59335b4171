"""The demo's stand-in for a Trainer, with faults: `replay RUN FIRST_LAUNCH SECOND_LAUNCH ...`.

A launch is the name of a recorded run, or a fault such as `crash` or `crash@230`.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from watcher.cli.demo_job import Replay, recorded


def strike(fault, run):
    print(f"striking: {fault}", flush=True)
    if fault == "warned":
        handled = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: handled.set())
        print("waiting for a signal", flush=True)
        handled.wait()
        raise RuntimeError("CUDA error: unknown error")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "oom":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if fault == "quit":
        sys.exit(0)
    if fault == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if fault == "requeue":
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
        print("waiting for a signal", flush=True)
    while not (fault == "hold" and (run / "go").exists()):
        time.sleep(0.05)


def main(run, *launches):
    run = Path(run.format(time=time.time_ns() // 1000))
    run.parent.mkdir(parents=True, exist_ok=True)
    with open(run.parent / "launches", "a") as tally:
        count = tally.tell()
        tally.write(".")
    name, _, at = launches[min(count, len(launches) - 1)].partition("@")
    is_recorded = name in ("healthy", "nan", "diverge", "spike")
    replay = Replay(run)
    replay.step = 0 if name == "forget" else replay.step
    print(f"from step {replay.step} at scale {replay.lr_scale:g}", flush=True)

    def before_step(step):
        if not is_recorded and step == int(at or 173):
            strike(name, run)
        if is_recorded and at and step == int(at):
            strike("hold", run)

    replay.train(recorded(name if is_recorded else "healthy"), before_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
