"""Every framework that watcher knows. A new one is a subclass of `Framework` and a line here."""

from watcher.files.run_files import RunFiles
from watcher.frameworks.base import Convention, Framework
from watcher.frameworks.large_scale import Megatron, Torchtitan, Verl
from watcher.frameworks.lightning import Lightning
from watcher.frameworks.trainer.adapter import Trainer
from watcher.model.snapshot import Snapshot

PLAIN, TRAINER = Framework(), Trainer()
FRAMEWORKS = (
    TRAINER,
    Lightning(),
    Megatron(),
    Torchtitan(),
    Verl(),
)
CONVENTIONS = tuple(each for framework in FRAMEWORKS for each in framework.conventions)
_BY_NAME = {each.name: each for each in FRAMEWORKS}


def identify(files: RunFiles, logged: str | None) -> Framework:
    """Tell which framework wrote a run. `logged` is the one that its leading log shows, if any."""
    if files.states:
        return TRAINER
    if logged:
        return named(logged)
    newest_first = sorted(files.other_checkpoints, key=lambda file: -file.written_at)
    found = (each for file in newest_first for each in FRAMEWORKS if each.wrote(file.path))
    return next(found, PLAIN)


def framework_of(seen: Snapshot) -> Framework:
    return named(seen.framework)


def named(name: str | None) -> Framework:
    return _BY_NAME.get(name or "", PLAIN)


def convention_of(name: str) -> tuple[Convention, int] | None:
    """Return the convention that a checkpoint's name follows, and the step in the name."""
    for convention in CONVENTIONS:
        if match := convention.name.fullmatch(name):
            return convention, int(match["step"])
    return None


def keys_for(figure: str) -> tuple[str, ...]:
    """Return the names that single frameworks have for a figure, such as `loss`."""
    return tuple(name for each in FRAMEWORKS for name in each.keys.get(figure, ()))
