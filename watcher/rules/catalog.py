"""Every built-in rule. No other list of rule names exists."""

from typing import TYPE_CHECKING, Annotated

from msgspec import defstruct

from watcher.model.incident import Fault, Incident, Severity
from watcher.rules import (
    bad_checkpoint,
    disk_space,
    eval_regression,
    finished,
    loss,
    memory_ceiling,
    non_finite,
    stall,
    throughput_drop,
    unreadable,
)
from watcher.rules.base import Harm, RuleSpec
from watcher.rules.not_learning import rule as not_learning
from watcher.rules.rl_collapse import rule as rl_collapse
from watcher.rules.settings import RuleSet, RuleSettings, about

# In order of precedence, where several speak at once.
CATALOG: tuple[RuleSpec[RuleSettings], ...] = (
    non_finite.RULE,
    rl_collapse.RULE,
    not_learning.RULE,
    loss.SPIKE_RULE,
    loss.DIVERGENCE_RULE,
    eval_regression.RULE,
    bad_checkpoint.RULE,
    stall.RULE,
    throughput_drop.RULE,
    memory_ceiling.RULE,
    disk_space.RULE,
    unreadable.RULE,
    finished.RULE,
)
BY_NAME = {spec.name: spec for spec in CATALOG}
_OTHER = RuleSpec(name="", about="A custom rule, or watcher's own", defaults=RuleSettings())

if TYPE_CHECKING:
    Rules = RuleSet
else:
    Rules = defstruct(
        "Rules",
        [(s.name, Annotated[type(s.defaults), about(s.about)], s.defaults) for s in CATALOG],
        bases=(RuleSet,),
        module=__name__,
        frozen=True,
        kw_only=True,
    )


def spec_of(rule: str) -> RuleSpec[RuleSettings]:
    return BY_NAME.get(rule, _OTHER)


def harm(fault: Fault) -> Harm:
    """A custom rule's author says by its severity whether the weights are to be trusted."""
    if fault.good_step is None:
        return Harm.NONE
    if fault.rule in BY_NAME:
        return BY_NAME[fault.rule].harm
    return Harm.RUINED if fault.severity is Severity.CRITICAL else Harm.NONE


def starts_actions(incident: Incident) -> bool:
    return incident.key not in spec_of(incident.fault.rule).minor_keys


def is_fatal(incident: Incident) -> bool:
    return spec_of(incident.fault.rule).fatal and starts_actions(incident)


def explains(incident: Incident, effect: Fault) -> bool:
    rule = incident.fault.rule
    declared = effect.rule in spec_of(rule).explains or rule in spec_of(effect.rule).explained_by
    return declared and starts_actions(incident)


def precedence(rule: str) -> int:
    return [*BY_NAME, rule].index(rule)
