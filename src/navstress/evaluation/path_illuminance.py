"""The illuminance and the color temperature of the darkest room on an episode's clean path."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from navstress.core.everyday_records import RoomLight
from navstress.core.illuminance import estimate_room_lux, get_dominant_kelvin
from navstress.core.records import Conditions, Rollout


class PathLight(NamedTuple):
    """The mean illuminance of a room 0.75 m above the floor, and its color temperature. None means unknown."""

    lux: float | None = None
    kelvin: float | None = None


def get_path_rooms(clean_rollout: Rollout) -> tuple[RoomLight, ...]:
    """Returns the rooms that `clean_rollout` passes through, or none if its world does not survey light."""
    return tuple(room for room in clean_rollout.light_survey if room.path_fraction)


def find_darkest_light(
    rooms: Sequence[RoomLight], conditions: Conditions, measured_lux: Mapping[str, float] | None = None
) -> PathLight:
    """Returns the light of the darkest of `rooms`.

    Args:
        rooms: The rooms' light terms.
        conditions: Constant conditions.
        measured_lux: The illuminances under `conditions` by room name, which replace the estimates.
    """
    lux_by_room = {room: (measured_lux or {}).get(room.room, estimate_room_lux(room, conditions)) for room in rooms}
    if not lux_by_room:
        return PathLight()
    darkest_room = min(lux_by_room, key=lux_by_room.__getitem__)
    lux = lux_by_room[darkest_room]
    return PathLight(lux, get_dominant_kelvin(darkest_room, conditions, lux))


def measure_path_light(clean_rollout: Rollout, conditions: Conditions, rollout: Rollout) -> PathLight:
    """Returns the light of the darkest room on the clean path. Switched lamps count as off if they ever are.

    Args:
        clean_rollout: Trial 0 under the attack's baseline.
        conditions: The conditions to measure.
        rollout: Trial 0 under `conditions`. Its `room_lux` includes direct sun, which the estimate omits.
    """
    darkest_conditions = conditions.resolve_switching(all(rollout.lamps_on))
    measured_lux = None if conditions.switching else rollout.room_lux
    return find_darkest_light(get_path_rooms(clean_rollout), darkest_conditions, measured_lux)
