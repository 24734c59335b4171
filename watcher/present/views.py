"""A run as `check`, `status` and the web page show it."""

from msgspec import structs

from watcher.engine.ledger import Entry
from watcher.engine.records import good_before, run_record
from watcher.engine.run import Run
from watcher.history.curves import Curve, progress_metric
from watcher.model.curve import STEP_RATE, Chart, Point, Span
from watcher.model.incident import Incident, Severity
from watcher.model.status import IncidentRecord, RunDetail, RunStatus
from watcher.present.advice import other_ways, way_back
from watcher.present.interventions import interventions
from watcher.rules.catalog import spec_of

_KIND_ORDER = ("reward", "loss", "eval", "other", "speed", "memory")
_SPARKLINE_POINTS = 48
_RATES_AVERAGED = 5
_SHOWN_WHOLE = 100  # points of a curve that needs no close-up


class View:
    """Unpacks a run once, for any number of questions."""

    def __init__(self, run: Run) -> None:
        self.run = run
        history = run.findings()
        self.curves: dict[str, Curve] = {**run.gauges().curves.named, **history.curves.named}
        self._uncharted = history.curves.left_out
        self._interventions = interventions(run)
        self.progress = progress_metric(self.curves)
        self._traces = {
            (each.key, each.step): each.trace for each in history.row_incidents.incidents
        }

    def status(self) -> RunStatus:
        run, seen = self.run, self.run.seen
        losses = self._recent("loss", _SPARKLINE_POINTS)
        rewards = self._recent(self.progress, _SPARKLINE_POINTS) if self.progress != "loss" else []
        rates = sorted(self._recent(STEP_RATE, _RATES_AVERAGED))
        rate = rates[len(rates) // 2] if rates else None
        state = run.state
        steps_left = (seen.max_steps or 0) - seen.step if state == "running" else 0
        good = run.last_good()
        return RunStatus(
            run=run.path,
            name=run.name,
            state=state,
            step=seen.step,
            max_steps=seen.max_steps,
            steps_per_second=rate,
            seconds_left=steps_left / rate if rate and steps_left > 0 else None,
            loss=losses[-1] if losses else None,
            recent_loss=losses,
            reward=rewards[-1] if rewards else None,
            recent_reward=rewards,
            alive_at=run.timer.alive_at or None,
            incidents=[self._record(entry) for entry in run.ledger.open_entries()],
            blind=run.blind,
            progress_at=run.timer.progress_at or None,
            last_good_checkpoint=good.path if good else None,
            problem=None if seen.saving and state == "running" else seen.problem,
        )

    def detail(self, *, charts: bool = True) -> RunDetail:
        """Describe the run in full. Without `charts`, only the loss or the reward is drawn."""
        run, status = self.run, self.status()
        entries = [entry for entry in run.ledger.entries if not entry.dropped]
        entries.sort(key=lambda entry: entry.incident.step)
        names = sorted(self.curves, key=lambda name: _KIND_ORDER.index(self.curves[name].kind))
        cut_short = not run.ended and status.state not in ("running", "waiting", "unreadable")
        keeps = any(each.kept for each in run.checkpoints)
        back = way_back(run, keeps=keeps) if run.troubles or cut_short else []
        return RunDetail(
            status=status,
            incidents=[self._record(entry) for entry in entries],
            charts=list(filter(None, map(self.overview, names if charts else [self.progress]))),
            close_ups=[self._close_up_now(entry) if charts else None for entry in entries],
            checkpoints=run.seen.checkpoints,
            way_back=back + other_ways(run) if any(fact.is_to_copy for fact in back) else back,
            interventions=self._interventions,
            uncharted=self._uncharted,
        )

    def _record(self, entry: Entry) -> IncidentRecord:
        record = run_record(self.run, entry)
        curve = self.curves.get(record.metric or "")
        if entry.incident.is_open and curve and curve.kind not in ("speed", "memory"):
            return structs.replace(record, latest_value=curve.latest[1])
        return record

    def _close_up_now(self, entry: Entry) -> Chart | None:
        """Chart an incident for the page, where only an open one marks a checkpoint to use."""
        chart = self.close_up(entry.incident)
        if chart is None or (entry.incident.is_open and not entry.dismissed):
            return chart
        spans = [structs.replace(each, dismissed=entry.dismissed) for each in chart.incidents]
        return structs.replace(chart, last_good_step=None, incidents=spans)

    def overview(self, metric: str) -> Chart | None:
        if metric not in self.curves:
            return None
        marked = [each for each in self.run.incidents if self._chart_of(each) == metric]
        still_open = next((each for each in marked if each.is_open), None)
        return self._chart(metric, self.curves[metric].overview, marked, still_open)

    def close_up(self, incident: Incident) -> Chart | None:
        """Chart the incident's own metric, from before its onset until the worst that it quotes."""
        metric = incident.fault.metric or ""
        points = self._traces.get((incident.key, incident.step))
        if not points:
            return self.latest(incident)
        if curve := self.curves.get(metric):
            is_short = incident.is_open and len(curve.overview) <= _SHOWN_WHOLE
            points = curve.overview if is_short else _from_before_onset(incident, curve, points)
            if incident.is_open and _is_beyond(incident.fault.value, points):
                points = points + [each for each in curve.overview if each[0] > points[-1][0]]
        return self._chart(metric, points, [incident], incident)

    def latest(self, incident: Incident) -> Chart | None:
        """Chart the incident's metric, from before its onset until now."""
        metric = self._chart_of(incident)
        if (curve := self.curves.get(metric)) is None:
            return None
        points = _from_before_onset(incident, curve, curve.recent)
        return self._chart(metric, points, [incident], incident)

    def _chart_of(self, incident: Incident) -> str:
        metric = incident.fault.metric or ""
        name = metric if metric in self.curves else spec_of(incident.fault.rule).curve
        return self.progress if name == "loss" and metric != "loss" else name

    def _chart(
        self, metric: str, points: list[Point], marked: list[Incident], focus: Incident | None
    ) -> Chart:
        good = None
        if focus and focus.fault.good_step is not None:
            good = self.run.last_good() if focus.is_open else good_before(self.run, focus)
        return Chart(
            metric=metric,
            kind=self.curves[metric].kind if metric in self.curves else "other",
            points=points,
            incidents=list(map(_span, marked)),
            checkpoint_steps=sorted({each.step for each in self.run.seen.checkpoints}),
            last_good_step=good.step if good else None,
            interventions=self._interventions,
        )

    def _recent(self, metric: str, count: int) -> list[float]:
        curve = self.curves.get(metric)
        return [value for _, value in curve.recent[-count:]] if curve else []


def _from_before_onset(incident: Incident, curve: Curve, points: list[Point]) -> list[Point]:
    """Extend the points backwards until the normal stretch is as long as the one that is not."""
    start = incident.since - max(points[-1][0] - incident.since, 1)
    return [each for each in curve.overview if start <= each[0] < points[0][0]] + points


def _is_beyond(value: float | None, points: list[Point]) -> bool:
    values = [each for _, each in points]
    return value is not None and (all(v < value for v in values) or all(v > value for v in values))


def _span(incident: Incident) -> Span:
    critical = incident.fault.severity is Severity.CRITICAL
    return Span(incident.fault.rule, incident.step, incident.end_step, critical, incident.since)
