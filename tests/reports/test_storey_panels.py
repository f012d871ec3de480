"""Tests the player and the video of an episode that climbs to another storey."""

import json

import av
import numpy as np
import pytest

import navstress
from tests.support.fake_agents import LightInvariantAgent
from tests.support.two_storey_house import STOREY_HEIGHT, build_two_storey_house


class EarlyStoppingAgent(LightInvariantAgent):
    """Follows the expert up the stairs, and stops before the goal."""

    def act(self, observation):
        self.steps += 1
        return "stop" if self.steps > 55 else observation["expert_action"]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("storeys")
    model = build_two_storey_house()
    model.root["translation"] = (0, 10, 0)  # Episode files have the file's heights.
    upper = 10 + STOREY_HEIGHT
    path = [[3, 10, 3], [0.5, 10, 0.5], [5.5, upper, 0.5], [5.5, upper, 5], [8, upper, 5], [8, upper, 3]]
    episode = {"id": "up", "scene": "house.glb", "start": {"x": 3, "y": 10, "z": 3, "degrees": 0}}
    episode |= {"instruction": "Go upstairs.", "reference_path": path, "radius": 0.5}
    (directory / "route.jsonl").write_text(json.dumps(episode))
    navstress.run(
        agent=EarlyStoppingAgent,
        world=str(model.write(directory / "house.glb")),
        task="route",
        episode_file=directory / "route.jsonl",
        workers=0,
        settings={"world.baked_light": True},
        out=directory / "run",
    )
    return directory / "run"


def test_player_draws_path_on_both_storeys(run_directory, page):
    page.goto((run_directory / "report.html").as_uri())
    player = page.locator(".player").first
    lower, upper = (polyline.bounding_box() for polyline in player.locator(".map polyline").all())
    image, robot = (player.locator(selector).bounding_box() for selector in (".map image", ".map path"))
    assert max(upper["y"] + upper["height"], robot["y"]) < image["y"] + image["height"] / 2 < lower["y"]
    assert player.locator("output").inner_text().endswith(f"y = {STOREY_HEIGHT} m")


def test_video_marks_goal_on_upper_storey(run_directory, navstress_command, tmp_path):
    assert navstress_command("replay", run_directory, "up", "--out", tmp_path / "up.mp4")[0] == 0
    with av.open(tmp_path / "up.mp4") as container:
        *_, last_frame = container.decode(video=0)
    view = last_frame.to_ndarray(format="rgb24")[48:, 480:].astype(int)
    is_gold = np.abs(view - (255, 199, 26)).max(axis=-1) < 40
    rows, columns = np.nonzero(is_gold)
    assert rows[columns.argmax()] < len(view) / 2 < rows.max()  # The goal is the easternmost point of the path.
