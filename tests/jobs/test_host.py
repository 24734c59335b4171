"""Processes are real where they can be. GPUs and cgroup limits are stand-ins."""

import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from msgspec.structs import replace

from tests.support.waiting import wait_for
from watcher.jobs.probes.host import Probes, Readings
from watcher.model.rows import GIB, Memory
from watcher.model.snapshot import Process

HOST = socket.gethostname()
BOOTED_AT = 1_700_000_000
RAM = Memory("host RAM", 60 * GIB, 64 * GIB, accelerator=False)


class Machine:
    """A /proc and /sys/fs/cgroup in a folder, and the answers of NVIDIA's library."""

    def __init__(self, root, monkeypatch):
        self.root, self.gpus, self.monkeypatch = root, [], monkeypatch
        self.write("proc/stat", f"cpu 1 2 3\nbtime {BOOTED_AT}\n")
        self.write("proc/sys/kernel/random/boot_id", "aaaaaaaa-1\n")
        names = ("MemFree", "Buffers", "Cached", "Shmem", "Active", "Inactive")
        rest = "".join(f"{name}: 0 kB\n" for name in names)
        self.write("proc/meminfo", f"MemTotal: {64 << 20} kB\nMemAvailable: {4 << 20} kB\n{rest}")
        self.start(1, "init", torch=False)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def start(self, pid, command="python train.py", parent=1, cgroup="0::/", torch=True, ticks=500):
        self.write(f"proc/{pid}/stat", f"{pid} (a) b) S {parent} {'0 ' * 17}{ticks}{' 0' * 30}")
        self.write(f"proc/{pid}/cmdline", command.replace(" ", "\0") + "\0")
        self.write(f"proc/{pid}/cgroup", cgroup + "\n")
        self.write(f"proc/{pid}/maps", "/lib/libtorch_cpu.so" if torch else "/lib/libc.so")
        return Process(HOST, pid, f"id.aaaaaaaa.{ticks}", BOOTED_AT + ticks / 100)

    def add_gpu(self, *pids, gibibytes=70):
        self.gpus.append((pids, gibibytes * GIB))
        return Memory(
            f"GPU {len(self.gpus) - 1} memory", gibibytes * GIB, 80 * GIB, with_cache=True
        )

    def probes(self):
        self.monkeypatch.setattr(psutil, "PROCFS_PATH", str(self.root / "proc"))
        return Probes()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path / "machine", monkeypatch)

    def memory(gpu):
        if gpu is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return pynvml.c_nvmlMemory_t(total=80 * GIB, used=gpu[1])

    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(machine.gpus),
        "nvmlDeviceGetHandleByIndex": machine.gpus.__getitem__,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [
            SimpleNamespace(pid=pid) for pid in gpu[0]
        ],
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    return machine


def read(probes, runs):
    """Asks again if a busy machine made the probes give up waiting."""
    return wait_for(lambda: "answering" not in str(found := probes.read(runs)) and found)


@pytest.fixture
def child():
    with subprocess.Popen(["sleep", "600"]) as child:
        started_at, namespace = psutil.Process(child.pid).create_time(), "/proc/self/ns/pid"
        yield Process(HOST, child.pid, "launch", started_at, os.readlink(namespace)), child
        child.kill()


def test_a_process_is_alive_until_it_is_a_zombie_or_gone(child):
    process, handle = child
    probes = Probes()
    assert probes.is_alive(process) is True
    handle.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert probes.is_alive(process) is False
    handle.wait()
    assert probes.is_alive(process) is False


def test_a_reused_pid_is_dead(child, machine):
    assert Probes().is_alive(replace(child[0], started_at=child[0].started_at - 60)) is False
    process = machine.start(10)
    machine.start(10, ticks=501)
    assert machine.probes().is_alive(process) is False


@pytest.mark.parametrize(
    "change", [{"host": "elsewhere"}, {"pid_namespace": "pid:[1]"}, {"pid": 0}, {"pid": 2**80}]
)
def test_a_pid_that_means_nothing_here_is_unknown(child, change):
    assert Probes().is_alive(replace(child[0], **change)) is None


def test_a_process_that_proc_hides_is_unknown(child, machine):
    assert machine.probes().is_alive(replace(child[0], pid_namespace=None)) is None


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_clock_step_kills_nobody(machine, jump):
    process = machine.start(10)
    machine.write("proc/stat", f"btime {BOOTED_AT + jump}\n")
    assert machine.probes().is_alive(process) is True


def test_a_reboot_is_a_death_but_a_namesake_host_is_unknown(machine):
    other_boot = replace(machine.start(10), launch="id.bbbbbbbb.500")
    assert machine.probes().is_alive(replace(other_boot, started_at=BOOTED_AT - 60)) is False
    assert machine.probes().is_alive(other_boot) is None


