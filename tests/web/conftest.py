import pytest

from tests.support.browser import CHROMIUM, OFFLINE, PATIENCE_MS, PHONE


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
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
