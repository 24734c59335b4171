"""A command under `watcher run` behaves as it does without it."""

import os
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager

import psutil
import pytest

from tests.support.daemon import REPOSITORY, watcher
from tests.support.launching import PATIENCE, Launch, replay, start_steps
from tests.support.waiting import wait_for
from watcher.files.names import EXIT_RECORD

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
# Python's own handlers would merge two quick signals; the wakeup pipe has a byte for each.
COUNTS_SIGNALS = """
import os, signal, sys
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), lambda *_: None)
print("ready", flush=True)
while (number := os.read(reader, 1)[0]) != signal.SIGUSR2:
    print("got", signal.Signals(number).name, flush=True)
"""


def python(source):
    return [sys.executable, "-c", source]


def relay_of(job):
    return wait_for(lambda: [p for p in job.descendants() if "-S" in p.cmdline()])[0]


@contextmanager
def on_terminal(folder, command):
    """Yields the launch, the keyboard, and a function that reads the screen up to some text."""
    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(keyboard, (30, 111))
    screen = bytearray()

    def read_until(text):
        while text not in screen:
            assert select.select([keyboard], [], [], 120)[0], screen
            screen.extend(os.read(keyboard, 4096))
        return bytes(screen)

    popen = {"start_new_session": False, "preexec_fn": lambda: os.login_tty(terminal)}
    with Launch(folder, command, popen=popen) as job:
        yield job, keyboard, read_until
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -SEGV $$", -signal.SIGSEGV)]
)
def test_the_status_is_the_commands(tmp_path, script, status):
    with Launch(tmp_path, ["sh", "-c", f"ulimit -c 0; {script}"]) as job:
        assert job.finish() == status


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "give the training command"),
        (["--", "no-such-program"], 127, "no-such-program"),
        (["--", "./README.md"], 126, "Permission denied"),
        (["--lr-scale", "10", "--", "true"], 2, "--lr-scale"),
        (["--restarts", "-1", "--", "true"], 2, "--restarts"),
        (["--notify", "nonsense", "--", "true"], 2, "--notify"),
        (["--notify", "slack://", "--", "sleep", "600"], 2, "--notify"),
        (["--resume", "/no/such/run", "--", "true"], 2, "/no/such/run"),
    ],
)
def test_bad_usage_is_named(tmp_path, arguments, status, cause):
    result = watcher("run", *arguments, env=os.environ | {"XDG_STATE_HOME": str(tmp_path)})
    assert result.returncode == status
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_bytes_pass_through_pipes_unchanged(tmp_path):
    data = bytes(range(256)) * 20_000
    with Launch(tmp_path, ["tee", "/dev/stderr"], popen=PIPES) as job:
        out, err = job.process.communicate(data, PATIENCE)
    assert out == data
    assert err.partition(b"watcher: ")[0] == data


def test_two_streams_to_one_place_stay_in_order(tmp_path):
    script = "for i in $(seq 500); do echo $i; echo $i >&2; done"
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with Launch(tmp_path, ["sh", "-c", script], popen=merged) as job:
        lines = job.process.communicate(timeout=PATIENCE)[0].splitlines()
    assert list(map(int, lines[:1000])) == sorted([*range(1, 501)] * 2)


def test_a_closed_pipe_reaches_the_job_and_is_no_reason_to_restart(tmp_path):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with Launch(tmp_path, ["yes"], "--restarts 2", popen=merged) as job:
        job.process.stdout.read(10)
        job.process.stdout.close()
        assert job.finish() == -signal.SIGPIPE


def test_a_terminal_stays_a_terminal(tmp_path):
    source = """
import os, sys, time
print([os.isatty(each) for each in (0, 1, 2)], os.get_terminal_size(2).columns)
print("bar 1\\rbar 2", input("name? "), file=sys.stderr)
while os.get_terminal_size(2).columns != 77:
    time.sleep(0.01)
print("resized")
"""
    with on_terminal(tmp_path, python(source)) as (job, keyboard, read_until):
        assert read_until(b"name? ") == b"[True, True, True] 111\r\nname? "
        os.write(keyboard, b"Ada\n")
        read_until(b"bar 1\rbar 2 Ada\r\n")
        termios.tcsetwinsize(keyboard, (30, 77))
        read_until(b"resized")
        assert job.finish() == 0


def test_ctrl_c_arrives_once(tmp_path):
    with on_terminal(tmp_path, python(COUNTS_SIGNALS)) as (job, keyboard, read_until):
        read_until(b"ready")
        os.write(keyboard, b"\x03")
        read_until(b"got SIGINT")
        job.process.send_signal(signal.SIGUSR2)  # passed on after any second SIGINT would be
        assert read_until(b"watcher: ").count(b"got") == 1


@pytest.mark.parametrize("to", ["watcher alone", "the group", "every process, as Slurm does"])
def test_a_signal_arrives_once(tmp_path, to):
    with Launch(tmp_path, python(COUNTS_SIGNALS)) as job:
        job.wait_for_output("ready")
        for number in (signal.SIGUSR1, signal.SIGTERM):
            if to == "the group":
                os.killpg(job.process.pid, number)
            else:
                for each in [job.process, *(job.descendants() if "Slurm" in to else [])]:
                    each.send_signal(number)
            job.wait_for_output(f"got {number.name}")
        job.process.send_signal(signal.SIGUSR2)
        assert job.finish() == 0
    assert job.output.count("got ") == 2


def test_an_ignored_hangup_stays_ignored(tmp_path):
    nohup = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    with Launch(tmp_path, ["sh", "-c", "kill -HUP 0; echo alive"], popen=nohup) as job:
        assert job.finish() == 0
    assert "alive" in job.output


