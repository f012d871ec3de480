"""Checks that the Python names and keywords in the manual and examples of release 0.2.0 still resolve.

User programs depend on these tables, so entries may be added but not changed or removed.
"""

import inspect
import pkgutil
import runpy
from typing import get_args

import gymnasium
import pytest

import navstress
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes
from tests.support.paths import REPOSITORY_ROOT

RUN_KEYWORDS = "agent world task attacks episodes episode_file settings"

# The members of each module or class, by import path.
MEMBERS = {
    "navstress": "Detection NavstressError check compare count_work demo doctor export load patch replay report "
    "reproduce run scene train",
    "navstress.adapters.rgbd": "RgbdTarget Site",
    "navstress.adapters.rgbd:Site": "name robot size can_stand depth frame gain",
    "navstress.api.gym": "FoundConditions make",
    "navstress.attacks.base:BaseAttack": "needs most_tries",
    "navstress.attacks.base:BoundedAttack": "low high",
    "navstress.core.contracts:Body": "pose finished step predict goal_point outcome",
    "navstress.core.contracts:Proposal": "conditions judged retests",
    "navstress.core.contracts:World": "robot sensors capabilities max_lanes spawn observe",
    "navstress.core.errors": "InputError WorldError",
    "navstress.core.records": "CLEAN Conditions Episode Pose Switching",
    "navstress.core.records:Episode": "id scene goal instruction start details",
    "navstress.core.records:Pose": "x z heading ahead bearing_of _replace",
    "navstress.core.robot": "CLASS_NAMES Robot",
    "navstress.core.robot:Robot": "drive swing horizontal_fov",
    "navstress.sim.own_task:OwnTask": "by_robot draw expert_action outcome targets towards",
    "navstress.sim.world": "SimWorld",
    "navstress.tasks.episodes": "task_episodes",
    "navstress.tasks.odometry": "nudge",
    # The manual shows the members of these classes, but not their names.
    "navstress:ObservationRequest": "body level lamps noise_seed wallpaper",
    "navstress:Rollout": "steps",
}

# The keywords that each callable accepts by name.
KEYWORDS = {
    "navstress:run": f"{RUN_KEYWORDS} cluster out",
    "navstress:count_work": RUN_KEYWORDS,
    "navstress:check": "agent",
    "navstress:report": "format",
    "navstress:scene": "settings",
    "navstress:Detection": "category score mask",
    "navstress.api.gym:make": "world task episodes episode_file settings",
    "navstress.api.gym:FoundConditions": "share",
    "navstress.core.contracts:Proposal": "judged retests",
    "navstress.core.records:Conditions": "switching",
    "navstress.core.records:Pose": "heading",
    "navstress.core.records:Switching": "steps",
    "navstress.sim.world:SimWorld": "own_tasks",
    "navstress.tasks.episodes:task_episodes": "by_robot",
}

# The members of each function's return type.
RESULT_MEMBERS = {
    "navstress:check": "exit_status findings",
    "navstress:patch": "summary",
}


def find_missing_members(owner, names):
    """Returns the space-separated `names` that are neither attributes nor annotated fields of `owner`."""
    classes = getattr(owner, "__mro__", ())
    field_names = {name for base in classes for name in getattr(base, "__annotations__", ())}
    return [name for name in names.split() if name not in field_names and not hasattr(owner, name)]


@pytest.mark.parametrize("import_path", MEMBERS)
def test_released_members_resolve(import_path):
    assert not find_missing_members(pkgutil.resolve_name(import_path), MEMBERS[import_path])


@pytest.mark.parametrize("import_path", KEYWORDS)
def test_released_keywords_are_accepted(import_path):
    parameters = inspect.signature(pkgutil.resolve_name(import_path)).parameters
    for keyword in KEYWORDS[import_path].split():
        assert parameters[keyword].kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@pytest.mark.parametrize("import_path", RESULT_MEMBERS)
def test_released_result_members_resolve(import_path):
    result_type = inspect.signature(pkgutil.resolve_name(import_path)).return_annotation
    assert not find_missing_members(result_type, RESULT_MEMBERS[import_path])


def test_released_run_result_members_resolve(tmp_path):
    example = REPOSITORY_ROOT / "examples/my_world.py"
    result = navstress.run(agent=f"{example}:Moth", world=f"{example}:Field", episodes=1, workers=0, out=tmp_path)
    assert not find_missing_members(result, "dataframe episodes exit_status rows")


def test_released_custom_task_members_resolve():
    task_class = runpy.run_path(str(REPOSITORY_ROOT / "examples/my_task.py"))["LeaveTheRoom"]
    world = SimWorld(own_tasks={"leave": task_class})
    (episode,) = task_episodes("leave", world.robot, [0], world.stage, by_robot=task_class.by_robot("leave"))
    body = world.spawn(episode, None)
    assert not find_missing_members(body, "episode finished pose stage step stopped travelled")
    assert not find_missing_members(body.stage, "distances random_pose rooms scene")
    assert not find_missing_members(body.stage.rooms, "at centres well_inside")
    assert not find_missing_members(body.stage.scene, "rooms")


def test_released_capabilities_are_valid():
    released = {"relight", "predict a pose", "carry a patch", "change walls", "set one lamp", "vary motion"}
    assert released <= set(get_args(getattr(navstress.Capability, "__value__", navstress.Capability)))


def test_released_gymnasium_id_accepts_options():
    options = {"sensors": ("gps",), "observations": "navstress", "level": 1, "render_mode": None}
    with gymnasium.make(
        "navstress.api.gym:navstress/Navigation-v0", settings={"world.split": "test"}, **options
    ) as env:
        _, info = env.reset(seed=0, options={"episode": 3, "level": 0.5})
        assert "stop" in env.unwrapped.action_names
    assert {"episode_id", "scene", "goal", "instruction", "pose", "goal_point", "is_success", "metrics"} <= set(info)
