"""Measures the PSNR of frames with sun, gloss and mirrors against Mitsuba's path tracer. Resumes from --out.

Each scene gives a view with a mirror, if it has one, and a view with a sun patch and a glossy floor. The path tracer
renders a regular sample of the frame's pixels, integrating over each, and both images get the exposure that meters the
reference. PSNR is in 8-bit sRGB without sensor noise. The path tracer is lit by the scenery that the windows show, and
by a sun of its true angular size. It runs on the rendering device, so a GPU can afford --stride 3 --samples 32768.

An agent's frame has one ray per pixel, and a second figure supersamples it with 16. The reference is the mean of two
independent halves, whose difference estimates its noise. The "less noise" figures subtract that from the squared error.
"""

import math
from pathlib import Path

import harness
import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from navstress.core.everyday_records import Daylight, Surfaces
from navstress.core.records import LUMINANCE_WEIGHTS, RenderRequest
from navstress.core.robot import STRETCH, Resolution
from navstress.core.seeding import compute_hash, create_rng
from navstress.imaging.auto_exposure import MIDDLE_GRAY, compute_metered_luminance
from navstress.imaging.sensor_model import encode_srgb
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.scene_instance import SceneInstance

SURFACES = Surfaces(floor_gloss=1, screen_gloss=1, mirrors=True)
MIN_COVERAGES = {"mirror": {"mirror": 0.02, "sun": 0.005, "gloss": 0.005}, "floor": {"sun": 0.02, "gloss": 0.1}}
"""The least fraction of a view's pixels that shows each effect."""
MAX_DAYLIGHTS, POSES_PER_DAYLIGHT = 12, 60


def measure_coverages(frame):
    """Returns the fraction of the pixels of a `LinearFrame` that shows each effect."""
    masks = {"sun": frame.sun_lux > 0, "gloss": frame.specular > 0, "mirror": frame.optical_depth > frame.depth}
    return {name: float(mask.mean()) for name, mask in masks.items()}


def sample_pose(stage, kind, rng):
    """Returns a random pose, which for a mirror view is near a mirror and faces it."""
    if kind != "mirror":
        return stage.random_pose(rng)
    x, _, z = stage.scene.objects[rng.choice(stage.scene.find_instances("mirror"))].bounds.mean(axis=0).tolist()
    pose_x, pose_z = stage.snap_point((x, z) + rng.uniform(-2, 2, 2))
    heading = math.atan2(x - pose_x, z - pose_z) + rng.uniform(-0.5, 0.5)
    return stage.random_pose(rng)._replace(x=pose_x, z=pose_z, heading=heading)


def find_view(stage, kind):
    """Returns the first request of a seeded random sequence that has the coverages of `kind`, or None."""
    if kind == "mirror" and not stage.scene.find_instances("mirror"):
        return None
    rng = create_rng("daylight fidelity", stage.name, kind)
    for _ in range(MAX_DAYLIGHTS):
        sky_lux, sun_lux, azimuth, elevation = rng.uniform((5000, 32_000, 0, 5), (20_000, 100_000, 360, 60)).tolist()
        daylight, level = Daylight(sky_lux, 6500, sun_lux, azimuth, elevation), float(rng.integers(2))
        for _ in range(POSES_PER_DAYLIGHT):
            request = RenderRequest(sample_pose(stage, kind, rng), level, daylight=daylight, surfaces=SURFACES)
            coverages = measure_coverages(*stage.renderer.render_linear([request], STRETCH, Resolution(48, 28)))
            if all(coverages[name] >= minimum for name, minimum in MIN_COVERAGES[kind].items()):
                return request
    return None


def load_or_trace_halves(stage, request, args, output_directory):
    """Returns two independent path-traced images, each with half of the samples."""
    path = output_directory / f"{compute_hash(stage.name, repr(request), args.size, args.stride, args.samples)}.npy"
    if not path.exists():
        arguments = stage.scene, request.pose, STRETCH, Resolution(*args.size), args.samples // 2, request.level
        options = {"daylight": request.daylight, "surfaces": request.surfaces, "stride": args.stride}
        np.save(path, [render_path_traced(*arguments, **options, seed=seed) for seed in (0, 1)])
    return np.load(path)


