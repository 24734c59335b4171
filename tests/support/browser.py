"""Headless Chromium that can reach nothing but loopback."""

import shutil

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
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


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def refresh(page):
    """Needs `page.clock.install()`. Returns once the request is out."""
    with page.expect_request(lambda request: request.resource_type == "fetch"):
        page.clock.fast_forward(10_000)
