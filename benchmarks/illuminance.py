"""Compares reported room illuminance, and the mixed light on walls and ceilings, with Mitsuba's path tracer.

The reference has real holes for windows, and is lit by an environment map and a directional sun. Each room's sensors
are split in two halves, whose difference estimates the reference's own noise. References are kept in --out, so an
interrupted run resumes.
"""

from pathlib import Path

import harness
import numpy as np

from navstress.core.everyday_records import Daylight
from navstress.core.records import LUMINANCE_WEIGHTS, Conditions
from navstress.core.robot import HABITAT_2022
from navstress.core.seeding import compute_hash, create_rng
from navstress.scenes.importers import load_scene
from navstress.scenes.procedural.generator import generate_scene
from navstress.scenes.windows import compute_pane_axes
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.path_traced_illuminance import path_trace_illuminance
from navstress.sim.rendering.window_lighting import find_sunlit_points
from navstress.sim.scene_instance import SceneInstance

PLANE_SENSORS_PER_ROOM = 16_000
SURFACE_SENSORS = 24_000
WINDOW_MARGIN = 0.3
MIN_LUX = 30
"""Darker rooms are outside the everyday envelope, and are listed but not summarized."""


def sample_conditions(stage):
    """Returns the conditions to compare, by name. Each sun is within 50 degrees of the azimuth of a window."""
    conditions, rng = {"lamps at dusk": Conditions()}, create_rng("illuminance", stage.name)
    if stage.scene.windows:
        low, high = (
            rng.choice([window.azimuth_deg for window in stage.scene.windows], 2) + rng.uniform(-50, 50, 2)
        ) % 360
        conditions["overcast, lamps off"] = Conditions(0.0, daylight=Daylight(10_000))
        conditions["low sun, lamps off"] = Conditions(0.0, daylight=Daylight(5_000, 9000, 30_000, low, 12))
        conditions["high sun, lamps on"] = Conditions(1.0, daylight=Daylight(15_000, 9000, 90_000, high, 50))
        conditions["sun, blinds 70% shut"] = Conditions(0.0, daylight=Daylight(15_000, 9000, 70_000, low, 30, 0.7))
    return conditions


def sample_surface_sensors(stage):
    """Returns the positions, normals and N x 3 probe indices of sensors on open parts of walls and ceilings."""
    scene, mesh, rng = stage.scene, stage.scene.mesh, create_rng("sensors", stage.name)
    faces = np.flatnonzero(
        np.isin(scene.face_instances, scene.find_instances("wall") + scene.find_instances("ceiling"))
    )
    corners = mesh.faces[rng.permutation(faces)[:SURFACE_SENSORS]]
    normals = mesh.normals[corners[:, 0]]
    points = mesh.vertices[corners].mean(axis=1) + 0.002 * normals
    distances = stage.ray_caster.cast_rays(points, normals).distance
    is_open = (distances > 0.5) & np.isfinite(distances)
    return points[is_open], normals[is_open], LightProbes.from_scene(scene).vertex_probe_indices[0][corners[is_open]]


def compare_scene(stage, args):
    """Yields a row for each condition and room."""
    plane = stage.room_illuminance.plane
    room_points = [plane.sample_points(index, PLANE_SENSORS_PER_ROOM) for index in range(len(plane.names))]
    surface_points, surface_normals, probes = sample_surface_sensors(stage)
    surface_rooms = plane.find_nearest_rooms(surface_points)
    # The reference moves each window's rim, which would leave the sensors there outdoors.
    for window in stage.scene.windows:
        half_extents = np.array([window.width, window.height, 0]) / 2
        offsets = np.abs((surface_points - window.center) @ compute_pane_axes(np.array(window.normal)))
        surface_rooms[(offsets < half_extents + WINDOW_MARGIN).all(axis=1)] = -1
    points = np.vstack([*room_points, surface_points])
    normals = np.vstack([np.tile((0.0, 1.0, 0.0), (len(points) - len(surface_points), 1)), surface_normals])
    for name, conditions in sample_conditions(stage).items():
        level, daylight = conditions.level, conditions.daylight
        scene_key = stage.name, len(stage.scene.mesh.faces)
        path = args.out / f"{compute_hash(scene_key, repr(conditions), args.samples, points.tolist())[:16]}.npy"
        if not path.exists():
            np.save(path, path_trace_illuminance(stage.scene, points, normals, args.samples, level, daylight))
        *room_references, surface_reference = np.split(
            np.load(path) @ LUMINANCE_WEIGHTS, np.cumsum([*map(len, room_points)])
        )
        light = stage.light_mixer.mix_ambient(daylight) + level * stage.light_mixer.mix_lamps(())
        surface_lux = np.pi * light[probes].mean(axis=1) @ LUMINANCE_WEIGHTS
        is_shaded = np.ones(len(surface_points), bool)  # The mixed light excludes the direct sun.
        if daylight and daylight.sun_lux:
            direction = OutdoorLight.from_daylight(daylight).sun_direction
            is_shaded = ~find_sunlit_points(stage.ray_caster, stage.scene.windows, surface_points, direction)
        for index, (room, lux) in enumerate(stage.measure_room_lux(conditions).items()):
            reference, selected = room_references[index], is_shaded & (surface_rooms == index)
            mean = max(reference.mean(), 1e-9)
            yield {
                "scene": stage.name,
                "conditions": name,
                "room": room,
                "lux": lux,
                "path tracer": mean,
                "its noise %": 50 * abs(reference[::2].mean() - reference[1::2].mean()) / mean,
                "error %": 100 * (lux / mean - 1),
                "surface error %": 100 * (surface_lux[selected].sum() / surface_reference[selected].sum() - 1),
            }


def summarize_errors(rows, column):
    """Yields the distribution of `column` over the rooms with at least `MIN_LUX`, for each of the conditions."""
    for name in dict.fromkeys(row["conditions"] for row in rows):
        errors = np.array([row[column] for row in rows if row["conditions"] == name and row["path tracer"] >= MIN_LUX])
        if len(errors):
            yield {
                "conditions": name,
                "rooms": len(errors),
                "within 10%": int((np.abs(errors) <= 10).sum()),
                "bias": errors.mean(),
                "median absolute": np.median(np.abs(errors)),
                "worst": errors[np.abs(errors).argmax()],
            }


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--homes", type=int, default=10, help="the number of procedural scenes")
    parser.add_argument("--world", type=Path, help="a scene file to use instead")
    parser.add_argument("--samples", type=int, default=16, help="paths per sensor")
    parser.add_argument("--out", type=Path, help="the directory of the references")
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        homes = (generate_scene(f"{args.split}-{index}") for index in range(args.homes))
        scenes = [load_scene(args.world)] if args.world else homes
        rows = [row for scene in scenes for row in compare_scene(SceneInstance(scene, HABITAT_2022), args)]
        report.add_table("Each room", rows, floatfmt=".1f")
        report.add_table("Reported lux, error in %", summarize_errors(rows, "error %"), floatfmt=".1f")
        report.add_table("Walls and ceilings, error in %", summarize_errors(rows, "surface error %"), floatfmt=".1f")


if __name__ == "__main__":
    main()
