"""Frozen settings. These types drive validation, the JSON Schema and the example config's test."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from watcher.model.incident import Severity
from watcher.model.secret import Secret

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


class EvalSettings(RuleSettings, frozen=True, kw_only=True):
    tolerance: Annotated[
        Fraction | None, about("How far from its best a metric may be; by default, from its noise")
    ] = None
    patience: Annotated[
        Count | None, about("Bad evaluations in a row; by default, fewer for a larger regression")
    ] = None
    metrics: Annotated[
        dict[str, Literal["min", "max", "off"]], about("The good direction, where a name hides it")
    ] = {}


class StallSettings(RuleSettings, frozen=True, kw_only=True):
    after: Annotated[
        Seconds | None, about("Time without progress; by default, from the run's own rhythm")
    ] = None


class MemorySettings(RuleSettings, frozen=True, kw_only=True):
    limit: Annotated[
        Bytes | None, about("Accelerator memory; by default, the logged or probed capacity")
    ] = None
    threshold: Annotated[Fraction, about("The share of the capacity that alerts")] = 0.95


class DiskSettings(RuleSettings, frozen=True, kw_only=True):
    checkpoints: Annotated[Count, about("How many more checkpoints must fit")] = 2


class UnreadableSettings(RuleSettings, frozen=True, kw_only=True):
    after: Annotated[
        Seconds | None, about("How long a file may stay bad; by default, enough for a slow write")
    ] = None


class Rules(Struct, frozen=True, kw_only=True):
    non_finite: Annotated[RuleSettings, about("A loss that is NaN, infinite or dead at zero")] = (
        RuleSettings()
    )
    loss_spike: Annotated[SensitivitySettings, about("A jump in the loss")] = SensitivitySettings()
    loss_divergence: Annotated[SensitivitySettings, about("A loss that stays up or climbs")] = (
        SensitivitySettings()
    )
    eval_regression: Annotated[EvalSettings, about("Eval metrics worse than their best")] = (
        EvalSettings()
    )
    stall: Annotated[StallSettings, about("A run that hangs or dies")] = StallSettings()
    throughput_drop: Annotated[SensitivitySettings, about("A lasting slowdown")] = (
        SensitivitySettings()
    )
    memory_ceiling: Annotated[MemorySettings, about("Memory near its capacity")] = MemorySettings()
    disk_space: Annotated[DiskSettings, about("No room for the next checkpoints")] = DiskSettings()
    unreadable: Annotated[UnreadableSettings, about("State that cannot be read")] = (
        UnreadableSettings()
    )
    finished: Annotated[RuleSettings, about("The notice that a run has ended")] = RuleSettings()


class CustomRule(Struct, frozen=True, kw_only=True):
    example: ClassVar[str] = '{name: kl_too_high, when: "kl > 10"}'

    name: Annotated[str, about("Shown in alerts, and used in silences and actions")]
    when: Annotated[str, about("A condition over logged keys")]
    for_rows: Annotated[Count, about("Rows in a row for which it must hold")] = 1
    severity: Annotated[Severity, about("Of the incident")] = Severity.WARNING
    message: Annotated[str | None, about("What the alert says")] = None


class Command(Struct, frozen=True, kw_only=True):
    run: tuple[str, ...]  # the program and its arguments
    rules: tuple[str, ...]
    timeout: Seconds = 60.0


class Watch(Struct, frozen=True, kw_only=True):
    """One watched path, with the top-level settings already merged in."""

    path: str  # absolute; may hold glob patterns
    notify: tuple[str, ...] | None = None  # default: every destination
    rules: Rules = Rules()
    custom_rules: tuple[CustomRule, ...] = ()
    keep_last_good: bool = False
    stop: tuple[str, ...] = ()  # the rules on which to ask the callback to end the run
    command: tuple[Command, ...] = ()


class Destination(Struct, frozen=True, kw_only=True):
    name: str  # never secret: it is logged and stored
    url: Secret
    min_severity: Severity = Severity.WARNING
    alertmanager: bool = False


class Http(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 9477
    token: Secret | None = None  # required off loopback
    allowed_hosts: tuple[str, ...] = ()  # names besides this machine's own, for a proxy


class Heartbeat(Struct, frozen=True, kw_only=True):
    url: Secret
    every: Seconds = 300.0


class Settings(Struct, frozen=True, kw_only=True):
    watch: tuple[Watch, ...]
    state_dir: str
    scan_interval: Seconds = 10.0
    remind_after: Seconds | None = 4 * 3600.0
    destinations: tuple[Destination, ...] = ()  # `notify` and `alertmanager` together
    rules: Rules = Rules()  # for what lies under no watched path, and for the host
    custom_rules: tuple[CustomRule, ...] = ()
    http: Http | None = None
    heartbeat: Heartbeat | None = None
