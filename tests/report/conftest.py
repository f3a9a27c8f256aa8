import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs chromium, which `make test` installs")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as b:
        yield b


@pytest.fixture
def visit(browser):
    """Opens a page, unfolded and drawn. It must have no error, and ask for nothing but itself."""
    troubles, context = [], browser.new_context(offline=True)

    def open_page(file):
        page, address = context.new_page(), Path(file).absolute().as_uri()
        page.on("console", lambda message: message.type == "error" and troubles.append(message))
        page.on("request", lambda request: request.url != address and troubles.append(request))
        for event in ("pageerror", "dialog", "popup"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.goto(address)
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        page.locator(":is(.drawing, .listing):not(.drawn)").first.wait_for(state="detached")
        return page

    yield open_page
    context.close()
    assert troubles == []
