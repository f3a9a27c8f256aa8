"""`umbel report` on real runs of 100,000 clients, and its page in headless Chromium."""

import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.runners import Workload, umbel
from benchmarks.splitting import measured_command
from benchmarks.suites import Table
from umbel.units import MB

CLIENTS = 100_000
_CASES = ((1000, 20), (CLIENTS, 3))
_TIME_A_SORT = """() => {
    const began = performance.now();
    [...document.querySelectorAll("th button")].find((b) => b.textContent == "Peak RAM").click();
    document.body.offsetHeight;  // forces the layout
    return (performance.now() - began) / 1000;
}"""


def report(data: Path, repeats: int) -> Table:
    """Time the command, the drawing of every chart and table, and a sort of all rows."""
    if not (chromium := shutil.which("chromium")):
        raise SystemExit("the suite report needs Chromium; apt-get install chromium")
    yield ["Clients a round", "Calls", "Command, s", "Peak MB", "Page, MB", "Drawn, s", "Sort, s"]
    for per_round, rounds in _CASES:
        with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
            run, workload = Path(name, "run"), Workload("empty", CLIENTS, per_round, data, rounds)
            subprocess.run(umbel()(workload, Path(name)), check=True, capture_output=True)
            commands = [measured_command("report", str(run))[1:] for _ in range(repeats)]
            with playwright.chromium.launch(executable_path=chromium) as browser:
                visits = [_visit(browser, run / "report.html") for _ in range(repeats)]
            seconds, peak_bytes = map(statistics.median, zip(*commands, strict=True))
            drawn, sort = map(statistics.median, zip(*visits, strict=True))
            yield [
                f"{per_round:,}",
                f"{per_round * rounds:,}",
                f"{seconds:.1f}",
                f"{peak_bytes / MB:.0f}",
                f"{(run / 'report.html').stat().st_size / MB:.1f}",
                f"{drawn:.1f}",
                f"{sort:.2f}",
            ]


def _visit(browser: Browser, file: Path) -> tuple[float, float]:
    with browser.new_page() as page:
        began = time.perf_counter()
        page.goto(file.as_uri())
        page.locator(":is(.drawing, .listing):not(.drawn)").first.wait_for(state="detached")
        return time.perf_counter() - began, page.evaluate(_TIME_A_SORT)
