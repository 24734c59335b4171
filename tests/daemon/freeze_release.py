"""Freezes what a release's daemon leaves behind: its state folder, and the runs it watched.

Run it with a checkout of that release as the working folder and on PYTHONPATH:
`python freeze_release.py OUT.tar.gz`.
"""

import os
import shutil
import sys
import tarfile
import time
from pathlib import Path

from tests.support.daemon import Daemon, watcher
from tests.support.run_folders import T0, append, logged
from tests.support.runs import history, save
from tests.support.servers import MailServer
from tests.support.waiting import wait_for
from watcher import __version__

FOLDER = Path("/tmp/frozen-release")
# A waiting command is known by its words, so they must be the same wherever it is thawed.
RECORD = ["sh", "-c", 'printf "%s\\n" "$(cat)" >> "$WATCHER_RUN/../../calls"']


def config(url):
    return {
        "notify": {"team": url},
        "watch": [
            {"path": "runs", "keep_last_good": True, "rules": {"stall": {"after": "1h"}}},
            {"path": "runs/hung", "rules": {"stall": {"after": "2s"}}},
            "lost",
        ],
        "command": [
            {"run": RECORD, "rules": ["non_finite", "stall", "finished"]},
            {"run": ["sleep", "20"], "rules": ["loss_spike"]},
        ],
    }


def freeze(archive):
    def write(name, step, **options):
        save(daemon.runs / name, step, at=int(time.time()), **options)
        daemon.wait_for_step(name, step)

    (FOLDER / "lost").mkdir(parents=True)
    with MailServer() as mail, Daemon(FOLDER, **config(mail.url)) as daemon:
        watcher("silence", "muted", "--for", "2h", "--config", daemon.config)
        time.sleep(1)
        write("told", 150)
        wait_for(lambda: daemon.logged("action"))
        time.sleep(1)
        write("told", 200, nan_at=175)
        write("muted", 200, nan_at=175)
        write("done", 100, max_steps=100)
        write("hung", 100)
        lines = [logged(row, at=time.time() - T0) for row in history(100)]
        append(daemon.runs / "live/watcher_log.jsonl", lines, int(time.time()) - T0)
        (FOLDER / "lost").rmdir()
        wait_for(lambda: len(mail.messages) == 4)
        time.sleep(1)
        mail.down()
        write("queued", 200, nan_at=175)
        write("spiking", 175, spike_at=175)  # its command is still running at the stop
        wait_for(lambda: (FOLDER / "calls").read_text().count("\n") == 5)
        if __version__ != "0.1.0":  # which stored neither commands nor acknowledgements
            for n in range(7):
                write(f"busy-{n}", 175, spike_at=175)
            write("last", 200, nan_at=175)  # its command waits behind those eight
            assert not watcher("ack", "told", "--config", daemon.config).returncode
        time.sleep(2)
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("state", "runs"):
            tar.add(FOLDER / name, name)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    freeze(os.path.abspath(sys.argv[1]))
