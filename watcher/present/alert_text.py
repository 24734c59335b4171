"""The words of each message."""

import math
from collections.abc import Sequence

from msgspec import Struct, structs

from watcher.engine.ledger import Quote
from watcher.engine.routing import Notice
from watcher.model.curve import Chart
from watcher.model.incident import Fault, Incident, Severity
from watcher.model.message import Fact, Kind, Message, Role
from watcher.model.snapshot import Ending
from watcher.model.text import duration, number, printable, sparkline
from watcher.rules import finished

_SPARKLINE_POINTS = 32
_SPARKLINE_AFTER_ONSET = 12
_LISTED_STEPS = 10


class Subject(Struct, frozen=True):
    """What a message is about. Only a run has a step."""

    path: str
    name: str
    host: str
    step: int | None = None
    max_steps: int | None = None


def incident_message(
    notice: Notice,
    subject: Subject,
    now: float,
    way_back: Sequence[Fact] = (),
    chart: Chart | None = None,
    more: Sequence[Fact] = (),
) -> Message:
    entry = notice.entry
    fault = entry.incident.fault
    rule, severity = fault.rule, fault.severity
    if notice.kind is Kind.RESOLVED and notice.earlier:
        rule, severity = notice.earlier  # a recovery answers the alert as its reader knows it
    facts = [*_whereabouts(subject), *way_back]
    if fault.evidence and notice.kind is not Kind.RESOLVED:
        facts.insert(0, Fact("Evidence", fault.evidence))
    facts += [*(Fact("Action", text) for text in entry.actions.values()), *more]
    message = Message(
        kind=notice.kind,
        rule=rule,
        severity=severity,
        run=subject.path,
        name=subject.name,
        host=subject.host,
        title=_title(notice, subject, rule),
        summary=_summary(notice, subject, now, fault.message + _as_it_was(fault, chart)),
        facts=facts,
        advice=fault.advice if entry.incident.is_open else "",
        sparkline=_captioned_sparkline(chart, notice.kind) if chart else "",
        chart=chart,
        created_at=now,
        earlier=notice.earlier if notice.kind is Kind.ESCALATED else None,
        incident=entry.key,
        cause=fault.headline,
    )
    return _printable(message)


def finish_message(
    subject: Subject,
    ending: Ending,
    results: list[Fact],
    still_open: Sequence[Incident],
    chart: Chart | None,
    now: float,
) -> Message:
    title = f"{subject.name}: finished"
    summary = f"Training finished at step {subject.step}."
    if ending is Ending.FINISHED and (subject.step or 0) < (subject.max_steps or 0):
        summary = f"Training has ended. Its files go as far as step {_progress(subject)}."
    elif ending is Ending.STOPPED_EARLY:
        title += " early"
        summary = f"Training stopped early, at step {_progress(subject)}."
    if still_open:
        title += " with an open incident"
        names = ", ".join(f"{each.fault.rule} since step {each.since}" for each in still_open)
        summary += f" It ended with an incident still open: {names}."
    message = Message(
        kind=Kind.FINISHED,
        rule=finished.RULE.name,
        severity=Severity.WARNING if still_open else Severity.INFO,
        run=subject.path,
        name=subject.name,
        host=subject.host,
        title=title,
        summary=summary,
        facts=results + _whereabouts(subject),
        sparkline=_captioned_sparkline(chart, Kind.FINISHED) if chart else "",
        chart=chart,
        created_at=now,
    )
    return _printable(message)


def notice_message(subject: Subject, rule: str, headline: str, summary: str, now: float) -> Message:
    message = Message(
        kind=Kind.NOTICE,
        rule=rule,
        severity=Severity.WARNING,
        run=subject.path,
        name=subject.name,
        host=subject.host,
        title=f"[warning] {subject.name}: {headline}",
        summary=summary,
        facts=_whereabouts(subject),
        created_at=now,
    )
    return _printable(message)


