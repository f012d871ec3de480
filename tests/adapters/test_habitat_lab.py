"""Compares the Habitat adapter with habitat-lab at its tag challenge-2022.

NAVSTRESS_HABITAT_LAB is a command that starts an interpreter with habitat-lab. NAVSTRESS_HABITAT_SPLITS lists
additional ObjectNav files.
"""

import contextlib
import os

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.habitat.world import HabitatWorld
from navstress.core.agent_runner import to_habitat_observation
from navstress.core.contracts import ObservationRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.tasks.datasets.habitat import load_goals
from navstress.tasks.datasets.loader import read_episodes
from tests.support import habitat_scene
from tests.support.paths import SUPPORT_DIRECTORY

pytestmark = pytest.mark.skipif("NAVSTRESS_HABITAT_LAB" not in os.environ, reason="needs NAVSTRESS_HABITAT_LAB")
SPLITS = [path for path in os.environ.get("NAVSTRESS_HABITAT_SPLITS", "").split(os.pathsep) if path]
ACTION_SEQUENCES = {
    "to the goal": (0, [2, 3, *[1] * 13, 0]),
    "up the stairs": (1, [*[1] * 23, 2, 2, 2, *[1] * 11, 0]),
    **{
        f"at random {seed}": (seed % 3, [*np.random.default_rng(seed).choice([1, 1, 1, 2, 3, 4, 5], 60).tolist(), 0])
        for seed in range(6)
    },
}


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return habitat_scene.write_habitat_dataset(tmp_path_factory.mktemp("loft"))


@pytest.fixture(scope="module")
def interpreter():
    with contextlib.closing(RemoteInterpreter(os.environ["NAVSTRESS_HABITAT_LAB"])) as remote:
        yield remote


@pytest.fixture
def lab(interpreter):
    return interpreter.load(f"{SUPPORT_DIRECTORY / 'habitat_lab_remote.py'}:")


@pytest.mark.parametrize("split", ["val.json.gz", *SPLITS])
def test_episode_reader_matches_habitat_lab(lab, dataset_directory, split):
    actual = {
        (episode.details["scene_file"], episode.id.rpartition("-")[2]): episode
        for episode in read_episodes(dataset_directory / split)
    }
    expected = lab.load_episodes(str(dataset_directory / split))
    assert len(actual) == len(expected) > 0
    for episode_id, scene, category, position, rotation, view_points in expected:
        episode = actual[scene, episode_id]
        assert episode.goal == category.removesuffix("_monitor")
        assert [episode.start.x, episode.details["start_height"], episode.start.z] == position
        assert episode.start.ahead(1)[:2] == pytest.approx(
            (position + Rotation.from_quat(rotation).apply((0, 0, -1)))[::2]
        )
        assert np.concatenate([goal.view_points for goal in load_goals(episode)]).tolist() == view_points


@pytest.mark.parametrize("name", ACTION_SEQUENCES)
def test_observations_and_metrics_match_habitat_lab(interpreter, lab, dataset_directory, name):
    (index, actions), episodes = ACTION_SEQUENCES[name], read_episodes(dataset_directory / "val.json.gz")
    expected_observations, metrics = lab.run_rollout(
        str(dataset_directory / "val.json.gz"), str(dataset_directory), index, actions
    )
    world = HabitatWorld(HABITAT_2022, Resolution(96, 72), interpreter.load, episodes, str(dataset_directory))
    with contextlib.closing(world):
        body = world.spawn(episodes[index], None)
        for action, expected in zip(actions, expected_observations, strict=True):
            actual = to_habitat_observation(
                world.observe([ObservationRequest(body, 1, (), 0)], expected)[0], HABITAT_2022
            )
            assert {key: (value.shape, value.dtype) for key, value in actual.items()} == {
                key: (value.shape, value.dtype) for key, value in expected.items()
            }
            assert (actual["gps"], actual["objectgoal"]) == (
                pytest.approx(expected["gps"], abs=1e-3),
                expected["objectgoal"],
            )
            assert np.exp(1j * actual["compass"]) == pytest.approx(np.exp(1j * expected["compass"]), abs=1e-4)
            for camera in ("rgb", "depth"):  # a pixel on an edge may fall either way
                assert np.isclose(actual[camera], expected[camera], atol=1e-3).mean() > 0.99
            body.step(HABITAT_2022.actions[action])
        success, actual_metrics = body.outcome()
    metrics["soft_spl"] = metrics.pop("softspl")
    assert actual_metrics | {"success": float(success)} == pytest.approx(metrics, abs=1e-3)
    assert success or name.startswith("at random")
