"""`watcher check`."""

import argparse
import gc
import os
import sys
import time
from collections.abc import Iterable

from msgspec.structs import replace

from watcher.cli.stderr import note, refuse, say
from watcher.config.locate import look_up
from watcher.engine.records import run_record
from watcher.engine.run import Run
from watcher.files.errors import Unreadable
from watcher.files.run_files import RunFiles
from watcher.jobs.output.logs import LogFinder
from watcher.judging import judge, targets_of
from watcher.model import strict_json
from watcher.model.incident import Severity
from watcher.model.status import RunDetail
from watcher.present.statuses import with_distinct_names
from watcher.present.views import View
from watcher.settings import Settings

JSON_FIELDS = (
    "run",
    "rule",
    "severity",
    "step",
    "end_step",
    "metric",
    "value",
    "message",
    "last_good_checkpoint",
)
_LARGE_TREE = 20

Target = tuple[RunFiles, str]  # with the path that it was found under


def run(args: argparse.Namespace) -> int:
    settings = look_up(args.config, note, about=args.paths)
    gc.disable()  # rows make no cycles, and collecting among 100,000 of them is pure cost
    targets, errors = _find(args.paths, settings)
    unreadable = len(errors)
    details: list[RunDetail] = []
    alarming, finder = False, LogFinder()
    for files, under in _with_progress(targets):
        try:
            judged = judge(files, under, settings, finder=finder)
        except MemoryError:
            errors.append(f"{files.run}: watcher ran out of memory reading it")
            say(f"error: {errors[-1]}")
            unreadable += 1
            continue
        seen = judged.seen
        has_history = seen.judgement.has_rows
        for each in seen.notes:
            note(f"{judged.path}: {each}")
        if seen.problem:
            harmless = seen.saving and has_history  # a live run, caught in the middle of a save
            say(f"{'note' if harmless else 'error'}: {seen.problem}")
            errors += [] if harmless else [seen.problem]
            if not has_history:
                unreadable += 1
                continue
        alarming |= any(each.fault.severity >= Severity.WARNING for each in judged.incidents)
        if args.format == "json":
            _print_json(judged)
        if args.format == "text" or args.html:
            details.append(View(judged).detail(charts=bool(args.html)))
    gc.enable()
    named = with_distinct_names([each.status for each in details])
    details = [replace(each, status=status) for each, status in zip(details, named, strict=True)]
    if args.format == "text" and details:
        from watcher.cli.check_report import print_report

        print_report(details, unreadable)
    if args.html and (problem := _write_html(args.html, details, errors, unreadable)):
        return refuse(f"error: {problem}")
    return 2 if errors else int(alarming)


def _find(paths: list[str], settings: Settings) -> tuple[list[Target], list[str]]:
    targets: dict[RunFiles, str] = {}
    errors = []
    for path in paths:
        try:
            for files in targets_of(path, settings):
                targets.setdefault(files, os.path.abspath(path))
        except Unreadable as error:
            say(f"error: {error}")
            errors.append(str(error))
    return list(targets.items()), errors


def _with_progress(targets: list[Target]) -> Iterable[Target]:
    if len(targets) < _LARGE_TREE or not sys.stderr.isatty():
        yield from targets
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(targets, description="Checking runs")


def _print_json(judged: Run) -> None:
    entries = [each for each in judged.ledger.entries if not (each.dismissed or each.dropped)]
    for entry in sorted(entries, key=lambda entry: entry.incident.step):
        record = run_record(judged, entry)
        names = (*JSON_FIELDS, "cause", "evidence") if record.cause else JSON_FIELDS
        print(strict_json.dumps({name: getattr(record, name) for name in names}))


def _write_html(
    path: str, details: list[RunDetail], errors: list[str], unreadable: int
) -> str | None:
    """Write the report, or return why it cannot be written."""
    from watcher.web.report import is_report, render_report

    if not details:
        return f"no run could be read, so {path} was not written"
    try:
        if os.path.isfile(path) and os.path.getsize(path) and not is_report(path):
            return f"{path} is not a report, so it was left as it is; name another file"
        report = render_report(details, time.time(), errors, unreadable)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(report)
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None
