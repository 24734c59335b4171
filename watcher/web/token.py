"""The page's token where the config sets none. It is kept in a file that only its owner reads."""

import os
import secrets
import tempfile
from contextlib import suppress

from watcher.model.secret import Secret

FILE_NAME = "page_token"


def new_token() -> Secret:
    return Secret(secrets.token_hex(24))


def stored_token(state_dir: str) -> Secret | None:
    """Read the token, unless there is none or other users could know it."""
    with suppress(OSError, ValueError), open(os.path.join(state_dir, FILE_NAME), "rb") as file:
        status = os.fstat(file.fileno())
        is_private = status.st_mode & 0o077 == 0 and os.geteuid() in (0, status.st_uid)
        if is_private and (text := file.read().decode().strip()):
            return Secret(text)
    return None


def store_token(state_dir: str, token: Secret) -> None:
    """Replace the stored token. Raises OSError."""
    descriptor, path = tempfile.mkstemp(prefix=f".{FILE_NAME}-", dir=state_dir)  # of mode 600
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(f"{token.reveal()}\n")
        os.replace(path, os.path.join(state_dir, FILE_NAME))
    except OSError:
        os.unlink(path)
        raise
