"""Checks the manual's links, and runs each page's examples in an empty directory."""

import os
import re
import shlex
from pathlib import Path

import pytest

import navstress
from benchmarks.fixtures.mock_endpoint import MockEndpoint
from navstress.cli.parser import build_parser
from tests.support.paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
SCENE_FILE = Path(os.environ.get("NAVSTRESS_EXTERNAL_DATA", "absent"), "scenes/flat.glb").absolute()
EXTERNAL_DEPENDENCY_PATTERN = re.compile(r"py38|SLURM|shard-|--cluster|--world (habitat|thor)|thor\.toml")
"""Examples that need another interpreter, a cluster or a simulator. Other tests cover them."""
# Settings that shorten a command, by the pattern that the command starts with.
QUICK_SETTINGS = {
    "compare suite": "episodes=2 everyday-random.samples=2",
    "run .*split=train": "episodes=12 world.homes=train-1,train-2 sweep.levels=0 controls.trials=1 controls.retests=1 "
    "controls.chance=false",
    "run --agent openai": "episodes=2 sweep.levels=0.5",
    "run .*everyday": "episodes=2 everyday.rollouts=2 everyday-random.samples=2 controls.chance=false",
    "run": "episodes=2 controls.trials=1 controls.retests=1 controls.chance=false sila.iterations=2 patch.passes=10",
    "compare examples": "episodes=2",
    "patch": "passes=4 ring_views=1 held_out=2 input_size=400x300",
    "reproduce": "episodes=1 parts=I agents=policy",
    "train --harden": "homes=1 validation_homes=1 steps=2",
    "train policy": "homes=1 validation_homes=1 validation_episodes=1 encoder.arrangements=1 encoder.steps=2 "
    "imitation.rounds=1 imitation.lanes=3",
}
AGENT_SOURCE = """
from examples.my_agent import Cautious
class MyAgent(Cautious):
    def __init__(self, checkpoint): super().__init__()
"""


def extract_examples(page):
    """Yields each code block as (language, text). A shell block yields the arguments of each navstress command."""
    for language, block in re.findall(
        r"^```(sh|python|toml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M
    ):
        if language == "sh":
            yield from (("sh", line) for line in re.findall(r"^navstress (.*)", block.replace("\\\n", " "), re.M))
        else:
            yield language, block


def split_arguments(line):
    return shlex.split(line.partition(">")[0], comments=True)


def test_manual_is_under_20000_words():
    generated_pages, results_pages = ("api", "settings"), ("results", "lighting-study", "searches", "robustness")
    lines = [
        line
        for page in PAGES
        if page.stem not in generated_pages
        for line in page.read_text(encoding="utf-8").splitlines()
        if not (page.stem in results_pages and line.startswith("|"))
    ]
    assert 10_000 < len(" ".join(lines).split()) < 20_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for line in (text for language, text in extract_examples(page) if language == "sh"):
        build_parser().parse_args(split_arguments(line))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def server_url():
    """The URL of a mock chat server, which replaces the model servers that the examples name."""
    with MockEndpoint() as server:
        yield server.url


@pytest.mark.examples
@pytest.mark.parametrize("page", [page for page in PAGES if any(extract_examples(page))], ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch, navstress_command, server_url):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY_ROOT / "examples")
    Path("my_agent.py").write_text(AGENT_SOURCE)
    if any("flat.glb" in text for _, text in extract_examples(page)):
        if not SCENE_FILE.exists():
            pytest.skip("NAVSTRESS_EXTERNAL_DATA has no flat.glb")
        Path("flat.glb").symlink_to(SCENE_FILE)
    for language, example in extract_examples(page):
        text = re.sub(r"http://127\.0\.0\.1:800\d", server_url, example)
        if EXTERNAL_DEPENDENCY_PATTERN.search(text):
            continue
        if language == "toml":
            Path("suite.toml").write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            overrides = next((settings for pattern, settings in QUICK_SETTINGS.items() if re.match(pattern, text)), "")
            status, _, errors = navstress_command(
                *split_arguments(text), *(f"--set={item}" for item in overrides.split())
            )
            expected_statuses = (0, 4) if re.search("--max-drop|runs/release", text) else (0,)
            assert status in expected_statuses, f"{text}\n{errors}"


@pytest.mark.examples
def test_demo_confirms_well_lit_failure(tmp_path):
    result = navstress.run("demo", settings={"agent.precision": "float32"}, out=tmp_path)
    illuminances = [episode["illuminance_lux"] for episode in result.episodes if episode["confirmed"]]
    assert illuminances and min(illuminances) >= 30
