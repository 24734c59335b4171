"""Builds the command of a relaunch, by adding the words of `--resume-with`."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress

_CHECKPOINT = "{checkpoint}"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*")
_USES_ALL_ARGUMENTS = re.compile(r"\$\{?[@*]")
_USES_ARGUMENTS = re.compile(r"\$\{?[@*1-9]|\bgetopts\b")
_SHELL_FILE = re.compile(rf"#!.*\b(?:{'|'.join(_SHELLS)})\b")
_LONGEST_SCRIPT = 1024 * 1024
_TOKEN = re.compile(
    r"""
    \\\n | \#.*
    | (?P<word>(?:[<>]&|&>|\$\([^()]*\)|`[^`]*`|'[^']*'|"(?:\\[\s\S]|[^"\\])*"|\\.|[^\s;&|()])+)
    | (?P<operator>[;&|()\n])
    """,
    re.VERBOSE,
)
_TRAINS = re.compile(r"""(?:^|/)(?:python[\d.]*|torchrun|accelerate|deepspeed)$|\.py["']?$""")
_LOOPS = ("for", "while", "until")
_PASS_THEM_ON = 'put "$@" after the training command in it'


class UnusableWords(ValueError):
    """The words would not reach the training script, which would then start afresh."""


def needs_checkpoint(words: str) -> bool:
    return _CHECKPOINT in words


def resumed_command(command: Sequence[str], words: str, checkpoint: str | None) -> list[str]:
    """Return the command with the words as its training script's last arguments.

    Raises UnusableWords.
    """
    try:
        added = [each.replace(_CHECKPOINT, checkpoint or "") for each in shlex.split(words)]
    except ValueError as error:
        raise UnusableWords(f"its words cannot be split ({str(error).lower()})") from None
    if not added:
        return list(command)
    at = _inline_script(command)
    if at is None:
        if script := _file_that_ignores_arguments(command):
            raise UnusableWords(f"{script} does not pass its arguments on; {_PASS_THEM_ON}")
        return [*command, *added]
    script, arguments = command[at], command[at + 1 :]
    if _USES_ALL_ARGUMENTS.search(script):  # the shell takes the first argument as its own name
        return [*command[: at + 1], *(arguments or ["sh"]), *added]
    end = _end_of_training_command(script)
    return [*command[:at], f"{script[:end]} {shlex.join(added)}{script[end:]}", *arguments]


def _is_shell(word: str) -> bool:
    return os.path.basename(word) in _SHELLS


def _inline_script(command: Sequence[str]) -> int | None:
    """Return the index of the script in `bash -c SCRIPT`, which may follow `srun` or `env`."""
    shell = next((at for at, word in enumerate(command) if _is_shell(word)), len(command))
    has_flag = False
    for at in range(shell + 1, len(command)):
        word = command[at]
        if word.startswith(("-", "+")):
            has_flag |= bool(_SCRIPT_FLAG.fullmatch(word))
        elif not re.fullmatch(r"[-+][a-z]*[oO]", command[at - 1]):  # as in `-o pipefail`
            return at if has_flag else None
    return None


def _file_that_ignores_arguments(command: Sequence[str]) -> str | None:
    for at, word in enumerate(command):
        path = word if at else shutil.which(word) or word
        with suppress(OSError, ValueError):
            if os.path.isfile(path):
                with open(path, encoding="utf-8", errors="replace") as file:
                    text = file.read(_LONGEST_SCRIPT)
                if _SHELL_FILE.match(text) or (at and _is_shell(command[at - 1])):
                    return None if _USES_ARGUMENTS.search(text) else word
                if _TRAINS.search(word):
                    return None
    return None


def _end_of_training_command(script: str) -> int:
    """Return the offset in a shell script at which its one training command ends."""
    commands: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(script):
        if token["word"]:
            commands[-1].append(token)
        elif token["operator"]:
            commands.append([])
    commands = [each for each in commands if each]
    training = [each for each in commands if any(_TRAINS.search(word[0]) for word in each)]
    candidates = training or commands
    if len(candidates) != 1 or "<<" in script or any(each[0][0] in _LOOPS for each in commands):
        raise UnusableWords(f"it is unclear where they go in the shell's script; {_PASS_THEM_ON}")
    if ignoring := _file_that_ignores_arguments([word[0] for word in candidates[0]]):
        raise UnusableWords(f"{ignoring} does not pass its arguments on; {_PASS_THEM_ON}")
    return candidates[0][-1].end()
