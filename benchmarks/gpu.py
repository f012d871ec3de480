"""Compares an NVIDIA GPU with the same machine's CPU on rendering, agents, patch optimization and training."""

import harness
import numpy as np

import navstress
from navstress.core.records import RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.core.seeding import create_rng
from navstress.imaging.sensor_model import SensorModel
from navstress.perception.layers import get_default_device
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.scene_instance import SceneInstance

DEVICE_VARIABLES = {
    "cpu": {"NAVSTRESS_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""},
    "cuda": {"NAVSTRESS_DEVICE": "cuda"},
}
BATCHES = ((Resolution(128, 128), 256), (Resolution(128, 128), 1), (Resolution(640, 480), 16))
"""The resolution and frame count of each call."""


def measure_rendering(directory, args):
    """Renders `BATCHES` into host memory in each of three scenes, taking the fastest of five repeats."""
    frame_rates = {batch: [] for batch in BATCHES}
    frames = []
    for scene_index in range(3):
        stage = SceneInstance(generate_scene(f"test-{scene_index}"), HABITAT_2022)
        rng = create_rng("gpu", scene_index)
        requests = [RenderRequest(stage.random_pose(rng), 1, seed) for seed in range(256)]
        for (resolution, frame_count), rates in frame_rates.items():
            renders = [
                harness.time_call(
                    stage.renderer.render, requests[:frame_count], HABITAT_2022, resolution, SensorModel()
                )
                for _ in range(5)
            ]
            rates.append(frame_count / min(seconds for _, seconds in renders))
        frames.append(renders[0][0])
    rgb, depth, instance = map(np.concatenate, zip(*frames, strict=True))
    metrics = {
        f"frames per second at {size.width} x {size.height}, {frame_count} per call": np.median(rates)
        for (size, frame_count), rates in frame_rates.items()
    }
    return metrics, {"color, of 255": rgb, "depth, in mm": 1000 * depth, "instance": instance}


def measure_agents(directory, args):
    """Runs a sweep. Times include worker startup, and light baking unless the scenes are cached."""
    metrics, arrays = {}, {}
    for agent in args.agents:
        options = {"agent": agent, "attacks": ["sweep"], "episodes": args.episodes, "workers": args.workers}
        run_result, seconds = harness.time_call(navstress.run, out=directory / agent, progress=False, **options)
        metrics[f"{agent}: steps per second"] = harness.count_agent_steps(directory / agent) / seconds
        for row in run_result.attack_summaries:
            name = f"{agent}, {row.attack}: successes"
            successes = [result.success for result in row.valid_results]
            metrics[name] = sum(successes)
            arrays[name] = np.array(successes)
    return metrics, arrays


def measure_patch(directory, args):
    """Optimizes the default TV patch."""
    summary = navstress.patch("tv", detector=args.detector, out=directory, progress=False).summary
    return {f"patch: {key}": summary[key] for key in ("seconds", "asr_held_out", "asr_random")}, {}


def measure_training(directory, args):
    """Trains the segmenter for 500 steps."""
    settings = {"homes": 8, "validation_homes": 2, "steps": 500}
    scores, seconds = harness.time_call(navstress.train, "segmenter", directory, settings)
    return {"segmenter: seconds": seconds, "segmenter: mean IoU": np.nanmean(list(scores.values()))}, {}


# Each function returns its scalar metrics, and the arrays to compare between devices.
PARTS = {"world": measure_rendering, "agents": measure_agents, "patch": measure_patch, "training": measure_training}


def run_part(name, device, args):
    """Runs the part `name`, after checking that PyTorch selects `device`."""
    if get_default_device() != device:
        raise SystemExit(f"PyTorch selected {get_default_device()}, expected {device}.")
    with harness.create_temporary_directory() as directory:
        return PARTS[name](directory, args)


def run_on_device(name, device, args):
    """Runs the part `name` in a new process, because a process selects its device only once."""
    with harness.override_environment(DEVICE_VARIABLES[device]):
        return harness.call_in_subprocess(run_part, name, device, args)


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--agents", nargs="+", default=["mapper", "policy"])
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--detector", default="detr")
    with harness.record_benchmark(parser) as (args, report):
        for name in args.parts:
            cpu_metrics, cpu_arrays = run_on_device(name, "cpu", args)
            cuda_metrics, cuda_arrays = run_on_device(name, "cuda", args)
            rows = [{"metric": key, "cpu": value, "cuda": cuda_metrics[key]} for key, value in cpu_metrics.items()]
            report.add_table(name, rows)
            for key, cpu_array in cpu_arrays.items():
                errors = np.abs(cpu_array.astype(np.float32) - cuda_arrays[key])
                report.add_values(
                    f"Absolute difference between devices: {key}",
                    {"mean": float(errors.mean()), "% that are 1 or more": 100 * np.mean(errors >= 1)},
                )


if __name__ == "__main__":
    main()
