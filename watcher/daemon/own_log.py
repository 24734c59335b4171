"""Sets up watcher's own log on stderr: readable on a terminal, and JSON otherwise."""

import contextlib
import logging
import sys
import syslog
from functools import partial
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from watcher.daemon import systemd
from watcher.model import strict_json
from watcher.model.text import printable


def configure(level: int = logging.INFO) -> None:
    terminal = sys.stderr.isatty()
    render: list[Processor] = [lambda _, __, event: strict_json.dumps(event)]
    if terminal:
        plain = structlog.dev.plain_traceback
        render = [
            _printable,
            structlog.dev.ConsoleRenderer(exception_formatter=plain, sort_keys=False),
        ]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
            structlog.processors.format_exc_info,  # as text: the structured form shows locals
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )
    for library in ("watchdog", "waitress"):
        logger = logging.getLogger(library)
        logger.handlers, logger.propagate = [_Relay(logging.WARNING)], False


class _Stderr:
    def __init__(self) -> None:
        self.debug, self.info = partial(_write, syslog.LOG_DEBUG), partial(_write, syslog.LOG_INFO)
        self.warning = partial(_write, syslog.LOG_WARNING)
        self.error = self.exception = partial(_write, syslog.LOG_ERR)
        self.critical = partial(_write, syslog.LOG_CRIT)


def _write(priority: int, line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a full disk or a closed terminal
        sys.stderr.write(systemd.with_priority(priority, line) + "\n")
        sys.stderr.flush()


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(record.getMessage(), library=record.name)


def _printable(_: Any, __: str, event: EventDict) -> EventDict:
    return {
        key: printable(value) if isinstance(value, str) and key != "exception" else value
        for key, value in event.items()
    }
