"""`watcher init`: writes a starter config, with the given URLs in private files beside it."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

import yaml

from watcher.cli.stderr import refuse
from watcher.config.load import settings_for_folders
from watcher.config.paths import absolute
from watcher.model.text import command_line, printable
from watcher.settings import Destination

_HEAD = """\
# Every rule is on and needs no tuning. `watcher schema` describes every option.

# Searched for runs at any depth.
watch:
"""
_NO_DESTINATION = """\
# Alerts only reach the log until you add a destination: a Slack webhook address or any
# Apprise URL, from a variable or from a file that only you can read.
# notify:
#   team: ${SLACK_URL}
#   oncall: {url_file: mail.url, min_severity: critical}
"""


def run(args: argparse.Namespace) -> int:
    config = Path(args.config)
    destinations = settings_for_folders(args.folders, args.notify or ()).destinations
    secrets = Path(os.path.splitext(config)[0] + ".secrets")
    try:
        _write(config, _starter(args.folders, destinations, secrets.name), secrets, destinations)
    except OSError as error:
        problem = f"cannot write {error.filename or config}: {error.strerror}"
        if isinstance(error, FileExistsError):
            problem = f"{error.filename} already exists; move it away, or choose another --config"
        return refuse(problem)
    option = f"--config {command_line(str(config))}"
    kept = f", and the addresses to {secrets}/ (only you can read them)" if destinations else ""
    for line in (
        f"Wrote {config}{kept}.",
        "Next:" if destinations else "Add a destination under `notify` in it. Then:",
        f"  watcher test-notify {option}",
        f"  watcher service {option} --install",
        f"Or run it in this terminal: watcher {option}",
    ):
        print(printable(line))
    return 0


def _starter(folders: list[str], destinations: tuple[Destination, ...], secrets: str) -> str:
    paths = dict.fromkeys(absolute(folder, os.getcwd()) for folder in folders)
    text = _HEAD + "".join(f"  - {_scalar(path)}\n" for path in paths) + "\n"
    if not destinations:
        return text + _NO_DESTINATION
    entries = (
        f"  {d.name}:\n    url_file: {_scalar(f'{secrets}/{d.name}')}\n" for d in destinations
    )
    return text + "notify:\n" + "".join(entries)


def _scalar(text: str) -> str:
    literal = text.replace("${", "$${")
    return yaml.safe_dump(literal, default_style='"', allow_unicode=True, width=1 << 20).strip()


def _write(config: Path, text: str, secrets: Path, destinations: tuple[Destination, ...]) -> None:
    """Write all the files or none, and never over an existing one."""
    with ExitStack() as undo:

        def create(path: Path, content: str, mode: int) -> None:
            handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            undo.callback(path.unlink)
            with open(handle, "w", encoding="utf-8", errors="surrogateescape") as file:
                file.write(content)

        config.parent.mkdir(parents=True, exist_ok=True)
        create(config, text, 0o666)
        if destinations:
            secrets.mkdir(0o700)
            undo.callback(secrets.rmdir)
            create(secrets / ".gitignore", "*\n", 0o600)
        for destination in destinations:
            create(secrets / destination.name, destination.url.reveal() + "\n", 0o600)
        undo.pop_all()
