"""Loading and validation of suites and command-line overrides."""

import shutil

import pytest

import navstress
from navstress.config.suite_loader import BUILT_IN_SUITES, read_suite
from navstress.runner.planner import plan_suite
from navstress.utils.validation import apply_overrides, parse_assignment
from tests.support.paths import REPOSITORY_ROOT, SUPPORT_DIRECTORY

FAKE_AGENTS = SUPPORT_DIRECTORY / "fake_agents.py"
SUITE = """# Café
attacks = ["sila", "dila"]
episodes = 3

[[agents]]
spec = "mes agents/modèle.py:BrightnessBandAgent"
name = "élan"

[matrix]
sila.step = [0.05, 0.1]
"agent.high" = [50, 60]
"""


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "my suites/mes agents").mkdir(parents=True)
    shutil.copy(FAKE_AGENTS, tmp_path / "my suites/mes agents/modèle.py")
    return tmp_path / "my suites/suite.toml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_suite_accepts_bom_and_crlf(suite, encoding, newline):
    suite.write_text(SUITE, encoding, newline=newline)
    variants = [("clean", ""), ("sila", ""), ("dila", ""), ("sila", "step=0.1"), ("dila", "sila.step=0.1")]
    expected = [(f"élan (high={high})", *variant) for high in (50, 60) for variant in variants]
    assert [(row["agent"], row["attack"], row["variant"]) for row in navstress.count_work(suite)] == expected


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        (SUITE, "utf-16", "Save it as UTF-8"),
        (SUITE, "cp1252", "Save it as UTF-8"),
        ('agents = ["C:\\Users\\a.py:A"]', "utf-8", "backslashes"),
        ("# nothing\n", "utf-8", "is empty"),
        ("episdoes = 3", "utf-8", "Did you mean 'episodes'"),
        ("[controls]\ntrails = 3", "utf-8", "Did you mean 'trials'"),
        ("[limits]\nepisodes = 3", "utf-8", "above the first [table] header"),
        ("attacks = ['sweep']\n[sweep]\nepisodes = 3", "utf-8", "above the first [table] header"),
        ("[[agents]]\nspce = 'mapper'", "utf-8", "Did you mean 'spec'"),
        ("[[gates]]\nmetric = 'clean_success'\nmin = 80", "utf-8", "less than or equal to 1"),
        ("[[gates]]\nmetric = 'clean_success'\nmax = 0.8", "utf-8", "takes `min`"),
        ("attacks = ['sila']\n[[gates]]\nmetric = 'asr_confirmed'\nmax = 0.2", "utf-8", "less success to lose"),
        (
            "attacks = ['sila']\n[[gates]]\nmetric = 'error_share'\nmax = 0\nattack = 'dila'",
            "utf-8",
            "Choose from: sila",
        ),
        ("[matrix]\n'sila.step' = 0.1", "utf-8", "must be a list"),
        (f"[matrix]\nseed = {list(range(1001))}", "utf-8", "the limit is 1000"),
        ("agents = [{spec = 'expert', name = 'a'}, {spec = 'random', name = 'a'}]", "utf-8", "both called 'a'"),
    ],
)
def test_invalid_suite_error_names_cause(suite, navstress_command, text, encoding, expected):
    suite.write_text(text, encoding)
    status, output, message = navstress_command("run", suite, "--out", suite.parent / "out")
    assert (status, output) == (2, "") and expected in message
    assert not (suite.parent / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--attack silla", "Did you mean 'sila'? Choose from: everyday"),
        ("--agent maper", "Did you mean 'mapper'"),
        ("--task fly", "Choose from: objectnav"),
        ("--world mars", "Choose from: homes"),
        ("--episodes 0", "greater than or equal to 1"),
        ("--episodes 9999999", "less than or equal to 100000"),
        ("--set sila.step=-1", "sila.step = -1"),
        ("--set sila.step=nan", "finite"),
        ("--set sila.stpe=1", "Did you mean 'step'"),
        ("--set sila.loss=mean", "'weighted', 'unweighted' or 'final'"),
        ("--set sila.low=1.2", "start (1.0) must lie from low (1.2)"),
        ("--set world.resolution=99999x2", "from 8 to 2048"),
        ("--set agent.treshold=1", "Did you mean 'threshold'"),
        ("--set step", "KEY=VALUE"),
        ("--shard 3/2", "I from 1 to N"),
        ("--workers -1", "from 0"),
        ("--agent missing.py:A", "no file missing.py"),
        ("--agent missing.module:A", "No module named 'missing'"),
        ("--agent {}:LightInvariantAgnet", "Did you mean 'LightInvariantAgent'"),
        ("--agent {}:FaultInjectingAgent", "missing a required argument: 'fault'"),
        (
            "--agent {}:UnforkableAgent --attack dila",
            "would work: everyday, everyday-random, random-light, random-light-best, sweep, sila",
        ),
    ],
)
def test_invalid_option_fails_before_running(tmp_path, navstress_command, arguments, expected):
    options = [option.format(FAKE_AGENTS) for option in arguments.split()]
    status, output, message = navstress_command("run", *options, "--out", tmp_path / "out")
    assert (status, output) == (2, "") and expected in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "value"),
    [("0.1", 0.1), ("False", False), ("true", True), ("none", None), ("[1, 2]", [1, 2]), ("0.5,1.5", [0.5, 1.5]),
     ("a=b.pt", "a=b.pt"), ("'7'", "7"), ("640x480", "640x480"), ("conda run -n x", "conda run -n x")],
)  # fmt: skip
def test_set_option_parses_values(text, value):
    assert apply_overrides({}, dict([parse_assignment(f"key={text}")])) == {"key": value}


