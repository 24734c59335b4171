"""The real daemon reads the output of jobs that have no callback."""

import json
import subprocess
import sys
import time

from tests.support.daemon import Daemon, Stepped, recorder
from tests.support.job_logs import OOM, append, bar, raised
from tests.support.runs import save
from tests.support.waiting import wait_for


def saved(daemon, *names):
    for name in names:
        save(daemon.runs / name, 50)
        daemon.wait_for_step(name, 50)


def test_a_death_is_told_at_once_and_an_error_that_was_survived_is_not(tmp_path):
    command = recorder(tmp_path / "ran", "stall") | {"causes": ["gpu_memory"]}
    watch = [{"path": "runs", "job_logs": ["../../logs/*.out"], "command": [command]}]
    outputs = {
        "caught": raised(OOM, top="training_step"),
        "went-on": raised(OOM) + bar(50, 60),
        "ctrl-c": raised("KeyboardInterrupt"),
        "dead": bar(0, 60) + raised(OOM),
    }
    with Stepped(tmp_path, watch=watch) as daemon:
        saved(daemon, *outputs)
        append(daemon.runs / "went-on/eval_50.log", raised("NameError: x"))
        append(daemon.runs / "caught/plots.log", raised("NameError: x").replace("train", "plot"))
        for name, text in outputs.items():
            append(tmp_path / f"logs/{name}.out", text)
        daemon.wait_for(lambda: len(daemon.alerts()) >= 2 and (tmp_path / "ran").exists())
        daemon.catch_up()
        assert sorted(daemon.alerts()) == [
            "[critical] dead: stall, out of GPU memory at step 50",
            "[info] ctrl-c: stall, stopped with Ctrl-C at step 50",
        ]
        incident = json.loads((tmp_path / "ran").read_text())
        assert (incident["cause"], incident["evidence"]) == ("gpu_memory", OOM)

        save(daemon.runs / "dead", 100)
        daemon.wait_for(lambda: len(daemon.alerts()) == 3)
        assert daemon.alerts()[2].startswith("[resolved] dead: stall")
        daemon.catch_up()
        append(tmp_path / "logs/dead.out", "saved\n")  # the old error is not news again
        append(tmp_path / "logs/caught.out", raised("KeyError: 1"))
        daemon.wait_for(lambda: len(daemon.alerts()) > 3)
        daemon.catch_up()
        assert daemon.alerts()[3:] == ["[critical] caught: stall, uncaught KeyError at step 50"]


def test_a_caught_error_explains_a_stall_once_that_comes(tmp_path):
    run = tmp_path / "runs/gpt"
    save(run, 50, at=time.time() - 120)
    append(run / "train.log", raised(OOM, top="main"))
    with Stepped(tmp_path, rules={"stall": {"after": "1s"}}) as daemon:
        assert daemon.wait_for(daemon.alerts) == [
            "[critical] gpt: stall, out of GPU memory at step 50"
        ]


def test_a_stall_that_proves_to_be_a_death_is_one_incident_in_the_history(tmp_path):
    run = tmp_path / "runs/gpt"
    save(run, 50, at=time.time() - 120)
    with Stepped(tmp_path, rules={"stall": {"after": "60s"}}) as daemon:
        daemon.wait_for(daemon.alerts)
        append(run / "train.log", raised(OOM))
        daemon.wait_for(lambda: daemon.status("gpt").state == "died")
        save(run, 100)
        daemon.wait_for_step("gpt", 100)
        daemon.catch_up()
        with daemon.store() as store:
            assert [(e.cause, e.end_step) for e in store.incidents(9)] == [("gpu_memory", 100)]


def test_the_output_of_a_process_on_this_host_is_found_wherever_it_goes(tmp_path):
    run, library = tmp_path / "runs/gpt", tmp_path / "libtorch.so"
    library.write_bytes(b"stands in for torch in the process's memory map")
    script = (
        f"import mmap; file = open({str(library)!r}, 'r+b'); loaded = mmap.mmap(file.fileno(), 0)\n"
        "print('ready', flush=True); input(); {}['labels']"
    )
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, tmp_path / "train.py", "--output_dir", run]
    with (
        open(tmp_path / "anywhere", "w") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as process,
    ):
        wait_for((tmp_path / "anywhere").read_text)
        save(run, 50)
        with Stepped(tmp_path) as daemon:
            daemon.catch_up()
            daemon.catch_up()
            process.communicate(b"\n")
            assert daemon.wait_for(daemon.alerts) == [
                "[critical] gpt: stall, uncaught KeyError at step 50"
            ]


def test_a_controller_that_is_down_raises_nothing(tmp_path):
    """A process looks for Slurm only once, so this needs one of its own."""
    append(tmp_path / "bin/squeue", "#!/bin/sh\necho Unable to contact controller >&2; exit 1\n")
    (tmp_path / "bin/squeue").chmod(0o755)
    with Daemon(tmp_path, environment={"PATH": str(tmp_path / "bin")}) as daemon:
        saved(daemon, "gpt")
        daemon.wait_for(lambda: [each for each in daemon.logged() if "Slurm" in each["event"]])
        daemon.catch_up()
        assert daemon.alerts() == []
