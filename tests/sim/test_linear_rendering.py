"""Tests sun, windows, gloss and mirrors against closed forms, shadow rays, ray casting and Mitsuba's path tracer."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.core.everyday_records import Daylight, Surfaces
from navstress.core.records import LUMINANCE_WEIGHTS, Decal, LampSetting, Placement, Pose, RenderRequest, WallTexture
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.auto_exposure import compute_metered_luminance
from navstress.imaging.decal import encode_texture
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel, encode_srgb
from navstress.scenes import mesh
from navstress.scenes.scene import FloorPolygon, Material, Room, Scene, SceneObject
from navstress.scenes.windows import find_pane_windows
from navstress.sim.rendering import renderer
from navstress.sim.rendering.facades import FACADE_ALBEDO, find_facades
from navstress.sim.rendering.gbuffer_cache import FrameRequest, GBufferCache
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.rendering.rasterizer import DynamicObject, RasterMesh, rasterize_objects_linear
from navstress.sim.rendering.window_lighting import find_sunlit_points
from navstress.sim.scene_instance import SceneInstance
from tests.support.patch_scene import GRAY, make_patch_scene

SIZE = Resolution(96, 72)
WALL, FLOOR, MIRROR, SCREEN, BOX, PANE = range(6)
SOUTH_SUN = Daylight(10_000, 6500, 50_000, 180, 35)
GLOSSY = Surfaces(floor_gloss=1, screen_gloss=1, mirrors=True)
TOWARD_WINDOW, TOWARD_MIRROR = Pose(0, -1.5, 0), Pose(-0.5, 0, -math.pi / 2)
POSES = st.builds(Pose, st.floats(-1.5, 0.5), st.floats(-1.5, 1.5), st.floats(-4, 4), st.floats(-1.2, 0.5))
DAYLIGHTS = st.builds(Daylight, st.just(8000), st.just(6500), st.just(50_000), st.floats(135, 225), st.floats(5, 60))


def make_room(floor_color=(0.3, 0.2, 0.1)):
    """Returns a 4 x 4 m room with a window in its south wall, at +Z, a mirror in the west and a screen in the north."""
    walls = [mesh.make_panel(4, 2.5).translate(z=-2).rotate_y(index * math.pi / 2) for index in range(4)]
    grid = mesh.make_grid_coordinates(-2, 2)
    lamp = Material((0.5, 0.5, 0.5), emission=(900, 900, 900), lamp="only")
    pane = Material((0, 0, 0), emission=(20, 20, 20), surface="pane")

    def make_object(category, material, *meshes):
        return SceneObject.from_meshes(category, (material, meshes))

    def make_wall_panel(width, bottom, top, angle):
        return mesh.make_panel(width, top - bottom).translate(0, bottom, -1.988).rotate_y(angle)

    objects = (
        make_object("wall", GRAY, *walls),
        make_object("floor", Material(floor_color, surface="hard floor"), mesh.make_plane(1, 1, 0, grid, grid)),
        make_object("mirror", Material((0.8, 0.8, 0.8), surface="mirror"), make_wall_panel(1.2, 0.3, 1.7, math.pi / 2)),
        make_object("tv", Material((0.01, 0.01, 0.01), surface="screen"), make_wall_panel(1.2, 0.5, 1.3, 0)),
        make_object(
            "chair", Material((0.1, 0.5, 0.1)), mesh.make_box(0.4, 0.7, 0.4).rotate_y(0.5).translate(0.9, 0, 1)
        ),
        make_object("window", pane, make_wall_panel(1.6, 0.7, 2, math.pi)),
        make_object("ceiling", GRAY, mesh.make_plane(1, -1, 2.5, grid, grid)),
        make_object("lamp", lamp, mesh.make_sphere(0.2).translate(y=2)),
    )
    return Scene("room", objects, windows=find_pane_windows(objects, ()))


@pytest.fixture(scope="module")
def stage():
    return SceneInstance(make_room(), HABITAT_2022)


def render(stage, pose, daylight=SOUTH_SUN, surfaces=None, size=SIZE, **fields):
    request = RenderRequest(pose, daylight=daylight, surfaces=surfaces, **fields)
    return stage.renderer.render_linear([request], HABITAT_2022, size)[0]


def compute_rays(pose, size=SIZE):
    camera = PinholeCamera.from_request(RenderRequest(pose), HABITAT_2022, size)
    return camera, camera.compute_rays(*np.mgrid[: size.height, : size.width])


@settings(max_examples=8, deadline=None, derandomize=True)
@given(POSES, st.floats(0, 2), st.sampled_from([None, WallTexture("ff0000" * 2 + "0000ff" * 2, 0.7)]))
def test_matte_surfaces_give_plain_frame(stage, pose, level, wallpaper):
    plain = RenderRequest(pose, level, 3, 0.05, wallpaper, exposure=0.5)
    requests, lamps = [plain, plain._replace(surfaces=Surfaces())], (LampSetting("only", 0.7, kelvin=3000),)
    frames = stage.renderer.render(requests, HABITAT_2022, Resolution(51, 37), SensorModel(), lamps)
    assert (np.abs(frames.rgb[0].astype(int) - frames.rgb[1]).max(axis=-1) <= 1).mean() > 0.99
    assert np.isclose(*frames.depth, rtol=1e-4).mean() > 0.99


@settings(max_examples=12, deadline=None, derandomize=True)
@given(DAYLIGHTS)
def test_sun_patch_matches_shadow_rays(stage, daylight):
    light, error_count, lit_count = OutdoorLight.from_daylight(daylight), 0, 0
    for pose in (Pose(0, -1.8, 0, -0.3), Pose(-0.8, 1.8, 2.7, -0.3), Pose(1.5, 0, -1.8, -0.1)):
        frame, (camera, rays) = render(stage, pose, daylight), compute_rays(pose, Resolution(3 * 96, 3 * 72))
        hits = stage.ray_caster.cast_rays(camera.position, rays)
        normals = mesh.normalize(stage.scene.mesh.compute_face_normals())[hits.face.ravel()]
        points = (camera.position + hits.distance[..., None] * rays).reshape(-1, 3) + 1e-4 * normals
        is_lit = find_sunlit_points(
            stage.ray_caster, stage.scene.windows, points + 1e-3 * light.sun_direction, light.sun_direction
        )
        expected = is_lit * np.maximum(normals @ light.sun_direction, 0) * 0.7 * daylight.sun_lux
        blocks = expected.reshape(72, 3, 96, 3)
        expected, peak = blocks.mean(axis=(1, 3)), blocks.max(axis=(1, 3))
        error_count += np.sum(np.abs(frame.sun_lux - expected) > 0.5 * peak + 1000 * (peak == 0) + 1)
        lit_count += np.count_nonzero(expected)
    assert lit_count > 50
    assert error_count < 0.08 * lit_count


def test_penumbra_widens_with_distance_from_window(stage):
    """The sun's disc spans 9.3 mrad, so its shadow on the far wall, 4 m from the window, has an edge of 37 mm."""
    size, low_sun = Resolution(1024, 16), Daylight(0, 6500, 50_000, 180, 5)
    profile = render(stage, Pose(-0.8, -1.5, math.pi), low_sun, size=size).sun_lux[8]
    meters_per_pixel = 0.5 / HABITAT_2022.compute_focal_length(size.width)
    is_penumbra = (profile > 0.01 * profile.max()) & (profile < 0.99 * profile.max())
    assert is_penumbra.sum() * meters_per_pixel == pytest.approx(4 * 0.0093, rel=0.25)


