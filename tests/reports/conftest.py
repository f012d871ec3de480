"""The fixtures that open a report in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    """A page that fails the test on any script error, console message or request for another resource."""
    page = browser.new_page()
    violations = []
    page.on("pageerror", violations.append)
    page.on("console", lambda message: violations.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or violations.append(request.url))
    yield page
    page.close()
    assert not violations
