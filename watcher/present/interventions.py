"""What watcher has done to a run, as its page lists it and its charts mark it."""

from collections.abc import Iterator

from watcher.engine.run import Run
from watcher.model.curve import Intervention
from watcher.model.restart import Restart, RestartState
from watcher.model.text import number
from watcher.present import restarts


def interventions(run: Run) -> list[Intervention]:
    """List them oldest first."""
    found: list[Intervention] = []
    scale = 1.0
    for restart in run.restarts:
        found += _of_restart(restart, scale)
        scale = restart.lr_scale or scale
    return found


def _of_restart(restart: Restart, scale_before: float) -> Iterator[Intervention]:
    if restart.state in (RestartState.DECIDED, RestartState.FAILED):
        return
    setback, at, began = restart.setback, restart.at, restart.began_at
    why = setback.fault.headline or setback.fault.rule
    when = "" if setback.onset is None else f" at step {setback.onset:,}"
    if restart.set_aside:
        text = f"Rolled back, and set aside {', '.join(restart.set_aside)}."
        yield Intervention("rollback", restart.plan.step, text, at)
    yield Intervention("restart", began, f"{restarts.account(restart)} Cause: {why}{when}.", at)
    if (scale := restart.lr_scale) and not restarts.is_same_scale(scale, scale_before):
        text = f"Set the learning rate to {number(scale)} times the script's own."
        yield Intervention("rate change", began, text, at)
    for step in restart.dropped:
        text = f"Dropped the update of step {step:,}. Its examples are in {restart.examples}."
        yield Intervention("dropped step", step, text, at)
