"""Measures RGB-D frames per second against MuJoCo's renderer, on the same meshes and poses in the same run.

MuJoCo gets every known advantage: flat colors, no shadows, no multisampling, one draw call for both color and depth,
and the faster of two ways to split the scene into meshes. navstress also renders textures, baked light, sensor noise
and an instance frame. Both use every core. Without a GPU, set MUJOCO_GL=osmesa or egl.

With `--world FILE`, MuJoCo draws the file's original triangles, and navstress draws them as subdivided for lighting.
The file must be in meters, with its floor at y = 0.
"""

import math
from pathlib import Path

import harness
import mujoco
import numpy as np
import trimesh

from navstress.core.records import RenderRequest
from navstress.core.robot import HABITAT_2022 as ROBOT
from navstress.core.seeding import create_rng
from navstress.imaging.pinhole import compute_camera_axes
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.importers import load_scene
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.scene_instance import SceneInstance
from navstress.utils.validation import parse_resolution

POSE_COUNT = 48


class MujocoRenderer:
    """Renders `meshes` with MuJoCo at `size`, through the robot's camera."""

    def __init__(self, meshes, size):
        spec = mujoco.MjSpec()
        spec.visual.global_.offwidth, spec.visual.global_.offheight = size
        spec.visual.quality.offsamples = spec.visual.quality.shadowsize = 0
        spec.stat.extent = 1
        spec.visual.map.znear, spec.visual.map.zfar = 0.05, 50
        for index, mesh in enumerate(meshes):
            inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
            spec.add_mesh(name=str(index), uservert=mesh.vertices.ravel(), userface=mesh.faces.ravel(), inertia=inertia)
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=str(index), contype=0, conaffinity=0)
        vertical_fov = 2 * math.atan(size.height / 2 / ROBOT.compute_focal_length(size.width))
        spec.worldbody.add_camera(name="camera", fovy=math.degrees(vertical_fov))
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, self.data)
        self.renderer = mujoco.Renderer(self.model, size.height, size.width)
        for flag in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
            self.renderer.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{flag}")] = False
        self.viewport = mujoco.MjrRect(0, 0, *size)
        self.rgb = np.empty((size.height, size.width, 3), np.uint8)
        self.depth = np.empty((size.height, size.width), np.float32)

    def render(self, pose):
        """Renders `pose` into `rgb` and `depth`."""
        forward, right, up = compute_camera_axes(pose)
        self.data.cam_xpos[0] = pose.x, ROBOT.camera_height, pose.z
        self.data.cam_xmat[0] = np.stack([right, up, -forward], axis=1).ravel()
        self.renderer.update_scene(self.data, "camera")
        mujoco.mjr_render(self.viewport, self.renderer.scene, self.renderer._mjr_context)
        mujoco.mjr_readPixels(self.rgb, self.depth, self.viewport, self.renderer._mjr_context)

    def render_metric_depth(self):
        """Returns the depth of the last pose in meters, to check that both renderers drew the same geometry."""
        self.renderer.enable_depth_rendering()
        return self.renderer.render()


def measure_frame_rate(render, batches):
    """Returns the frames per second of the fastest of ten passes over `batches`."""
    durations = []
    for _ in range(10):
        with harness.Timer() as timer:
            for batch in batches:
                render(batch)
        durations.append(timer.seconds)
    return POSE_COUNT / min(durations)


def compare_renderers(stage, meshes, size):
    """Returns the frame rates of both renderers, and their ratios."""
    rng = create_rng("rendering", stage.name)
    requests = [RenderRequest(stage.random_pose(rng), 1, seed) for seed in range(POSE_COUNT)]

    def render_batch(batch):
        return stage.renderer.render(batch, ROBOT, size, SensorModel())

    mujoco_rate = 0
    for mesh_list in ([trimesh.util.concatenate(meshes)], meshes):
        baseline = MujocoRenderer(mesh_list, size)
        mujoco_rate = max(mujoco_rate, measure_frame_rate(baseline.render, [request.pose for request in requests]))
        depth_error = np.median(np.abs(baseline.render_metric_depth() - render_batch(requests[-1:]).depth[0]))
        if depth_error > 0.01:
            raise SystemExit(f"The renderers' median depth difference must be at most 0.01 m, got {depth_error:.3f}.")
        baseline.renderer.close()
    rates = {"MuJoCo": mujoco_rate}
    for batch_size in (1, 16):
        batches = [requests[start : start + batch_size] for start in range(0, POSE_COUNT, batch_size)]
        rate = measure_frame_rate(render_batch, batches)
        rates |= {f"navstress, batch {batch_size}": rate, f"ratio, batch {batch_size}": rate / mujoco_rate}
    return rates


def strip_materials(meshes):
    """Returns `meshes` with only their vertices and faces."""
    return [trimesh.Trimesh(mesh.vertices, mesh.faces, process=False) for mesh in meshes]


def load_scenes(args):
    """Yields each scene with the meshes for MuJoCo."""
    if args.world:
        yield load_scene(args.world), strip_materials(trimesh.load_scene(args.world).dump())
        return
    for index in range(args.homes):
        scene = generate_scene(f"test-{index}")
        yield scene, strip_materials(item.mesh for item in scene.objects)


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--homes", type=int, default=5, help="the number of procedural scenes")
    parser.add_argument("--world", type=Path, help="a glTF or GLB file to use instead of procedural scenes")
    parser.add_argument("--sizes", nargs="+", default=["128x96", "384x224", "640x480"])
    with harness.record_benchmark(parser) as (args, report):
        rows = []
        for scene, meshes in load_scenes(args):
            stage = SceneInstance(scene, ROBOT)
            triangle_count = sum(len(mesh.faces) for mesh in meshes)
            for size in args.sizes:
                rates = compare_renderers(stage, meshes, parse_resolution(size))
                rows.append({"scene": stage.name, "triangles": triangle_count, "size": size} | rates)
        report.add_table("Frames per second", rows)


if __name__ == "__main__":
    main()
