"""The tables of what jobs print. In each, the first match wins."""

import re
from enum import IntEnum

from watcher.model.job import Cause


class Weight(IntEnum):
    """How much a line explains. Among lines of one weight, the earliest is the cause."""

    CAUSE = 0
    LOST_PEER = 1  # what the other ranks say when one has failed
    SYMPTOM = 2  # how the process went down
    EXIT = 3  # only that it failed


def _compiled(*rows: tuple[Cause, Weight, str]) -> list[tuple[Cause, Weight, re.Pattern[str]]]:
    return [(cause, weight, re.compile(pattern)) for cause, weight, pattern in rows]


def _exit_by(*signals: int) -> str:
    """Return a pattern for how launchers such as torchrun report a child's death by a signal."""
    numbers = "|".join(map(str, signals))
    statuses = "|".join(str(128 + each) for each in signals)
    return (
        rf"(?:failed \(exitcode: |return code = |exit status |with code )-(?:{numbers})\b"
        rf"|died with <Signals\.\w+: (?:{numbers})>|exited on signal (?:{numbers})\b"
        rf"|(?:[Ee]xited|terminated) with (?:exit )?code (?:{statuses})\b"
    )


def _shell_says(words: str) -> str:
    return (
        rf"(?:^|line \d+: +\d+ |\]\+? +|\d+ |tasks? [\d,-]+: |\])(?:{words})"
        r"(?: *\(core dumped\)| {2,}\S|: \d+$|$)"
    )


# Errors, in an exception's text or in a line of their own.
ERRORS = _compiled(
    (
        "host_memory",
        Weight.CAUSE,
        r"(?<![A-Za-z])MemoryError|ArrayMemoryError|DefaultCPUAllocator|std::bad_alloc"
        r"|Cannot allocate memory|ray\.exceptions\.OutOfMemory|node running low on memory"
        r"|DataLoader worker .* signal: (?:Killed|Bus error)|insufficient shared memory"
        r"|unable to (?:write to|allocate) (?:file </torch_|shared memory)",
    ),
    (
        "gpu_memory",
        Weight.CAUSE,
        r"OutOfMemoryError|(?i:(?:cuda|hip|mps backend|xpu|npu|gpu)\b.{0,30}out of memory)"
        r"|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
        r"|RESOURCE_EXHAUSTED|ResourceExhaustedError|OOM when allocating|Failed to CUDA c?m?alloc",
    ),
    (
        "disk_full",
        Weight.CAUSE,
        r"No space left on device|(?i:disk quota exceeded)|Not enough (?:free )?disk space"
        r"|not enough space on the disk|PytorchStreamWriter failed writing|unexpected pos \d+ vs"
        r"|database or disk is full",
    ),
    (
        "gpu_error",
        Weight.CAUSE,
        r"(?:CUDA|HIP|cuDNN|CUDA driver|CUDA runtime) [Ee]rror\b|device-side assert triggered"
        r"|illegal memory access|uncorrectable (?:ECC|NVLink)|NVRM: Xid|fallen off the bus"
        r"|unspecified launch failure|CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_(?!SUCC|NOT_SUPP)"
        r"|cudaError[A-Z]|CUDA_ERROR_|Cuda failure|CUDA unknown error|Memory access fault by GPU"
        r"|CUDA driver (?:version is insufficient|initialization failed)|Found no NVIDIA driver"
        r"|NVIDIA driver on your system is too old|No CUDA GPUs are available|GPU is lost"
        r"|thread: \[[\d,]+\] Assertion .* failed|HSA_STATUS_ERROR|Error \[CUDA\]",
    ),
    (
        "cancelled",
        Weight.CAUSE,
        r"^KeyboardInterrupt|SignalException|DataLoader worker .* signal: Terminated",
    ),
    ("crash", Weight.CAUSE, r"DataLoader worker .* signal: (?:Segm|Abort|Illegal|Floating)"),
    (
        "collective",
        Weight.LOST_PEER,
        r"Watchdog caught collective|NCCL (?:[Ee]rror|communicator was aborted|timeout)"
        r"|nccl(?:Remote|System|Internal|UnhandledCuda)Error|Dist(?:Backend|Network|Store)Error"
        r"|gloo/transport|Gloo connectFullMesh|Connection closed by peer|watchdog got stuck"
        r"|Rendezvous(?:Connection|Timeout|Closed)Error|monitoredBarrier|store based barrier"
        r"|^RuntimeError: (?:Socket Timeout|Connection reset by peer|Broken pipe)"
        r"|client socket has timed out|retrieving ncclUniqueId",
    ),
)

