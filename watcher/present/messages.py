"""Gathers what a message about a run has to say."""

import math
import os
from urllib.parse import quote

from msgspec import structs

from watcher.checkpoints.last_good import worth_going_back
from watcher.engine.routing import Notice
from watcher.engine.run import Run
from watcher.history.curves import start_to_end
from watcher.model.curve import Chart
from watcher.model.incident import Severity
from watcher.model.message import Fact, Kind, Message, Role, Score
from watcher.model.restart import Restart
from watcher.model.snapshot import Ending
from watcher.model.text import command_line, duration, number, printable
from watcher.present import advice, alert_text, restarts
from watcher.present.views import View
from watcher.rules import eval_regression
from watcher.rules.base import Harm
from watcher.rules.catalog import spec_of
from watcher.rules.eval_names import direction
from watcher.rules.eval_regression import EvalSettings
from watcher.settings import Settings, Watch


def subject_of(run: Run, host: str) -> alert_text.Subject:
    seen = run.seen
    if not run.has_folder:
        return alert_text.Subject(run.path, run.name, host)
    host = seen.process.host if seen.process else host
    return alert_text.Subject(run.path, run.name, host, seen.step, seen.max_steps)


def about_incident(
    run: Run,
    notice: Notice,
    chart: Chart | None,
    watch: Watch,
    settings: Settings,
    host: str,
    now: float,
) -> Message:
    incident = notice.entry.incident
    way_back, more = [], _page(run, settings, host)
    if run.has_folder and notice.kind is not Kind.RESOLVED:
        way_back = advice.way_back(run, incident, keeps=watch.keep_last_good)
    if not more and any(fact.role is Role.RECOVERY for fact in way_back):
        more = [
            Fact("Other ways to resume", command_line("watcher", "check", run.path), Role.COMMAND)
        ]
    if run.has_folder and incident.is_open and incident.fault.severity > Severity.INFO:
        config = ["--config", settings.config_file] if settings.config_file else []
        command = command_line("watcher", "ack", run.path, *config)
        more.insert(
            0, Fact("Seen it (add --dismiss if it is a false alarm)", command, Role.COMMAND)
        )
    message = alert_text.incident_message(notice, subject_of(run, host), now, way_back, chart, more)
    if incident.is_open and (why_not := restarts.why_not(run, notice.entry)):
        title, summary = f"{message.title}; not restarted", f"{why_not} {message.summary}"
        to_try = "" if notice.entry.ended_the_job else message.advice  # which is to end it
        return structs.replace(message, title=title, summary=printable(summary), advice=to_try)
    return message


def about_setback(run: Run, view: View, restart: Restart, host: str, now: float) -> Message:
    """Word the fault behind a restart as a warning, with no advice, since watcher acts on it."""
    fault = restart.setback.fault
    entry = next(e for e in reversed(run.ledger.entries) if e.incident.fault.rule == fault.rule)
    chart = view.close_up(entry.incident) if run.has_folder else None
    fault = structs.replace(fault, severity=Severity.WARNING, advice="")
    entry = structs.replace(
        entry, incident=structs.replace(entry.incident, fault=fault), actions={}
    )
    notice = Notice(Kind.OPENED, entry, [])
    return alert_text.incident_message(notice, subject_of(run, host), now, (), chart)


def about_finish(
    run: Run,
    view: View,
    actions: list[str],
    watch: Watch,
    settings: Settings,
    host: str,
    now: float,
) -> Message:
    troubles, evals = run.troubles, eval_regression.RULE.of(watch.rules)
    is_harmed = any(map(worth_going_back, troubles))
    facts = advice.way_back(run, keeps=watch.keep_last_good) if is_harmed else []
    facts += restarts.summary(run.restarts) + _results(view, evals)
    if took := _took(run):
        facts.append(Fact("Since the last restart" if run.restarts else "Took", took))
    if unseen := _unseen(run):
        facts.append(Fact("Not seen", "; ".join(unseen)))
    facts += [Fact("Action", text) for text in actions] + _page(run, settings, host)
    ending = run.seen.ending or Ending.FINISHED
    chart = view.overview(view.progress)
    message = alert_text.finish_message(subject_of(run, host), ending, facts, troubles, chart, now)
    return structs.replace(message, root=printable(watch.path), score=_score(view, evals))


def _results(view: View, settings: EvalSettings) -> list[Fact]:
    """List the final value of the loss and each eval metric, and the best where that is known."""
    results: list[Fact] = []
    for name, curve in view.curves.items():
        final = number(curve.latest[1])
        if curve.kind == "reward":
            results.insert(0, Fact("Reward", start_to_end(curve)))
        elif name == view.progress:
            results.insert(0, Fact("Final loss", final))
        elif curve.kind == "eval":
            best = curve.best(settings.metrics.get(name) or direction(name))
            of_best = f", best {number(best[1])} at step {best[0]}" if best else ""
            results.append(Fact(name, f"final {final}{of_best}"))
    if view.run.seen.best_checkpoint:
        results.append(Fact("Best checkpoint", view.run.seen.best_checkpoint))
    return results


def _score(view: View, settings: EvalSettings) -> Score | None:
    """Score a run by its best evaluation, preferring a configured metric, else by its end."""
    named = settings.metrics
    evals = [name for name, curve in view.curves.items() if curve.kind == "eval"]
    for name in sorted(evals, key=lambda name: (name not in named, name != "eval_loss", name)):
        goal = named.get(name) or direction(name)
        if best := view.curves[name].best(goal):
            return Score(printable(name), best[1], higher_is_better=goal == "max")
    curve = view.curves.get(view.progress)
    if curve and math.isfinite(final := curve.latest[1]):
        return Score(printable(f"final {view.progress}"), final, curve.kind == "reward")
    return None


def _took(run: Run) -> str | None:
    if run.seconds_trained:
        return duration(run.seconds_trained)
    saves = [each for each in run.checkpoints if each.is_step_exact]
    steps = saves[-1].step - saves[0].step if saves else 0
    seconds = saves[-1].written_at - saves[0].written_at if saves else 0
    if steps and seconds > 0:
        return f"about {duration(seconds * run.seen.step / steps)}, going by its checkpoints"
    return None


def _unseen(run: Run) -> list[str]:
    """List what could not be judged, since a finish vouches only for the rest."""
    seen, unseen = run.seen, []
    if seen.ending is Ending.FINISHED and seen.step < (seen.max_steps or 0):
        unseen.append(f"anything after step {seen.step}")
    elif run.loss_step and (steps := seen.step - run.loss_step) > 0:
        unseen.append(f"the {steps} step{'s' * (steps > 1)} after the last logged loss")
    last = run.checkpoints[-1] if run.checkpoints else None
    if last and last.verification and last.integrity != "verified" and not last.flaw:
        unseen.append(f"the last checkpoint's weights ({last.verification.reason})")
    if seen.final_weights and seen.final_weights.arriving:
        unseen.append("the final weights, which are not whole yet")
    if blind := [rule for rule in run.blind if spec_of(rule).harm is not Harm.NONE]:
        unseen.append(f"{', '.join(blind)} (`watcher check` says why)")
    return unseen


def _page(run: Run, settings: Settings, host: str) -> list[Fact]:
    if settings.http is None:
        return []
    link = f"{settings.http.address(host)}/run?path={quote(os.fsencode(run.path))}"
    return [Fact("Page", link, Role.LINK)]
