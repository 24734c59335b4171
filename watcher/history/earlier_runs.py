"""Judges the runs that a later one has replaced in a file of printed output.

The daemon saw each of them while it was the last. A command that reads the file once did not.
"""

from contextlib import suppress

from msgspec.structs import replace

from watcher.files.errors import BadFile
from watcher.files.run_files import RunFiles
from watcher.history.cursor import Cursor
from watcher.history.history import History
from watcher.history.run_logs import RunLogs
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import ParserOptions
from watcher.logs.printed import LONGEST_LINE, PrintedCursor, PrintedParser
from watcher.logs.tailer import Rewritten
from watcher.model.codec import unpack
from watcher.model.incident import Incident
from watcher.model.rows import Row
from watcher.model.snapshot import Snapshot
from watcher.rules.base import Context
from watcher.settings import Watch

_CHUNK_BYTES = 16 * LONGEST_LINE


def earlier_incidents(files: RunFiles, watch: Watch, seen: Snapshot) -> list[Incident]:
    """Return the incidents of the replaced runs. They have ended, and rule out no checkpoint."""
    followed = unpack(seen.cache.cursor, Cursor).logs
    if not followed or not isinstance(last := followed[0].tail, PrintedCursor) or last.launch < 2:
        return []
    logs = RunLogs(files, at_rest=True)
    parser = _JudgingParser(watch)
    with suppress(BadFile, OSError, Rewritten):
        logs.follow(followed)
        read, path, offset = logs.lead.format.read, logs.lead.file.path, -1
        while parser.cursor.launch < last.launch and parser.cursor.offset > offset:
            offset = parser.cursor.offset
            data = read(path, offset, _CHUNK_BYTES)
            parser.feed(data, is_last=len(data) < _CHUNK_BYTES)
            parser.judge()
    return parser.replaced


class _JudgingParser(PrintedParser):
    """Feeds the rows of each launch to rules of its own."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(LogCursor(), ParserOptions(watch.layout.keys, at_rest=True))
        self.replaced: list[Incident] = []
        self._context = Context(rules=watch.rules, custom_rules=watch.custom_rules)
        self._history = History()
        self._rows: list[Row] = []
        self._standing: list[Incident] = []  # in steps that later launches have kept

    def judge(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self._history.feed(rows, self._context)

    def add(self, row: Row) -> None:
        super().add(row)
        self.records.clear()
        self._rows.append(row)

    def relaunch(self, keep_until: int) -> None:
        self.judge()
        known = self._standing + [
            _ended(each, self.cursor.step) for each in self._history.row_incidents.incidents
        ]
        self.replaced += [each for each in known if each.step > keep_until]
        self._standing = [each for each in known if each.step <= keep_until]
        self._history = History()
        super().relaunch(keep_until)


def _ended(incident: Incident, last_step: int) -> Incident:
    message = f"{incident.fault.message} A later run in the same output has replaced that one."
    fault = replace(incident.fault, message=message, good_step=None, never_learned=False, advice="")
    end_step = last_step if incident.end_step is None else incident.end_step
    return Incident(incident.key, fault, incident.step, end_step)
