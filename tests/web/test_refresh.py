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


def test_it_tells_a_daemon_that_is_down_from_a_refused_token_and_recovers(page):
    fleet, port = GivenFleet([healthy("a")]), spare_port()
    alert, header = page.get_by_role("alert"), page.locator("header .dot")
    with serving(fleet, port=port):
        page.goto(f"http://127.0.0.1:{port}/")
    refresh(page)
    expect(alert).to_contain_text("Cannot reach watcher")
    expect(header).to_have_text("Not connected")
    expect(header).to_have_class("dot critical")
    with serving(fleet, port=port, token="another"):
        refresh(page)
        expect(alert).to_contain_text("did not accept the token")
    with serving(fleet, port=port):
        refresh(page)
        expect(alert).to_be_hidden()
        expect(header).to_have_class("dot good")
