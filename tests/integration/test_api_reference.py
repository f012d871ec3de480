"""The generated reference: docs/api.md and docs/settings.md."""

import re
import runpy
import sys

import pytest

import navstress
from tests.support.paths import REPOSITORY_ROOT

API_PAGE = REPOSITORY_ROOT / "docs" / "api.md"


@pytest.fixture
def run_check(monkeypatch):
    """Returns a function that runs `generate_api.py --check` in this process."""
    script = REPOSITORY_ROOT / "docs" / "generate_api.py"
    monkeypatch.syspath_prepend(script.parent)

    def run_script(*arguments):
        monkeypatch.setattr(sys, "argv", [str(script), "--check", *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")

    return run_script


def test_generated_pages_are_current(run_check):
    try:
        run_check()
    except SystemExit as error:
        pytest.fail(str(error))


def test_api_page_lists_every_export():
    export_sections = API_PAGE.read_text(encoding="utf-8").partition("\n## Formats and interfaces\n")[0]
    headings = re.findall(r"^### (\w+)$", export_sections, re.MULTILINE)
    assert sorted(headings) == sorted(navstress.__all__)


def test_check_rejects_stale_page(run_check, tmp_path):
    page = tmp_path / "api.md"
    page.write_text("# API reference\n")
    with pytest.raises(SystemExit, match=r"out of date: api\.md, settings\.md"):
        run_check("--directory", tmp_path)
    assert page.read_text() == "# API reference\n"