def test_time_under_ctrl_z_is_no_hang(tmp_path):
    run, own_group = tmp_path / "run", {"start_new_session": False, "process_group": 0}
    settings = {"rules": {"stall": {"after": "8s"}}, "scan_interval": "0.2s", "popen": own_group}
    with Launch(tmp_path, replay(run, "hold"), "--restarts 1", **settings) as job:
        job.wait_for_output("striking")
        os.killpg(job.process.pid, signal.SIGTSTP)
        everyone = [psutil.Process(job.process.pid), *job.descendants()]
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in everyone))
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(9)
        os.killpg(job.process.pid, signal.SIGCONT)
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(1)
        (run / "go").touch()
        assert job.finish() == 0
    assert start_steps(run) == [0]
    assert "stall" not in job.output


@pytest.mark.parametrize("own", [True, False])
def test_the_users_sitecustomize_and_path_are_as_without_it(tmp_path, own):
    if own:
        (tmp_path / "sitecustomize.py").write_text("print('mine')")
    command = python("import sys, os; print(sys.path, os.environ['MINE'])")
    environment = {"PYTHONPATH": str(tmp_path), "MINE": "kept"}
    plain = subprocess.check_output(command, env=os.environ | environment)
    with Launch(tmp_path, command, environment=environment, popen=PIPES) as job:
        out = job.process.communicate(timeout=PATIENCE)[0]
    assert out == b"mine\n" * own + plain  # watcher's own Python runs it too


@pytest.mark.parametrize("victim", ["watcher", "relay"])
def test_training_and_its_output_go_on_if_watcher_is_killed(tmp_path, victim):
    script = "echo before; read line; seq 100000; echo after"
    merged = PIPES | {"stderr": subprocess.STDOUT}
    with Launch(tmp_path, ["sh", "-c", script], popen=merged) as job:
        assert job.process.stdout.readline() == b"before\n"
        (relay_of(job) if victim == "relay" else job.process).kill()
        assert b"100000\nafter\n" in job.process.communicate(b"\n", PATIENCE)[0]


def test_training_goes_on_if_watching_fails(tmp_path):
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "sqlite3.py").write_text("raise ImportError('no sqlite here')")
    command = ["sh", "-c", '"$@"; exit 5', "-", *replay(tmp_path / "run", "healthy")]
    with Launch(tmp_path, command, environment={"PYTHONPATH": str(broken)}) as job:
        assert job.finish() == 5
    assert "training goes on: ImportError" in job.output
    assert (tmp_path / "run" / "checkpoint-300").is_dir()


def test_a_state_folder_that_cannot_be_made_is_no_obstacle(tmp_path):
    (tmp_path / "state").touch()
    command = replay(tmp_path / "run", "healthy")
    with Launch(tmp_path, command, environment={"TMPDIR": str(tmp_path)}) as job:
        assert job.finish() == 0
    assert "run: finished" in job.output


@pytest.mark.parametrize("keys_from", ["0", "os.open(os.ttyname(2), os.O_RDONLY)"])
def test_curses_and_pagers_get_their_keys(tmp_path, keys_from):
    """Both set their modes on the terminal that they print to, and a pager reads that one too."""
    source = f"""
import os, termios, tty
keys, usual = {keys_from}, termios.tcgetattr(2)
tty.setcbreak(2)
print("press")
print("got", os.read(keys, 1), os.read(keys, 1))
termios.tcsetattr(2, termios.TCSANOW, usual)
print("line:", input("type "))
"""
    with on_terminal(tmp_path, python(source)) as (job, keyboard, read_until):
        usual = termios.tcgetattr(keyboard)
        read_until(b"press")
        os.write(keyboard, b"zq")
        read_until(b"got b'z' b'q'\r\ntype ")
        wait_for(lambda: termios.tcgetattr(keyboard) == usual)
        os.write(keyboard, b"Ada\n")
        read_until(b"line: Ada")
        assert job.finish() == 0


def test_a_request_to_save_goes_past_a_launcher_that_it_would_kill(tmp_path):
    launcher = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    with Launch(tmp_path, [*python(launcher), *python(COUNTS_SIGNALS)]) as job:
        job.wait_for_output("ready")
        job.process.send_signal(signal.SIGUSR1)
        job.wait_for_output("got SIGUSR1")
        job.process.send_signal(signal.SIGUSR2)
        assert job.finish() == 0


def test_a_request_to_save_that_no_rank_handles_kills_nothing(tmp_path):
    command = ["sh", "-c", "LOCAL_RANK=0 sh -c 'echo ready; exec sleep 600'; exit"]
    with Launch(tmp_path, command) as job:
        job.wait_for_output("ready")
        job.descendants()  # so that they are cleared away
        job.process.send_signal(signal.SIGUSR1)
        job.process.send_signal(signal.SIGTERM)  # passed on after the other would be
        assert job.finish() == -signal.SIGTERM


def test_a_job_that_writes_no_run_leaves_nothing_in_the_working_folder(tmp_path):
    begins = (
        "from _watcher_job import attempt, job_process;"
        "process = job_process.JobProcess.attach('trainer');"
        f"attempt.Attempt(process, '{tmp_path}/run', {{}}).began(0);"
        "raise SystemExit(1)"
    )
    with Launch(tmp_path, python(begins)) as job:
        assert job.finish() == 1
        assert "watching the run in" in job.output
    assert not (REPOSITORY / EXIT_RECORD).exists()
