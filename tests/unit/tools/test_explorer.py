"""Drives the explorer in headless Chromium."""

import os
import shutil
from urllib.parse import quote

import pytest
from graph_modules import HOSTILE, LOOP, chain_with_hub, module_that_says
from playwright.sync_api import expect, sync_playwright

import hlo_dialect as hlo
from hlo_dialect.tools.graph.drawing import draw

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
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
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("HLO_REQUIRE_BROWSER") else pytest.skip
        give_up("the explorer is not tested: there is no chromium on PATH")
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
    file = tmp_path / "explorer.html"
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))

    def visit(html, fragment=""):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri() + fragment)
        return page

    yield visit
    page.close()
    assert complaints == []
    assert set(requests) == {file.as_uri()}


def explorer(module=None, **options):
    return draw(module or hlo.parse(LOOP), **options).render("html")


def box(page, link):
    return page.locator(f'.box[data-link="#{link}"]')


def click_box(page, link):
    box(page, link).locator(".name").click()


def expect_details(page, name):
    expect(page.locator("#details h2")).to_have_text(name)


def test_search_click_go_to_a_user_and_back(visit):
    page = visit(explorer())
    expect(page.locator("#list .name")).to_have_text(["main", "goes_on", "step", "sum", "inner"])
    page.fill("#search", "exponential")
    page.click("#list .row")
    expect_details(page, "grown")
    expect(page.locator("#details pre")).to_have_text(
        "%grown = f32[4,8]{1,0} exponential(%x), sharding={devices=[2,1]<=[2]}, "
        'metadata={op_name="jit(step)/exp" source_file="src/model.py" source_line=4}'
    )
    expect(page.locator("#details .sharding p")).to_have_text("{devices=[2,1]<=[2]}")
    expect(page.locator("#details .source p")).to_have_text("src/model.py:4")
    click_box(page, "step/bent")
    expect_details(page, "bent")
    page.click("#details .users .row")
    expect_details(page, "fused")
    assert page.url.endswith("#step/fused")
    page.click("#details .calls .row")
    click_box(page, "inner/b")
    expect(page.locator("#details .passed-in .name")).to_have_text("bent")
    for name in ("inner", "fused", "bent", "grown", "main"):
        page.go_back()
        expect_details(page, name)
    expect(page.locator(".box")).to_have_count(5)
    expect(page.locator(".edge.control")).to_have_count(1)
    page.locator(".box .callee", has_text="body").click()
    expect_details(page, "step")


def test_what_search_finds(visit):
    page = visit(explorer())
    for query, names in {
        "%GROWN": ["grown"],
        "op:add": ["r"],
        "pred[]": ["positive"],
        "f32[4,8]{1,0} tanh": ["bent"],
        "model.py": ["grown", "bent"],
        "model.py:4": ["grown"],
        "jit(step)": ["grown"],
        "name:tanh": [],
        "\\([*": [],
    }.items():
        page.fill("#search", query)
        expect(page.locator("#list .instructions .name")).to_have_text(names)


def test_links(visit):
    page = visit(explorer(), "#goes_on/x")
    expect(page.locator("#details .users .name")).to_have_text(["total"])
    page.click("#details .users .row")
    page.locator("#details pre a", has_text="%zero").click()
    expect(box(page, "goes_on/zero")).to_contain_class("chosen")
    visit(explorer(), "#bent")
    expect_details(page, "bent")
    for fragment in ("#main/bent", "#%"):
        visit(explorer(), fragment)
        expect(page.locator("#notice")).to_have_text(f"This module has no {fragment[1:]}.")
    expect_details(page, "bent")


def test_options_say_how_the_page_opens(visit):
    page = visit(explorer(around="grown", radius=1, color_by="sharding", label="A title"))
    expect_details(page, "grown")
    expect(page.locator(".box")).to_have_count(3)
    expect(page.locator("#legend > span")).to_have_text(["no sharding", "{devices=[2,1]<=[2]}"])
    expect(page).to_have_title("A title")
    page.select_option("#extent", "whole")
    expect(page.locator(".box")).to_have_count(4)


def test_pan_and_zoom(visit):
    page = visit(explorer())
    before = box(page, "main/first").bounding_box()
    page.mouse.move(before["x"] + 10, before["y"] + 10)
    page.mouse.down()
    page.mouse.move(before["x"] + 70, before["y"] + 50, steps=2)
    page.mouse.up()
    after = box(page, "main/first").bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((60, 40), abs=1)
    assert "#" not in page.url, "a drag is no click"
    page.mouse.wheel(0, -200)
    page.wait_for_function("() => viewport.scale > 1")
    assert box(page, "main/first").bounding_box()["width"] > 1.2 * before["width"]
    page.click("#fit")
    assert box(page, "main/first").bounding_box() == pytest.approx(before, abs=1)


def test_a_large_computation_is_a_neighbourhood_to_move_through(visit):
    page = visit(explorer(chain_with_hub(2000)))
    expect(page.locator(".box")).to_have_count(7)
    expect(page.locator('.cut[data-link="#main/hub"] text')).to_have_text("+1,995")
    click_box(page, "main/link1997")
    expect(box(page, "main/link1994")).to_be_in_viewport()
    click_box(page, "main/hub")
    expect(page.locator("#details .users .row")).to_have_count(20)
    page.click("#details .users .more")
    expect(page.locator("#details .users .row")).to_have_count(120)


def test_users_text_stays_text(visit):
    name = "y" + HOSTILE.replace("$", "")
    page = visit(explorer(module_that_says(HOSTILE), label=HOSTILE), "#main/" + quote(name, ""))
    expect_details(page, name)
    expect(page.locator("h1")).to_have_text(HOSTILE)
    expect(page.locator("#details .op-name p")).to_have_text(HOSTILE)
    expect(page.locator("#details .source p")).to_have_text(f"{HOSTILE}:1")
    page.fill("#search", "模型")
    expect(page.locator("#list .name")).to_have_text([name])
    expect(page.locator("img")).to_have_count(0)


def test_inside_a_notebook(visit):
    frame = visit(draw(chain_with_hub(400))._repr_mimebundle_()["text/html"]).frame_locator(
        "iframe"
    )
    click_box(frame, "main/link399")
    frame.locator("#details .operands .row").first.click()
    expect_details(frame, "link398")
    frame.locator("#back").click()
    expect_details(frame, "link399")


def test_a_frame_that_loads_while_hidden_shows_its_graph(visit):
    page = visit(f"<div hidden>{draw(chain_with_hub(400))._repr_mimebundle_()['text/html']}</div>")
    page.evaluate("document.querySelector('div').hidden = false")
    expect(box(page.frame_locator("iframe"), "main/link399")).to_be_in_viewport(ratio=0.9)
