"""The launcher's own messages."""

import os
import socket
import time
from collections.abc import Sequence

from msgspec.structs import replace

from watcher.checkpoints.rollback import Rollback
from watcher.engine.ledger import Entry
from watcher.engine.routing import Notice
from watcher.engine.run import Run
from watcher.launcher.policy import Setback
from watcher.model.checkpoint_names import checkpoint_name
from watcher.model.incident import ACTION, Fault, Incident, Severity
from watcher.model.message import Fact, Kind, Message
from watcher.model.text import duration, number, printable
from watcher.present import advice, alert_text, messages
from watcher.present.views import View
from watcher.rules import stall

_SCRIPTS = (".py", ".sh", ".yaml", ".yml")


def subject_of(run: Run | None, command: Sequence[str]) -> alert_text.Subject:
    """Before there is a run, the script stands for it. Its arguments may hold secrets."""
    if run:
        return messages.subject_of(run, socket.gethostname())
    scripts = [each for each in command if each.endswith(_SCRIPTS) and "=" not in each]
    name = os.path.basename((scripts or command)[0])
    return alert_text.Subject(os.getcwd(), name, socket.gethostname())


def restart(
    subject: alert_text.Subject,
    run: Run | None,
    setback: Setback,
    attempt: str,
    rollback: Rollback | None,
    lr_scale: float,
) -> Message:
    """`attempt` is such as `1 of 2`."""
    start = checkpoint_name(setback.good_step) if setback.good_step else "the start"
    account = f"Restarted from {start}, attempt {attempt}."
    facts = []
    if setback.step is not None:
        account += f" Steps lost: {max(0, setback.step - setback.good_step)}."
    if lr_scale < 1:
        facts.append(Fact("Learning rate", f"{number(lr_scale)} times the script's own"))
    if rollback and rollback.set_aside:
        facts.append(Fact("Set aside", f"{', '.join(rollback.set_aside)}, in {rollback.folder}"))
    if run and (good := next((c for c in run.checkpoints if c.step == setback.good_step), None)):
        facts += advice.caveats(run, good, training=False, keeps=True)
    fault = replace(setback.fault, severity=Severity.WARNING, advice="")
    message = _message(subject, run, fault, account, facts)
    return replace(message, kind=Kind.NOTICE, title=f"{message.title}; restart {attempt}")


def ending(
    subject: alert_text.Subject, run: Run | None, setback: Setback, why_not: str | None, ended: bool
) -> Message:
    """`why_not`: why there is no restart, if one was to be expected. `ended`: by watcher."""
    account = "Watcher ended the job. " if ended else ""
    account += f"Not restarted: {why_not}." if why_not else ""
    facts = advice.way_back(run) if run and (setback.harms_weights or not run.ended) else []
    message = _message(subject, run, setback.fault, account, facts)
    return replace(message, title=f"{message.title}; not restarted") if why_not else message


def never_began(waited: float, severity: Severity, advice: str = "") -> Fault:
    return Fault(
        rule=stall.RULE.name,
        severity=severity,
        cause="hung",
        headline="training has not begun",
        message=f"No Trainer has begun to train, {duration(waited)} after the launch.",
        advice=advice,
    )


def not_resumed(step: int, scale: float, checkpoint: str | None, wanted_scale: float) -> Fault:
    return Fault(
        rule=ACTION,
        severity=Severity.WARNING,
        headline="did not resume as planned",
        message=f"Training began at step {step}, at {number(scale)} times the script's rate. It was"
        f" to begin from {checkpoint or 'the start'}, at {number(wanted_scale)} times.",
        advice="Watcher resumes through Trainer.train, which this script may replace.",
    )


def plain(subject: alert_text.Subject, fault: Fault) -> Message:
    return _message(subject, None, fault, "", [])


def _message(
    subject: alert_text.Subject,
    run: Run | None,
    fault: Fault,
    account: str,
    facts: list[Fact],
) -> Message:
    now = time.time()
    known = [each for each in run.incidents if each.fault.message == fault.message] if run else []
    if fault.evidence and fault.evidence in fault.message:
        fault = replace(fault, evidence=None)
    # The daemon tells the recovery, and a pager finds the page by this key.
    keys = [e.key for e in run.incidents if e.is_open and e.fault.rule == fault.rule] if run else []
    key = keys[-1] if keys and fault.rule != stall.RULE.name else fault.rule
    incident = Incident(key, fault, known[-1].step if known else subject.step or 0)
    entry = Entry(id=0, incident=incident, from_rows=False, opened_at=now)
    chart = View(run).close_up(known[-1] if known else incident) if run else None
    message = alert_text.incident_message(
        Notice(Kind.OPENED, entry, []), subject, now, facts, chart
    )
    return replace(message, summary=printable(f"{account.strip()} {message.summary}".strip()))
