"""The pages in headless Chromium."""

from urllib.parse import quote

import pytest

from tests.support.browser import fits
from tests.support.views import ODD_NAMES, GivenFleet, broken, healthy, incident, run_page, serving
from watcher.model.incident import Severity
from watcher.model.status import Health, Silence
from watcher.model.text import printable
from watcher.web.report import render_report

expect = pytest.importorskip("playwright.sync_api").expect


def test_from_the_list_to_a_broken_run_behind_a_token(page):
    silence = Silence(id=1, run_glob="fine*", rule=None, until=2e9)
    long = "long" * 40
    fleet = GivenFleet([healthy("fine"), broken(long, blind={"stall": long})], muted=[silence])
    with serving(fleet) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("a.row b")).to_have_text([long, "fine"])
        expect(page.locator("main")).to_contain_text("every rule in fine*")
        assert fits(page)
        page.locator("a.row").first.click()
        paste = f'resume_from_checkpoint="/runs/{long}/checkpoint-150"'
        expect(page.locator(".paste").first).to_have_text(paste)
        expect(page.locator(".curve")).to_be_visible()
        expect(page.locator(".incident .band.critical")).to_be_visible()
        assert fits(page)
    assert all(url.startswith(f"http://127.0.0.1:{port}/") for url in page.requested)
    assert page.errors == []


def test_names_stay_text_and_each_leads_to_its_own_run(page):
    with serving(GivenFleet(list(map(broken, ODD_NAMES)))) as port:
        for index, name in enumerate(sorted(ODD_NAMES)):
            page.goto(f"http://127.0.0.1:{port}/")
            assert page.locator("img").count() == 0
            page.locator("a.row").nth(index).click()
            expect(page.locator("h1")).to_have_text(printable(name))
            assert page.locator("img").count() == 0
    assert page.errors == []


def test_it_follows_the_readers_colour_scheme(page):
    with serving(GivenFleet([healthy("a")])) as port:
        page.goto(f"http://127.0.0.1:{port}{run_page('/runs/a')}")
        expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 27)")


def test_the_report_is_one_file_that_opens_on_the_worst_run(page, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render_report([healthy("a"), *map(broken, ODD_NAMES)], 0), encoding="utf-8")
    page.goto(file.as_uri())
    expect(page.locator("h1")).to_have_text("7 runs checked: 6 critical, 1 quiet")
    expect(page.locator("summary b")).to_have_text([*map(printable, sorted(ODD_NAMES)), "a"])
    expect(page.locator(".paste").first).to_be_visible()
    page.locator("summary").last.click()
    expect(page.locator(".curve").last).to_be_visible()
    expect(page.locator(".curve").last).to_have_css("fill", "none")
    assert fits(page)
    assert (page.requested, page.errors) == ([file.as_uri()], [])


def test_the_report_has_search_filter_and_pages_in_its_address(page, tmp_path):
    spike = incident(rule="loss_spike", end_step=190)
    details = [broken("dead"), healthy("healed", [spike]), *(healthy(f"r{n}") for n in range(60))]
    file = tmp_path / "report.html"
    file.write_text(render_report(details, 0), encoding="utf-8")
    names = page.locator("details.run:visible summary b")
    page.goto(file.as_uri())
    expect(names).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(names).to_have_count(12)
    page.get_by_role("link", name="Recovered").click()
    expect(names).to_have_text(["healed"])
    page.get_by_role("link", name="All").click()
    page.get_by_role("searchbox").fill("NON_FIN")
    page.reload()
    expect(names).to_have_text(["dead"])
    assert page.errors == []


CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (e) => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
  const lettering = ".tag, .notice, small, .toned, .paste, a, h4";
  return [...document.querySelectorAll(lettering)].map((element) => {
    const ratio = luminance([getComputedStyle(element).color]) / luminance(behind(element));
    return [element.outerHTML.slice(0, 60), Math.max(ratio, 1 / ratio)];
  });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_lettering_has_enough_contrast(page, scheme):
    faults = [incident(rule=each.value, severity=each) for each in Severity]
    runs = [healthy("a", faults), healthy("b", [incident(acknowledged=True)])]
    page.emulate_media(color_scheme=scheme)
    with serving(GivenFleet(runs, Health(running=False, incidents=faults))) as port:
        for path in ("/", run_page("/runs/a")):
            page.goto(f"http://127.0.0.1:{port}{path}")
            contrasts = page.evaluate(CONTRASTS)
            assert len(contrasts) > 10
            assert [each for each in contrasts if each[1] < 4.5] == []


def out_of_memory(name):
    evidence = "torch.OutOfMemoryError: " + "Tried to allocate more than there is. " * 20
    fields = {"cause": "gpu_memory", "headline": "out of GPU memory", "evidence": evidence}
    fault = incident(rule="stall", metric=None, message=evidence, **fields)
    return healthy(name, [fault], state="died")


def test_a_dead_runs_row_is_short_and_names_the_cause(page):
    with serving(GivenFleet([out_of_memory("a")])) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        assert page.locator(".trouble").inner_text().strip() == "out of GPU memory"


def test_the_list_and_the_report_find_the_same(page, tmp_path):
    runs = [out_of_memory("dead"), healthy("café"), healthy("cafe\u0301s"), healthy("other")]
    searches = {"Out of memory": 1, "/runs/other/": 1, "cafe\u0301": 2, "CAFÉ": 2, "nowhere": 0}
    file = tmp_path / "report.html"
    file.write_text(render_report(runs, 0), encoding="utf-8")
    with serving(GivenFleet(runs)) as port:
        for words, count in searches.items():
            page.goto(f"http://127.0.0.1:{port}/?q={quote(words)}")
            expect(page.locator("a.row")).to_have_count(count)
            page.goto(f"{file.as_uri()}#q={quote(words)}")
            expect(page.locator("details.run:visible")).to_have_count(count)


def test_a_live_warning_stands_above_a_run_that_finished_badly(page):
    warned = healthy("live", [incident(severity=Severity.WARNING)])
    with serving(GivenFleet([broken("done", state="finished"), warned])) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("a.row b")).to_have_text(["live", "done"])
        expect(page.locator("h1")).to_have_class("dot critical")