def test_dry_run_builds_no_agent(tmp_path):
    settings = {"agent.fault": "raise", "agent.log": tmp_path}
    clean, sweep = navstress.count_work("fixed-levels", agent=f"{FAKE_AGENTS}:FaultInjectingAgent", settings=settings)
    assert (clean["rollouts"], sweep["rollouts"], sweep["most_steps"]) == (50, 150, 150 * 500)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", [*BUILT_IN_SUITES, REPOSITORY_ROOT / "examples/release.toml"])
def test_built_in_suites_are_valid(source):
    assert all(len(plan.attack_plans) > 1 for plan in plan_suite(read_suite(source), {}))


def test_paths_expand_user_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "agent.py").write_text("def make(weights, remote_path):\n    pass\n")
    (tmp_path / "weights.bin").write_text("1")

    def plan_with_prefix(prefix):
        return plan_suite(
            {"agents": f"{prefix}/agent.py:make"},
            {"agent.weights": f"{prefix}/weights.bin", "agent.remote_path": "~/x"},
        )

    (tilde_plan,), (absolute_plan,) = plan_with_prefix("~"), plan_with_prefix(tmp_path)
    assert tilde_plan.identity == absolute_plan.identity
    assert tilde_plan.worker_spec.agent.arguments == {"weights": str(tmp_path / "weights.bin"), "remote_path": "~/x"}


def test_fingerprint_tracks_contents_not_directory(tmp_path):
    def get_identity(directory):
        (plan,) = plan_suite({}, {"agents": f"{directory}/agent.py:make", "agent.weights": directory / "weights.bin"})
        return plan.identity

    agent_directory = tmp_path / "agent_directory"
    (agent_directory / "parts").mkdir(parents=True)
    (agent_directory / "agent.py").write_text("def make(weights):\n    from parts import encoder\n")
    for name in ("parts/encoder.py", "parts/layers.py", "unrelated.py", "weights.bin"):
        (agent_directory / name).write_text("from . import layers\n")
    original = get_identity(agent_directory)
    for name, is_dependency in (("parts/layers.py", True), ("weights.bin", True), ("unrelated.py", False)):
        copy = shutil.copytree(agent_directory, tmp_path / name.replace("/", "-"))
        (copy / name).write_text("changed = True\n")
        assert (get_identity(copy) != original) == is_dependency
