"""Tests room illuminance and color temperature from surveyed terms."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.everyday_records import ALL_LAMPS, Daylight, RoomLight
from navstress.core.illuminance import (
    compute_sun_direction,
    compute_sun_kelvin,
    estimate_room_lux,
    get_dominant_kelvin,
)
from navstress.core.records import Conditions, LampSetting

ROOM = RoomLight("hall", {"ceiling": 100.0, "desk": 20.0}, dusk_lux=2.0, sky_factor=0.01)


@pytest.mark.parametrize(
    "conditions, expected",
    [
        (Conditions(), 122),
        (Conditions(0.5, (LampSetting("ceiling", 0.0), LampSetting("ceiling", 0.2, kelvin=2700))), 22),
        (Conditions(0.0, daylight=Daylight(5000, sun_lux=80_000)), 50),
        (Conditions(0.0, daylight=Daylight(5000, blinds=1.0)), 3),
    ],
)
def test_estimate_room_lux(conditions, expected):
    assert estimate_room_lux(ROOM, conditions) == pytest.approx(expected)


def test_kelvin_averages_reciprocals():
    lamps = (LampSetting("ceiling", kelvin=2500), LampSetting("desk", 0.0))
    assert get_dominant_kelvin(ROOM, Conditions(1.0, lamps, daylight=Daylight(10_000, 10_000))) == pytest.approx(4000)


def test_kelvin_of_all_lamps_applies_to_each():
    conditions = Conditions(lamps=(LampSetting(ALL_LAMPS, kelvin=2500),), daylight=Daylight())
    assert get_dominant_kelvin(ROOM, conditions) == pytest.approx(2500)


def test_kelvin_attributes_excess_lux_to_sun():
    conditions = Conditions(0.0, daylight=Daylight(100, sun_lux=30_000, sun_elevation_deg=10))
    assert get_dominant_kelvin(ROOM, conditions) == pytest.approx(6500)
    assert get_dominant_kelvin(ROOM, conditions, 1000) == pytest.approx(compute_sun_kelvin(10), rel=0.01)


@pytest.mark.parametrize("azimuth_deg, expected", [(0, (0, -1)), (90, (1, 0)), (270, (-1, 0))])
def test_sun_azimuth_is_clockwise_from_negative_z(azimuth_deg, expected):
    direction = compute_sun_direction(Daylight(sun_azimuth_deg=azimuth_deg, sun_elevation_deg=0))
    assert direction[::2] == pytest.approx(expected)


@given(st.floats(0, 80))
def test_lower_sun_is_warmer(elevation_deg):
    assert 900 < compute_sun_kelvin(elevation_deg) < compute_sun_kelvin(elevation_deg + 5) < 5772
