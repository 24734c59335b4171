"""Trainer's names for checkpoints, shared by the code that finds, keeps and moves them."""

import re

STEP = "(?P<step>[0-9]{1,18})"  # more digits would not fit a stored integer
CHECKPOINT = re.compile(f"(tmp-)?checkpoint-{STEP}")


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"
