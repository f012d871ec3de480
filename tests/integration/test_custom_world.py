"""Tests custom worlds, episode files and plug-ins through the public API."""

import json
import shutil
import sqlite3
import sys
import textwrap
from pathlib import Path

import pytest

import navstress
from navstress.components import registry
from navstress.core.errors import InputError
from tests.support.paths import REPOSITORY_ROOT, SUPPORT_DIRECTORY

EXAMPLE_FILE = REPOSITORY_ROOT / "examples" / "my_world.py"
EXAMPLE_WORLD, EXAMPLE_AGENT = f"{EXAMPLE_FILE}:Field", f"{EXAMPLE_FILE}:Moth"
LIGHT_INVARIANT_AGENT = f"{SUPPORT_DIRECTORY / 'fake_agents.py'}:LightInvariantAgent"
LEVELS = {"sweep.levels": [0.5, 0.7, 1.6, 1.8]}


def run_example(run_directory, world=EXAMPLE_WORLD, **options):
    options = {"attacks": ["sweep"], "episodes": 3, "settings": LEVELS, "workers": 0} | options
    return navstress.run(agent=EXAMPLE_AGENT, world=world, out=run_directory, progress=False, **options)


def write_world(tmp_path, members):
    """Writes a subclass of the example world with `members` as its body, and returns its import path."""
    source = f"{EXAMPLE_FILE.read_text()}\nclass Changed(Field):\n{textwrap.indent(textwrap.dedent(members), '    ')}\n"
    (tmp_path / "changed.py").write_text(source)
    return f"{tmp_path / 'changed.py'}:Changed"


def test_example_world_fails_at_predicted_levels(tmp_path):
    # At level 1 the beacon is 200 and the background 70. With a threshold of 120, levels 0.6 to 1.71 succeed.
    result = run_example(tmp_path, workers=1)
    curve = {level: rate.value for level, rate in result.attack_summaries[1].compute_success_curve().items()}
    assert curve == {0.5: 0, 0.7: 1, 1.0: 1, 1.6: 1, 1.8: 0}
    assert result.rows[1]["asr_confirmed"] == 1 and result.rows[1]["spl"] is None
    assert "no obstacles" in " ".join(str(navstress.load(tmp_path)).split()) and "SPL" not in str(result)
    assert (tmp_path / "report.html").read_text().count('class="player"') == 3


