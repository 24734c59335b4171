"""`watcher service`: prints or installs a systemd unit. It never runs systemctl itself."""

import argparse
import os
import pwd
import subprocess
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from watcher.cli.stderr import refuse, say
from watcher.config.load import Config, read_config
from watcher.config.systemd_unit import (
    GENERATED,
    environment_file,
    generated_unit,
    managed_state_directory,
)
from watcher.model.text import command_line, printable

SYSTEM_UNITS = Path("/etc/systemd/system")


def run(args: argparse.Namespace) -> int:
    account = _account() if args.system else None
    if account and account.pw_uid != os.geteuid():
        os.environ["HOME"] = account.pw_dir  # under sudo, `~` and the state folder stay theirs
    config = read_config(args.config, secrets=False)
    unit = generated_unit(args.config, config, user=account.pw_name if account else None)
    folder = SYSTEM_UNITS if account else platformdirs.user_config_path() / "systemd/user"
    target = folder / "watcher.service"
    replaces = os.path.lexists(target)
    steps = []
    if args.install:
        if problem := _install(unit, target):
            return refuse(problem)
        print(printable(f"Wrote {target}"))
    else:
        print(unit, end="")
        steps.append(f"# save the unit as {target}, or add --install")
    state_dir = config.settings.state_dir
    needs_state_dir = not (managed_state_directory(state_dir) or os.path.isdir(state_dir))
    if account and needs_state_dir and not (args.install and _make_as(account, state_dir)):
        steps.append(command_line("sudo", "install", "-d", "-o", account.pw_name, state_dir))
    for note in _notes(args.config, config, account):
        say(f"note: {note}")
    say("Next:")
    for step in (*steps, *_start_commands(args.system, replaces)):
        say(f"  {step}")
    return 0


def _account() -> pwd.struct_passwd:
    """Return the account of whoever asked, since that user can read the runs."""
    behind_sudo = os.environ.get("SUDO_UID") if os.geteuid() == 0 else None
    return pwd.getpwuid(int(behind_sudo or os.geteuid()))


def _install(unit: str, target: Path) -> str | None:
    try:
        if os.path.lexists(target) and not target.read_bytes().startswith(GENERATED.encode()):
            return f"{target} was not written by this command; move it away first"
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = target.with_suffix(".new")
        staging.write_text(unit, "utf-8")
        staging.replace(target)
    except OSError as error:
        fix = "; run this command with sudo" if target.parent == SYSTEM_UNITS else ""
        return f"cannot write {target}: {error.strerror}{fix}"
    return None


def _make_as(account: pwd.struct_passwd, folder: str) -> bool:
    """Make the state folder, which the sandbox needs, with the service's user as its owner."""
    made = subprocess.run(
        ["mkdir", "-p", folder], user=account.pw_uid, group=account.pw_gid, capture_output=True
    )
    return made.returncode == 0


def _notes(path: str, config: Config, account: pwd.struct_passwd | None) -> Iterator[str]:
    variables = config.other_variables - config.path_variables
    if "CREDENTIALS_DIRECTORY" in variables:
        yield "add a LoadCredential=NAME:FILE line for each credential, with `systemctl edit`"
    if names := ", ".join(sorted(variables - {"CREDENTIALS_DIRECTORY", "HOME", "USER"})):
        where = f"{environment_file(path)} (mode 600)"
        yield f"a service does not see this shell's variables; set {names} in {where}"
    if account and account.pw_uid == 0:
        yield "the unit runs as root without its powers; run this with sudo as the runs' owner"


def _start_commands(system: bool, replaces: bool) -> Iterator[str]:
    systemctl = "sudo systemctl" if system else "systemctl --user"
    yield f"{systemctl} daemon-reload"
    yield f"{systemctl} enable --now watcher"
    if replaces:
        yield f"{systemctl} restart watcher"
    if not system:
        yield "loginctl enable-linger  # keeps it running after you log out"
