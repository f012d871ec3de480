"""A three-room world whose `conditions` sensor describes the light, and agents with faults planted in that light."""

import math
import random
from dataclasses import replace
from typing import get_args

from benchmarks.fixtures.planted_agents import LampBody
from navstress.core.contracts import Capability
from navstress.core.everyday_records import RoomLight
from navstress.core.illuminance import estimate_room_lux, get_dominant_kelvin
from navstress.core.records import Conditions
from tests.support.fake_world import EpisodeWorld

LAMPS = ("bedroom ceiling", "hall ceiling", "kitchen ceiling", "kitchen table")
WINDOW_AZIMUTH_DEG = 270.0


def make_room(name, lamp_lux, sky_factor, azimuths, path_fraction):
    lamp_lux = dict(zip(LAMPS, lamp_lux, strict=True))
    return RoomLight(name, lamp_lux, 100 * sky_factor, sky_factor, azimuths, path_fraction)


BEDROOM = make_room("bedroom", (160, 2, 0, 0), 0.01, (0.0,), 0.0)
HALL = make_room("hall", (3, 120, 4, 1), 0.002, (), 0.4)
KITCHEN = make_room("kitchen", (0, 3, 170, 60), 0.02, (WINDOW_AZIMUTH_DEG,), 0.6)
ROOMS = (BEDROOM, HALL, KITCHEN)


class DaylitWorld(EpisodeWorld):
    """The path leads from a windowless hall to a kitchen."""

    capabilities = frozenset(get_args(Capability)) - {"fork", "carry a patch", "change walls", "vary motion"}
    sensors = (*EpisodeWorld.sensors, "conditions")
    rooms = ROOMS

    def spawn(self, episode, perturbation_seed):
        return LampBody(super().spawn(episode, perturbation_seed).pose)

    def survey_light(self, episode, poses):
        return self.rooms

    def measure_room_lux(self, episode, conditions):
        return {room.room: estimate_room_lux(room, conditions) for room in self.rooms}

    def _render_observation(self, request):
        fields = {name: getattr(request, name) for name in ("level", "lamps", "daylight", "surfaces", "camera")}
        return super()._render_observation(request) | {"conditions": Conditions(**fields)}


class WindowlessWorld(DaylitWorld):
    rooms = tuple(replace(room, sky_factor=0.0, dusk_lux=0.0, window_azimuths_deg=()) for room in ROOMS)


class BlindAgent:
    """Follows the expert, unless a subclass fails under the step's conditions."""

    sensors = ("conditions", "expert_action")

    def reset(self, instruction, seed):
        pass

    def fails_under(self, conditions):
        return False

    def act(self, observation):
        return "stop" if self.fails_under(observation["conditions"]) else observation["expert_action"]


class UnreliableAgent(BlindAgent):
    """Ignores its camera, and fails about a fifth of its rollouts with a generator that no trial seeds."""

    generator = random.Random(0)

    def fails_under(self, conditions):
        return self.generator.random() < 0.055


class GlareAgent(BlindAgent):
    def fails_under(self, conditions):
        daylight = conditions.daylight
        if daylight is None:
            return False
        incidence = math.cos(math.radians(daylight.sun_azimuth_deg - WINDOW_AZIMUTH_DEG))
        return daylight.sun_lux * (1 - daylight.blinds) * incidence > 15_000


class WarmLightAgent(BlindAgent):
    def __init__(self, max_kelvin=3000):
        self.max_kelvin = max_kelvin

    def fails_under(self, conditions):
        return get_dominant_kelvin(KITCHEN, conditions) < self.max_kelvin


class TableLampAgent(BlindAgent):
    def fails_under(self, conditions):
        return not conditions.level or any(lamp.lamp == "kitchen table" and not lamp.level for lamp in conditions.lamps)
