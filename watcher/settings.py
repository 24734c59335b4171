"""The frozen settings that a config comes to."""

from urllib.parse import urlsplit

from msgspec import Struct

from watcher.model.incident import Severity
from watcher.model.job import Cause
from watcher.model.message import DestinationKind
from watcher.model.secret import Secret
from watcher.rules.catalog import Rules
from watcher.rules.settings import CustomRule, Seconds


class Command(Struct, frozen=True, kw_only=True):
    run: tuple[str, ...]  # the program and its arguments
    rules: tuple[str, ...]
    timeout: Seconds = 60.0
    causes: tuple[Cause, ...] | None = None  # of a `stall`; default: any
    max_attempts: int | None = None  # for each run


class RunLayout(Struct, frozen=True, kw_only=True):
    """How to read a trainer that watcher does not know."""

    logs: tuple[str, ...] = ()  # globs inside a run
    checkpoints: str | None = None  # a name with `{step}` in it
    keys: tuple[tuple[str, str], ...] = ()  # watcher's name for a figure, and the logged one
    job_logs: tuple[str, ...] = ()  # globs, absolute or relative to a run


class Watch(Struct, frozen=True, kw_only=True):
    """One watched path, with the top-level settings already merged in."""

    path: str  # absolute; may hold glob patterns
    notify: tuple[str, ...] | None = None  # default: every destination
    rules: Rules = Rules()
    custom_rules: tuple[CustomRule, ...] = ()
    keep_last_good: bool = True
    stop: tuple[str, ...] = ()  # the rules on which to ask the callback to end the run
    command: tuple[Command, ...] = ()
    layout: RunLayout = RunLayout()


class Destination(Struct, frozen=True, kw_only=True):
    name: str  # never secret: it is logged and stored
    url: Secret
    min_severity: Severity = Severity.WARNING
    alertmanager: bool = False

    @property
    def kind(self) -> DestinationKind:
        if self.alertmanager:
            return DestinationKind.ALERTMANAGER
        pages = self.url.reveal().strip().lower().startswith(("pagerduty:", "opsgenie:", "jira:"))
        return DestinationKind.PAGER if pages else DestinationKind.PEOPLE


class Http(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 9477
    token: Secret | None = None  # default: one that watcher makes in the state folder
    allowed_hosts: tuple[str, ...] = ()  # names besides this machine's own, for a proxy
    url: str | None = None  # where people reach the page, for links in alerts

    def address(self, machine: str) -> str:
        """Return where people reach the page, without any login or token that `url` holds."""
        if self.url:
            parts = urlsplit(self.url)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        name = machine if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{name}]' if ':' in name else name}:{self.port}"


class Heartbeat(Struct, frozen=True, kw_only=True):
    url: Secret
    every: Seconds = 300.0


class Settings(Struct, frozen=True, kw_only=True):
    watch: tuple[Watch, ...]
    state_dir: str
    config_file: str | None = None  # absolute, for the commands that messages advise
    scan_interval: Seconds = 10.0
    remind_after: Seconds | None = 4 * 3600.0
    destinations: tuple[Destination, ...] = ()  # `notify` and `alertmanager` together
    rules: Rules = Rules()  # for what lies under no watched path, and for the host
    custom_rules: tuple[CustomRule, ...] = ()
    http: Http | None = None
    heartbeat: Heartbeat | None = None
