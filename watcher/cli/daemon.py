"""`watcher --config` and `watcher watch`."""

import argparse
import contextlib
import sys
import syslog
from collections.abc import Callable
from functools import partial

from watcher.config.load import load_config, settings_for_folders
from watcher.daemon import own_log, systemd
from watcher.daemon.outputs import ListenError
from watcher.daemon.service import Daemon
from watcher.model.incident import Severity
from watcher.model.message import Kind, Message
from watcher.present.lines import body
from watcher.settings import Settings


def run(args: argparse.Namespace) -> int:
    own_log.configure()
    if args.command is None:
        return serve(Daemon(partial(load_config, args.config)))
    load: Callable[[], Settings] = partial(settings_for_folders, args.folders, args.notify)
    # There is nothing to reload, so a hang-up means what it usually does: the terminal is gone.
    return serve(Daemon(load, show), reload_on_hangup=False)


def serve(daemon: Daemon, *, reload_on_hangup: bool = True) -> int:
    try:
        daemon.run(reload_on_hangup=reload_on_hangup)
    except ListenError as error:
        print(systemd.with_priority(syslog.LOG_ERR, str(error)), file=sys.stderr)
        return 2
    return 0


def show(message: Message) -> None:
    from watcher.cli.terminal import STYLES, Terminal

    good = message.kind is Kind.RESOLVED or (
        message.kind is Kind.FINISHED and message.severity is Severity.INFO
    )
    with contextlib.suppress(OSError, SystemExit):  # rich exits at a closed pipe; alerts go on
        terminal = Terminal()
        terminal.line()
        terminal.line((message.title, STYLES["good" if good else message.severity.value]))
        for line in body(message):
            write = terminal.line if line.label else terminal.paragraph
            write((line.label and f"{line.label}: ", "dim"), line.text, indent=2)
        sys.stdout.flush()
