"""An open page stays true, or says that it cannot."""

import re

import pytest

from tests.support.browser import refresh
from tests.support.views import GivenFleet, broken, healthy, incident, run_page, serving, spare_port

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(autouse=True)
def clock(page):
    page.clock.install()


def selected(page):
    return page.evaluate("String(getSelection())").strip()


def test_the_list_updates_around_a_selection_and_the_row_being_read(page):
    fleet = GivenFleet([healthy(f"run-{n:02}") for n in range(50)])
    with serving(fleet) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        name = page.get_by_text("run-20")
        name.evaluate("row => row.scrollIntoView({ block: 'center' })")
        name.select_text()
        place = name.bounding_box()["y"]
        fleet.details[21], fleet.details[49] = broken("run-21"), broken("run-49")
        refresh(page)
        expect(page.locator("h1")).to_have_text("2 runs need attention")
        assert selected(page) == "run-20"
        assert name.bounding_box()["y"] == pytest.approx(place, abs=1)

        fleet.details[20] = broken("run-20")
        refresh(page)
        expect(page.locator("a.row.critical").first).to_contain_text("run-20")
        assert selected(page) == "run-20"
    assert page.errors == []


def test_the_resume_path_stays_selected_through_a_refresh_and_can_be_copied(page):
    fleet, argument = GivenFleet([broken("a")]), 'resume_from_checkpoint="/runs/a/checkpoint-150"'
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with serving(fleet) as port:
        page.goto(f"http://127.0.0.1:{port}{run_page('/runs/a')}")
        page.locator(".paste").first.click()
        fleet.details[0] = healthy("a", [incident(), incident(rule="stall", step=200)])
        refresh(page)
        expect(page.locator(".incident")).to_have_count(2)
        assert selected(page) == argument
        page.get_by_role("button", name="Copy").first.click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == argument
    assert page.errors == []


def test_a_background_tab_keeps_its_count(page):
    fleet = GivenFleet([healthy("a")])
    with serving(fleet) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
        fleet.details[0] = broken("a")
        refresh(page)
        expect(page).to_have_title(re.compile(r"^\(1\)"))


def test_a_link_signs_in_and_the_page_outlives_a_restart(page, tmp_path):
    fleet, port = GivenFleet([healthy("a")]), spare_port()
    alert, header = page.get_by_role("alert"), page.locator("header .dot")
    with serving(fleet, port, tmp_path, token=None):
        token = (tmp_path / "page_token").read_text().strip()
        page.goto(f"http://127.0.0.1:{port}/?token={token}")
        expect(page).to_have_url(f"http://127.0.0.1:{port}/")
        page.locator("a.row").click()
        expect(page.locator("h1")).to_have_text("a")
    refresh(page)
    expect(alert).to_contain_text("Cannot reach watcher")
    expect(header).to_have_text("Not connected")
    expect(header).to_have_class("dot critical")
    with serving(fleet, port, tmp_path, token=None):
        refresh(page)
        expect(alert).to_be_hidden()
        expect(header).to_have_class("dot good")


def test_signing_in_from_an_alerts_link_and_again_when_the_token_changes(page, tmp_path):
    fleet, port, file = GivenFleet([healthy("a")]), spare_port(), tmp_path / "page_token"

    def sign_in(token):
        page.get_by_label("Token").fill(token.strip())
        page.get_by_role("button", name="Sign in").click()

    with serving(fleet, port, tmp_path, token=None):
        page.goto(f"http://127.0.0.1:{port}{run_page('/runs/a')}")
        expect(page.locator("h1")).to_have_text("Sign in to see your runs")
        sign_in("a guess")
        expect(page.locator("h1")).to_have_text("That token was refused")
        sign_in(file.read_text())
        expect(page.locator("h1")).to_have_text("a")
        assert "token" not in page.url
    file.unlink()
    with serving(fleet, port, tmp_path, token=None):
        refresh(page)
        expect(page.get_by_role("alert")).to_contain_text("did not accept the token")
        page.reload()
        expect(page.locator("h1")).to_have_text("That token was refused")
        sign_in(file.read_text())
        expect(page.locator("h1")).to_have_text("a")


def test_a_password_that_stops_working_is_said_so(page):
    fleet, port = GivenFleet([healthy("a")]), spare_port()
    with serving(fleet, port):
        page.goto(f"http://127.0.0.1:{port}/")
    with serving(fleet, port, token="another"):
        refresh(page)
        expect(page.get_by_role("alert")).to_contain_text("did not accept the token")


def test_a_new_fault_is_announced_to_a_reader_who_has_scrolled_down(page):
    fleet = GivenFleet([broken("old"), *(healthy(f"run-{n:02}") for n in range(60))])
    news = page.get_by_role("button", name="New: run-59: non_finite")
    with serving(fleet) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_text("run-30").scroll_into_view_if_needed()
        fleet.details[-1] = broken("run-59")
        refresh(page)
        expect(news).to_be_in_viewport()
        expect(news).not_to_contain_text("more")
        news.click()
        expect(page.locator("h1")).to_be_in_viewport()
        expect(news).to_be_hidden()
