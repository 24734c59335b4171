"""Frozen settings. These types drive validation, the JSON Schema and the example config's test."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from watcher.model.incident import Severity
from watcher.model.secret import Secret

Seconds = Annotated[float, Meta(gt=0, extra={"unit": "duration"})]
Bytes = Annotated[float, Meta(gt=0, extra={"unit": "size"})]
Fraction = Annotated[float, Meta(gt=0, le=1, extra={"unit": "fraction"})]
Count = Annotated[int, Meta(ge=1)]
Sensitivity = Literal["low", "normal", "high"]


class RuleSettings(Struct, frozen=True, kw_only=True):
    enabled: bool = True


class LossSettings(RuleSettings, frozen=True, kw_only=True):
    sensitivity: Sensitivity = "normal"


class EvalSettings(RuleSettings, frozen=True, kw_only=True):
    tolerance: Fraction | None = None  # default: worked out from the metric's own noise
    patience: Count | None = None  # default: fewer evaluations for a larger regression
    metrics: dict[str, Literal["min", "max", "off"]] = {}


class StallSettings(RuleSettings, frozen=True, kw_only=True):
    after: Seconds | None = None  # default: from the run's own rhythm


class ThroughputSettings(RuleSettings, frozen=True, kw_only=True):
    sensitivity: Sensitivity = "normal"


class MemorySettings(RuleSettings, frozen=True, kw_only=True):
    limit: Bytes | None = None  # default: the logged or probed capacity
    threshold: Fraction = 0.95


class DiskSettings(RuleSettings, frozen=True, kw_only=True):
    checkpoints: Count = 2  # how many more must fit


class UnreadableSettings(RuleSettings, frozen=True, kw_only=True):
    after: Seconds | None = None  # default: long enough for a write in progress


class Rules(Struct, frozen=True, kw_only=True):
    non_finite: RuleSettings = RuleSettings()
    loss_spike: LossSettings = LossSettings()
    loss_divergence: LossSettings = LossSettings()
    eval_regression: EvalSettings = EvalSettings()
    stall: StallSettings = StallSettings()
    throughput_drop: ThroughputSettings = ThroughputSettings()
    memory_ceiling: MemorySettings = MemorySettings()
    disk_space: DiskSettings = DiskSettings()
    unreadable: UnreadableSettings = UnreadableSettings()
    finished: RuleSettings = RuleSettings()


class CustomRule(Struct, frozen=True, kw_only=True):
    name: str
    when: str
    for_rows: Count = 1
    severity: Severity = Severity.WARNING
    message: str | None = None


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
