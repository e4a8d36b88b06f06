"""Take the README's screenshots, of a run's report and of its playground: take_screenshots.py RUN REPORT.html PROMPT

It needs Chromium on the PATH. The report is one that `evaluate` wrote for that run.
"""

import argparse
import shutil
from pathlib import Path

from measuring import serving
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).parents[1] / "docs"
WIDTH = 1200
REPORT_HEIGHT = 1300
PATIENCE = 300_000  # Milliseconds.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("report", type=Path)
    parser.add_argument("prompt")
    given = parser.parse_args()
    with sync_playwright() as playwright, serving(given.run) as (url, _):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        report = browser.new_page(viewport={"width": WIDTH, "height": REPORT_HEIGHT})
        report.goto(given.report.resolve().as_uri())
        report.screenshot(path=DOCS / "report.png")

        playground = browser.new_page(viewport={"width": WIDTH, "height": 600})
        playground.goto(url)
        playground.fill("#prompt", given.prompt)
        playground.get_by_role("button", name="Write").click()
        playground.wait_for_selector("#samples[aria-busy=false] article", timeout=PATIENCE)
        samples = playground.locator("#samples").bounding_box()
        height = samples["y"] + samples["height"] + 16
        above = {"x": 0, "y": 0, "width": WIDTH, "height": height}
        playground.screenshot(path=DOCS / "playground.png", full_page=True, clip=above)


if __name__ == "__main__":
    main()
