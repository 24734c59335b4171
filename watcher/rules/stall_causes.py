"""For each cause: its plain words, how urgent it is, and what to do."""

from msgspec import Struct

from watcher.model.incident import Severity
from watcher.model.job import Cause


class Account(Struct, frozen=True):
    headline: str  # for a title
    sentence: str  # with no full stop, since the evidence may follow
    advice: str
    severity: Severity = Severity.CRITICAL


ACCOUNTS: dict[Cause, Account] = {
    "gpu_memory": Account(
        "out of GPU memory",
        "The job ran out of GPU memory",
        "Resume with gradient_checkpointing=True or shorter sequences. If it happened in an"
        " evaluation, lower per_device_eval_batch_size or set eval_accumulation_steps.",
    ),
    "host_memory": Account(
        "out of host memory",
        "The job ran out of RAM or shared memory",
        "Ask for more (--mem, or --shm-size in Docker) or use fewer dataloader_num_workers.",
    ),
    "disk_full": Account(
        "disk full",
        "A write failed because the disk is full or the quota is used up",
        "Free some space, set save_total_limit, and resume.",
    ),
    "time_limit": Account(
        "hit its time limit",
        "The job reached its time limit",
        "Submit it again, resuming from the checkpoint.",
        Severity.WARNING,
    ),
    "preempted": Account(
        "preempted",
        "The scheduler took the job's nodes away",
        "Unless it is back in the queue, submit it again, resuming from the checkpoint.",
        Severity.WARNING,
    ),
    "cancelled": Account(
        "cancelled",
        "The job was told to stop",
        "If that was not meant, start it again from the checkpoint.",
        Severity.WARNING,
    ),
    "gpu_error": Account(
        "GPU error",
        "The GPU or its driver reported an error",
        "After an ECC, Xid or driver error, resume on another node. An assert or an illegal access"
        " is more often a bad index, such as a token or label out of range:"
        " CUDA_LAUNCH_BLOCKING=1 shows where.",
    ),
    "collective": Account(
        "ranks lost contact",
        "A collective timed out or lost a peer, and no earlier cause shows",
        "Look in the other nodes' logs for the rank that stopped first. If one rank was only slow,"
        " raise ddp_timeout. If it comes back on the same node, exclude that node.",
    ),
    "exception": Account(
        "uncaught exception",
        "The job ended with an error",
        "Mend it before you resume: a resume replays the same batches.",
    ),
    "crash": Account(
        "process died (crashed or killed)",
        "The training process crashed or was killed",
        "A kill that nobody sent is usually for lack of RAM: `dmesg` shows it."
        " For a segfault, PYTHONFAULTHANDLER=1 prints where it happens.",
    ),
    "hung": Account(
        "hung",
        "The job is still there, so it is hung",
        "",
    ),
    "none": Account(
        "process died",
        "The job ended before the run did, and no failure shows",
        "Look at the end of the job's output. Name that file in `job_logs`, and watcher reads it.",
    ),
}
CTRL_C = Account("stopped with Ctrl-C", "The job was stopped with Ctrl-C", "", Severity.INFO)
