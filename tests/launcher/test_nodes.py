import pytest

from watcher.launcher import nodes


@pytest.mark.parametrize(
    ("command", "environment", "is_refused"),
    [
        ("torchrun --nnodes 2 t.py", {}, True),
        ("torchrun --nnodes=1:4 t.py", {}, True),
        ("accelerate launch --num_machines 2 t.py", {}, True),
        ("srun python t.py", {"SLURM_JOB_NUM_NODES": "2"}, True),
        ("python t.py", {"SLURM_STEP_NUM_TASKS": "8"}, True),
        ("torchrun --nnodes 1 --nproc-per-node 8 t.py", {"SLURM_JOB_NUM_NODES": "1"}, False),
    ],
)
def test_several_nodes(command, environment, is_refused):
    assert bool(nodes.obstacle(command.split(), environment)) == is_refused