# What schedulers, shells, launchers and runtimes say when a process has gone.
ENDINGS = _compiled(
    (
        "time_limit",
        Weight.CAUSE,
        r"\*\*\* .*DUE TO TIME LIMIT|PBS: job killed: walltime|^TERM_RUNLIMIT",
    ),
    (
        "preempted",
        Weight.CAUSE,
        r"\*\*\* .*DUE TO (?:PREEMPTION|JOB REQUEUE)|^TERM_PREEMPT",
    ),
    (
        "host_memory",
        Weight.CAUSE,
        r"Detected \d+ oom.kill event|tasks? [\d,-]+: Out Of Memory|[Ee]xceeded (?:job )?memory lim"
        r"|[Oo]ut of memory: Kill|OOMKilled|PBS: job killed: v?mem|^TERM_MEMLIMIT",
    ),
    (
        "cancelled",
        Weight.CAUSE,
        r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED(?!.*NODE FAILURE)"
        r"|Received (?:\d+|Signals\.\w+) death signal"
        r"|Main process received SIG(?:TERM|INT)|srun: sending Ctrl-C|^TERM_OWNER"
        r"|Detected KeyboardInterrupt|^Aborted!$",
    ),
    (
        "crash",
        Weight.CAUSE,
        _shell_says("Killed|Segmentation fault|Bus error|Illegal instruction")
        + f"|{_shell_says('Floating point exception')}|{_exit_by(4, 7, 8, 9, 11)}"
        + r"|Fatal Python error: (?:Segm|Bus|Illegal|Floating)|Windows fatal exception"
        r"|DUE TO NODE FAILURE|^(?:zsh:|\[\d+\][ +]+\d+) (?:killed|segmentation fault|bus error)"
        r"|Caught signal (?:7|11) |terminated with signal SIG(?:KILL|SEGV|BUS|ILL|FPE)",
    ),
    (
        "crash",
        Weight.SYMPTOM,
        f"{_shell_says('Aborted')}|{_exit_by(6)}"
        r"|Fatal Python error|terminate called |double free or corruption|terminated with signal"
        r"|^(?:free|malloc|munmap_chunk)\(\): |Signal (?:4|6|7|8|9|11) \(SIG\w+\) received by PID",
    ),
    (
        "cancelled",
        Weight.SYMPTOM,
        f"{_shell_says('Terminated|Hangup|Interrupt')}|{_exit_by(1, 2, 15)}"
        r"|srun: forcing job termination",
    ),
    ("crash", Weight.EXIT, r"A worker died or was killed"),
    (
        "exception",
        Weight.EXIT,
        r"ChildFailedError|failed \(exitcode: \d|exits with return code = [1-9]"
        r"|srun: error: .*Exited with exit code|HYDRA_FULL_ERROR=1 for"
        r"|^\S+\.py: error: |python[\d.]*: (?:can't open file|No module named)"
        r"|(?:python3?|torchrun|accelerate|deepspeed): command not found",
    ),
)

KEYBOARD = re.compile(
    r"KeyboardInterrupt|SIGINT|Ctrl-C|Received 2 death|got signal: 2\b|Interrupt$|^Aborted!"
    f"|{_exit_by(2)}"
)
# What a launcher raises when a worker has gone without a word.
LOST_WORKER = re.compile(
    r"^[\w.(]*(?:ActorDiedError|RayActorError|ActorUnavailableError|WorkerCrashedError"
    r"|NodeDiedError|BrokenProcessPool|TerminatedWorkerError|KilledWorker)"
)
# Exceptions that only pass on a child's failure.
SECOND_HAND = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessExitedException|BrokenPipeError|^EOFError"
    r"|DataLoader worker .* exited unexpectedly|Pin memory thread exited"
    r"|EngineDeadError|Engine core initialization failed|ExceptionGroup"
    r"|RayTaskError|TuneError|TrainingFailedError|WorkerGroupError|UncompletedJobError"
)
MISSING_FILE = re.compile(r"FileNotFoundError|OSError: (?!\[Errno)|\S*HFValidationError")
# The launcher has gone, so what starts after this line is another attempt.
LAST_WORD = re.compile(r"ChildFailedError|exits with return code|SignalException|\*\*\* JOB ")
# Tells a job's own output from that of some other command.
OF_TRAINING = re.compile(
    rb"loss['\"]?[=:]|_training_loop|in train\b|train\w*\.py|Running training|\*\*\* JOB "
)
BY_SCHEDULER = re.compile(r"\*\*\* (?:JOB|STEP) ")
COLLECTIVE_TIMEOUT = re.compile(r"Watchdog caught|watchdog got stuck|Timed out waiting")
SEVERAL_PROCESSES = re.compile(
    r"\[rank\d+\]|torch.(?:distributed|multiprocessing)|launch\.py|deepspeed"
    r"|Killing subprocess|srun: |mpirun"
)

