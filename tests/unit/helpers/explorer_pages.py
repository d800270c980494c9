"""What the explorer's tests share: finding a browser, making a page, and pointing at its parts."""

import os
import shutil

import pytest
from graph_modules import LOOP
from playwright.sync_api import expect

import hlo_dialect as hlo

expect.set_options(timeout=30_000)


def find_browser(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("HLO_REQUIRE_BROWSER") else pytest.skip
        give_up(f"the explorer is not tested in {names[0]}, which is not on PATH")
    return path


def explorer(module=LOOP, **options):
    module = hlo.parse(module) if isinstance(module, str) else module
    return hlo.draw(module, **options).render("html")


def box(page, link):
    return page.locator(f'.box[data-link="#{link}"]')


def click_box(page, link):
    box(page, link).locator(".name").click()


def row(page, within, name):
    return page.locator(f"{within} .row").filter(has=page.get_by_text(name, exact=True))


def expect_details(page, name):
    expect(page.locator("#details h2")).to_have_text(name)


def expect_names(page, within, names):
    expect(page.locator(f"{within} .name")).to_have_text(names)


def expect_matches(page, names):
    expect_names(page, "#list .instructions", names)


def style_of(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)