@pytest.mark.parametrize("blinds", [0.3, 0.7, 1])
def test_blinds_pass_their_open_fraction_of_sun_in_stripes(stage, blinds):
    pose, size = Pose(0, -0.8, 0, -0.7), Resolution(320, 240)
    unshaded, shaded = (render(stage, pose, replace(SOUTH_SUN, blinds=b), size=size).sun_lux for b in (0, blinds))
    assert shaded.sum() / unshaded.sum() == pytest.approx(1 - blinds, abs=0.02)
    is_inside = unshaded > 0.99 * unshaded[-60, 160]
    assert shaded[is_inside].min() < 0.2 * unshaded[-60, 160]
    assert blinds == 1 or shaded[is_inside].max() > 0.7 * unshaded[-60, 160]


def test_window_shows_sky_above_darker_scenery(stage):
    frame = render(stage, Pose(0, 0.8, 0, 0.3), Daylight(10_000))
    luminance, is_window = np.tensordot(LUMINANCE_WEIGHTS, frame.luminance, 1), frame.optical_depth == 0
    rays = mesh.normalize(compute_rays(Pose(0, 0.8, 0, 0.3))[1])
    assert (is_window == (frame.instance == PANE)).mean() > 0.99
    sky = 0.7 * 10_000 / math.pi
    assert luminance[is_window & (rays[..., 1] > 0.3)].mean() == pytest.approx(sky, rel=0.15)
    scenery = luminance[is_window & (np.abs(rays[..., 1] - 0.07) < 0.06)]
    assert scenery.min() < 0.15 * sky and scenery.std() > 0.1 * sky
    shut = render(stage, Pose(0, 0.8, 0, 0.3), Daylight(10_000, blinds=1))
    assert shut.optical_depth.all() and shut.luminance[1][is_window].max() < 0.3 * sky


