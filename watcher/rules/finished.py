"""`finished`: the notice at the end of a run."""

from watcher.rules.base import RuleSpec
from watcher.rules.settings import RuleSettings

RULE = RuleSpec(name="finished", about="The notice that a run has ended", defaults=RuleSettings())