# Every match of the two tables holds one of these, in lower case. They spare most lines the tables.
ALARMING = re.compile(
    r"error(?:[:(]|$| \[)|exception|traceback|memoryerror|of memory|ate memory|on memory|kill|oom"
    r"|memory (?:lim|access)|shared memory|signal|sig[tik]|interrupt|fail|[ns] fault|abort|termin"
    r"|term_|exit|\*\*\* |space|quota|nccl|gloo|cuda[ _]?(?:error|driver|unknown|runtime|gpus)"
    r"|hip error|cudnn|nvidia driver|_status_|_alloc|cpualloc|illegal|timed? ?out|peer|hangup"
    r"|ctrl-c|xid|uncorrectable|assert|barrier|watchdog|exhausted|free\(|alloc\(|double free"
    r"|chunk\(|bus error|the bus|is full|is lost|unexpected pos|return code|with code|_full_"
    r"|</torch_|pipe|python[\d.]*: |rendezvous|dist[bns]|fatal|command not"
)
WARNING = re.compile(
    r"(?i:\bwarn(?:ing)?\b|retry|retries|skipping|falling back|reducing batch)|Warning\b"
    r"|(?:^|\[)W ?\d{3,4}[ -]|stream_executor/"
)
# `watcher run` prints among the job's own lines, and quotes old errors.
OWN_LINE = "watcher: "
OWN_RESTART = re.compile(r"watcher: \[warning\] .*; restart \d+ of \d+$")

# Signs that the job went on.
BAR = re.compile(r"(\d+)/(\d+) \[[\d:]+<")
NOT_TRAINING = re.compile(r"(?i)loading|fetching|map\b|filter|generating|tokeniz|resolving|extract")
PROGRESS = re.compile(
    r"(?i)(?:loss|reward)\w{0,12}['\"]?\s{0,3}[:=]?\s{0,3}['\"]?-?(?:\d+\.\d|nan)"
    r"|\b(?:step|iter(?:ation)?|epoch)\b[ :=\[]{1,9}\d+\s{0,3}(?:/\s{0,9}\d|[,|:])"
)
FINISHED = re.compile(r"train_runtime|exits successfully")
# A batch script echoes this whatever became of the command before.
SAYS_FINISHED = re.compile(
    r"(?i)training (?:is |has )?(?:complete|finished|done)|finished training"
)
# As a job dies, these print a summary that is full of losses.
TRACKERS = ("wandb:", "COMET ", "[neptune]", "swanlab:")
STARTED = re.compile(
    r"\*\* Running training|Setting OMP_NUM_THREADS|runner\.py.* cmd = |WORLD INFO DICT"
    r"|wandb: (?:Tracking run|Currently logged in|Resuming run)|Continuing training from"
    r"|values were not passed to `accelerate launch`|(?i:resum(?:ing|ed) (?:training )?from)"
)
LOADING = re.compile(r"Setting ds_accelerator|Load(?:ing|ed) (?:checkpoint|weights)|loading config")
LOGGED = re.compile(r"\b(?:INFO|DEBUG)\b")
WINDING_DOWN = re.compile(
    r"(?i)wandb|nccl|launch\.py|elastic|srun|slurm|shut|clos|clean|destroy|exit|kill|stop|sav(?:e|ing)"
    r"|comet|neptune|mlflow|upload|sync|terminat|fail|error"
)