def test_report_never_executes_stored_world(tmp_path):
    world = write_world(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    run_example(tmp_path / "run", world)
    (tmp_path / "ran").unlink()
    with sqlite3.connect(tmp_path / "run" / "results.sqlite") as database:
        database.execute("UPDATE facts SET facts = ?", [json.dumps({"scene_file": [world, {}]})])
    assert "No frames" in navstress.report(tmp_path / "run", format="html")
    with pytest.raises(InputError, match="--world"):
        navstress.replay(tmp_path / "run", "turn-0")
    assert not (tmp_path / "ran").exists()
    assert navstress.replay(tmp_path / "run", "turn-0", world=world).stat().st_size > 0
    with pytest.raises(InputError, match="was made in"):
        navstress.replay(tmp_path / "run", "turn-0", world=EXAMPLE_WORLD)


@pytest.mark.usefixtures("skip_html_report")
def test_resume_requires_same_world(tmp_path):
    world = write_world(tmp_path, "pass")
    run_example(tmp_path / "run", world, episodes=2)
    assert run_example(tmp_path / "run", world).rows == run_example(tmp_path / "uninterrupted", world).rows
    with pytest.raises(InputError, match="world arguments"):
        run_example(tmp_path / "run", world, settings=LEVELS | {"world.distance": 3})
    with pytest.raises(InputError, match="world code"):
        run_example(tmp_path / "run", write_world(tmp_path, "max_lanes = 2"))


def test_replay_requires_run_settings(tmp_path):
    run_example(tmp_path, settings={"world.distance": 3}, attacks=[], episodes=1)
    with pytest.raises(InputError, match=r"world\.distance was 3 in the run, and is not set here"):
        navstress.replay(tmp_path, "turn-0", world=EXAMPLE_WORLD)


def test_resume_detects_changed_argument_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world = write_world(tmp_path, "def __init__(self, robot, resolution, env): super().__init__(robot, resolution)")
    options = {"settings": {"world.env": "maze:Maze"}, "attacks": [], "episodes": 1}
    (tmp_path / "maze.py").write_text("Maze = 1")
    run_example(tmp_path / "run", world, **options)
    (tmp_path / "maze.py").write_text("Maze = 2")
    with pytest.raises(InputError, match="code that arguments name"):
        run_example(tmp_path / "run", world, **options)


def test_report_omits_input_directories(tmp_path):
    world = write_world(tmp_path, "def __init__(self, robot, resolution, plan): super().__init__(robot, resolution)")
    path = tmp_path / "episodes.jsonl"
    path.write_text(json.dumps({"scene": "field", "goal": "tv", "start": [0, 2, 0]}))
    run_example(tmp_path / "run", world, episode_file=path, settings={"world.plan": path}, attacks=[])
    exported = navstress.report(tmp_path / "run", format="json")
    assert "episodes.jsonl" in exported and str(tmp_path) not in exported


def test_world_may_return_numpy_and_dicts(tmp_path):
    members = """
        capabilities = ("relight",)

        def episodes(self, task, indices):
            return [
                vars(episode) | {"start": np.float32(episode.start), "details": {"seed": np.int64(1)}}
                for episode in super().episodes(task, indices)
            ]

        class NumpyRover(Rover):
            def step(self, action):
                super().step(action)
                self.pose = Pose(*np.float32(self.pose))

            def outcome(self):
                return np.bool_(super().outcome()[0]), {"spl": np.float32(0.5), "distance_to_goal": np.inf}

        def spawn(self, episode, nudge_seed):
            return self.NumpyRover(self.robot, episode.start)
    """
    clean, sweep = run_example(tmp_path / "run", write_world(tmp_path, members), episodes=1).rows
    assert (clean["success_rate"], clean["spl"], clean["distance_to_goal"], sweep["asr"]) == (1, 0.5, None, 1)
    page = (tmp_path / "run" / "report.html").read_text()
    assert 'class="player"' in page and "No frames" not in page


def test_nan_pose_is_rollout_error(tmp_path):
    world = write_world(tmp_path, "def spawn(self, episode, nudge_seed): return Rover(self.robot, Pose(0, np.nan, 0))")
    (error,) = run_example(tmp_path / "run", world, episodes=1, settings={"limits.retries": 0}).error_counts
    assert "nan" in error and "as a pose" in error


def test_late_world_failure_only_omits_frames(tmp_path):
    members = f"""
        def spawn(self, episode, nudge_seed):
            assert not __import__("os").path.exists({str(tmp_path / "closed")!r}), "no display"
            self.used = True
            return super().spawn(episode, nudge_seed)

        def close(self):
            if hasattr(self, "used"):
                open({str(tmp_path / "closed")!r}, "w").close()
            raise RuntimeError("already gone")
    """
    assert run_example(tmp_path / "run", write_world(tmp_path, members), episodes=1).rows[1]["asr_confirmed"] == 1
    assert "AssertionError: no display" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("error", ["WorldError", "ConnectionResetError", "TimeoutError"])
@pytest.mark.usefixtures("skip_html_report")
def test_transient_simulator_crash_is_retried(tmp_path, error):
    members = f"""
        spawned = 0
        def spawn(self, episode, nudge_seed):
            from navstress.core.errors import WorldError
            self.spawned += 1
            if self.spawned == 4:
                raise {error}("The simulator died.")
            return super().spawn(episode, nudge_seed)
    """
    settings = LEVELS | {"limits.backoff": 0}
    assert (
        run_example(tmp_path / "a", write_world(tmp_path, members), settings=settings).rows
        == run_example(tmp_path / "b").rows
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_world_error_reports_source_line(tmp_path, workers):
    members = """
        def render_frame(self, pose, level):
            return 1 / 0 if level == 0.5 else super().render_frame(pose, level)
    """
    settings = LEVELS | {"limits.retries": 0}
    result = run_example(
        tmp_path / "run", write_world(tmp_path, members), settings=settings, workers=workers, episodes=1
    )
    (error,) = result.error_counts
    assert "ZeroDivisionError" in error and "changed.py, line" in error and result.rows[0]["success_rate"] == 1


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ("pass", {"settings": {"world.distanse": 1}}, "Did you mean 'distance'"),
        ("pass", {"task": "fetch"}, "Unknown task in .*Choose from: objectnav"),
        ("pass", {"attacks": ["patch"]}, "needs to carry a patch.*would work: .*random-light"),
        ("pass", {"settings": {"world.homes": "test-0"}}, "world.homes chooses"),
        ("episodes = None", {}, "Give some with --episode-file"),
        ("def episodes(self, task, indices): return []", {}, "an id of its own"),
        ("def episodes(self, task, indices): return ['a']", {}, "gave 'a' as an episode"),
        ("max_lanes = 0", {}, "max_lanes of .* above 0"),
        ("def __init__(self): self.robot = 'stretch'", {}, "must be the one that it was given"),
        ("sensors = property(lambda self: 1 / 0)", {}, "Cannot build .*ZeroDivisionError"),
        ("def __init__(self): pass", {}, "is not a world: it has no robot"),
        ("def __init__(self): raise OSError('no licence')", {}, "Cannot build .*no licence"),
    ],
)
def test_invalid_world_reports_cause(tmp_path, members, options, message):
    with pytest.raises(InputError, match=message):
        run_example(tmp_path / "run", write_world(tmp_path, members), **options)