@pytest.mark.parametrize("size", [Resolution(48, 36), Resolution(320, 240)])
@pytest.mark.parametrize("heading", [0.0, 0.013, 0.2])
def test_sun_disc_carries_illuminance_of_sun(stage, size, heading):
    pose = Pose(0, 0.8, heading, 0.3)
    frame, (camera, rays) = render(stage, pose, Daylight(0, 6500, 50_000, 180, 25), size=size), compute_rays(pose, size)
    solid_angles = 1 / (camera.focal_length**2 * np.linalg.norm(rays, axis=-1) ** 3)
    luminance = np.tensordot(LUMINANCE_WEIGHTS, frame.luminance, 1)
    assert (luminance * solid_angles)[luminance > 1e4].sum() == pytest.approx(0.7 * 50_000, rel=0.1)


def test_mirror_shows_what_reflected_rays_hit(stage):
    frame = render(stage, TOWARD_MIRROR, surfaces=Surfaces(mirrors=True))
    is_mirror = frame.instance == MIRROR
    camera, rays = compute_rays(TOWARD_MIRROR)
    hits = stage.ray_caster.cast_rays(camera.position + 0.999 * frame.depth[..., None] * rays, rays * (-1, 1, 1))
    assert is_mirror.mean() > 0.3
    assert np.isclose(frame.optical_depth, frame.depth + hits.distance, atol=0.02)[is_mirror].mean() > 0.98
    assert (frame.optical_depth == frame.depth)[~is_mirror].all()
    east_wall = render(stage, Pose(0, 0, math.pi / 2)).luminance[:, 35:37, 47:49].mean(axis=(1, 2))
    assert frame.luminance[:, 35:37, 47:49].mean(axis=(1, 2)) == pytest.approx(0.86 * east_wall, rel=0.02)


def test_screen_reflects_four_percent_of_window(stage):
    pose = Pose(0, -1, math.pi)
    matte, glossy = (render(stage, pose, Daylight(10_000), Surfaces(screen_gloss=gloss)) for gloss in (0, 0.5))
    window = render(stage, Pose(0, -1, 0), Daylight(10_000))
    assert glossy.specular[36, 48] == pytest.approx(0.02, rel=0.01)
    reflection = (glossy.luminance - 0.98 * matte.luminance)[1, 37, 44:52].mean()
    assert reflection == pytest.approx(0.02 * window.luminance[1, 37, 44:52].mean(), rel=0.1)
    assert (glossy.luminance == matte.luminance)[:, glossy.instance != SCREEN].all()


@pytest.mark.parametrize(
    ("pose", "daylight", "level"),
    [(Pose(0.8, -1.6, -0.5, -0.2), SOUTH_SUN, 0), (Pose(0.5, 1.5, -2.4, -0.2), Daylight(3000, blinds=0.5), 1)],
    ids=["sun", "blinds and lamp"],
)
def test_frame_matches_path_tracer(stage, pose, daylight, level):
    size, options = Resolution(256, 192), {"daylight": daylight, "surfaces": GLOSSY}
    expected = render_path_traced(stage.scene, pose, HABITAT_2022, size, 1024, level, **options, stride=16)
    actual = render(stage, pose, size=size, level=level, **options).luminance[:, 8::16, 8::16].transpose(1, 2, 0)
    exposure = 0.18 / compute_metered_luminance(expected.reshape(-1, 3) @ LUMINANCE_WEIGHTS)
    errors = 255 * (encode_srgb(exposure * actual) - encode_srgb(exposure * expected))
    assert np.median(np.abs(errors)) < 6


def test_floor_reflection_and_highlight_match_path_tracer():
    """The floor is black, so all of its light is specular."""
    stage = SceneInstance(make_room(floor_color=(0, 0, 0)), HABITAT_2022)
    pose, size, options = Pose(0, -1.5, 0, -0.45), Resolution(192, 144), {"surfaces": Surfaces(floor_gloss=1)}
    for daylight in (Daylight(10_000), Daylight(0, 6500, 50_000, 180, 30)):
        expected = render_path_traced(
            stage.scene, pose, HABITAT_2022, size, 16, 0, daylight=daylight, stride=3, **options
        )
        frame = render(stage, pose, daylight, size=size, level=0, **options)
        is_floor = frame.instance[1::3, 1::3] == FLOOR
        actual, expected = frame.luminance[1, 1::3, 1::3][is_floor], expected[..., 1][is_floor]
        assert actual.sum() == pytest.approx(expected.sum(), rel=0.1)
        assert np.corrcoef(actual, expected)[0, 1] > 0.95


