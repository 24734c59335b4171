"""Steps a run on made-up snapshots, with no files."""

from msgspec.structs import replace

from watcher.engine.old_news import Coverage
from watcher.engine.routing import Audience
from watcher.engine.step import Inputs, step
from watcher.model.snapshot import Revision, Snapshot
from watcher.rules.catalog import Rules
from watcher.settings import Watch


def advance(run, now, rules=None, since=0.0, audience=None, **evidence):
    watch = Watch(path="/", rules=rules or Rules())
    return step(run, Inputs(**evidence), now, watch, audience or Audience(), Coverage(since))


def observe(run, now, *, followed=False, new_run=False, options=None, **fields):
    """Step the run on a snapshot with these fields. `followed`: it was under watch meanwhile."""
    run.followed = followed
    revision = Revision(cache=1, runs=run.seen.revision.runs + new_run)
    snapshot = replace(Snapshot(**fields), revision=revision)
    return advance(run, now, snapshot=snapshot, **options or {})
