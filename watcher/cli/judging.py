"""Judges runs as they lie on disk: the daemon's engine with no clock, probe or memory."""

from watcher.config.watch_paths import name_of, watch_for
from watcher.engine.run import Run
from watcher.rules.base import Context
from watcher.settings import Settings
from watcher.sources.folders.discovery import RunFiles
from watcher.sources.run_reader import read_run


def settings_from(config: str | None) -> Settings | None:
    if not config:
        return None
    from watcher.config.load import load_config  # YAML is loaded only when needed

    return load_config(config, secrets=False)


def judge(files: RunFiles, under: str, settings: Settings | None = None) -> Run:
    context = Context()
    if settings:
        watches = settings.watch
        chosen = watch_for(files.found_as, watches) or watch_for(files.run, watches) or settings
        context = Context(rules=chosen.rules, custom_rules=chosen.custom_rules)
    run = Run(path=files.run, name=name_of(files.found_as, under))
    found, _ = read_run(files, None)
    run.observe(found, context, now=0.0)
    return run
