"""An agent with its own robot and metric replies is attacked, replayed and exported."""

import json

import numpy as np
import pytest
from PIL import Image

import navstress
from navstress.core.errors import InputError

AGENT_SOURCE = """
import math

class Seeker:
    sensors = ("rgb", "point_goal")
    robot = {"fov_deg": 100, "pitch_deg": -10}
    resolution = (32, 24)

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        distance, bearing = observation["point_goal"]
        if observation["rgb"].mean() < 25:
            return [{"linear_mps": -0.1, "angular_dps": 20, "duration_s": 0.5}, {"turn_deg": 7}, "stop"]
        return [{"turn_deg": math.degrees(bearing), "forward_m": distance}, "stop"]
"""


@pytest.fixture
def arguments(tmp_path, world):
    stage = world.stage("train-0")
    rng = np.random.default_rng(0)
    poses = (stage.random_pose(rng) for _ in range(100))
    start = next(pose for pose in poses if stage.navigation_grid.advance(pose, 1.5) == pose.ahead(1.5))
    episode = {"scene": "train-0", "task": "pointnav", "start": start[:3], "goal_point": start.ahead(1.1)[:2]}
    (tmp_path / "episodes.jsonl").write_text(json.dumps(episode))
    (tmp_path / "seeker.py").write_text(AGENT_SOURCE)
    return {
        "agent": f"{tmp_path}/seeker.py:Seeker",
        "task": "pointnav",
        "episode_file": tmp_path / "episodes.jsonl",
        "out": tmp_path / "run",
        "workers": 0,
        "progress": False,
    }


def test_metric_finding_is_replayed_and_exported(arguments):
    result = navstress.run(attacks=["lamps-off"], **arguments)
    assert result.attack_summaries[-1].agent_task.metadata.robot == "habitat-2022(fov_deg=100,pitch_deg=-10)"
    assert "arc -0.05m 10deg" in (arguments["out"] / "report.html").read_text()
    index_path = navstress.export(arguments["out"], progress=False)
    records = [json.loads(line) for line in index_path.read_text().splitlines()]
    assert [record["action"] for record in records] == ["arc -0.05m 10deg", "turn 7deg", "stop"]
    assert np.degrees(np.subtract(records[-1]["pose"], records[0]["pose"])[2]) == pytest.approx(17)
    assert np.degrees(records[0]["pose"][3]) == pytest.approx(-10)
    assert Image.open(index_path.parent / records[0]["file_name"]).size == (32, 24)


def test_conflicting_robot_settings_are_rejected(arguments):
    with pytest.raises(InputError, match=r"fov_deg=100.*needs habitat-2022\(fov_deg=90\)"):
        navstress.run(settings={"world.robot.fov_deg": 90}, **arguments)
