"""What follows from a change to a run: its actions, its messages, and storing it."""

from collections.abc import Callable
from functools import cache, partial

import structlog
from msgspec import structs

from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.saving import Saver
from watcher.engine import actions
from watcher.engine.routing import Audience, Notice
from watcher.engine.run import Run
from watcher.model.curve import Chart
from watcher.model.incident import ACTION, Severity
from watcher.model.message import Message
from watcher.present import alert_text, messages
from watcher.present.views import View
from watcher.rules import finished
from watcher.settings import Watch
from watcher.store import recovery
from watcher.store.records import DaemonState, RunRecord

log = structlog.get_logger()


class Publisher:
    def __init__(self, dispatcher: Dispatcher, saver: Saver, state: DaemonState) -> None:
        self._dispatcher = dispatcher
        self._saver = saver
        self._state = state

    def publish(
        self, record: RunRecord, watch: Watch, now: float, *, changed: bool, urgent: bool = False
    ) -> None:
        run, dispatcher = record.run, self._dispatcher
        if not changed and not (run.active and run.ledger.open_entries()):
            return  # else a silence may have ended, or a reminder be due
        self._saver.load(record)
        view = cache(partial(View, run))
        word = partial(self._word, run, watch, view, now)
        audience = self._audience(record, watch, now)
        if changed:
            if record.known:
                recovery.mark_known_incidents(record, audience, now)
            if watch.path in self._state.unsure:
                recovery.skip_commands(run, watch)
            due = actions.decide(run, watch, record.actions, now)
            dispatcher.changes.actions += due
            urgent |= bool(due)
            if any(not each.done and not each.incident.is_open for each in run.ledger.entries):
                dispatcher.record_run_incidents(run, now)
        urgent |= dispatcher.announce(run.ledger, audience, now, word)
        if run.ended and not run.finish_told:
            run.finish_told = True
            self._announce_finish(record, view(), watch, audience, now)
        if changed or urgent:
            run.dormant = run.dormant or run.ended or run.abandoned
            run.ledger.prune()
            dispatcher.keep_firing(
                run.path, [] if run.abandoned else run.ledger.open_entries(), word
            )
            self._saver.changed(record, now, urgent=urgent)

    def _audience(self, record: RunRecord, watch: Watch, now: float) -> Audience:
        run = record.run
        audience = self._dispatcher.audience(watch, (run.path, record.found_as), now)
        remind_after = audience.remind_after if run.active else None
        return structs.replace(audience, remind_after=remind_after, dormant=run.dormant)

    def _word(
        self, run: Run, watch: Watch, view: Callable[[], View], now: float, notice: Notice
    ) -> Message:
        incident, dispatcher = notice.entry.incident, self._dispatcher

        def word(chart: Chart | None) -> Message:
            return messages.about_incident(
                run, notice, chart, watch, dispatcher.settings, dispatcher.host, now
            )

        try:
            return word(view().latest(incident) if notice.earlier else view().close_up(incident))
        except Exception:  # it is already marked as told, so it must go out
            log.exception("sending a message without its chart", run=run.path)
            return word(None)

    def _announce_finish(
        self, record: RunRecord, view: View, watch: Watch, audience: Audience, now: float
    ) -> None:
        run = record.run
        if run.dormant or run.seen.ending is None:
            return
        texts, due = actions.on_finish(run, watch, record.actions)
        dispatcher = self._dispatcher
        dispatcher.changes.actions += due
        message = messages.about_finish(
            run, view, texts, watch, dispatcher.settings, dispatcher.host, now
        )
        if finished.RULE.of(watch.rules).enabled:
            dispatcher.send(audience.of_finish(), message)

    def action_failed(self, record: RunRecord, watch: Watch, text: str, now: float) -> None:
        wanting = self._audience(record, watch, now).wanting(ACTION, Severity.WARNING)
        subject = messages.subject_of(record.run, self._dispatcher.host)
        message = alert_text.notice_message(subject, ACTION, "action failed", text, now)
        self._dispatcher.send([each.name for each in wanting], message)
