"""Measures the time and peak memory to load, bake and render a large scene file, in a new process with an empty cache.

The file is a procedural scene with subdivided faces, no instancing, no shared vertices and no lamps. Its floors and
walls have textures of photographic size. The OBJ file is text with normals. The PLY file is binary, with vertex colors.
"""

import json
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import harness
import numpy as np
import trimesh

from navstress.core.records import RenderRequest
from navstress.core.robot import HABITAT_2022 as ROBOT
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.gltf_export import write_glb
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.importers.remeshing import subdivide_mesh
from navstress.scenes.mesh import Mesh
from navstress.scenes.procedural.generator import generate_scene
from navstress.scenes.scene import Submesh
from navstress.sim.scene_instance import SceneInstance


def enlarge_submesh(submesh, category, spacing):
    """Subdivides `submesh` to `spacing` meters, unshares its vertices and upsamples floor and wall textures."""
    mesh, material = subdivide_mesh(submesh.mesh, spacing), submesh.material
    indices = mesh.faces.ravel()
    faces = np.arange(len(indices)).reshape(-1, 3)
    if category in ("floor", "wall") and material.texture is not None:
        material = replace(material, texture=material.texture.repeat(16, axis=0).repeat(16, axis=1))
    return Submesh(Mesh(mesh.vertices[indices], mesh.normals[indices], mesh.uv[indices], faces), material)


def convert_glb(glb_path, path):
    """Converts a GLB file to the OBJ or PLY file `path` with trimesh."""
    scene = trimesh.load_scene(glb_path, process=False)
    if path.suffix == ".obj":
        scene.export(path, include_normals=True, digits=5)
        return
    for mesh in scene.geometry.values():
        mesh.visual = mesh.visual.to_color()
    scene.to_mesh().export(path)


def write_scene(path, min_triangles):
    """Writes a GLB file with at least `min_triangles` triangles."""
    scene, spacing = generate_scene("train-0"), 0.06
    while (triangle_count := len(subdivide_mesh(scene.mesh, spacing).faces)) < min_triangles:
        spacing *= min((triangle_count / min_triangles) ** 0.25, 0.98)
    objects = (
        replace(item, submeshes=[enlarge_submesh(submesh, item.category, spacing) for submesh in item.submeshes])
        for item in scene.objects
    )
    write_glb(objects, path)


def measure_scene(path):
    """Returns a row with the cumulative wall-clock and CPU times and the peak memory after each phase."""
    rows, timer, cpu_timer = [], harness.Timer(), harness.Timer(time.process_time)

    def record_phase(description):
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        times = {"cumulative seconds": timer.seconds, "cumulative CPU seconds": cpu_timer.seconds}
        rows.append({"phase": description, **times, "peak GB": peak_bytes / 1e9})

    stage = SceneInstance(load_scene(path, SceneSettings(baked_light=False)), ROBOT)
    record_phase(f"loaded, as {len(stage.scene.mesh.faces):,} triangles")
    requests = [RenderRequest(stage.random_pose(np.random.default_rng(seed)), 1, seed) for seed in range(16)]
    renderer = stage.renderer
    record_phase(f"baked, for {len(stage.scene.lamps)} lamps")
    frames = renderer.render(requests, ROBOT, ROBOT.resolution, SensorModel())
    record_phase(f"16 frames, of median gray {np.median(frames.rgb):.0f}")
    return rows


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--triangles", type=int, default=2_000_000)
    parser.add_argument("--out", type=Path, help="directory that keeps the files and the finished measurements")
    with harness.record_benchmark(parser) as (args, report), harness.create_temporary_directory() as temporary:
        glb_path = harness.create_output_directory(args.out or temporary) / f"large-{args.triangles}.glb"
        if not glb_path.exists():
            harness.call_in_subprocess(write_scene, glb_path, args.triangles)
        for path in map(glb_path.with_suffix, (".glb", ".obj", ".ply")):
            if not path.exists():
                harness.call_in_subprocess(convert_glb, glb_path, path)
            rows_path = path.with_name(f"{path.name}.json")
            if not rows_path.exists():
                with harness.use_cold_scene_cache():
                    rows_path.write_text(json.dumps(harness.call_in_subprocess(measure_scene, path)))
            report.add_table(f"{path.name}, {path.stat().st_size / 1e6:.0f} MB", json.loads(rows_path.read_text()))


if __name__ == "__main__":
    main()
