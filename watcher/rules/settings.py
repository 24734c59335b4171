"""What the rules' settings are made of. Each rule declares its own beside its code."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from watcher.model.incident import Severity

Seconds = Annotated[float, Meta(gt=0, extra={"unit": "duration"})]
Bytes = Annotated[float, Meta(gt=0, extra={"unit": "size"})]
Fraction = Annotated[float, Meta(gt=0, le=1, extra={"unit": "fraction"})]
Count = Annotated[int, Meta(ge=1, extra={"unit": "count"})]
Sensitivity = Literal["low", "normal", "high"]


def about(description: str) -> Meta:
    return Meta(description=description)


class RuleSettings(Struct, frozen=True, kw_only=True):
    shorthand: ClassVar[str] = "enabled"  # `stall: off`

    enabled: Annotated[bool, about("Whether the rule is on")] = True


class SensitivitySettings(RuleSettings, frozen=True, kw_only=True):
    sensitivity: Annotated[Sensitivity, about("Higher reports smaller changes")] = "normal"


class RuleSet(Struct, frozen=True, kw_only=True):
    """The settings of every rule. `catalog.Rules` adds a field for each."""


class CustomRule(Struct, frozen=True, kw_only=True):
    example: ClassVar[str] = '{name: kl_too_high, when: "kl > 10"}'

    name: Annotated[str, about("Shown in alerts, and used in silences and actions")]
    when: Annotated[str, about("A condition over logged keys")]
    for_rows: Annotated[Count, about("Rows in a row for which it must hold")] = 1
    severity: Annotated[Severity, about("Of the incident")] = Severity.WARNING
    message: Annotated[str | None, about("What the alert says")] = None
