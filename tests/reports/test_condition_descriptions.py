"""The phrases that describe conditions, with their light."""

import pytest

from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.records import Conditions, LampSetting, Switching
from navstress.evaluation.episode_result import EpisodeResult
from navstress.reports.condition_descriptions import describe_constant_conditions, format_lux
from navstress.reports.formatting import format_baseline, format_finding
from tests.support.fake_world import make_episode

LAMPS = ("hall", "kitchen", "den", "floor lamp")
ROOMS = (
    RoomLight("hall", dict(zip(LAMPS, (100, 0, 0, 0), strict=True)), 2, 0.001),
    RoomLight("den", dict(zip(LAMPS, (0, 0, 200, 50), strict=True)), 4, 0.02, (0, 270)),
)
LOW_SUN = Daylight(5000, sun_lux=40_000, sun_azimuth_deg=250, sun_elevation_deg=10)


def set_lamps(*levels, kelvin=None):
    return tuple(LampSetting(lamp, level, kelvin=kelvin) for lamp, level in zip(LAMPS, levels, strict=True))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (Conditions(camera=RealCamera()), "normal light, real camera"),
        (
            Conditions(daylight=Daylight(9000, sun_lux=1, sun_azimuth_deg=140, blinds=1)),
            "high sun in the southeast, blinds shut",
        ),
        (
            Conditions(0.3, daylight=Daylight(12_300, blinds=0.25)),
            "overcast (12,000 lux outdoors), blinds 25% shut, lamps at 0.3x",
        ),
        (Conditions(lamps=set_lamps(1, 1, 1, 1, kelvin=2700)), "bulbs at 2,700 K"),
        (Conditions(lamps=(LampSetting(ALL_LAMPS, kelvin=2700),)), "bulbs at 2,700 K"),
        (Conditions(lamps=(LampSetting("floor lamp", kelvin=2200),)), "the floor lamp at 2,200 K"),
        (Conditions(lamps=(LampSetting("den", 0),)), "the den light off"),
        (Conditions(0.25, set_lamps(1, 0, 0, 0)), "lamps off except the hall light at 0.25x"),
        (
            Conditions(surfaces=Surfaces(0.8, mirrors=True), camera=RealCamera(True, -0.07, 2.5)),
            "floor gloss 0.8, reflecting mirrors, stereo depth, camera 7 cm lower, camera tilted 2.5° up",
        ),
    ],
)
def test_description_names_changed_factors(conditions, expected):
    assert describe_constant_conditions(conditions, ROOMS) == expected


def test_everyday_finding_uses_measured_light():
    finding = Conditions(0.0, daylight=LOW_SUN, camera=RealCamera())
    result = EpisodeResult(
        make_episode(), find=finding, light_survey=ROOMS, illuminance_lux=141.7, color_temperature_kelvin=5230
    )
    assert format_finding(result) == "low sun through the west window, lamps off, 140 lux at 5,200 K"
    assert format_baseline(result) == "normal light, 100 lux at 4,000 K"


def test_switching_finding_gives_light_of_both_states():
    finding = Conditions(0.5, switching=Switching("heading"))
    result = EpisodeResult(
        make_episode(), find=finding, switches=2, dark_share=0.1, light_survey=ROOMS, illuminance_lux=2
    )
    assert format_finding(result) == (
        "lamps at 0.5x, 52 lux at 4,100 K, 2 switches, off for 10% of the steps (2 lux at 6,500 K)"
    )


def test_finding_without_survey_has_no_light():
    finding = Conditions(lamps=(LampSetting("hall", 0.2), LampSetting("den", 0.2)))
    assert format_finding(EpisodeResult(make_episode(), find=finding)) == "the hall light and the den light at 0.2x"


@pytest.mark.parametrize(
    ("lux", "expected"), [(0.004, "0"), (0.26, "0.3"), (8.74, "8.7"), (35.4, "35"), (99_999, "100,000")]
)
def test_lux_has_two_significant_digits(lux, expected):
    assert format_lux(lux) == expected
