"""Trainer's names for checkpoints, shared by the code that finds, keeps and moves them."""

import re

STEP = "(?P<step>[0-9]{1,18})"  # more digits would not fit a stored integer
CHECKPOINT = re.compile(f"(tmp-)?checkpoint-{STEP}")


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def step_in(path: str) -> int | None:
    """Return the step in the last part of a path, which may have been written on Windows."""
    match = CHECKPOINT.fullmatch(path.replace("\\", "/").rstrip("/").rpartition("/")[2])
    return int(match["step"]) if match else None
