"""`watcher run`. The job starts first, and the heavy imports come while it loads its own."""

from __future__ import annotations

import argparse
import gc
import re
import shutil
import warnings
from typing import TYPE_CHECKING

from watcher.cli.stderr import refuse
from watcher.config.errors import ConfigError
from watcher.config.urls import check_urls
from watcher.launcher import nodes, relaunch
from watcher.launcher.launcher import Launcher, say
from watcher.launcher.options import Options, load_settings
from watcher.launcher.signals import exit_like
from watcher.launcher.state_folders import remove_old_state
from watcher.model.message import Message

if TYPE_CHECKING:
    from watcher.launcher.injected.records import Plan

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as a shell has them
# Checking a URL loads all of Apprise. For one that is likely to be right, the job does not wait.
_USUAL_URL = re.compile(r"https://hooks\.slack\.com/|(slack|mailto|json|discord|ntfy|tgram)s?://")


def run(args: argparse.Namespace) -> int:
    command = args.job[1:] if args.job[:1] == ["--"] else args.job
    if problem := _usage_problem(args, command):
        return refuse(problem)
    gc.disable()  # the job is waiting
    can_wait = not args.resume and all(map(_USUAL_URL.match, args.notify))
    if not can_wait:
        check_urls(args.notify)
    settings, own_destinations = load_settings(args.config, args.notify)
    options = Options(
        command=command,
        settings=settings,
        own_destinations=own_destinations,
        restarts=args.restarts,
        lr_scale=args.lr_scale,
        resume_with=args.resume_with,
        obstacle=nodes.obstacle(command),
    )
    if options.restarts and options.obstacle:
        say(f"--restarts is refused: {options.obstacle}. The run is still watched.")
    if options.lr_scale and not (options.restarts or args.resume):
        say("--lr-scale does nothing without --restarts or --resume.")
    if options.resume_with is not None and not (options.restarts or args.resume):
        say("--resume-with does nothing without --restarts or --resume.")
    plans: list[Plan] = []
    if args.resume:
        if not shutil.which(command[0]):
            return refuse(f"cannot run {command[0]}: no such program", _NOT_FOUND)
        if not (plans := _roll_back(args.resume, options)):
            return 2
    launcher = Launcher(options)
    try:
        launcher.launch(plans, _first_command(options, plans))
    except OSError as error:
        code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        return refuse(f"cannot run {command[0]}: {error.strerror or error}", code)
    if can_wait:
        _end_job_unless_usable(args.notify, launcher)
    gc.enable()
    return exit_like(launcher.wait(_supervise))


def _end_job_unless_usable(urls: list[str], launcher: Launcher) -> None:
    """Check the URLs while the job loads. Raises ConfigError: it must not train unheard."""
    try:
        check_urls(urls)
    except ConfigError:
        launcher.job.end()
        launcher.take_tail()
        raise
    except Exception:  # training outlives a broken watcher, and the first message reports it
        pass


def _supervise(launcher: Launcher) -> None:
    import logging

    from watcher.daemon import own_log
    from watcher.launcher import unsent
    from watcher.launcher.supervision import supervise

    own_log.configure(logging.ERROR)
    warnings.simplefilter("ignore")  # they would pass for the job's
    settings = launcher.options.settings
    unsent.take_over(settings.state_dir, settings.destinations)
    supervise(launcher, _show)
    remove_old_state(settings.state_dir)


def _usage_problem(args: argparse.Namespace, command: list[str]) -> str | None:
    if not command:
        return "give the training command, as in: watcher run -- python train.py"
    if args.restarts < 0:
        return "--restarts needs a whole number from 0 up"
    if args.lr_scale is not None and not 0 < args.lr_scale <= 1:
        return "--lr-scale needs a number above 0 and at most 1, such as 0.1"
    try:
        relaunch.resumed_command(command, args.resume_with or "", None)
    except relaunch.UnusableWords as error:
        return f"cannot use --resume-with: {error}"
    return None


def _roll_back(path: str, options: Options) -> list[Plan]:
    """Prepare the run for `--resume`, and return its plan, or none if it cannot be resumed."""
    from watcher.files.errors import Unreadable
    from watcher.launcher import resuming
    from watcher.model.action import ActionError

    try:
        return [resuming.prepare(path, options.settings, options.lr_scale)]
    except (ActionError, Unreadable) as error:
        say(f"cannot resume: {error}")
        return []


def _first_command(options: Options, plans: list[Plan]) -> list[str]:
    words = options.resume_with if plans else None
    checkpoint = plans[0].checkpoint if plans else None
    return relaunch.resumed_command(options.command, words or "", checkpoint)


def _show(message: Message) -> None:
    """Print a message on stderr, since stdout is the job's alone."""
    from watcher.present.lines import body

    say(message.title, *(f"  {line}" for line in body(message)), apart=True)


def deliver_unsent(args: argparse.Namespace) -> int:
    """Send what a `watcher run` left unsent. This command is not for users."""
    from watcher.launcher import unsent

    unsent.deliver(args.folder)
    return 0
