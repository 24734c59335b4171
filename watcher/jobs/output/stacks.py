"""Reads the stacks that the callback has written: where a job is stuck, and who got SIGTERM."""

import os
import re
from collections import Counter
from functools import lru_cache

from watcher.files.content import bytes_or_empty, status_of
from watcher.files.run_files import modified_at
from watcher.jobs.output.tracebacks import LIBRARY
from watcher.model.job import Stuck
from watcher.model.snapshot import STACKS_FOLDER
from watcher.model.text import printable

_MOST_RANKS = 256
_MOST_BYTES = 256 * 1024
_FRAMES_NAMED = 3
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_WAITS_FOR_OTHERS = "waiting for other ranks"
_SLOW_WORK = _SAVING, _COMPILING, _EVALUATING = "saving", "compiling", "evaluating"
# By `file:function`. The innermost frame that matches says what the job was doing.
_ACTIVITIES = [
    (words, re.compile(pattern))
    for words, pattern in (
        (_WAITS_FOR_OTHERS, r"torch/distributed/|parallel/distributed\.py|deepspeed/comm/"),
        ("waiting for the data loader's workers", r"dataloader\.py:_try_get_data"),
        ("loading data", r"torch/utils/data/|accelerate/data_loader"),
        (_SAVING, r":_?save_(?:checkpoint|model|pretrained)$|torch/serialization"),
        (_COMPILING, r"torch/_inductor/|torch/_dynamo/convert_frame"),
        ("in the backward pass", r"torch/autograd/"),
        (_EVALUATING, r":evaluation_loop$"),
    )
]


def stuck(run: str, ranks: int) -> Stuck | None:
    """Return where the job is stuck. Of ranks that wait, blame the one that does not."""
    status = status_of(_path(run, 0, "stuck"))
    return _read_stuck(run, ranks, modified_at(status)) if status and status.st_size else None


@lru_cache(maxsize=64)
def _read_stuck(run: str, ranks: int, written_at: float) -> Stuck | None:
    places = {rank: _place(run, rank) for rank in range(min(ranks, _MOST_RANKS))}
    counts = Counter(places.values())
    found = [(rank, place) for rank, place in places.items() if place]
    if not found:
        return None
    rank, place = min(found, key=lambda each: (each[1][1] == _WAITS_FOR_OTHERS, counts[each[1]]))
    where = ", ".join(filter(None, place))
    if ranks > 1:
        alike = counts[place]
        where += f", on rank {rank}" if alike == 1 else f", on {alike} of {ranks} ranks"
    return Stuck(printable(where), written_at, slow_work=place[1] in _SLOW_WORK)


def waits_for_others(run: str, rank: int) -> bool:
    """Return whether this rank was last seen waiting for the other ranks."""
    place = _place(run, rank)
    return place is not None and place[1] == _WAITS_FOR_OTHERS


def got_sigterm(run: str, ranks: int) -> bool:
    """Return whether every rank got it. A launcher sends it to those that outlive a dead one."""
    sizes = (_size(run, rank, "sigterm") for rank in range(min(ranks, _MOST_RANKS)))
    return bool(next(sizes)) and 0 not in sizes


def _path(run: str, rank: int, kind: str) -> str:
    return os.path.join(run, STACKS_FOLDER, f"{rank}.{kind}")


def _size(run: str, rank: int, kind: str) -> int | None:
    return status.st_size if (status := status_of(_path(run, rank, kind))) else None


def _place(run: str, rank: int) -> tuple[str, str] | None:
    """Return the calls that a rank is in, and what it is doing there, if that is known."""
    text = bytes_or_empty(_path(run, rank, "stuck"), count=_MOST_BYTES).decode(errors="replace")
    threads = [frames for block in _THREAD.split(text) if (frames := _FRAME.findall(block))]
    # The main thread comes last, in the latest dump.
    training = [each for each in threads if any("training_loop" in name for _, _, name in each)]
    if not threads:
        return None
    frames = (training or threads)[-1]
    own = next((at for at, frame in enumerate(frames) if not LIBRARY.search(frame[0])), None)
    loop = next((at for at, frame in enumerate(frames) if "training_loop" in frame[2]), len(frames))
    # The user's own code inside the step, or else the innermost calls.
    inside = [each for each in frames[own:loop] if not LIBRARY.search(each[0])]
    calls = [
        f"{name} ({os.path.basename(file)}:{line})"
        for file, line, name in (inside or frames)[:_FRAMES_NAMED]
    ]
    doing = (
        words
        for file, _, name in frames[:loop]
        for words, pattern in _ACTIVITIES
        if pattern.search(f"{file}:{name}")
    )
    activity = next(doing, "")
    if activity == _WAITS_FOR_OTHERS and own == 0:  # DDP's wrapper is around every forward pass
        activity = next((each for each in doing if each != _WAITS_FOR_OTHERS), "")
    return ", called from ".join(calls), activity
