"""Steps a run, and turns the effects into messages, queued actions and a stored record."""

from collections.abc import Callable
from functools import cache, partial

import structlog
from msgspec import structs

from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.saving import Saver
from watcher.engine.old_news import Coverage
from watcher.engine.routing import Audience, Notice
from watcher.engine.run import Run
from watcher.engine.step import Inputs, step
from watcher.model.curve import Chart
from watcher.model.incident import Fault
from watcher.model.message import Message
from watcher.model.restart import JobAction
from watcher.present import alert_text, messages
from watcher.present.views import View
from watcher.settings import Watch
from watcher.store.records import DaemonState, RunRecord

log = structlog.get_logger()


class Publisher:
    def __init__(self, dispatcher: Dispatcher, saver: Saver, state: DaemonState) -> None:
        self._dispatcher = dispatcher
        self._saver = saver
        self._state = state
        self.job_action: JobAction | None = None  # until `watcher run` takes it

    def step(
        self, record: RunRecord, watch: Watch, inputs: Inputs, now: float, *, urgent: bool
    ) -> None:
        """Step the run. With `urgent`, it is stored with the next commit even if nothing is due."""
        run, dispatcher, state = record.run, self._dispatcher, self._state
        if inputs.snapshot or inputs.memory or inputs.launch:
            self._saver.load(record)
        coverage = Coverage()  # all that a launch does is news, however late it is first read
        if not inputs.launch:
            since, (_, logs_since) = (
                state.watching_since[watch.path],
                state.reading_since[watch.path],
            )
            coverage = Coverage(since, logs_since, state_lost=watch.path in state.unsure)
        effects = step(run, inputs, now, watch, self._audience(record, watch, now), coverage)
        self.job_action = effects.job_action or self.job_action
        urgent |= bool(effects.notices or effects.actions or effects.job_action)
        if not (effects.changed or urgent):
            return
        self._saver.load(record)
        view = cache(partial(View, run))
        word = partial(self._word, run, watch, view, now)
        dispatcher.changes.actions += effects.actions
        dispatcher.record_run_incidents(run, effects.ended)
        for notice in effects.notices:
            dispatcher.send(notice.recipients, word(notice))
        if finish := effects.finish:
            message = messages.about_finish(
                run, view(), finish.commands, watch, dispatcher.settings, dispatcher.host, now
            )
            dispatcher.send(finish.recipients, message)
        run.ledger.prune()
        firing = [] if run.state == "abandoned" else run.ledger.open_entries()
        dispatcher.keep_firing(run.path, firing, word)
        self._saver.changed(record, now, urgent=urgent)

    def action_failed(self, record: RunRecord, watch: Watch, fault: Fault, now: float) -> None:
        audience = structs.replace(self._audience(record, watch, now), dormant=record.run.dormant)
        wanting = audience.wanting(fault.rule, fault.severity)
        subject = messages.subject_of(record.run, self._dispatcher.host)
        message = alert_text.notice_message(subject, fault.rule, fault.headline, fault.message, now)
        self._dispatcher.send([each.name for each in wanting], message)

    def _audience(self, record: RunRecord, watch: Watch, now: float) -> Audience:
        return self._dispatcher.audience(watch, (record.run.path, record.found_as), now)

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
