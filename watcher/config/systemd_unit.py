"""systemd units, shipped and generated, from one template."""

import os
import re
import sys
from importlib import resources

from jinja2 import StrictUndefined, Template

from watcher.config.errors import ConfigError, Problem
from watcher.config.load import Config
from watcher.model.paths import fixed_part

GENERATED = "# Written by `watcher service`. Make changes with `systemctl edit`, so that they last."
_MANAGED_STATE = re.compile(r"/var/lib/([\w.-]+)", re.ASCII)  # systemd makes these itself


def shipped_unit(*, system: bool) -> str:
    """Return a unit that is valid wherever watcher is installed, since `env` finds the program."""
    folder = "/etc/watcher" if system else "%E/watcher"
    return _render(
        generated=None,
        system=system,
        command=f"/usr/bin/env watcher --config {folder}/watcher.yaml",
        validate=f"/usr/bin/env watcher validate --config {folder}/watcher.yaml",
        environment=[] if system else ["PATH=%h/.local/bin:/usr/local/bin:/usr/bin:/bin"],
        environment_file=f"{folder}/watcher.env",
        user="watcher",
        reads_all=True,
        state_directory="watcher",
        writable=[],
    )


def generated_unit(path: str, config: Config, *, user: str | None) -> str:
    """Return a system unit that runs as `user`, or else a user unit."""
    settings = config.settings
    # A service has none of the shell's environment, yet both must mean the same folders.
    environment = {name: os.environ[name] for name in sorted(config.path_variables)}
    environment["STATE_DIRECTORY"] = settings.state_dir
    program = [sys.executable, "-P", "-m", "watcher"]  # -P: never a `watcher` folder in $HOME
    if re.search(r"[\"'\\$]", sys.executable):  # systemd takes these only in an argument
        program.insert(0, "/usr/bin/env")
    words = [*program, "--config", os.path.abspath(path)]
    for text in (*words, *environment.values()):
        if not text.isprintable():
            raise ConfigError(path, [Problem(None, f"a unit cannot name {text}; rename it")])
    managed = managed_state_directory(settings.state_dir)
    acted_on = [_nameable_folder(w.path) for w in settings.watch if w.keep_last_good or w.stop]
    writable = ([] if managed else [settings.state_dir]) + [f"-{root}" for root in acted_on]
    return _render(
        generated=GENERATED,
        system=user is not None,
        command=_command_line(words),
        validate=_command_line([*program, "validate", *words[-2:]]),
        environment=[_quote(f"{name}={value}") for name, value in environment.items()],
        # This setting takes no quotes, and is a glob.
        environment_file=re.sub(r"[\\*?\[]", r"\\\g<0>", environment_file(path)).replace("%", "%%"),
        user=user,
        reads_all=user == "root",
        state_directory=managed,
        writable=[_quote(folder) for folder in dict.fromkeys(writable)],
    )


def environment_file(config_path: str) -> str:
    return os.path.splitext(os.path.abspath(config_path))[0] + ".env"


def managed_state_directory(state_dir: str) -> str | None:
    match = _MANAGED_STATE.fullmatch(state_dir)
    return match[1] if match else None


def _nameable_folder(pattern: str) -> str:
    """Return the deepest folder that holds every match and that a unit can name."""
    folder = fixed_part(pattern)
    while not folder.isprintable():
        folder = os.path.dirname(folder)
    return folder


def _command_line(words: list[str]) -> str:
    return " ".join(_quote(word.replace("$", "$$")) for word in words)


def _quote(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w/.=:@+-]+", word):
        return word
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'


def _render(**values: object) -> str:
    source = resources.files(__package__).joinpath("unit.service").read_text("utf-8")
    template = Template(
        source, trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined
    )
    return str(template.render(values))
