"""Headless Chromium, in which the explorer is driven as a reader would drive it."""

import os

import pytest
from explorer_pages import find_browser
from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Otherwise a frame has a process of its own, and its loading races with the first click.
    "--disable-site-isolation-trials",
]


@pytest.fixture(scope="module")
def browser():
    path = find_browser("chromium", "chromium-browser", "google-chrome")
    # Chromium does not start as root with its sandbox on.
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=FLAGS, chromium_sandbox=not is_root
        )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML from a file. The test fails if the page complains, or asks for anything else."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, reduced_motion="reduce")
    files, complaints, requests = [], [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))

    def visit(html, fragment=""):
        files.append(tmp_path / f"explorer{len(files)}.html")
        files[-1].write_text(html, encoding="utf-8")
        page.goto(files[-1].as_uri() + fragment)
        return page

    yield visit
    page.close()
    assert complaints == []
    assert set(requests) == {file.as_uri() for file in files}
