"""The config file as it is written. These types drive validation and the JSON Schema.

`shorthand` names the key that a single value stands for, and `example` goes into errors.
"""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from watcher.model.incident import Severity
from watcher.model.job import Cause
from watcher.model.secret import Secret
from watcher.rules.catalog import Rules
from watcher.rules.settings import Count, CustomRule, Seconds, about

DEFAULT_LISTEN = "127.0.0.1:9477"

Path = Annotated[str, Meta(extra={"path": True})]
# Only the daemon uses the value, so only the daemon needs the variables in it.
DaemonText = Annotated[str, Meta(extra={"daemon_only": True})]
OR_OFF = Meta(extra={"off": True})


class UrlEntry(Struct, frozen=True, kw_only=True):
    shorthand: ClassVar[str] = "url"

    url: Annotated[Secret | None, about("The address, usually as ${VAR}")] = None
    url_file: Annotated[DaemonText | None, about("A file that holds the address")] = None


class DestinationEntry(UrlEntry, frozen=True, kw_only=True):
    min_severity: Annotated[Severity, about("The least severity to send")] = Severity.WARNING


class HeartbeatEntry(UrlEntry, frozen=True, kw_only=True):
    every: Annotated[Seconds, about("Time between pings")] = 300.0


class HttpEntry(Struct, frozen=True, kw_only=True):
    shorthand: ClassVar[str] = "listen"

    listen: Annotated[str, about("HOST:PORT, or a port on loopback")] = DEFAULT_LISTEN
    token: Annotated[Secret | None, about("Required of every request; needed off loopback")] = None
    token_file: Annotated[DaemonText | None, about("A file that holds the token")] = None
    allowed_hosts: Annotated[tuple[str, ...], about("More host names to answer to")] = ()
    url: Annotated[str | None, about("Where people reach the page, for links in alerts")] = None


class CommandEntry(Struct, frozen=True, kw_only=True):
    shorthand: ClassVar[str] = "run"
    example: ClassVar[str] = "{run: [scancel, '1234'], rules: [non_finite]}"

    run: Annotated[tuple[DaemonText, ...], about("The program and its arguments; no shell")]
    rules: Annotated[tuple[str, ...], about("The rules whose incidents run it")]
    timeout: Annotated[Seconds, about("The program is killed after this long")] = 60.0
    causes: Annotated[
        tuple[Cause, ...] | None, about("Run it for a stall only if that has one of these causes")
    ] = None
    max_attempts: Annotated[Count | None, about("How often it may run for one run")] = None


class Policy(Struct, frozen=True, kw_only=True):
    """What may stand both at the top level and under one watched path."""

    rules: Annotated[Rules, about("Built-in rules; all are on by default")] = Rules()
    custom_rules: Annotated[tuple[CustomRule, ...], about("Conditions over logged keys")] = ()
    keep_last_good: Annotated[
        bool, about("Keep the last good checkpoint from rotation, by hard links")
    ] = True
    stop: Annotated[
        bool | tuple[str, ...],
        about("Ask the callback to end the run on these rules; true means non_finite"),
    ] = False
    command: Annotated[tuple[CommandEntry, ...], OR_OFF, about("Programs to run on incidents")] = ()


class WatchEntry(Policy, frozen=True, kw_only=True):
    shorthand: ClassVar[str] = "path"
    example: ClassVar[str] = "{path: /data/runs}"

    path: Annotated[Path, about("A folder to search for runs; ~, globs and ${VAR} work")]
    notify: Annotated[
        tuple[str, ...] | None, OR_OFF, about("Names of destinations; by default, all")
    ] = None
    logs: Annotated[tuple[str, ...], about("More logs to follow, as globs inside a run")] = ()
    checkpoints: Annotated[str | None, about("How checkpoints are named, such as step_{step}")] = (
        None
    )
    keys: Annotated[
        dict[str, str], about("What this trainer calls the things that rules know")
    ] = {}
    job_logs: Annotated[
        tuple[str, ...], about("Where the job's output is, as globs from a run's folder")
    ] = ()


class ConfigFile(Policy, frozen=True, kw_only=True):
    example: ClassVar[str] = "watch: [/data/runs]"

    watch: Annotated[tuple[WatchEntry, ...], about("Folders that hold runs, at any depth")]
    state_dir: Annotated[
        Path | None, about("By default $STATE_DIRECTORY, else the XDG state folder")
    ] = None
    scan_interval: Annotated[Seconds, about("Time between scans of the folders")] = 10.0
    remind_after: Annotated[
        Seconds | None, OR_OFF, about("When to repeat a critical incident that is still open")
    ] = 4 * 3600.0
    notify: Annotated[
        dict[str, DestinationEntry] | tuple[DestinationEntry, ...],
        OR_OFF,
        about("Destinations by name: any Apprise URL, or a Slack webhook address"),
    ] = ()
    alertmanager: Annotated[
        tuple[DestinationEntry, ...], OR_OFF, about("Base URLs of Alertmanager servers")
    ] = ()
    http: Annotated[HttpEntry | None, OR_OFF, about("The status page and /metrics")] = None
    heartbeat: Annotated[
        HeartbeatEntry | None, OR_OFF, about("A dead man's switch to ping while all is well")
    ] = None
