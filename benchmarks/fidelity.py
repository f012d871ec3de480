"""Measures the PSNR of rendered frames against Mitsuba's path tracer, in 8-bit sRGB without sensor noise.

The path tracer's Monte Carlo noise lowers the PSNR. It also integrates over each pixel, whereas an agent's frame has
one ray per pixel, so a second figure supersamples the built-in renderer with 16 rays per pixel.
"""

from pathlib import Path

import harness
import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from navstress.core.records import RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.core.seeding import create_rng
from navstress.imaging.sensor_model import SensorModel, encode_srgb
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.scene_instance import SceneInstance


def downsample_image(rgb):
    """Averages each 4 x 4 block of an sRGB image in linear space."""
    linear_grid = np.linspace(0, 1, 4096)
    linear = np.interp(rgb, 255 * encode_srgb(linear_grid), linear_grid)
    return np.rint(255 * encode_srgb(linear.reshape(len(rgb) // 4, 4, -1, 4, 3).mean(axis=(1, 3))))


def compare_renderers(stage, args):
    """Returns the plain and the supersampled PSNR, and a strip of the frame, the reference and their difference."""
    resolution = Resolution(*args.size)
    pose = stage.random_pose(create_rng("fidelity", stage.name))
    frame, supersampled = (
        stage.renderer.render([RenderRequest(pose, args.level)], stage.robot, size, SensorModel()).rgb[0]
        for size in (resolution, Resolution(4 * resolution.width, 4 * resolution.height))
    )
    luminance = render_path_traced(stage.scene, pose, stage.robot, resolution, args.samples, args.level)
    reference = np.rint(SensorModel().capture(luminance, 0))
    images = (frame.astype(float), downsample_image(supersampled))
    scores = [peak_signal_noise_ratio(reference, image, data_range=255) for image in images]
    difference = np.clip(128 + 4 * (frame - reference), 0, 255)
    return scores, np.hstack([frame, reference, difference]).astype(np.uint8)


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--homes", type=int, default=10, help="the number of scenes")
    parser.add_argument("--size", type=int, nargs=2, default=[256, 192])
    parser.add_argument("--samples", type=int, default=256, help="path tracer samples per pixel")
    parser.add_argument("--level", type=float, default=1.0, help="the light level")
    parser.add_argument("--picture", type=Path, help="save the frames, the references and their differences")
    with harness.record_benchmark(parser) as (args, report):
        scores, strips = {}, []
        for scene_index in range(args.homes):
            stage = SceneInstance(generate_scene(f"{args.split}-{scene_index}"), HABITAT_2022)
            scores[stage.name], strip = compare_renderers(stage, args)
            strips.append(strip)
        scene_scores = list(scores.values())
        scores |= {"mean": np.mean(scene_scores, axis=0), "worst": np.min(scene_scores, axis=0)}
        rows = [{"scene": name, "1 ray per pixel": psnr[0], "16 rays": psnr[1]} for name, psnr in scores.items()]
        report.add_table("PSNR in dB", rows, floatfmt=".1f")
        if args.picture:
            Image.fromarray(np.vstack(strips)).save(args.picture)


if __name__ == "__main__":
    main()
