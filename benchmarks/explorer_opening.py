"""How long Chromium takes to show explorers: python benchmarks/explorer_opening.py PAGE.html ...

The figure is the CPU time of the page's process until its first frame, and the median of five.
So other work on the machine hardly changes it. Needs playwright, and chromium on PATH.
"""

import shutil
import statistics
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

REPEATS = 5
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def seconds_to_open(browser, path):
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    page.goto(path.resolve().as_uri())
    page.evaluate(NEXT_FRAME)
    metrics = session.send("Performance.getMetrics")["metrics"]
    page.close()
    return next(each["value"] for each in metrics if each["name"] == "ProcessTime")


if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for path in map(Path, sys.argv[1:]):
            seconds = statistics.median(seconds_to_open(browser, path) for _ in range(REPEATS))
            print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB, {seconds:.2f} s")
