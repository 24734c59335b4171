"""The real daemon on storage that is slow, silent or cluttered."""

import json
import math
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.support.daemon import Daemon, Stepped
from tests.support.events import arguments, opening, scalars
from tests.support.run_folders import T0, put
from tests.support.runs import save
from tests.support.storage_calls import intercepted_calls

EVENTS = "events.out.tfevents.1700000000.node.7.0"


def kernel_watches(daemon):
    count = 0
    for info in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):  # the file was closed meanwhile
            count += info.read_text().count("inotify wd:")
    return count


def test_only_folders_that_may_hold_runs_are_watched(tmp_path):
    for n in range(100):
        for clutter in (".git/objects", ".venv/lib", "gpt/wandb", "gpt/checkpoint-5/shards"):
            (tmp_path / "runs" / clutter / str(n)).mkdir(parents=True)
    save(tmp_path / "runs/gpt", 5)
    with Daemon(tmp_path, scan_interval="1h", keep_last_good=False) as daemon:
        daemon.wait_for_step("gpt", 5)
        (daemon.runs / "gpt/wandb/later/on").mkdir(parents=True)
        save(daemon.runs / "gpt", 10)
        daemon.wait_for_step("gpt", 10)
        daemon.look()
        assert kernel_watches(daemon) == 5  # the root, the run, its checkpoints and its wandb


def test_a_log_that_is_never_closed_needs_no_scan(tmp_path):
    with Stepped(tmp_path, scan_interval="1h") as daemon:
        daemon.catch_up()
        (daemon.runs / "gpt").mkdir()
        with put(daemon.runs / "boards/a" / EVENTS, opening()).open("ab", buffering=0) as log:
            daemon.look()  # as yet it names no run
            log.write(arguments(output_dir="gpt"))
            for step, loss in ((10, 2.0), (20, 1.9), (30, 1.8), (40, math.nan)):
                log.write(scalars(step, {"train/loss": loss, "train/epoch": step / 99}))
                daemon.wait_for_step("gpt", step)
            daemon.wait_for(daemon.alerts)
    assert daemon.alerts() == ["[critical] gpt: non_finite at step 40"]


def test_a_log_that_had_long_been_silent_needs_no_scan(tmp_path):
    run = tmp_path / "runs/gpt"
    silent = put(run / "loss.jsonl", '{"step": 1, "loss": 2.0}\n', at=time.time() - 3000 - T0)
    put(run / "memory.jsonl", '{"step": 1, "memory_gib": 9}\n')
    with Stepped(
        tmp_path, watch=[{"path": "runs", "logs": ["*.jsonl"]}], scan_interval="1h"
    ) as daemon:
        daemon.catch_up()
        with silent.open("ab", buffering=0) as log:
            log.write(b'{"step": 2, "loss": 1.9}\n')
            daemon.wait_for_step("gpt", 2)
        assert daemon.status("gpt").step == 2


def test_a_slow_scan_is_no_hang_and_hides_no_stall(tmp_path, no_events):
    """Each scan takes longer than a mount may be silent."""
    rules = {"stall": {"after": "1h"}, "unreadable": {"after": "2m"}}
    daemon, turned = Stepped(tmp_path, rules=rules), threading.Event()
    for n in range(25):
        save(daemon.runs / f"fine-{n}", 5, at=time.time() + 3000)
    save(daemon.runs / "hung", 5, at=time.time() - 3300)

    def slow_call(_):
        if threading.current_thread().name == "scanner":  # other threads wait beside it
            daemon.clock.advance(2)
            turned.clear()
            turned.wait(0.1)  # or the loop would take the leap for a pause of the whole process

    with intercepted_calls(daemon.runs, slow_call), daemon:
        while not daemon.alerts():
            if not daemon.loop.is_looking:  # between scans, nothing would move the clock
                daemon.loop.look_now()
            daemon.loop.turn(0.0005)
            turned.set()
    (title,) = daemon.alerts()
    assert title.startswith("[critical] hung: stall")


def test_a_stall_does_not_wait_for_the_first_reading_of_old_runs(tmp_path):
    daemon = Stepped(tmp_path, rules={"stall": {"after": "10s"}})
    for n in range(500):
        (daemon.runs / f"old-{n}/checkpoint-5").mkdir(parents=True)
    save(daemon.runs / "hung", 5)

    def slow_call(path):
        if "checkpoint" in path:
            daemon.clock.advance(0.1)

    with intercepted_calls(daemon.runs, slow_call), daemon:
        daemon.wait_for(lambda: any("hung: stall" in title for title in daemon.alerts()))
        with daemon.store() as store:
            assert len(store.runs()) < 500
            assert store.health().swept_at is None


def test_a_sign_of_life_that_no_glance_shows_still_puts_off_a_stall(tmp_path, no_events):
    daemon = Stepped(tmp_path, rules={"stall": {"after": "1h"}})
    signs = [put(daemon.runs / f"run-{n}/plots/render.txt.log") for n in range(40)]
    for run in (*(sign.parents[1] for sign in signs), daemon.runs / "hung"):
        save(run, 5)
    with daemon:
        daemon.catch_up()
        for sign in signs:
            os.utime(sign, (time.time() + 3000,) * 2)
        daemon.clock.advance(4000)  # with no look, which would inspect every run
        daemon.wait_for(daemon.alerts)
    assert [title.split(":")[0] for title in daemon.alerts()] == ["[critical] hung"]


def test_long_first_reads_hold_up_neither_alerts_nor_stalls(tmp_path):
    daemon, may_go_on = Stepped(tmp_path, rules={"stall": {"after": "1h"}}), threading.Event()
    row = json.dumps({"current_steps": 5, "loss": 1.0, "note": "x" * 1000}) + "\n"
    names = [f"long-{n}" for n in range(6)]
    for name in names:
        put(daemon.runs / name / "trainer_log.jsonl", row * 4200)
    save(daemon.runs / "hung", 5)

    def hold_readers(_):
        if threading.current_thread().name == "reader":
            may_go_on.wait(60)

    with intercepted_calls(daemon.runs, hold_readers), daemon:
        daemon.wait_for_step("hung", 5)
        save(daemon.runs / "gpt", 200, nan_at=175, at=time.time() + 7200)
        daemon.wait_for(daemon.alerts)
        daemon.clock.advance(7200)
        daemon.wait_for(lambda: any("hung: stall" in title for title in daemon.alerts()))
        assert not any(map(daemon.status, names))
        may_go_on.set()
        daemon.look()
        assert all(map(daemon.status, names))
    assert daemon.alerts()[0] == "[critical] gpt: non_finite at step 175"
