"""The pages in headless Chromium."""

import shutil

import pytest

from tests.support.views import ODD_NAMES, GivenFleet, broken, healthy, run_page, serving
from watcher.model.secret import Secret
from watcher.model.status import Silence
from watcher.model.text import printable
from watcher.web.report import render_report

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"width": 360, "height": 740}
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A phone. A broken policy or script lands in `errors`, and what it loads in `requested`."""
    page = browser.new_page(viewport=PHONE, http_credentials={"username": "", "password": "key"})
    page.set_default_timeout(PATIENCE_MS)
    page.errors, page.requested = [], []
    page.on("console", lambda said: said.type == "error" and page.errors.append(said.text))
    page.on("pageerror", lambda error: page.errors.append(error))
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    page.close()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_from_the_list_to_a_broken_run_behind_a_token(page):
    silence = Silence(id=1, run_glob="fine*", rule=None, until=2e9)
    long = "long" * 40
    fleet = GivenFleet([healthy("fine"), broken(long, blind={"stall": long})], muted=[silence])
    with serving(fleet, token=Secret("key")) as port:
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


def test_it_refreshes_in_place_and_says_when_it_cannot(page):
    fleet = GivenFleet([healthy(f"run-{i:02}") for i in range(50)])
    page.clock.install()
    with serving(fleet, token=Secret("key")) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.evaluate("scrollTo(0, 1500)")
        fleet.details[-1] = healthy("run-49", step=250)
        page.clock.fast_forward(10_000)
        expect(page.locator("a.row").last).to_contain_text("step 250")
        assert page.evaluate("scrollY") == 1500
        assert page.errors == []
        expect(page.get_by_role("alert")).to_be_hidden()
    page.clock.fast_forward(10_000)
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach watcher")
    assert page.locator("a.row").count() == 50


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