def _printable(message: Message) -> Message:
    """Escape what cannot be printed, since names and evidence may hold any bytes."""
    fields = structs.asdict(message)
    return structs.replace(
        message,
        **{name: printable(text) for name, text in fields.items() if isinstance(text, str)},
        facts=[Fact(printable(f.label), printable(f.text), f.role) for f in message.facts],
    )


def _title(notice: Notice, subject: Subject, rule: str) -> str:
    incident = notice.entry.incident
    what = f"{subject.name}: {rule}"
    if notice.kind is Kind.RESOLVED:
        return f"[resolved] {what}"
    if incident.fault.headline:
        what += f", {incident.fault.headline}"
    if subject.step is not None:
        is_later = notice.kind is Kind.ESCALATED or incident.since < incident.step
        what += f" {'since' if is_later else 'at'} step {incident.since}"
    tag = {
        Kind.ESCALATED: f"now {incident.fault.severity}",
        Kind.REMINDER: f"still {incident.fault.severity}",
        Kind.PASSED: "already resolved",
    }.get(notice.kind, str(incident.fault.severity))
    return f"[{tag}] {what}"


def _as_it_was(fault: Fault, chart: Chart | None) -> str:
    """Give the last sound value, for a fault such as a NaN that quotes no normal one."""
    if fault.normal is not None or chart is None or chart.metric != fault.metric:
        return ""
    sound = [point for point in chart.points if point[0] <= (fault.good_step or -1)]
    if not sound or not math.isfinite(sound[-1][1]):
        return ""
    return f" At step {sound[-1][0]}, {chart.metric} was {number(sound[-1][1])}."


def _summary(notice: Notice, subject: Subject, now: float, account: str) -> str:
    entry = notice.entry
    incident = entry.incident
    if notice.kind is Kind.RESOLVED:
        quote = notice.quote or Quote(incident.step, account)
        was = f"It was{'' if subject.step is None else f', at step {quote.step}'}: {quote.message}"
        if entry.dropped:
            return f"This incident is over: {entry.dropped}. {was}"
        when = "" if subject.step is None else f" at step {incident.end_step}"
        return f"Back to normal{when}. {was}"
    if notice.kind is Kind.PASSED:
        account += f" It had already recovered by step {incident.end_step}."
        if notice.also_at:
            steps = ", ".join(map(str, notice.also_at[:_LISTED_STEPS]))
            more = len(notice.also_at) - _LISTED_STEPS
            account += f" The same came and went at step {steps}"
            account += f" and {more} more." if more > 0 else "."
    elif notice.kind is Kind.REMINDER:
        account = f"Still open after {duration(now - entry.opened_at)}. {account}"
    elif notice.earlier and notice.earlier[0] != incident.fault.rule:
        account = f"The {notice.earlier[0]} has escalated. {account}"
    return account


def _progress(subject: Subject) -> str:
    return f"{subject.step} of {subject.max_steps}" if subject.max_steps else str(subject.step)


def _whereabouts(subject: Subject) -> list[Fact]:
    host = Fact("Host", subject.host, Role.HOST)
    if subject.step is None:
        return [host]
    return [Fact("Run", subject.path, Role.RUN), host, Fact("Step", _progress(subject))]


def _captioned_sparkline(chart: Chart, kind: Kind) -> str:
    points = chart.points
    if kind in (Kind.OPENED, Kind.PASSED):
        span = chart.incidents[0]
        onset, detected = (sum(s < step for s, _ in points) for step in (span.since, span.step))
        end = min(len(points), detected + _SPARKLINE_AFTER_ONSET)
        points = points[max(0, min(end - _SPARKLINE_POINTS, onset - _SPARKLINE_AFTER_ONSET)) : end]
    if len(points) < 2:
        return ""
    bars = sparkline([value for _, value in points], _SPARKLINE_POINTS)
    (first_step, first), (last_step, last) = points[0], points[-1]
    ends = f"{number(first)} to {number(last)}, steps {first_step}-{last_step}"
    return f"{chart.metric} {bars} {ends}"
