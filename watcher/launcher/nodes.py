"""Tells whether a job spans several nodes. Watcher could end only its own node's processes."""

import os
import re
from collections.abc import Mapping, Sequence

SEVERAL_NODES = "it runs on several nodes, and watcher can end only its own processes"
_ONE_RANK = "this command is one rank of several, and watcher can end only its own processes"
_NODE_FLAG = re.compile(r"--(?:nnodes|num[-_]machines|num[-_]nodes)[= ](?:\d+:)?(\d+)")
_NODE_COUNTS = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "NNODES", "PET_NNODES")
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def obstacle(command: Sequence[str], environment: Mapping[str, str] = os.environ) -> str | None:
    """Return why no restart would be safe, if that shows before the launch."""
    nodes = [environment.get(name, "") for name in _NODE_COUNTS]
    if any(map(_is_several, [*nodes, *_NODE_FLAG.findall(" ".join(command))])):
        return SEVERAL_NODES
    if any(_is_several(environment.get(name, "")) for name in _RANK_COUNTS):
        return _ONE_RANK
    return None


def _is_several(count: str) -> bool:
    return count.isdecimal() and int(count) > 1
