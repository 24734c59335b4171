"""Runs the user's program for an incident."""

import os
import signal
import subprocess
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import IO
from urllib.parse import unquote

from msgspec import structs

from watcher.model.action import ActionError, RunCommand
from watcher.model.strict_json import dumps
from watcher.model.text import duration, number, printable
from watcher.settings import Command

_SERVICE_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_", "CREDENTIALS_DIRECTORY")
_NEVER_SECRET = ("HOME", "HOSTNAME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "USER")
_SHORTEST_SECRET = 8  # shorter values, such as `1` or `true`, turn up in any URL by chance
_LONGEST_VALUE = 16_000  # the kernel refuses to start a program with a huge variable
_TAIL_BYTES = 4096
_QUOTED_CHARACTERS = 200

_outputs: set[IO[bytes]] = set()  # pipes that a program, or what it left running, still holds


def run_command(command: Command, action: RunCommand, hidden: Collection[str] = ()) -> str:
    """Run the program to its end, and say how it went. Its arguments may be secret."""
    program = printable(os.path.basename(command.run[0]))
    secrets = {form for secret in hidden if secret for form in (secret, unquote(secret))}
    withheld = {name: value for name, value in os.environ.items() if _leaks(name, value, secrets)}
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and not name.startswith(_SERVICE_ONLY)
    }
    extra = {"incident_id": action.incident_id, "attempt": action.attempt}
    document = (dumps(structs.asdict(action.incident) | extra) + "\n").encode()
    try:
        child = subprocess.Popen(
            command.run,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=inherited | _variables(action),
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else str(error)
        raise ActionError(f"{program} could not start: {reason}") from None

    # Threads, because the program may ignore its input, or leave a child that holds its output.
    tail = bytearray()
    threading.Thread(target=_feed, args=(child.stdin, document), daemon=True).start()
    reader = threading.Thread(target=_drain, args=(child.stdout, tail), daemon=True)
    reader.start()
    try:
        status = child.wait(command.timeout)
    except subprocess.TimeoutExpired:
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process stuck on a dead mount cannot die
            child.wait(5)
        limit = duration(max(1, command.timeout))
        raise ActionError(f"{program} was killed at its time limit of {limit}") from None
    if status == 0:
        return f"{program} exited with status 0"
    reader.join(1)
    ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
    said = _last_line(bytes(tail), secrets | set(withheld.values()))
    raise ActionError(f"{program} {ending}" + (f": {said}" if said else ""))


def outlive_watcher() -> None:
    """Leave a reader on each open pipe, or the next line written to it would kill the writer."""
    for pipe in _outputs.copy():
        with suppress(OSError, ValueError):
            nowhere = subprocess.DEVNULL
            subprocess.Popen(
                ["cat"], stdin=pipe, stdout=nowhere, stderr=nowhere, start_new_session=True
            )


def _leaks(name: str, value: str, secrets: set[str]) -> bool:
    if name in _NEVER_SECRET or not value:
        return False
    if len(value) < _SHORTEST_SECRET:
        return value in secrets or any(f":{value}@" in secret for secret in secrets)
    return any(
        value in secret or (len(secret) >= _SHORTEST_SECRET and secret in value)
        for secret in secrets
    )


def _variables(action: RunCommand) -> dict[str, str]:
    """Describe the incident in variables. Paths are exact; other text is one printable line."""
    incident = action.incident
    variables = {
        "WATCHER_INCIDENT_ID": action.incident_id,
        "WATCHER_ATTEMPT": str(action.attempt),
        "WATCHER_RUN": incident.run,
        "WATCHER_RULE": printable(incident.rule),
        "WATCHER_SEVERITY": str(incident.severity),
        "WATCHER_STEP": str(incident.step),
        "WATCHER_CAUSE": incident.cause or "",
        "WATCHER_METRIC": printable(incident.metric or ""),
        "WATCHER_VALUE": "" if incident.value is None else number(incident.value).replace(",", ""),
        "WATCHER_MESSAGE": printable(incident.message),
        "WATCHER_LAST_GOOD_CHECKPOINT": incident.last_good_checkpoint or "",
    }
    return {name: value[:_LONGEST_VALUE] for name, value in variables.items()}


def _feed(pipe: IO[bytes], document: bytes) -> None:
    with suppress(OSError), pipe:
        pipe.write(document)


def _drain(pipe: IO[bytes], tail: bytearray) -> None:
    _outputs.add(pipe)
    with pipe:
        while chunk := os.read(pipe.fileno(), 65536):
            tail[:] = (tail + chunk)[-_TAIL_BYTES:]
        _outputs.discard(pipe)


def _last_line(output: bytes, secrets: set[str]) -> str:
    text = output.decode(errors="replace")
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<secret>")
    return printable(text.strip().rpartition("\n")[2].strip())[-_QUOTED_CHARACTERS:]
