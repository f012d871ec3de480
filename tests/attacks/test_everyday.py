"""The everyday attacks in a toy world, against planted faults."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from benchmarks.fixtures.planted_agents import run_attack
from navstress.attacks.everyday.envelope import SceneEnvelope
from navstress.attacks.everyday.factors import FactorKey
from navstress.attacks.everyday.random_sample import RandomEverydayAttack
from navstress.attacks.everyday.search import EverydayAttack
from navstress.attacks.everyday.shrinking import Shrinker, find_minimal_subset
from navstress.attacks.everyday.surrogate import EpisodeModel, PriorModel
from navstress.attacks.lighting.baselines import LampsOffAttack
from navstress.attacks.lighting.daylight import DaylightDilaAttack, DaylightLampsOffAttack
from navstress.core.contracts import get_required_capabilities
from navstress.core.errors import InputError
from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, RoomLight
from navstress.core.illuminance import estimate_room_lux
from navstress.core.records import CLEAN, Conditions, LampSetting, Rollout
from navstress.core.search_rules import REAL_CAMERA_BASELINE
from tests.support.daylit_world import (
    HALL,
    KITCHEN,
    LAMPS,
    ROOMS,
    BlindAgent,
    DaylitWorld,
    GlareAgent,
    TableLampAgent,
    UnreliableAgent,
    WarmLightAgent,
    WindowlessWorld,
)
from tests.support.fake_world import evaluate_scripted, make_episode, make_start_poses


def run_episodes(agent, attack, episode_count=3, world=None):
    return run_attack(agent, attack, episode_count, world=world or DaylitWorld()).attack_record.episode_results


def sample_conditions(attack, count=64, seed=0, survey=ROOMS):
    envelope = SceneEnvelope(attack, survey, survey)
    points = envelope.sample_points(count, np.random.default_rng(seed))
    return [envelope.create_conditions(envelope.decode_point(point)) for point in points]


def run_scripted(attack, succeeds, survey=ROOMS, measure_lux=lambda trial: {}, **controls):
    def run_trial(trial):
        light = {"light_survey": survey, "room_lux": measure_lux(trial)}
        return Rollout(succeeds(trial), ("stop",), make_start_poses(trial), lamps_on=(True,), agent_steps=1, **light)

    return evaluate_scripted(attack, run_trial, **controls)


def test_glare_finding_has_only_sun():
    for result in run_episodes(GlareAgent(), EverydayAttack()):
        assert replace(result.find, daylight=None) == REAL_CAMERA_BASELINE
        assert result.find.daylight.sun_lux > 15_000
        assert not result.find.daylight.blinds
        assert (result.clean_wins, result.find_wins) == (1, 0)


def test_warm_light_finding_has_only_kelvin():
    for result in run_episodes(WarmLightAgent(2400), EverydayAttack()):
        assert replace(result.find, lamps=()) == REAL_CAMERA_BASELINE
        (kelvin,) = {setting.kelvin for setting in result.find.lamps}
        assert kelvin < 2400
        assert all(setting.level == 1 for setting in result.find.lamps)


def test_single_lamp_finding_has_only_that_lamp():
    for result in run_episodes(TableLampAgent(), EverydayAttack(), episode_count=6):
        assert result.find == replace(REAL_CAMERA_BASELINE, lamps=(LampSetting("kitchen table", 0.0),))
        assert result.illuminance_lux == pytest.approx(3 + 120 + 4 + 0.2)  # The hall, without the table lamp's 1.


def test_shrinking_replaces_an_amplifying_factor():
    def fails(values, is_retested):
        yield from ()
        return values.get(FactorKey("sky_lux"), 100) / values.get(FactorKey("lamp_level"), 1) > 20_000

    model = EpisodeModel(PriorModel(), ROOMS, REAL_CAMERA_BASELINE)
    shrinker = Shrinker(SceneEnvelope(EverydayAttack(), ROOMS, ROOMS), model, fails)
    with pytest.raises(StopIteration) as stop:
        next(shrinker.shrink({FactorKey("sky_lux"): 5000, FactorKey("lamp_level"): 0.2}))
    assert stop.value.value == {FactorKey("sky_lux"): 30_000}


def test_extreme_values_stay_in_narrowed_ranges():
    attack = EverydayAttack(lamps_off=False, lamp_level=(0.3, 1), lamp_kelvin=(2700, 5000), sun_lux=(0, 50_000))
    envelope = SceneEnvelope(attack, ROOMS, ROOMS)
    values = {"lamp_level": 0.5, "lamp_kelvin": 3500, "sky_lux": 9000, "sun_lux": 8000, "pitch_offset_deg": 1}
    values = {FactorKey(name): value for name, value in (values | {"sun_elevation_deg": 40}).items()}
    extremes = [envelope.get_extreme_values(values, key)[key] for key in envelope.get_removable_factors(values)]
    assert extremes == [0.3, 2700, 30_000, 50_000, 5]
    low_sun = values | {FactorKey("sun_elevation_deg"): 5}
    assert envelope.get_extreme_values(low_sun, FactorKey("sun_lux"))[FactorKey("sun_lux")] == 11_000


@pytest.mark.parametrize(("factors", "expected"), [([], ""), (["mount", "light"], "light,mount")])
def test_factors_are_serialized_as_their_command_line_value(factors, expected):
    attack = EverydayAttack(factors=factors)
    assert attack.model_dump()["factors"] == expected
    assert EverydayAttack(factors=expected).factors == attack.factors


def test_blind_agent_has_no_finding():
    for attack in (EverydayAttack(), RandomEverydayAttack(samples=8)):
        (result,) = run_episodes(BlindAgent(), attack, episode_count=1)
        assert (result.find, result.illuminance_lux, result.clean_success) == (None, None, True)
        assert len(result.samples) >= 8


def test_chance_failures_rarely_become_findings():
    UnreliableAgent.generator.seed(0)
    results = [result for result in run_episodes(UnreliableAgent(), EverydayAttack(), 20) if result.clean_success]
    assert sum(not result.success for result in results) >= 10
    assert sum(result.find is not None for result in results) <= 1


def test_chance_failure_does_not_survive_shrinking():
    # Trial 0 of every subset fails, but only floor gloss fails in the other trials.
    def succeeds(trial):
        surfaces = trial.conditions.surfaces
        return trial.conditions == REAL_CAMERA_BASELINE or bool(
            trial.number and not (surfaces and surfaces.floor_gloss)
        )

    result, _ = run_scripted(EverydayAttack(), succeeds)
    assert result.find.surfaces.floor_gloss
    assert result.perturbation_size == 1 / 2
    assert result.is_confirmed


def test_step_budget_keeps_the_unshrunk_finding():
    def succeeds(trial):
        return trial.conditions == REAL_CAMERA_BASELINE

    result, _ = run_scripted(EverydayAttack(), succeeds, search_steps=1 + EverydayAttack().retests)
    assert result.find == result.samples[0].conditions
    assert run_scripted(EverydayAttack(), succeeds, search_steps=1)[0].find is None


def test_controls_use_the_real_camera():
    result, trials = run_scripted(EverydayAttack(), lambda trial: not trial.conditions.daylight)
    assert result.baseline == REAL_CAMERA_BASELINE
    assert all(trial.conditions.camera for trial in trials)


def test_failure_below_min_lux_is_no_finding():
    for attack in (RandomEverydayAttack(samples=4), EverydayAttack(rollouts=4)):
        result, _ = run_scripted(
            attack, lambda trial: trial.conditions == REAL_CAMERA_BASELINE, measure_lux=lambda trial: {"hall": 29}
        )
        assert [sample.success for sample in result.samples] == [False] * 4
        assert result.find is None


@pytest.mark.parametrize("attack_type", [EverydayAttack, RandomEverydayAttack])
def test_unreachable_min_lux_is_an_error(attack_type):
    result, _ = run_scripted(attack_type(min_lux=1000, daylight=False), lambda trial: True)
    assert "min_lux (1000)" in result.error


def test_random_sample_skips_dark_points():
    closet = RoomLight("closet", dict.fromkeys(LAMPS, 0.0), path_fraction=0.0)
    attack = RandomEverydayAttack(samples=8, lamp_level=(0.1, 0.15))
    assert min(estimate_room_lux(HALL, conditions) for conditions in sample_conditions(attack, 8)) < 30
    result, _ = run_scripted(attack, lambda trial: True, survey=(closet, *ROOMS))
    assert len(result.samples) == 8
    assert min(sample.illuminance_lux for sample in result.samples) >= 30


@given(st.integers(0, 8), st.lists(st.sets(st.integers(0, 7)), min_size=1, max_size=3))
def test_minimal_subset_is_minimal(extra_count, causes):
    def is_failing(subset):
        return any(cause <= set(subset) for cause in causes)

    def fails(subset):
        yield from ()
        return is_failing(subset)

    with pytest.raises(StopIteration) as stop:
        next(find_minimal_subset(range(8 + extra_count), fails))
    subset = set(stop.value.value)
    assert is_failing(subset)
    assert not any(is_failing(subset - {item}) for item in subset)


@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_samples_stay_in_the_envelope(seed):
    for conditions in sample_conditions(RandomEverydayAttack(), 32, seed):
        assert min(estimate_room_lux(room, conditions) for room in ROOMS) >= 30
        for setting in (LampSetting(""), *conditions.lamps):
            level = conditions.level * setting.level
            assert level == 0 or 0.1 <= level <= 1
            assert setting.kelvin is None or 2200 <= setting.kelvin <= 6500
        daylight = conditions.daylight or Daylight(100)
        assert 100 <= daylight.sky_lux <= 30_000
        assert daylight.sun_lux <= 100_000
        assert 5 <= daylight.sun_elevation_deg <= 60
        assert abs(conditions.camera.height_offset_m) <= 0.1
        assert abs(conditions.camera.pitch_offset_deg) <= 5


def test_narrowed_ranges_apply_to_samples_and_findings():
    ranges = {"factors": "light", "lamp_kelvin": "2200,2700", "sun_lux": 50_000, "sun_azimuth_deg": [-10, 10]}
    for conditions in sample_conditions(RandomEverydayAttack(**ranges)):
        assert (conditions.surfaces, conditions.camera, conditions.daylight.sun_lux) == (None, RealCamera(), 50_000)
        assert not 10 < conditions.daylight.sun_azimuth_deg < 350
        assert all(2200 <= setting.kelvin <= 2700 for setting in conditions.lamps if setting.level)
    result, _ = run_scripted(EverydayAttack(**ranges), lambda trial: trial.conditions == REAL_CAMERA_BASELINE)
    assert result.find.daylight.sun_lux == 50_000
    assert result.find.level == 1
    assert {setting.level for setting in result.find.lamps} == {1}


def test_random_sample_is_independent_of_path_and_count():
    other_path = (replace(KITCHEN, path_fraction=0.0), HALL, replace(ROOMS[0], path_fraction=0.6))
    expected = sample_conditions(RandomEverydayAttack())
    assert sample_conditions(RandomEverydayAttack(), survey=other_path) == expected
    assert sample_conditions(RandomEverydayAttack(), count=5) == expected[:5]


def test_random_sample_runs_where_clean_fails():
    failing, passing = (run_scripted(RandomEverydayAttack(samples=6), lambda _, s=s: s)[0] for s in (False, True))
    assert [sample.conditions for sample in failing.samples] == [sample.conditions for sample in passing.samples]
    assert (len(failing.samples), failing.survey) == (6, ())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"factors": "lihgt"}, "'lihgt' is not one of light, surfaces, depth, mount"),
        ({"lamp_kelvin": [5000, 3000]}, r"low \(5000\) must not be above high \(3000\)"),
        ({"lamp_kelvin": [100, 3000]}, "lamp_kelvin must lie from 1500 to 20000"),
        ({"blinds": [0, 1, 2]}, "one value or a range"),
        ({"factors": "mount", "sun_lux": 500}, "sun_lux is set, but belongs to `light`"),
        ({"factors": "mount", "min_lux": 100}, "min_lux is set, but belongs to `light`"),
        ({"daylight": False, "blinds": 0.5}, "blinds is set, but daylight is false"),
        ({"sun_lux": 0, "sun_elevation_deg": 10}, "sun_elevation_deg is set, but sun_lux is 0"),
        ({"factors": "depth", "stereo_depth": False}, "every range of depth is fixed"),
    ],
)
def test_invalid_settings_name_the_cause(table, message):
    with pytest.raises(ValidationError, match=message):
        EverydayAttack(**table)


@pytest.mark.parametrize(
    ("table", "capabilities", "message"),
    [
        ({"factors": "light,surfaces"}, {"relight"}, "`surfaces` needs to change surfaces.*these factors: light"),
        ({"sun_lux": 9000}, {"relight"}, "sun_lux needs to set daylight"),
        ({}, set(), r"`light` needs to relight.*\(none\)"),
    ],
)
def test_unsupported_factor_is_rejected(table, capabilities, message):
    with pytest.raises(InputError, match=message):
        EverydayAttack(**table).check_capabilities(capabilities)


def test_default_factors_are_those_of_the_world():
    optional = ("set color temperature", "set one lamp", "set daylight", "simulate a real camera")
    for count, survey in itertools.product(range(len(optional) + 1), (ROOMS, ())):
        for selected in itertools.combinations(optional, count):
            capabilities = frozenset({"relight", *selected})
            EverydayAttack().check_capabilities(capabilities)
            attack = EverydayAttack().prepare(SimpleNamespace(capabilities=capabilities), make_episode())
            samples = sample_conditions(attack, 16, survey=survey)
            required = set().union(*map(get_required_capabilities, samples))
            assert required == capabilities if survey else required <= capabilities
            assert survey or all(
                sample.level and {lamp.lamp for lamp in sample.lamps} <= {ALL_LAMPS} for sample in samples
            )
            assert (attack.search_rules.baseline == CLEAN) == ("simulate a real camera" not in selected)


def test_windowless_scene_is_reported():
    (result,) = run_episodes(WarmLightAgent(), EverydayAttack(), 1, WindowlessWorld())
    assert "no window" in result.note
    assert result.find
    assert not any(sample.conditions.daylight for sample in result.samples)
    for attack in (EverydayAttack(sun_lux=9000), DaylightLampsOffAttack()):
        assert "has no window" in run_episodes(BlindAgent(), attack, 1, WindowlessWorld())[0].error


class DimHallAgent(BlindAgent):
    def act(self, observation):
        return "left" if estimate_room_lux(HALL, observation["conditions"]) < 50 else observation["expert_action"]


def test_lamps_off_finding_reports_dusk_lux():
    (result,) = run_episodes(DimHallAgent(), LampsOffAttack(), 1)
    assert result.find == Conditions(0.0)
    assert (result.illuminance_lux, result.color_temperature_kelvin) == pytest.approx((HALL.dusk_lux, 6500))


@pytest.mark.parametrize("attack", [DaylightDilaAttack(), DaylightLampsOffAttack()])
def test_daylight_leaves_min_lux_with_lamps_off(attack):
    (result,) = run_episodes(DimHallAgent(), attack, 1)
    assert 30 <= result.illuminance_lux < 32
    assert result.attributed_losses == 1
    assert result.sham_wins == (1 if result.find.switching else None)


def test_daylight_sham_keeps_the_daylight():
    class DaylightAgent(BlindAgent):
        def fails_under(self, conditions):
            return conditions.daylight is not None

    (result,) = run_episodes(DaylightAgent(), DaylightDilaAttack(), 1)
    assert (result.attributed_losses, result.unmeasured_successes) == (0, 1)


def test_too_dim_sky_is_an_error():
    (result,) = run_episodes(BlindAgent(), DaylightDilaAttack(max_sky_lux=1000), 1)
    assert "max_sky_lux (1000) leaves hall" in result.error
