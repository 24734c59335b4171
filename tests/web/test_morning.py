"""The page, the API and `status`, as the real daemon fills them from old and live runs."""

import json
import os
import re
import shutil
import time

import pytest

from tests.support import morning
from tests.support.browser import fits, refresh
from tests.support.daemon import Daemon, watcher
from tests.support.runs import history, save
from tests.support.views import fetch, run_page, spare_port
from tests.support.waiting import wait_for

expect = pytest.importorskip("playwright.sync_api").expect
OLD = 60


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("morning"), spare_port()
    watch = [str(folder / name) for name in ("runs", "other", "typo")]
    daemon = Daemon(
        folder,
        watch=watch,
        scan_interval="1s",
        http={"listen": f"127.0.0.1:{port}", "token": "key"},
    )
    daemon.port = port
    morning.build(daemon.runs, OLD)
    long_ago = time.time() - morning.MONTH
    save(folder / "other/archive/run-00002", 300, max_steps=300, at=long_ago)
    cut = save(daemon.runs / "cut", 100, at=long_ago)
    cut.write_text("{")
    os.utime(cut, (long_ago, long_ago))
    with daemon:
        morning.wait_until_scanned(daemon)
        yield daemon


def api(daemon, query=""):
    return json.loads(fetch(daemon.port, f"/api/v1/runs{query}").body)


def html(daemon, path="/"):
    return fetch(daemon.port, path).body.decode()


def test_live_trouble_comes_first_and_old_runs_are_folded_away(daemon, page):
    page.clock.install()
    page.goto(f"http://127.0.0.1:{daemon.port}/")
    names = page.locator("a.row:visible b")
    expect(page.locator("h1")).to_have_text("3 runs need attention")
    expect(names).to_have_text(morning.FAULTY + morning.HEALTHY)
    assert fits(page)
    page.locator("summary").click()
    refresh(page)
    expect(names).to_have_count(16)
    page.get_by_role("link", name="Show all").click()
    expect(names).to_have_count(50)
    assert page.locator("#runs .critical").count() == 0
    page.get_by_role("link", name="Next").click()
    expect(page).to_have_url(re.compile(r"\?show=rest&page=2$"))
    expect(names).to_have_count(OLD + 2 - 50)
    assert page.errors == []


def test_a_search_covers_all_runs_and_is_kept_in_the_address(daemon, page):
    page.goto(f"http://127.0.0.1:{daemon.port}/")
    names, box = page.locator("a.row:visible b"), page.get_by_role("searchbox")
    box.press_sequentially("QWEN non_finite")
    expect(names).to_have_text(morning.FAULTY[:2])
    expect(box).to_be_focused()
    box.fill("run-00002")
    page.reload()
    expect(box).to_have_value("run-00002")
    expect(names).to_have_text(["other/archive/run-00002", "runs/archive/run-00002"])
    box.fill("nothing of the kind")
    expect(page.locator("#runs")).to_have_text("No run matches.")
    assert page.errors == []


def test_status_and_the_api_have_the_same_order_and_json_has_every_run(daemon):
    runs = api(daemon)["runs"]
    assert [run["name"] for run in runs[:6]] == morning.FAULTY + morning.HEALTHY
    assert len({run["name"] for run in runs}) == len(runs) >= OLD + 8
    status = ("status", "--config", daemon.config)
    as_json = json.loads(watcher(*status, "--format", "json").stdout)["runs"]
    assert [run["run"] for run in as_json] == [run["run"] for run in runs]
    text = watcher(*status).stdout
    assert re.findall(r"^\S (\S+) +running", text, re.MULTILINE) == [r["name"] for r in runs[:6]]
    assert "3 runs need attention" in text
    assert "archive" not in text
    assert watcher(*status, "--all").stdout.count("archive/") == OLD + 1


def test_the_api_takes_the_parameters_of_the_page(daemon):
    found = api(daemon, "?q=archive&page=2")
    assert (len(found["runs"]), found["total"], found["pages"]) == (OLD + 1 - 50, OLD + 1, 2)
    assert api(daemon, "?q=archive&page=3")["runs"] == []
    assert api(daemon, "?show=attention")["total"] == 3
    for query in ("show=red", "page=0", "page=two"):
        assert fetch(daemon.port, f"/api/v1/runs?{query}").status == 400


def test_a_watched_path_that_does_not_exist_is_mentioned(daemon):
    said = f"{daemon.folder}/typo does not exist"
    wait_for(lambda: said in html(daemon))
    assert said in " ".join(watcher("status", "--config", daemon.config).stdout.split())


def test_an_old_unreadable_run_is_no_stall(daemon):
    (run,) = api(daemon, "?q=runs/cut")["runs"]
    assert (run["state"], run["incidents"]) == ("unreadable", [])
    assert "trainer_state.json" in html(daemon, run_page(run["run"]))


def test_the_time_left_moves_between_saves(daemon):
    def left():
        return api(daemon, "?q=starcoder")["runs"][0]["seconds_left"]

    assert left() > left() > 0


@pytest.fixture
def visited(daemon):
    """Writes an old run, and gives its folder and page once the daemon knows it."""
    run, written = daemon.runs / f"visited-{time.time_ns()}", daemon.folder / "unwatched"

    def visit(saves):
        for step, rows in saves.items():
            save(written, step, rows=rows, at=time.time() - morning.MONTH + step)
        written.rename(run)
        daemon.wait_for_step(run.name, max(saves))
        return run, html(daemon, run_page(str(run)))

    yield visit
    shutil.rmtree(run, ignore_errors=True)
    wait_for(lambda: daemon.status(run.name) is None)


def test_two_incidents_give_one_answer_which_is_that_of_last_good(visited):
    saves = {step: history(step, spike_at=175, nan_at=450) for step in (150, 400, 500)}
    run, page = visited(saves)
    assert "loss_spike" in page
    assert "non_finite" in page
    assert watcher("last-good", run).stdout == f"{run}/checkpoint-400\n"
    assert set(re.findall(r"checkpoint-(\d+)[^ ]*</code>", page)) == {"400"}
    assert set(re.findall(r"last good checkpoint at (\d+)", page)) == {"400"}
    assert "500 · after the fault" in page


def test_the_page_says_when_no_good_checkpoint_is_left_and_when_the_run_is_gone(daemon, visited):
    run, page = visited({200: history(200, nan_at=100)})
    assert "none on disk" in page
    shutil.rmtree(run)
    wait_for(lambda: fetch(daemon.port, run_page(str(run))).status == 404)
    page = html(daemon, run_page(str(run))).partition("<main ")[2].partition("</main>")[0]
    assert "folder is gone" in page
    assert "running" not in page
    assert "checkpoint" not in page


def test_no_count_of_steps_is_frozen_into_an_open_incident(visited):
    rows = [{**row, "loss": 0.0} if row["step"] > 20 else row for row in history(1000)]
    _, page = visited({1000: rows})
    assert "exactly 0.0" in page
    assert set(re.findall(r"0\.0 for ([\d,]+) steps", page)) <= {"980"}


def test_an_open_incident_shows_the_latest_value_beside_its_own(visited):
    rows = [{**row, "loss": row["step"] / 10} if row["step"] > 200 else row for row in history(900)]
    assert "Latest: 90." in visited({900: rows})[1]
