"""The real daemon on storage that is slow, silent or cluttered."""

import math
import time
from pathlib import Path

from tests.support.daemon import Daemon
from tests.support.events import arguments, opening, scalars
from tests.support.run_folders import T0, put
from tests.support.runs import save
from tests.support.waiting import wait_for

EVENTS = "events.out.tfevents.1700000000.node.7.0"


def shared_storage(tmp_path, delay=0.0):
    call = f"shared_storage({str(tmp_path / 'runs')!r}, {delay})"
    return f"from tests.support.storage_calls import shared_storage; {call}"


def kernel_watches(daemon):
    infos = Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir()
    return sum(info.read_text().count("inotify wd:") for info in infos if info.exists())


def test_only_folders_that_may_hold_runs_are_watched(tmp_path):
    for n in range(100):
        for clutter in (".git/objects", ".venv/lib", "gpt/wandb", "gpt/checkpoint-5/shards"):
            (tmp_path / "runs" / clutter / str(n)).mkdir(parents=True)
    save(tmp_path / "runs/gpt", 5)
    with Daemon(tmp_path, scan_interval="1h") as daemon:
        daemon.wait_for_step("gpt", 5)
        (daemon.runs / "gpt/wandb/later/on").mkdir(parents=True)
        save(daemon.runs / "gpt", 10)
        daemon.wait_for_step("gpt", 10)
        assert kernel_watches(daemon) == 4  # the root, the run and its checkpoints


def test_a_log_that_is_never_closed_needs_no_sweep(tmp_path):
    with Daemon(tmp_path, scan_interval="1h") as daemon:
        daemon.catch_up()
        (daemon.runs / "gpt").mkdir()
        with put(daemon.runs / "boards/a" / EVENTS, opening()).open("ab", buffering=0) as log:
            time.sleep(0.5)  # as yet it names no run
            log.write(arguments(output_dir="gpt"))
            for step, loss in ((10, 2.0), (20, 1.9), (30, 1.8), (40, math.nan)):
                log.write(scalars(step, {"train/loss": loss, "train/epoch": step / 99}))
                daemon.wait_for_step("gpt", step)
            wait_for(daemon.alerts)
    assert daemon.alerts() == ["[critical] gpt: non_finite at step 40"]


def test_a_log_that_had_long_been_silent_needs_no_sweep(tmp_path):
    run = tmp_path / "runs/gpt"
    silent = put(run / "loss.jsonl", '{"step": 1, "loss": 2.0}\n', at=time.time() - 3000 - T0)
    put(run / "memory.jsonl", '{"step": 1, "memory_gib": 9}\n')
    with Daemon(
        tmp_path, watch=[{"path": "runs", "logs": ["*.jsonl"]}], scan_interval="1h"
    ) as daemon:
        daemon.catch_up()
        with silent.open("ab", buffering=0) as log:
            log.write(b'{"step": 2, "loss": 1.9}\n')
            daemon.wait_for_step("gpt", 2)
        assert daemon.status("gpt").step == 2


def test_a_slow_sweep_is_no_hang_and_hides_no_stall(tmp_path):
    """Each sweep takes longer than a mount may be silent."""
    rules = {"stall": {"after": "1h"}, "unreadable": {"after": "2s"}}
    watch = [{"path": "runs", "rules": rules}]
    for n in range(30):
        save(tmp_path / f"runs/fine-{n}", 5)
    save(tmp_path / "runs/hung", 5, at=time.time() - 3600 + 15)
    with Daemon(tmp_path, watch=watch, prelude=shared_storage(tmp_path, 0.03)) as daemon:
        wait_for(daemon.alerts, timeout=240)
    (title,) = daemon.alerts()
    assert title.startswith("[critical] hung: stall")


def test_a_stall_does_not_wait_for_the_first_reading_of_old_runs(tmp_path):
    for n in range(2000):
        (tmp_path / f"runs/old-{n}/checkpoint-5").mkdir(parents=True)
    save(tmp_path / "runs/hung", 5)
    prelude = f"""
import time
from tests.support.storage_calls import intercept
intercept({str(tmp_path / "runs")!r}, lambda path: "checkpoint" in path and time.sleep(0.05))
"""
    with Daemon(tmp_path, rules={"stall": {"after": "1s"}}, prelude=prelude) as daemon:
        wait_for(lambda: any("hung: stall" in title for title in daemon.alerts()))
        with daemon.store() as store:
            assert len(store.runs()) < 2000
            assert store.health().swept_at is None


def test_a_sign_of_life_that_no_glance_shows_still_puts_off_a_stall(tmp_path):
    names = [f"run-{n}" for n in range(40)]
    for name in names:
        save(tmp_path / "runs" / name, 5)
        put(tmp_path / "runs" / name / "plots/render.txt.log")
    config = {"rules": {"stall": {"after": "5s"}}, "scan_interval": "1s"}
    with Daemon(tmp_path, prelude=shared_storage(tmp_path), **config) as daemon:
        save(daemon.runs / "hung", 5)

        def hung_twice_as_long():
            for name in names:
                put(daemon.runs / name / "plots/render.txt.log", mode="ab")
            return time.monotonic() > until and daemon.alerts()

        until = time.monotonic() + 10
        wait_for(hung_twice_as_long)
    assert [title.split(":")[0] for title in daemon.alerts()] == ["[critical] hung"]
