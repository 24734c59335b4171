"""Every command and flag. Each command's module is loaded only when it runs."""

import argparse
import importlib
import io
import os
import sys
import syslog
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from watcher import __version__
from watcher.cli import notify_urls
from watcher.cli.stderr import note, refuse, say
from watcher.config.errors import ConfigError
from watcher.files.errors import Unreadable
from watcher.model.text import printable
from watcher.store.errors import StateError

BAD_USAGE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
_GROUPS = {
    "Watch tonight's run": ("run", "watch", "demo"),
    "Look at runs, with no daemon": ("check", "why", "rows"),
    "Get a run back": ("last-good", "rollback"),
    "The morning check": ("status", "page", "incidents", "ack", "silence"),
    "Set up a service": ("init", "validate", "test-notify", "service", "schema", "completion"),
}
_FOUND = "default: ./watcher.yaml, or that of the user unit"
_IF_WATCHED = f"{_FOUND}, if it watches the run"
_ANY_WATCHER = f"{_FOUND}, and each `watcher watch` and `watcher run`"
# The module and function of each command that is not `run` in a module of its own name.
_SHARED_MODULES = {
    None: ("daemon", "run"),
    "watch": ("daemon", "run"),
    "last-good": ("rollback", "last_good"),
    "schema": ("validate", "schema"),
    "completion": ("main", "completion"),
    "deliver-unsent": ("run", "deliver_unsent"),
}
_NEED_LINUX = ("daemon", "run", "demo", "service")
_OUT_OF_MEMORY = "error: watcher ran out of memory; raise its limit, as `ulimit -v` shows it"


class _GroupedHelp(argparse.RawDescriptionHelpFormatter):
    def add_argument(self, action: argparse.Action) -> None:
        if action.dest != "command":  # the epilog lists them; suppressing would end completion
            super().add_argument(action)


