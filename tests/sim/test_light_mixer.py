"""Tests mixed light and room illuminance against Mitsuba's path tracer and closed forms."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import navstress
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.everyday_records import Daylight
from navstress.core.illuminance import compute_sun_direction, estimate_room_lux
from navstress.core.records import CLEAN, LUMINANCE_WEIGHTS, Conditions, LampSetting, Pose
from navstress.core.robot import HABITAT_2022
from navstress.imaging.auto_exposure import compute_black_body_color
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.rendering import light_mixer
from navstress.sim.rendering.daylight_baking import load_or_bake_daylight
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.path_traced_daylight import render_panorama
from navstress.sim.rendering.path_traced_illuminance import path_trace_illuminance
from navstress.sim.rendering.sun_disks import SunDisks
from navstress.sim.rendering.sun_photons import SunPhotons
from navstress.sim.rendering.surface_tracer import SurfaceTracer
from navstress.sim.rendering.window_lighting import cast_sun_rays, compute_window_irradiance, compute_window_points
from navstress.sim.scene_instance import SceneInstance
from tests.support.gltf_models import build_glazed_room, build_room

EAST_SUN = Daylight(0, 6500, 60_000, 100, 35)


@pytest.fixture(scope="module")
def load_stage(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "room.glb"

    def load(model, tint=None, **options):
        return SceneInstance(load_scene(model.write(path), SceneSettings(**options)), HABITAT_2022, tint)

    return load


@pytest.fixture(scope="module")
def stage(load_stage):
    return load_stage(build_glazed_room())


@pytest.fixture(scope="module")
def home():
    return SceneInstance(generate_scene("train-2"), HABITAT_2022)


def measure_lux(stage, conditions):
    (lux,) = stage.measure_room_lux(conditions).values()
    return lux


@pytest.mark.parametrize(
    "conditions",
    [CLEAN, Conditions(0.0, daylight=Daylight(10_000)), Conditions(0.0, daylight=EAST_SUN)],
    ids=["lamps", "overcast", "sun"],
)
def test_light_matches_path_tracer(stage, conditions):
    plane_points = stage.room_illuminance.plane.sample_points(0, 8000)
    probes = LightProbes.from_scene(stage.scene)
    is_ceiling = (probes.normals[:, 1] < -0.9) & (np.abs(probes.points - (0, 2.5, 0)) < (1.8, 0.01, 1.8)).all(axis=1)
    ceiling_points = np.resize(probes.points[is_ceiling], (4 * is_ceiling.sum(), 3))
    ceiling_points += np.random.default_rng(0).uniform(-0.02, 0.02, ceiling_points.shape) * (1, 0, 1) - (0, 0.002, 0)
    points = np.vstack([plane_points, ceiling_points])
    normals = np.repeat([(0, 1.0, 0), (0, -1.0, 0)], [len(plane_points), len(ceiling_points)], axis=0)
    expected = path_trace_illuminance(stage.scene, points, normals, 16, conditions.level, conditions.daylight)
    expected_plane, expected_ceiling = np.split(expected @ LUMINANCE_WEIGHTS, [len(plane_points)])

    light = stage.light_mixer.mix_ambient(conditions.daylight) + conditions.level * stage.light_mixer.mix_lamps(())
    assert measure_lux(stage, conditions) == pytest.approx(expected_plane.mean(), rel=0.1)
    assert math.pi * (light[is_ceiling] @ LUMINANCE_WEIGHTS).mean() == pytest.approx(expected_ceiling.mean(), rel=0.1)


@pytest.mark.parametrize(("azimuth_deg", "elevation_deg"), [(100, 35), (60, 12), (130, 55)])
def test_sun_disks_match_photons(stage, azimuth_deg, elevation_deg):
    """The reference casts a shadow ray from each probe to each of 256 photons."""
    bake = load_or_bake_daylight(stage.scene, stage.ray_caster)
    direction = np.array(compute_sun_direction(Daylight(0, 6500, 1, azimuth_deg, elevation_deg)))
    photons = SunPhotons(SurfaceTracer(stage.scene, stage.ray_caster), stage.scene.windows, direction, 256)
    actual = SunDisks.from_photons(photons, np.ones(3)).compute_irradiance(
        stage.ray_caster, bake.probe_rows, bake.receiver_rows, bake.pairs, bake.interpolation
    )
    probes = np.arange(0, len(actual), 7)
    expected = photons.compute_bounce_irradiance(bake.probe_rows, np.stack([probes, 0 * probes]), 256)[probes]
    is_lit = expected[:, 1] > 0.05 * expected[:, 1].mean()
    assert is_lit.sum() > 100
    assert np.quantile(np.abs(actual[probes][is_lit] / expected[is_lit] - 1), 0.75) < 0.1


@pytest.mark.parametrize("daylight", [Daylight(10_000), Daylight(3000, 6500, 60_000, 270, 15), EAST_SUN])
def test_window_sources_match_scenery(stage, daylight):
    """A wall that faces the window sees mostly the horizon. The reference integrates the panorama over the window."""
    (window,) = stage.scene.windows
    position, normal = np.subtract(window.center, np.multiply(1.5, window.normal)), np.array(window.normal)
    terms = compute_window_irradiance(stage.ray_caster, np.array([[*position, 0, *normal, 0]]), window, 4096)[0]
    luminances = OutdoorLight.from_daylight(daylight).compute_source_luminances(normal[None])
    offsets = compute_window_points(window, np.random.default_rng(0).random((20_000, 2))) - position
    distances = np.linalg.norm(offsets, axis=1)
    panorama = render_panorama(stage.scene, daylight, position)
    rows = np.rint(np.arccos(offsets[:, 1] / distances) / math.pi * (len(panorama) - 1)).astype(int)
    columns = (np.arctan2(offsets[:, 0], -offsets[:, 2]) / math.pi * len(panorama)).astype(int)
    expected = window.area * 1.5**2 / distances**4 @ panorama[rows, columns] / len(offsets)
    assert terms @ luminances == pytest.approx(expected, rel=0.15)


def test_shut_blinds_match_emissive_panes(home):
    """The scene's own panes are diffusers of 22 cd/m², which the lamps' code lights the rooms with."""
    sky_lux = 22 * math.pi / (0.7 * 0.1 * (1 + 0.2) / 2)
    dusk, blinds = (home.measure_room_lux(Conditions(0.0, daylight=d)) for d in (None, Daylight(sky_lux, blinds=1.0)))
    assert blinds == pytest.approx(dusk, rel=0.1)


def test_other_wing_shades_window(home):
    """The bathroom's window faces east, 1 m south of the living room's wing, which is 3.6 m long."""
    (window,) = (window for window in home.scene.windows if window.room == "bathroom")
    shaded, sunlit = (
        cast_sun_rays(home.ray_caster, window, compute_sun_direction(Daylight(0, 6500, 1, azimuth, 10)), (8, 8))[1]
        for azimuth in (50, 130)
    )
    assert not shaded.any() and sunlit.all()


def test_survey_orders_rooms_by_last_visit(home):
    centers = {room.name: Pose(*room.floor.center, 0) for room in home.scene.rooms}
    survey = home.survey_light([centers[name] for name in ("kitchen", "bedroom", "bedroom", "kitchen")])
    expected = [("bathroom", 0, (90,)), ("living room", 0, (90,)), ("bedroom", 0.5, (270,)), ("kitchen", 0.5, (180,))]
    assert [(room.room, room.path_fraction, room.window_azimuths_deg) for room in survey] == expected
    assert all(max(room.lamp_lux, key=room.lamp_lux.get) == f"{room.room} ceiling" for room in survey)
    assert "baked_light" not in vars(home)


@given(st.floats(0, 1), st.floats(2200, 6500), st.floats(0, 3e4), st.floats(0, 1e5), st.floats(0, 360), st.floats(0, 1))
def test_estimate_bounds_measured_lux(stage, level, kelvin, sky_lux, sun_lux, azimuth_deg, blinds):
    lamps = tuple(LampSetting(lamp, level, kelvin=kelvin) for lamp in stage.scene.lamps)
    conditions = Conditions(1.0, lamps, daylight=Daylight(sky_lux, 6500, sun_lux, azimuth_deg, 30, blinds))
    (room,) = stage.survey_light([])
    assert estimate_room_lux(room, conditions) <= 1.001 * measure_lux(stage, conditions) + 0.01


@pytest.mark.parametrize("tint", [None, np.array([1.3, 0.9, 0.5])])
def test_kelvin_sets_color_and_keeps_flux(load_stage, tint):
    stage = load_stage(build_room(3, 3), tint)  # Its surfaces are gray.
    lamps = tuple(LampSetting(lamp, 0.5, kelvin=2700) for lamp in stage.scene.lamps)
    nominal, warm = (stage.light_mixer.mix_lamps(settings).mean(axis=0, dtype=float) for settings in ((), lamps))
    assert warm == pytest.approx(0.5 * (nominal @ LUMINANCE_WEIGHTS) * compute_black_body_color(2700, 4000), rel=1e-3)


def test_new_daylight_needs_no_bake(stage, monkeypatch):
    light = stage.light_mixer.mix_ambient(EAST_SUN)
    monkeypatch.setattr(light_mixer, "load_or_bake_daylight", None)
    west_sun = stage.light_mixer.mix_ambient(Daylight(0, 6500, 60_000, 280, 35))
    assert 0 < west_sun.mean() < light.mean() / 3  # Only the ground's reflection remains.


def test_lookup_includes_direct_sun(stage):
    """The center of the window projects to (-0.06, -0.37) on the floor."""
    sunlit, shaded = (stage.light_lookup.get_light_at((-0.06, 0, z), (), EAST_SUN)[0] for z in (-0.37, 1.2))
    expected = 0.7 * 60_000 * math.sin(math.radians(35)) / math.pi
    assert (sunlit - shaded) @ LUMINANCE_WEIGHTS == pytest.approx(expected, rel=0.1)
    assert shaded @ LUMINANCE_WEIGHTS > 10 * stage.light_lookup.get_light_at((-0.06, 0, 1.2), ())[0].max()


def test_invalid_conditions_name_cause(load_stage):
    stage = load_stage(build_room(3, 3))
    with pytest.raises(InputError, match="has no window"):
        stage.measure_room_lux(Conditions(daylight=EAST_SUN))
    with pytest.raises(InputError, match="has no window"):
        stage.light_mixer.mix_ambient(EAST_SUN)
    with pytest.raises(UnknownNameError, match="lamp 1"):
        stage.measure_room_lux(Conditions(lamps=(LampSetting("lamp 9"),)))


def test_baked_scene_has_no_illuminance(load_stage):
    stage = load_stage(build_room(3, 3), baked_light=True)
    assert (stage.survey_light([Pose(0, 0, 0)]), stage.measure_room_lux(CLEAN)) == ((), {})


def test_scene_summary_lists_windows_and_lux(stage, tmp_path):
    summary = navstress.scene(build_glazed_room().write(tmp_path / "room.glb"), out=tmp_path)
    assert [(window.size, window.azimuth_deg) for window in summary.windows] == [([1.6, 1.2], 90)]
    assert summary.room_lux == stage.measure_room_lux(CLEAN)
    assert "lamps off, overcast" in str(summary) and "1.6 x 1.2 m" in str(summary)
