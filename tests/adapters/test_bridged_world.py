"""A user's world keeps its optional members across the bridge."""

import contextlib
import sys

import numpy as np
import pytest

from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.bridge.world import BridgedWorld
from navstress.components.component_spec import RemoteInterpreterPool
from navstress.components.world_spec import WorldSpec
from navstress.core.agent_runner import AgentRunner
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.core.everyday_records import Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.records import CLEAN, Conditions, Corruption, Episode, LampSetting, Pose, RolloutSpec
from navstress.core.robot import STRETCH, Resolution
from navstress.core.rollout import BatchedRolloutRunner
from navstress.core.rollout_state import make_observation_request

WORLD_SOURCE = """
import numpy as np

class Body:
    motion = None

    def __init__(self):
        self.pose, self.finished, self.step_count, self.exposure = (0.0, 0.0, 0.0), False, 0, 1.0

    def step(self, action):
        self.step_count += 1
        self.pose = (0.0, self.pose[1] + (self.motion.stride if self.motion else 1.0), 0.0)
        self.finished = self.step_count == 3

    def goal_point(self): return (0.0, 3.0)
    def targets(self): return [(0.0, 3.0), (1.0, 4.0)]
    def lamps_overhead(self): return ["hall"] * (self.step_count + 1)
    def outcome(self): return True, {"exposure": self.exposure}

class World:
    default_robot = "stretch"
    sensors, max_lanes, tasks, resolution = ("rgb",), 1, ("objectnav", "fetch"), (3, 2)
    capabilities = frozenset({"relight", "set one lamp", "vary motion"})

    def __init__(self, robot, episodes):
        self.robot, self.notes = robot, tuple(episode.id for episode in episodes)

    def spawn(self, episode, nudge_seed): return Body()
    def observe(self, requests, sensors): return [{"rgb": np.zeros((2, 3, 3), np.uint8)} for _ in requests]
    def target(self, scene, category): return category
    def classes_in(self, request): return np.full((2, 3), request.body.step_count + 5, np.uint8)

    def adapt_to(self, requests):
        for request in requests:
            request.body.exposure *= 2 + len(request.lamps)
"""
EPISODE = Episode("one", "hall", "tv", "Find a TV.", Pose(0, 0, 0))


class ForwardAgent:
    sensors = ("rgb",)

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        return "forward"


@pytest.mark.parametrize("bridge", [None, sys.executable], ids=["in-process", "bridged"])
def test_optional_members_are_forwarded(bridge, tmp_path):
    (tmp_path / "full_world.py").write_text(WORLD_SOURCE)
    episode_file = tmp_path / "episodes.jsonl"
    episode_file.write_text('{"id": "one", "scene": "hall", "goal": "tv", "start": [0, 0, 0]}\n')
    world_spec = WorldSpec(f"{tmp_path}/full_world.py:World", {}, bridge, str(episode_file))
    assert world_spec.default_robot == "stretch"
    with RemoteInterpreterPool() as interpreters:
        world = world_spec.build(STRETCH, Resolution(8, 8), interpreters)
        assert (world.tasks, world.notes, world.resolution) == (("objectnav", "fetch"), ("one",), (3, 2))
        assert world.capabilities == {"relight", "set one lamp", "vary motion"}
        with pytest.raises(InputError, match="cannot cross the bridge") if bridge else contextlib.nullcontext():
            assert world.target("hall", "tv") == "tv"
        body = world.spawn(EPISODE, None)
        assert body.targets() == [(0, 3), (1, 4)]
        assert np.array_equal(world.classes_in(ObservationRequest(body, 1, (), 0)), np.full((2, 3), 5))

        lamp_off = Conditions(lamps=(LampSetting("hall", 0),))
        biased = Conditions(corruptions=(Corruption("motion-bias-constant", 5, 0),))
        rollouts = {}
        with contextlib.closing(BatchedRolloutRunner(world, AgentRunner(ForwardAgent(), world), 0)) as runner:
            runner.pending.extend(RolloutSpec(EPISODE, conditions) for conditions in (CLEAN, lamp_off, biased))
            while runner.is_busy:
                rollouts |= {trial.conditions: rollout for trial, rollout in runner.step()}
    assert rollouts[CLEAN].lamps_overhead == ("hall",) * 4
    assert [rollouts[conditions].metrics["exposure"] for conditions in (CLEAN, lamp_off)] == [2**3, 3**3]
    assert rollouts[CLEAN].poses[-1].z == 3 and abs(rollouts[biased].poses[-1].z - 3) > 0.5


EVERYDAY_WORLD_SOURCE = """
from types import SimpleNamespace

class EverydayWorld(World):
    def observe(self, requests, sensors):
        return [
            {"rgb": (r.daylight.sun_lux, r.surfaces.mirrors, r.camera.pitch_offset_deg, r.lamps[0].kelvin)}
            for r in requests
        ]

    def survey_light(self, episode, poses):
        return [
            {"room": episode.scene, "lamp_lux": {"hall": poses[0].z}, "window_azimuths_deg": [90.0]},
            SimpleNamespace(room="attic", sky_factor=0.01),
        ]

    def measure_room_lux(self, episode, conditions): return {episode.scene: conditions.daylight.sun_lux / 100}
"""


def test_everyday_conditions_cross_bridge(tmp_path):
    (tmp_path / "everyday_world.py").write_text(WORLD_SOURCE + EVERYDAY_WORLD_SOURCE)
    conditions = Conditions(
        lamps=(LampSetting("hall", kelvin=2700),),
        daylight=Daylight(sun_lux=5000),
        surfaces=Surfaces(mirrors=True),
        camera=RealCamera(pitch_offset_deg=3),
    )
    with contextlib.closing(RemoteInterpreter(sys.executable)) as interpreter:
        world = BridgedWorld(interpreter, f"{tmp_path}/everyday_world.py:EverydayWorld", {"robot": STRETCH})
        request = make_observation_request(conditions, world.spawn(EPISODE, None), True, 0)
        assert world.observe([request], ["rgb"]) == [{"rgb": (5000, True, 3, 2700)}]
        assert world.measure_room_lux(EPISODE, conditions) == {"hall": 50}
        assert world.survey_light(EPISODE, [Pose(0, 7, 0)]) == (
            RoomLight("hall", {"hall": 7}, window_azimuths_deg=(90,)),
            RoomLight("attic", sky_factor=0.01),
        )
