"""The renderer's self-test: bakes and renders a small scene, and compares the frames with those of a CPU.

Run it as `python -m navstress.sim.rendering.self_test DEVICE`. After an intended change to the frames, add
`--write-reference`.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from navstress.core.everyday_records import Daylight, Surfaces
from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.mesh import make_box, make_panel, make_sphere
from navstress.scenes.scene import Material, Scene, SceneObject, Window
from navstress.sim.rendering import backend
from navstress.sim.rendering.gbuffer_cache import FrameRequest, GBufferCache
from navstress.sim.rendering.light_baking import bake_lighting
from navstress.sim.rendering.light_mixer import LightMixer
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.rendering.renderer import FrameBatch, Renderer

REFERENCE_PATH = Path(__file__).with_name("self_test.safetensors")

_SIZE = Resolution(48, 36)
_REQUESTS = (
    RenderRequest(Pose(0.1, -1.5, 0.05), level=1.0),
    RenderRequest(Pose(-0.6, -1.2, 0.4, -0.2), level=0.3, noise_seed=7),
)
_DAYLIGHT_REQUEST = _REQUESTS[1]._replace(
    exposure=0.02, daylight=Daylight(5000, 6500, 40_000, 180, 35, 0.3), surfaces=Surfaces(floor_gloss=1)
)
_TOLERANCES = {"rgb": 2, "depth": 0.001, "instance": 0}
"""In 8-bit levels, meters and object indices."""
_MAX_MISMATCH_FRACTION = 0.01
"""Embree and OptiX can disagree about a ray that grazes an edge."""


def _build_scene() -> Scene:
    """A textured wall with a window, a floor, two objects that cast shadows, and a lamp."""
    texture = np.random.default_rng(0).uniform(0.2, 1, (8, 8, 3)).astype(np.float32)
    lamp = Material((0.8, 0.8, 0.8), emission=(3000.0, 2800.0, 2400.0), lamp="lamp")
    objects = (
        SceneObject.from_meshes(
            "floor", (Material((0.6, 0.5, 0.4), surface="hard floor"), [make_box(4, 0.1, 4)])
        ).transform(y=-0.1),
        SceneObject.from_meshes("wall", (Material((0.9, 0.9, 0.9), texture), [make_panel(4, 2.5)])).transform(
            z=1.5, angle=np.pi
        ),
        SceneObject.from_meshes("chair", (Material((0.7, 0.2, 0.1)), [make_box(0.5, 0.7, 0.5)])).transform(
            x=-0.5, z=0.5, angle=0.5
        ),
        SceneObject.from_meshes("plant", (Material((0.1, 0.6, 0.2)), [make_sphere(0.35)])).transform(x=0.6, z=0.6),
        SceneObject.from_meshes("lamp", (lamp, [make_box(0.5, 0.05, 0.5)])).transform(y=2.2, z=-0.3),
    )
    return Scene("self-test", objects, windows=(Window((0.0, 1.3, 1.498), (0.0, 0.0, 1.0), 1.5, 1.0, 0.03),))


def render_frames() -> list[FrameBatch]:
    """Renders the same requests three times: while recording the kernel, by replay, and from cached G-buffers."""
    scene, camera = _build_scene(), SensorModel()
    geometry = RayCaster(scene.mesh)
    renderer = Renderer(scene, geometry, LightMixer(scene, geometry, bake_lighting(scene, geometry)), min_cuda_pixels=0)
    batches = _REQUESTS, (_DAYLIGHT_REQUEST,)
    renders = [[renderer.render(batch, HABITAT_2022, _SIZE, camera) for batch in batches] for _ in range(2)]
    stage: Any = type("Stage", (), {"name": scene.name, "renderer": renderer})
    requests = [FrameRequest(stage, (), request) for batch in batches for request in batch]
    renders.append(GBufferCache(HABITAT_2022, _SIZE, camera, 1e8).render_frames(requests))
    return [FrameBatch(*map(np.concatenate, zip(*frames, strict=True))) for frames in renders]


def find_mismatch(renders: list[FrameBatch]) -> str | None:
    """Describes the first difference of `renders` from the reference or from each other, or returns None."""
    reference = load_file(REFERENCE_PATH)
    for name, tolerance in _TOLERANCES.items():
        layers = [getattr(frames, name) for frames in renders]
        errors = np.abs(layers[0].astype(np.float64) - reference[name])
        mismatch_fraction = np.mean(~(errors <= tolerance))  # NaN is a mismatch
        if mismatch_fraction > _MAX_MISMATCH_FRACTION:
            return f"{mismatch_fraction:.1%} of the `{name}` values differ from the CPU's by more than {tolerance}"
        if not all(np.array_equal(layer, layers[0]) for layer in layers[1:]):
            return f"`{name}` differs between two renders of the same frame"
    return None


def main() -> None:
    """Runs the self-test, and exits with a description of any mismatch."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=backend.VARIANTS)
    parser.add_argument("--write-reference", action="store_true")
    arguments = parser.parse_args()
    backend.activate_device(arguments.device)
    renders = render_frames()
    if arguments.write_reference:
        save_file({name: layer.copy() for name, layer in renders[0]._asdict().items()}, REFERENCE_PATH)
    sys.exit(find_mismatch(renders))


if __name__ == "__main__":
    main()
