"""Incidents that are about a root, a filesystem or the host, and so are one alert for many runs."""

from collections.abc import Collection
from functools import partial

from msgspec import structs

from watcher.daemon.post import Post
from watcher.engine.views import record
from watcher.incidents import wording
from watcher.incidents.routing import Notice
from watcher.model.incident import Fault, Severity
from watcher.model.message import Message
from watcher.model.status import IncidentRecord
from watcher.settings import Watch
from watcher.store.records import Concern, Memo

DELIVERY = "delivery "  # followed by a destination's name, it is that destination's key


class Concerns:
    def __init__(self, memo: Memo, post: Post) -> None:
        self._memo = memo
        self._post = post
        self._changed = set(memo.concerns)

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._memo.concerns if key.startswith(prefix) and self.is_open(key)]

    def is_open(self, key: str) -> bool:
        return key in self._memo.concerns and bool(self._memo.concerns[key].ledger.open_entries())

    def report(
        self, key: str, path: str, fault: Fault | None, now: float, watches: Collection[str] = ()
    ) -> None:
        """`watches` narrows who hears of it to their destinations."""
        if fault and key not in self._memo.concerns:
            self._memo.concerns[key] = Concern(path, now)
        concern = self._memo.concerns.get(key)
        if concern and concern.ledger.report(key, fault, now):
            self._changed.add(key)
        if concern and fault:
            concern.watches = sorted(watches)

    def drop(self, key: str, why: str, now: float) -> None:
        ledger = self._memo.concerns[key].ledger
        for entry in ledger.open_entries():
            ledger.drop(entry, why, 0, now)
        self._changed.add(key)

    def notify(
        self,
        rule: str,
        headline: str,
        summary: str,
        now: float,
        path: str | None = None,
        watch: Watch | None = None,
    ) -> None:
        """A one-off about a path, or else about watcher itself."""
        post = self._post
        path = path or post.host
        wanting = post.audience(watch, [path], now).wanting(rule, Severity.WARNING)
        subject = wording.Subject(path, path, post.host)
        message = wording.notice_message(subject, rule, headline, summary, now)
        post.send([each.name for each in wanting], message)

    def open_incidents(self) -> list[IncidentRecord]:
        concerns = self._memo.concerns.values()
        return [
            record(each.path, entry) for each in concerns for entry in each.ledger.open_entries()
        ]

    def shift(self, seconds: float) -> None:
        for concern in self._memo.concerns.values():
            concern.ledger.shift(seconds)

    def settle(self, watches: dict[str, Watch], now: float) -> None:
        post = self._post
        for key, concern in list(self._memo.concerns.items()):
            subject = wording.Subject(concern.path, concern.path, post.host)
            word = partial(_word, subject, now)
            audience = post.audience(_union(concern.watches, watches), [concern.path], now)
            others = [each for each in audience.recipients if DELIVERY + each.name != key]
            if key in self._changed:
                post.file(
                    f"{key}\0{concern.since}", concern.ledger, now, partial(record, concern.path)
                )
            told = post.announce(
                concern.ledger, structs.replace(audience, recipients=others), now, word
            )
            if told or key in self._changed:
                post.keep_firing(key, concern.ledger.open_entries(), word)
                post.changes.memo = self._memo
            if not concern.ledger.open_entries():
                del self._memo.concerns[key]
        self._changed.clear()


def _word(subject: wording.Subject, now: float, notice: Notice) -> Message:
    return wording.incident_message(notice, subject, now)


def _union(paths: list[str], watches: dict[str, Watch]) -> Watch | None:
    chosen = [watches[path].notify if path in watches else None for path in paths]
    if not chosen or None in chosen:
        return None
    return Watch(path="", notify=tuple(name for names in chosen for name in names or ()))