def test_each_run_gets_the_gpus_of_its_own_ranks(machine):
    first = machine.start(10, "python train.py --local-rank=0", parent=5)
    machine.start(11, "python train.py --local-rank=1", parent=5)
    machine.start(12, "python sampler.py", parent=10)
    second = machine.start(20, "python other.py", parent=5)
    machine.start(30, "python neighbour.py", parent=5)
    gpus = [machine.add_gpu(pid) for pid in (10, 11, 12, 20, 30)]
    readings = read(machine.probes(), {"/a": first, "/b": second})
    assert readings == Readings({"/a": tuple(gpus[:3]), "/b": (gpus[3],)})


def test_what_cannot_be_attributed_is_about_the_host(machine):
    machine.start(10)
    busy = machine.add_gpu(10)
    machine.add_gpu(gibibytes=1)
    assert read(machine.probes(), {"/a": None}) == Readings(host=(busy, RAM))


@pytest.mark.parametrize("pids", [(), (99999,)])
def test_inside_a_container_a_full_gpu_is_about_the_host(machine, pids):
    process, gpu = machine.start(10), machine.add_gpu(*pids)
    assert read(machine.probes(), {"/a": process}) == Readings(host=(gpu,))


def test_a_busy_login_node_reports_nothing(machine):
    machine.start(10, "srun python train.py --output_dir /a", torch=False)
    readings = read(machine.probes(), {"/a": None, "/b": Process("node7", 10, "launch")})
    assert (readings.by_run, readings.host) == ({}, ())


def test_a_strangers_gpu_is_ignored_when_every_run_is_elsewhere(machine):
    machine.start(10)
    machine.add_gpu(10)
    assert read(machine.probes(), {"/a": Process("node7", 10, "launch")}) == Readings()


@pytest.mark.parametrize("flag", ["--output_dir /w/a/", "--output-dir=/w/a", "--output_dir ./a"])
def test_without_the_callback_the_command_line_names_the_run(machine, flag):
    machine.start(10, f"python train.py {flag}")
    (machine.root / "proc/10/cwd").symlink_to("/w")
    gpu, probes = machine.add_gpu(10), machine.probes()
    assert read(probes, {"/w/a": None}) == Readings({"/w/a": (gpu,)}, (RAM,))
    machine.start(10, "python someone_else.py", ticks=900)
    assert read(probes, {"/w/a": None}).by_run == {}


def test_an_open_event_file_names_the_run_but_not_for_its_viewer(machine):
    for pid, run in ((10, "/a"), (11, "/b")):
        machine.start(pid)
        (machine.root / f"proc/{pid}/fd").mkdir()
        (machine.root / f"proc/{pid}/fd/7").symlink_to(f"{run}/runs/x/events.out.tfevents.1")
    gpu = machine.add_gpu(10)
    assert read(machine.probes(), {"/a": None, "/b": None}).by_run == {"/a": (gpu,)}


@pytest.mark.parametrize(
    ("cgroup", "mount", "limit", "unlimited", "counters"),
    [
        ("0::/job/task", "", "memory.max", "max", "anon 70\nfile 25\nshmem 5\n"),
        (
            "3:cpu:/\n4:memory:/job/task\n0::/",
            "memory",
            "memory.limit_in_bytes",
            "9223372036854771712",
            "rss 0\ntotal_cache 25\ntotal_rss 70\ntotal_shmem 5\n",
        ),
    ],
)
def test_the_jobs_limit_counts_and_page_cache_does_not(
    machine, cgroup, mount, limit, unlimited, counters
):
    for folder, value in (("", "1000"), ("job", "100"), ("job/task", unlimited)):
        machine.write(f"sys/fs/cgroup/{mount}/{folder}/{limit}", f"{value}\n")
        machine.write(f"sys/fs/cgroup/{mount}/{folder}/memory.stat", counters)
    readings = read(machine.probes(), {"/a": machine.start(10, cgroup=cgroup)})
    assert readings.by_run == {"/a": (Memory("cgroup memory", 75, 100, accelerator=False),)}


def test_a_lost_gpu_does_not_hide_the_others(machine):
    machine.gpus.append(None)
    process, gpu = machine.start(10), machine.add_gpu(10)
    assert read(machine.probes(), {"/a": process}) == Readings({"/a": (gpu,)})


def test_no_driver_is_blind(machine, monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    assert "no NVIDIA GPU" in read(machine.probes(), {"/a": None}).blind


def test_no_library_is_blind_and_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "training-watcher[gpu]" in read(Probes(), {"/a": None}).blind


def test_a_driver_that_hangs_is_blind_until_it_answers(machine, monkeypatch):
    answering = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlInit", answering.wait)
    process, gpu, probes = machine.start(10), machine.add_gpu(10), machine.probes()
    assert all("not answering" in probes.read({"/a": process}).blind for _ in range(3))
    answering.set()
    assert read(probes, {"/a": process}) == Readings({"/a": (gpu,)})
