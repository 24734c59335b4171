"""Follows the Python tracebacks in a job's output, where those of many ranks can interleave."""

import re
from pathlib import PureWindowsPath

from msgspec import Struct

# What torch, torchrun, srun --label, mpirun, Ray and container runtimes put before each line.
_PREFIX = re.compile(
    r"(?:\[[a-z]+\d+\]: ?|\[\d+,\d+\]<\w+>:| *\d{1,5}: |\([\w. ]+ pid=[^)]*\) "
    r"|\d{4}-\d\d-\d\dT[\d:.]+Z )+"
)
_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'  File "([^"]*)", line (\d+)(?:, in (\S+))?')
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt)(?:\(\w+\))?(?::|$)")
_ANY_CLASS = re.compile(r"(?:[\w<>]+\.)*(?:[A-Z]\w*[a-z]\w*|\w*error|timeout)(?:: |:?$)")
_CHAINED = ("During handling of the above", "The above exception was the direct", "-- Process ")
_ASIDE = re.compile(r"Exception ignored|--- Logging error|Exception in thread|Error in atexit")
_WARNED = re.compile(r"WARNING|^\[W ")
_ASIDE_FUNCTIONS = ("_run_finalizers", "__del__", "_bootstrap_inner", "_feed", "_serve")
LIBRARY = re.compile(r"(?:site|dist)-packages|/lib(?:64)?/python3|^<|watcher.*callback\.py$")
# Code that a job runs in a child, as a reward for generated programs does.
_SNIPPET = re.compile(r"^<(?:string|stdin)>|/tmp\w*\.py$")
_OUTERMOST = ("<module>", "_run_module_as_main", None)
_LONGEST_SILENCE = 200  # lines; a traceback that was cut short must not claim a later line


class Traceback(Struct):
    at: int  # the number of its latest line
    aside: bool = False  # of a thread, a finaliser or a warning, which the program can outlive
    chained: bool = False  # raised while handling the one before
    caught: bool | None = None  # it stops short of the program's top; unknown until a frame
    margin: int = 0  # width of what stands before each of its lines
    framed: bool = False
    headed: bool = False
    place: str | None = None
    script: str = ""  # the outermost frame's file
    warned: bool = False  # it follows a line logged as a warning
    exception: str = ""  # its last line


def split_rank(line: str) -> tuple[str, str]:
    """Return the label of the process that printed a line, and the rest."""
    prefix = _PREFIX.match(line)
    if not prefix:
        return "", line
    return prefix[0].rpartition("Z ")[2].strip(), line[prefix.end() :]


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[str, Traceback] = {}
        self._before: dict[str, str] = {}  # by rank: its last line outside a traceback
        self._aside: dict[str, bool] = {}  # by rank: whether its last traceback was

    def read(self, at: int, rank: str, line: str) -> Traceback | bool:
        """Return the traceback that this line completes, or else whether it is part of one."""
        current = self._open.get(rank)
        if current and at - current.at > _LONGEST_SILENCE:
            current = None
        if _HEADER in line:
            before = self._before.pop(rank, "")
            chained = any(each in before for each in _CHAINED) or "Original Trace" in line
            aside = bool(_ASIDE.search(before)) or (chained and self._aside.get(rank, False))
            self._open[rank] = Traceback(
                at, aside, chained, headed=True, warned=bool(_WARNED.search(before))
            )
            return True
        if frame := _FRAME.search(line):
            if current is None:  # its header is before the tail, or went to another rank's
                current = self._open[rank] = Traceback(at, caught=True)
            if current.caught is None:
                current.script = frame[1]
                current.caught = frame[3] not in _OUTERMOST or bool(_SNIPPET.search(frame[1]))
                logged = current.warned and current.caught
                current.aside = current.aside or logged or frame[3] in _ASIDE_FUNCTIONS
            if frame[3] and frame[3] != "<module>" and not LIBRARY.search(frame[1]):
                current.place = f"{frame[3]} ({PureWindowsPath(frame[1]).name}:{frame[2]})"
            current.at, current.margin, current.framed = at, frame.start(), current.headed
            return True
        if current:
            inner = line[current.margin :]
            named = next((each for each in (inner, line.strip()) if _EXCEPTION.match(each)), None)
            if named or (current.framed and at - current.at <= 3 and _ANY_CLASS.match(inner)):
                del self._open[rank]
                self._before[rank], self._aside[rank] = "", current.aside
                current.exception = named or inner
                return current
            if inner.startswith(("    ", "│", "╰")):
                current.at = at if inner[0] != " " else current.at
                return True
        self._before[rank] = line
        return False


def states_exception(line: str) -> bool:
    return bool(_EXCEPTION.match(line))