class _Parser(argparse.ArgumentParser):
    def __init__(self, completers: Mapping[str, object], **options: Any) -> None:
        self._completers = completers
        super().__init__(**options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        if completer := self._completers.get(options.get("metavar", "")):
            vars(action)["complete"] = completer
        return action

    def error(self, message: str) -> NoReturn:
        super().error(printable(notify_urls.masked(message)))


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a sparkline under LANG=C
    parser = build_parser()
    args = _parse(parser, sys.argv[1:] if argv is None else argv)
    if args.command is None and args.config is None:
        parser.print_help(sys.stderr)
        return BAD_USAGE
    module, function = _SHARED_MODULES.get(args.command) or (args.command.replace("-", "_"), "run")
    if sys.platform != "linux":
        say(_not_linux())
        if module in _NEED_LINUX:
            return BAD_USAGE
    if args.needs_config and args.config is None:
        from watcher.config.locate import NO_CONFIG, find_config

        args.config = find_config() or parser.error(NO_CONFIG)
        note(f"using {args.config}")
    if args.command == "init":
        args.config = args.config or "watcher.yaml"
    try:
        code: int = getattr(importlib.import_module(f"watcher.cli.{module}"), function)(args)
        sys.stdout.flush()
    except (ConfigError, StateError) as error:
        from watcher.daemon.systemd import with_priority

        text = str(error) if isinstance(error, ConfigError) else printable(str(error))
        print(with_priority(syslog.LOG_ERR, text), file=sys.stderr)
        return BAD_USAGE
    except Unreadable as error:
        return refuse(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except MemoryError:
        return refuse(_OUT_OF_MEMORY)
    except Exception:  # Python would exit with 1, which says that a fault was found
        sys.excepthook(*sys.exc_info())
        return refuse("watcher has failed; this says nothing about your runs")
    return code


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    words = list(argv)
    own = words.index("--") if "--" in words else len(words)
    if "--resume-with" in words[: own - 1]:  # argparse would take `--resume` after it for a flag
        at = words.index("--resume-with")
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    args = parser.parse_args(words)
    notify_urls.take(args)
    if url := notify_urls.misplaced(args):
        parser.error(f"a URL belongs after a --notify of its own, but one stands elsewhere: {url}")
    return args


def completion(args: argparse.Namespace) -> int:
    import shtab

    files, folders = shtab.FILE, shtab.DIRECTORY
    parser = build_parser({"FILE": files, "PATH": files, "DIR": folders, "RUN": folders})
    print(shtab.complete(parser, shell=args.shell))
    return 0


def build_parser(completers: Mapping[str, object] = {}) -> argparse.ArgumentParser:
    """Declare every command. `completers` says, by metavar, how a shell completes an argument."""
    parser = _Parser(
        completers,
        prog="watcher",
        description="Watches Hugging Face Trainer runs and tells you when one breaks."
        "\nWith --config and no command, it runs the daemon.",
        usage="watcher [--config FILE | COMMAND ...]",
        formatter_class=_GroupedHelp,
    )
    parser.add_argument("--version", action="version", version=f"watcher {__version__}")
    parser.add_argument("--config", metavar="FILE", help="run the daemon with this config")
    parser.set_defaults(needs_config=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog="watcher")
    summaries: dict[str, str] = {}

    def command(
        name: str, summary: str, *, config: str | None = None, needs_config: bool = False
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, completers=completers)
        summaries[name] = summary
        added.set_defaults(needs_config=needs_config)
        if config or needs_config:
            # Suppressed, so that `watcher --config F status` works too.
            text = config or _FOUND
            added.add_argument("--config", metavar="FILE", default=argparse.SUPPRESS, help=text)
        return added

    def add_format(added: argparse.ArgumentParser) -> None:
        added.add_argument("--format", choices=("text", "json"), default="text")

    def add_notify(added: argparse.ArgumentParser) -> None:
        added.add_argument(
            "--notify",
            action="append",
            default=[],
            metavar="URL",
            help="an Apprise or Slack URL; or list them in $WATCHER_NOTIFY, split by spaces",
        )

    def add_folders(added: argparse.ArgumentParser) -> None:
        added.add_argument("folders", nargs="+", metavar="DIR", help="searched at any depth")
        add_notify(added)

    run = command(
        "run",
        "run a training command and watch it",
        config="its settings and destinations; a config that is only found gives just its rules",
    )
    add_notify(run)
    run.add_argument(
        "--restarts", type=int, default=0, metavar="N", help="roll back and relaunch up to N times"
    )
    run.add_argument(
        "--lr-scale", type=float, metavar="X", help="multiply the rate by X after NaN or divergence"
    )
    run.add_argument("--resume", metavar="RUN", help="roll this run back, and resume it")
    run.add_argument(
        "--resume-with",
        metavar="WORDS",
        help="the arguments that make a script resume, where watcher cannot do that itself;"
        " {checkpoint} stands for the path, and '' says that it resumes unasked",
    )
    run.add_argument("job", nargs=argparse.REMAINDER, metavar="-- CMD...", help="the command")

    watch = command("watch", "watch folders with no config file; alerts show here too")
    add_folders(watch)

    check = command("check", "judge runs now; sends and stores nothing", config=_IF_WATCHED)
    check.add_argument("paths", nargs="+", metavar="PATH", help="a file, checkpoint, run or tree")
    add_format(check)
    check.add_argument("--html", metavar="FILE", help="also write a report with charts")

    last_good = command("last-good", "print the checkpoint to resume from", config=_IF_WATCHED)
    last_good.add_argument("run", metavar="RUN")

    why = command("why", "say why a run or a job ended", config=_IF_WATCHED)
    why.add_argument("path", metavar="PATH", help="a run, or a job's output file")
    add_format(why)

    rows = command("rows", "print the rows that rules see, as JSON", config=_IF_WATCHED)
    rows.add_argument("path", metavar="PATH", help="a run, or one of its files")

    rollback = command(
        "rollback", "make the last good checkpoint the newest one", config=_IF_WATCHED
    )
    rollback.add_argument("run", metavar="RUN", help="a run, or the checkpoint to go back to")
    rollback.add_argument("--dry-run", action="store_true", help="only say what would be moved")
    rollback.add_argument(
        "--force", action="store_true", help="the run has stopped, whatever it seems"
    )

    status = command("status", "show what needs attention, and what runs", config=_ANY_WATCHER)
    add_format(status)
    status.add_argument("--all", action="store_true", help="list every run, as JSON always does")

    command("page", "print a link that signs you in to the status page", needs_config=True)

    incidents = command("incidents", "show past and open incidents", config=_ANY_WATCHER)
    add_format(incidents)
    incidents.add_argument("--limit", type=_count, default=100, metavar="N", help="the newest N")

    ack = command("ack", "mark incidents as seen, or as false alarms", config=_ANY_WATCHER)
    ack.add_argument("run_glob", metavar="RUN_GLOB", help="the end of a run's or folder's path")
    ack.add_argument("--rule", help="only this rule's incident")
    ack.add_argument(
        "--dismiss", action="store_true", help="a false alarm: free the checkpoints it held back"
    )

    silence = command("silence", "mute notifications for a while", config=_ANY_WATCHER)
    what = silence.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "run_glob", nargs="?", metavar="RUN_GLOB", help="the end of a run's or folder's path"
    )
    what.add_argument("--list", action="store_true", help="list the silences in force")
    what.add_argument("--end", type=int, metavar="ID", help="end a silence now")
    silence.add_argument("--for", dest="duration", metavar="TIME", help="such as 2h or 1h30m")
    silence.add_argument("--rule", help="mute only this rule")

    add_folders(command("init", "write a starter config", config="default: watcher.yaml"))
    command("validate", "list every error in a config", needs_config=True)
    command("test-notify", "send one message to each destination", needs_config=True)

    service = command("service", "print or install a systemd unit", needs_config=True)
    scope = service.add_mutually_exclusive_group()
    scope.add_argument("--user", dest="system", action="store_false", help="a user unit (default)")
    scope.add_argument("--system", action="store_true", help="a hardened system unit")
    service.set_defaults(system=False)
    service.add_argument("--install", action="store_true", help="write it where systemd looks")

    demo = command("demo", "replay recorded runs past the real daemon")
    demo.add_argument(
        "--http",
        nargs="?",
        const="127.0.0.1:9477",
        metavar="HOST:PORT",
        help="show the status page too, and leave it up for most of a minute",
    )

    command("schema", "print the config's JSON Schema, for editors")
    script = command("completion", "print a shell completion script")
    script.add_argument("shell", choices=("bash", "zsh"))
    deliver = commands.add_parser("deliver-unsent", completers={})  # with no help, so not listed
    deliver.add_argument("folder")
    parser.epilog = "\n\n".join(
        "\n".join([f"{title}:", *(f"  {n:<13}{summaries[n]}" for n in names if n in summaries)])
        for title, names in _GROUPS.items()
    )
    return parser


def _not_linux() -> str:
    system = "macOS" if sys.platform == "darwin" else sys.platform
    return (
        f"watcher needs Linux to watch runs, and this is {system}. Run it on the machine that"
        " trains; here, `watcher check` may still read a copy of a run."
    )


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