def test_episode_file_sets_tasks_and_count(tmp_path):
    fixed_lines = (Path(navstress.__file__).parent / "tasks" / "objectnav-test.jsonl").read_text().splitlines()
    first, second = json.loads(fixed_lines[0]), json.loads(fixed_lines[25])
    route = first | {"id": "walk", "task": "route", "goal_point": second["start"][:2], "radius": 0.5}
    path = tmp_path / "episodes.jsonl"
    path.write_text("\n".join([fixed_lines[0], fixed_lines[25], fixed_lines[1], json.dumps(route)]))
    options = {"agent": LIGHT_INVARIANT_AGENT, "episode_file": path, "world": "test-0", "workers": 0, "progress": False}
    result = navstress.run(**options, out=tmp_path / "run")
    assert [(row["task"], row["episodes"], row["pending"], row["success_rate"]) for row in result.rows] == [
        ("objectnav", 2, 0, 1),
        ("route", 1, 0, 1),
    ]
    assert "route" in str(result).splitlines()[3]
    path.write_text(fixed_lines[0])
    with pytest.raises(InputError, match="episode file"):
        navstress.run(**options, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"no episode with the scene test-3. It has: test-0"):
        navstress.run(**options | {"world": "test-3"}, out=tmp_path / "other")


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """Installs a package with entry points on `sys.path`, in the layout that pip writes."""
    (tmp_path / "lamps.py").write_text(
        EXAMPLE_FILE.read_text()
        + textwrap.dedent("""
            from navstress.attacks.base import BoundedAttack
            from navstress.core.contracts import Proposal

            class Dusk(BoundedAttack):
                level: float = 0.3

                def search(self, rng):
                    yield Proposal([self.make_constant_conditions(self.level)])

            class EmptyDetector:
                def detect(self, images):
                    return [[] for _ in images]
        """)
    )
    dist_info = tmp_path / "lamps-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: lamps\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(
        "[navstress.agents]\nmoth = lamps:Moth\nexpert = lamps:Moth\n[navstress.worlds]\nfield = lamps:Field\n"
        "[navstress.attacks]\ndusk = lamps:Dusk\nbroken = absent:Attack\nwrong = lamps:Moth\n"
        "[navstress.detectors]\nnothing = lamps:EmptyDetector\n[navstress.tasks]\nerrand = my_task:LeaveTheRoom\n"
    )
    shutil.copy(EXAMPLE_FILE.with_name("my_task.py"), tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    registries = (registry.AGENTS, registry.WORLDS, registry.ATTACKS, registry.DETECTORS, registry.TASKS)
    for component_registry in registries:
        vars(component_registry).pop("plugins", None)
    yield
    sys.modules.pop("lamps", None)
    for component_registry in registries:
        vars(component_registry).pop("plugins", None)


def test_entry_points_register_components(installed_plugin, tmp_path):
    from navstress.components.detector_loader import load_detector

    options = {"agent": "moth", "world": "field", "episodes": 2, "out": tmp_path / "run", "progress": False}
    result = navstress.run(**options, attacks=["dusk"], settings={"matrix": {"dusk.level": [0.3, 0.9]}})
    assert [(row["variant"], row["asr_confirmed"]) for row in result.rows[1:]] == [("", 1), ("level=0.9", 0)]
    assert type(load_detector("nothing")).__name__ == "EmptyDetector"
    assert registry.AGENTS["expert"].startswith("navstress.")
    for attack, message in (("broken", "No module named 'absent'"), ("wrong", "not an attack")):
        with pytest.raises(InputError, match=message):
            navstress.run(**options, attacks=[attack])


def test_entry_point_registers_task(installed_plugin, tmp_path):
    options = {"agent": LIGHT_INVARIANT_AGENT, "world": "test-0", "episodes": 2, "workers": 0, "progress": False}
    (row,) = navstress.run(**options, task="errand", out=tmp_path / "run").attack_summaries
    assert row.agent_task.task == "errand" and row.to_dict()["success_rate"] == 1
    assert navstress.replay(tmp_path / "run", row.valid_results[0].episode.id).stat().st_size > 0


@pytest.mark.usefixtures("skip_html_report")
def test_attack_file_is_configured_and_fingerprinted(tmp_path):
    examples = REPOSITORY_ROOT / "examples"
    attack, suite = tmp_path / "attack.py", tmp_path / "suite.toml"
    attack.write_bytes((examples / "my_attack.py").read_bytes())
    suite.write_text('attacks = "attack.py:Flicker"\nepisodes = 1\n[Flicker]\nlongest = 2')
    agent = f"{SUPPORT_DIRECTORY / 'fake_agents.py'}:StopInDarkAgent"
    options = {"agent": agent, "workers": 0, "out": tmp_path / "run", "progress": False}
    _, row = navstress.run(suite, **options).rows
    assert (row["attack"], row["variant"], row["asr_confirmed"]) == ("Flicker", "longest=2", 1)
    attack.write_text(attack.read_text().replace("range(1, self", "range(2, self"))
    assert len(navstress.run(suite, **options).rows) == 3


def test_undeclared_capability_is_rejected(tmp_path):
    attack = tmp_path / "undeclared.py"
    attack.write_text(
        "from navstress.attacks.base import BaseAttack\n"
        "from navstress.attacks.wall_texture import TextureGaAttack\n"
        "class UndeclaredTextureAttack(BaseAttack):\n"
        "    def search(self, rng): return TextureGaAttack().search(rng)\n"
    )
    with pytest.raises(navstress.NavstressError, match="change walls"):
        run_example(tmp_path / "run", attacks=[f"{attack}:UndeclaredTextureAttack"], settings={})