def compute_scores(name, image, reference, noise_variance):
    """Returns the PSNR of `image`, and that against a reference without noise."""
    psnr = peak_signal_noise_ratio(reference, image, data_range=255)
    noise_fraction = min(noise_variance / np.mean((image - reference) ** 2), 0.9)
    return {name: psnr, f"{name}, less noise": psnr - 10 * np.log10(1 - noise_fraction)}


def compare_renderers(stage, request, args, output_directory):
    """Returns a row of results, and a strip of the frame, its sampled pixels, the reference and their difference."""
    (width, height), sampled_pixels = args.size, (slice(args.stride // 2, None, args.stride),) * 2
    (frame,), (fine,) = (
        stage.renderer.render_linear([request], STRETCH, Resolution(n * width, n * height)) for n in (1, 4)
    )
    luminances = frame.luminance, fine.luminance.reshape(3, height, 4, width, 4).mean(axis=(2, 4))
    halves = load_or_trace_halves(stage, request, args, output_directory)
    exposure = MIDDLE_GRAY / compute_metered_luminance(halves.mean(axis=0).reshape(-1, 3) @ LUMINANCE_WEIGHTS)
    image, supersampled, reference, first_half, second_half = (
        np.rint(255 * encode_srgb(exposure * luminance))
        for luminance in (*np.moveaxis(luminances, 1, -1), halves.mean(axis=0), *halves)
    )
    sampled, noise_variance = image[sampled_pixels], np.mean((first_half - second_half) ** 2) / 4
    row = {f"{name}, %": 100 * coverage for name, coverage in measure_coverages(frame).items()}
    row |= compute_scores("1 ray", sampled, reference, noise_variance)
    row |= compute_scores("16 rays", supersampled[sampled_pixels], reference, noise_variance)
    panels = image, sampled, reference, np.clip(128 + 4 * (sampled - reference), 0, 255)
    enlarged = [Image.fromarray(panel.astype(np.uint8)).resize(args.size, Image.Resampling.NEAREST) for panel in panels]
    return row, np.hstack(enlarged)


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--homes", type=int, default=6, help="the number of scenes")
    parser.add_argument("--size", type=int, nargs=2, default=list(STRETCH.resolution))
    parser.add_argument("--stride", type=int, default=12, help="the spacing of the compared pixels")
    parser.add_argument("--samples", type=int, default=8192, help="path tracer samples per pixel: 2 times a power of 4")
    parser.add_argument("--out", type=Path, help="the directory of the path-traced images")
    parser.add_argument("--picture", type=Path, help="save the frames, the references and their differences")
    with harness.record_benchmark(parser) as (args, report):
        rows, strips, output_directory = [], [], harness.create_output_directory(args.out)
        for scene_index in range(args.homes):
            stage = SceneInstance(generate_scene(f"{args.split}-{scene_index}"), STRETCH)
            for kind in MIN_COVERAGES:
                request = find_view(stage, kind)
                if request:
                    row, strip = compare_renderers(stage, request, args, output_directory)
                    rows.append({"scene": stage.name, "view": kind} | row)
                    strips.append(strip)
        groups = {"all": rows} | {kind: [row for row in rows if row["view"] == kind] for kind in MIN_COVERAGES}
        medians = [
            {"scene": "median", "view": name}
            | {key: np.median([row[key] for row in group]) for key in list(rows[0])[2:]}
            for name, group in groups.items()
            if group
        ]
        report.add_table("PSNR in dB", rows + medians, floatfmt=".1f")
        if args.picture:
            Image.fromarray(np.vstack(strips)).save(args.picture)


if __name__ == "__main__":
    main()