@settings(max_examples=10, deadline=None, derandomize=True)
@given(POSES, DAYLIGHTS, st.sampled_from([0, 0.4]), st.sampled_from([SIZE, Resolution(45, 31)]))
def test_rasterized_and_ray_cast_frames_match(stage, pose, daylight, blinds, size):
    options = {"size": size, "wallpaper": WallTexture("ff0000" * 2 + "0000ff" * 2, 0.7) if blinds else None}
    actual = render(stage, pose, replace(daylight, blinds=blinds), GLOSSY, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(renderer, "_MAX_FACES_PER_PIXEL", 0)
        expected = render(stage, pose, replace(daylight, blinds=blinds), GLOSSY, **options)
    assert np.isfinite(actual.luminance).all() and actual.luminance.min() >= 0
    for layer, expected_layer in zip(actual, expected, strict=True):
        assert layer.flags.c_contiguous and layer.shape[-2:] == size[::-1]
        assert np.isclose(layer, expected_layer, rtol=0.02, atol=1e-3).mean() > 0.98


def test_cache_and_batch_do_not_change_frames(stage):
    requests = [
        FrameRequest(stage, (), RenderRequest(TOWARD_WINDOW, 1, 5, exposure=0.02, daylight=daylight, surfaces=surfaces))
        for daylight in (None, SOUTH_SUN, Daylight(500))
        for surfaces in (None, GLOSSY)
    ]
    cache = GBufferCache(HABITAT_2022, SIZE, SensorModel(), 1e8)
    frames, brightness = cache.render_frames(requests), cache.measure_brightness(requests)
    assert len({frame.rgb.tobytes() for frame in frames}) == len(requests)
    assert brightness[0] < brightness[4] < brightness[2]
    for request, frame in zip(requests, frames, strict=True):
        assert np.array_equal(stage.renderer.render([request[2]], HABITAT_2022, SIZE, SensorModel()).rgb, frame.rgb)


def test_decal_and_object_are_sunlit(stage):
    request = RenderRequest(Pose(0, -0.8, 0, -0.7), daylight=SOUTH_SUN)
    frame = render(stage, request.pose)
    floor_luminance = frame.luminance[:, 36, 48].copy()
    assert frame.sun_lux[36, 48] > 10_000
    decal = Decal(encode_texture(torch.ones(4, 8, 8)), (Placement(FLOOR, (0, 0, 0.25), (0, 1, 0), (0.5, 0.5)),))
    projection = stage.get_decal_projection(decal.placements, decal.ink, decal.tiled)
    projection.composite_decal_linear(decal, request, (), frame)
    white = floor_luminance / (0.3, 0.2, 0.1)
    assert frame.luminance[:, 36, 48] == pytest.approx(white, rel=0.01)

    camera = SensorModel().apply_exposure(0.002)
    frames = stage.renderer.render([request._replace(exposure=0.002)], HABITAT_2022, SIZE, SensorModel())
    rgb = projection.composite_decal(decal, request, camera, (), frames)
    assert rgb[36, 48] == pytest.approx(camera.capture(white, 0), abs=2)

    tile = RasterMesh.from_scene_object(SceneObject.from_meshes("book", (GRAY, [mesh.make_box(0.2, 0.02, 0.2)])))
    rasterize_objects_linear(
        [DynamicObject(tile, (0, 0, 0.25), 0)], stage.light_lookup, request, HABITAT_2022, (), frame
    )
    assert frame.luminance[:, 36, 48] == pytest.approx(0.5 * white, rel=0.1)


def test_wall_texture_is_sunlit(stage):
    pose, low_sun = Pose(0, 0, math.pi), replace(SOUTH_SUN, sun_elevation_deg=5)
    gray, red = (render(stage, pose, low_sun, wallpaper=paper) for paper in (None, WallTexture("ff0000", 1)))
    is_sunlit_wall = (gray.instance == WALL) & (gray.sun_lux > 0)
    assert is_sunlit_wall.sum() > 100
    assert red.luminance[0][is_sunlit_wall] == pytest.approx(2 * gray.luminance[0][is_sunlit_wall], rel=0.01)
    assert not red.luminance[1:, is_sunlit_wall].any()


def test_other_wing_hides_outdoors():
    outline = FloorPolygon(((-2, -2), (5, -2), (5, 9), (2, 9), (2, 2), (-2, 2)))
    scene = replace(make_room(), rooms=(Room("living room", "living room", outline),))
    (facade,) = find_facades(scene)
    assert [*facade.center, *facade.normal, facade.width] == pytest.approx([2, 1.25, 5.5, 1, 0, 0, 7])
    frame = render(SceneInstance(scene, HABITAT_2022), Pose(-1, 0.8, 0.6, 0.15), Daylight(10_000))
    expected = FACADE_ALBEDO * 0.7 * 10_000 * (1 + 0.2) / 2 / math.pi
    assert LUMINANCE_WEIGHTS @ frame.luminance[:, 34:38, 46:50].mean(axis=(1, 2)) == pytest.approx(expected, rel=0.05)


def test_daylight_needs_window():
    with pytest.raises(InputError, match="window"):
        render(SceneInstance(make_patch_scene(), HABITAT_2022), TOWARD_WINDOW)
