"""Names the factors that a finding changes, and suggests what to try about each."""

from collections.abc import Iterator
from typing import NamedTuple

from navstress.core.everyday_records import ALL_LAMPS, RealCamera, Surfaces
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import Conditions
from navstress.evaluation.episode_result import EpisodeResult

_DARKNESS_LUX = 30
"""The lower limit of the everyday envelope."""


class Factor(NamedTuple):
    """A kind of change to the conditions, as a noun phrase, and a sentence that suggests a remedy."""

    name: str
    suggestion: str


DARKNESS = Factor(
    "darkness",
    f"A room on the path is under {_DARKNESS_LUX} lux. If the robot must work there, raise the camera's exposure or "
    "add a light. Otherwise make the agent wait when its frames are dark.",
)
SWITCHING = Factor(
    "lamps switching off",
    "Keep dark frames out of the agent's map or memory, and make it wait for light before it stops.",
)
_DIM_LAMPS = Factor("dimmed lamps", "Train on frames with less lamp light, and with the noise of a higher gain.")
_BRIGHT_LAMPS = Factor("bright lamps", "Train on frames with clipped highlights, or lower the camera's exposure.")
_UNEVEN_LAMPS = Factor(
    "uneven lamps", "Vary each lamp separately in training. One gain on the whole frame does not cover this."
)
_BULB_COLOR = Factor("bulb color", "Randomize the white point in training, also between the rooms of one home.")
_SUNLIGHT = Factor(
    "sunlight",
    "Train on frames with sun patches and bright windows, which clip and make auto-exposure darken the rest.",
)
_SKYLIGHT = Factor("daylight", "Train on frames by day, when the windows are brighter and bluer than the lamps.")
_REFLECTIONS = Factor(
    "reflections", "Train with glossy floors, screens and mirrors, and require a goal to be seen from two poses."
)
_STEREO_DEPTH = Factor("stereo depth", "Treat holes in depth as unknown space, and trust distant readings less.")
_CAMERA_MOUNT = Factor(
    "a shifted camera", "Estimate the camera's height and pitch from the floor plane, or randomize them in training."
)
_PATCH = Factor("a patch", "Train the detector on patched objects, and require a goal to be seen from two poses.")
_WALLPAPER = Factor("wallpaper", "Randomize the wall textures in training.")

FAILURE_SUGGESTIONS = {
    "passed the goal": "It reached the goal and did not stop, so check its detector's score there.",
    "stopped at the wrong place": "It stopped away from the goal, so look for a false detection in its last frames.",
    "stuck": "It stopped making progress, so check its obstacle map and its recovery from collisions.",
    "ran out of steps": "It kept moving until the step limit, so check whether it detects the goal in view.",
    "raised an exception": "It raised an exception, which is shown at the last step of the player.",
}


def _list_lamp_factors(conditions: Conditions) -> Iterator[Factor]:
    if conditions.level != 1:
        yield _DIM_LAMPS if conditions.level < 1 else _BRIGHT_LAMPS
    if any(setting.level != 1 and setting.lamp != ALL_LAMPS for setting in conditions.lamps):
        yield _UNEVEN_LAMPS
    if any(setting.kelvin not in (None, NOMINAL_KELVIN) for setting in conditions.lamps):
        yield _BULB_COLOR


def list_factors(result: EpisodeResult) -> tuple[Factor, ...]:
    """Returns the factors of the finding of `result`. Switching or darkness replaces every other factor of light."""
    conditions = result.find
    assert conditions, "the result has a finding"
    camera, lux = conditions.camera or RealCamera(), result.illuminance_lux
    is_dimmed = any(level < 1 for level in (conditions.level, *(setting.level for setting in conditions.lamps)))
    factors = []
    if conditions.switching and result.switches:
        factors.append(SWITCHING)
    elif is_dimmed and (not conditions.level if lux is None else lux < _DARKNESS_LUX):
        factors.append(DARKNESS)
    else:
        if conditions.daylight:
            factors.append(_SUNLIGHT if conditions.daylight.sun_lux else _SKYLIGHT)
        factors += _list_lamp_factors(conditions)
    is_changed = {
        _REFLECTIONS: conditions.surfaces not in (None, Surfaces()),
        _STEREO_DEPTH: camera.stereo_depth,
        _CAMERA_MOUNT: camera.height_offset_m or camera.pitch_offset_deg,
        _PATCH: conditions.decal,
        _WALLPAPER: conditions.wallpaper,
    }
    factors += [factor for factor, value in is_changed.items() if value]
    factors += [Factor(item.name, f"Train with the corruption {item.name}.") for item in conditions.corruptions]
    return tuple(factors)
