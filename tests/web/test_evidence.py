"""A run's page shows what raised each alarm, and what watcher did."""

import math

import pytest

from tests.support.browser import fits
from tests.support.generated_runs import grpo, supervised, switch
from tests.support.runs import history, save
from tests.support.views import GivenFleet, run_page, serving
from tests.support.weights import weights
from watcher.config.load import load_config
from watcher.judging import judge_folder
from watcher.model.curve import STEP_RATE
from watcher.model.restart import Restart, RestartPlan, RestartState, Setback, Trouble
from watcher.present.charts.png import render_png
from watcher.present.views import View
from watcher.rules.catalog import CATALOG
from watcher.web.report import render_report

expect = pytest.importorskip("playwright.sync_api").expect

WITHOUT_A_SERIES = {"disk_space", "unreadable", "finished"}
MEMORY = {"memory_allocated (GB)": switch(0.5, 40, 79), "total_memory_available (GB)": 80}


def falling(done):
    return 1 + 2 * math.exp(-6 * done)


def exploding(done):
    return 10 ** min(5, max(0, 25 * (done - 0.5)))


def slowing(done):
    return 1000 * done + 2000 * max(0, done - 0.6)


def overfitting(done):
    return 1 + 2 * abs(done - 0.3)


CASES = [
    ("non_finite", "loss", history(300, nan_at=175)),
    ("non_finite", "aux_loss", supervised(falling, aux_loss=switch(0.5, 0.1, math.nan))),
    ("loss_spike", "loss", history(200, spike_at=200)),
    ("loss_divergence", "loss", supervised(lambda done: falling(done) + 5 * (done > 0.6))),
    ("loss_divergence", "grad_norm", supervised(falling, grad_norm=exploding)),
    ("eval_regression", "eval_loss", supervised(falling, evals={"eval_loss": overfitting})),
    ("not_learning", "learning_rate", supervised(3.0, learning_rate=0.0)),
    ("rl_collapse", "kl", grpo(0.5, kl=switch(0.5, 0.01, math.nan))),
    ("throughput_drop", STEP_RATE, supervised(falling, train_runtime=slowing)),
    ("memory_ceiling", "GPU memory", supervised(falling, **MEMORY)),
    ("too_wide", "width", supervised(falling, width=switch(0.5, 1, 20))),
    ("bad_checkpoint", "loss", history(200)),
    ("stall", "loss", history(200)),
]


def judged(folder, rows, rule=""):
    run = folder / "run"
    last = rows[-1]["step"]
    checkpoint = save(run, last, rows=rows, max_steps=last + 100, at=1e9).parent
    if rule == "bad_checkpoint":
        (checkpoint / "model.safetensors").write_bytes(weights(math.nan))
    if rule == "stall":
        (run / "train.log").write_text(
            "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory.\n"
        )
    config = folder / "watcher.yaml"
    config.write_text("watch: run\ncustom_rules: [{name: too_wide, when: width > 10}]")
    return judge_folder(str(run), load_config(str(config)))


def test_every_rule_has_a_case():
    assert {spec.name for spec in CATALOG} - {rule for rule, *_ in CASES} <= WITHOUT_A_SERIES


@pytest.mark.parametrize(("rule", "series", "rows"), CASES, ids=[f"{r}-{s}" for r, s, _ in CASES])
def test_the_first_chart_is_the_incidents_own_series_with_its_onset(
    page, tmp_path, rule, series, rows
):
    detail = View(judged(tmp_path, rows, rule)).detail()
    (incident,) = detail.incidents
    assert incident.rule == rule
    report = tmp_path / "report.html"
    report.write_text(render_report([detail], 0), encoding="utf-8")
    with serving(GivenFleet([detail])) as port:
        for address in (f"http://127.0.0.1:{port}{run_page(detail.status.run)}", report.as_uri()):
            page.goto(address)
            first = page.locator("figure").first
            expect(first.locator("figcaption")).to_contain_text(series)
            assert first.locator(".curve").get_attribute("d")
            assert first.locator(".onset").count() == 1
            assert first.locator(".detected").count() == (incident.since < incident.step)
            expect(first.locator(".legend")).to_contain_text(f"{incident.since:,}")
            expect(page.locator(".incident h3")).to_contain_text(f"since step {incident.since:,}")
            assert fits(page)
    assert page.errors == []


@pytest.mark.parametrize("fault", [{"train_runtime": slowing}, {"grad_norm": exploding}])
def test_a_fault_that_is_found_late_is_drawn_from_before_it_began(tmp_path, fault):
    rows = supervised(falling, rows=1000, **fault)
    run = judged(tmp_path, rows)
    chart = View(run).close_up(run.incidents[0])
    assert chart.points[0][0] < chart.incidents[0].since < chart.incidents[0].step


def test_an_rl_run_has_charts_of_its_other_figures(tmp_path):
    rows = grpo(0.5, **{"completions/mean_length": 300})
    drawn = {chart.metric for chart in View(judged(tmp_path, rows)).detail().charts}
    assert drawn >= {"kl", "completions/mean_length", "reward_std", "grad_norm", "learning_rate"}


def test_a_false_alarm_loses_its_band(page, tmp_path):
    run = judged(tmp_path, history(300, nan_at=175))
    run.ledger.acknowledge(run.ledger.entries[0].id, 0, dismiss=True)
    with serving(GivenFleet([View(run).detail()])) as port:
        page.goto(f"http://127.0.0.1:{port}{run_page(run.path)}")
        expect(page.locator(".incident .onset.idle")).to_have_count(1)
        assert page.locator(".band, .plot .critical").count() == 0


def test_what_watcher_did_is_listed_and_marked(page, tmp_path):
    fault = judged(tmp_path / "before", history(300, nan_at=175)).incidents[0].fault
    run = judged(tmp_path, history(300))
    restart = Restart(
        run=run.path,
        at=1.0,
        number=1,
        allowed=2,
        setback=Setback(trouble=Trouble.NON_FINITE, fault=fault, step=200),
        plan=RestartPlan(),
        state=RestartState.TRAINING,
        set_aside=("checkpoint-200",),
        began_at=150,
        lr_scale=0.1,
        dropped=(173,),
    )
    run.restarts = [restart]
    detail = View(run).detail()
    with serving(GivenFleet([detail])) as port:
        page.goto(f"http://127.0.0.1:{port}{run_page(run.path)}")
        kinds = ["rollback", "restart", "rate change", "dropped step"]
        expect(page.locator(".done .tag")).to_have_text(kinds)
        loss = page.locator("figure").first
        expect(loss.locator(".legend")).to_contain_text("rate change at 150")
        assert loss.locator("polygon.action").count() == 2
    assert render_png(detail.charts[0]).startswith(b"\x89PNG")
