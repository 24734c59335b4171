"""What the benchmarks share: their scale, the cost of a process, and the tally of targets."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

SCALE = float(os.environ.get("BENCH_SCALE", "1"))  # of the inputs; the targets stay as they are
BIN = Path(sys.executable).parent
WATCHER = (sys.executable, "-m", "watcher")
JUDGED = (0, 1)  # the exit codes of a `check` that could read its input

_missed = []


class Cost(NamedTuple):
    seconds: float  # of CPU
    megabytes: float  # at its peak, which Linux puts no lower than this process's own


def scaled(size):
    return max(1, round(size * SCALE))


def cost(*command, exit_codes=(0,)):
    """Run a command to its end, which must be with one of these codes."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in exit_codes, command
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def least_seconds(*commands, repeats=3):
    """Run the commands by turns. Other work only adds CPU time, so the least of each is taken."""
    rounds = [[cost(*each, exit_codes=JUDGED).seconds for each in commands] for _ in range(repeats)]
    return list(map(min, zip(*rounds, strict=True)))


def cpu_of(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def megabytes_of(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def at_most(target, figure, unit, what):
    _note(figure <= target, f"{what}: {figure:.3g}{unit} (target: at most {target:g}{unit})")


def at_least(target, figure, unit, what):
    _note(figure >= target, f"{what}: {figure:.3g}{unit} (target: at least {target:g}{unit})")


def _note(is_met, line):
    print(f"  {line}{'' if is_met else ' MISSED'}", flush=True)
    if not is_met:
        _missed.append(line)


def exit_status():
    return int(bool(_missed))
