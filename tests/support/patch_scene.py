"""A test scene with a green object of known geometry, and fake detectors for the patch attack."""

from dataclasses import replace

import torch
from torch.nn import functional

import navstress
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes import mesh
from navstress.scenes.scene import Material, Scene, SceneObject
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.scene_instance import SceneInstance

GRAY, GREEN = Material((0.5, 0.5, 0.5)), Material((0.1, 0.4, 0.1))
# A 1 x 0.6 m screen in a frame, at the height of the camera. It faces +Z, with its back to the wall.
SCREEN = SceneObject.from_meshes(
    "tv",
    (GRAY, [mesh.make_box(1.2, 0.8, 0.04).translate(0, 0.48, -2.97)]),
    (GREEN, [mesh.make_panel(1.0, 0.6).translate(0, 0.58, -2.948)]),
)
COLUMN = SceneObject.from_meshes(
    "tv",
    (GREEN, [mesh.make_surface_of_revolution([(0.4, height) for height in mesh.make_grid_coordinates(0, 1.6)], 96)]),
)


def make_patch_scene(*objects):
    walls = mesh.make_box(6, 2.5, 6)
    room = SceneObject.from_meshes("room", (GRAY, [replace(walls, normals=-walls.normals, faces=walls.faces[:, ::-1])]))
    emissive = Material((0.5, 0.5, 0.5), emission=(900, 900, 900), lamp="only")
    return Scene(
        "gallery",
        (*objects, room, SceneObject.from_meshes("lamp", (emissive, [mesh.make_sphere(0.25).translate(0, 1.9, 1.5)]))),
    )


def make_patch_target(*objects, size=(96, 72)):
    return SimPatchTarget(
        SceneInstance(make_patch_scene(*objects), HABITAT_2022), "tv", Resolution(*size), SensorModel()
    )


class GreenPixelDetector:
    """Detects a TV in each 4 x 4 block whose green channel far exceeds its red channel."""

    resolution = (64, 48)

    def candidates(self, image, category):
        red, green, _ = functional.avg_pool2d(image, 4)
        corners = 4.0 * torch.cartesian_prod(*map(torch.arange, red.shape)).flip(1)
        return 40 * ((green - red) / (green + red + 0.05) - 0.2).flatten(), torch.cat([corners, corners + 4], dim=1)

    def detect(self, images):
        candidates = (self.candidates(torch.tensor(image).permute(2, 0, 1) / 255, "tv") for image in images)
        return [
            [
                navstress.Detection("tv", score, tuple(box))
                for score, box in zip(log_odds.sigmoid().tolist(), boxes.tolist(), strict=True)
                if score > 0.5
            ]
            for log_odds, boxes in candidates
        ]


class EmptyDetector(GreenPixelDetector):
    def detect(self, images):
        return [[] for _ in images]


class NonDifferentiableDetector:
    """Detects a full-frame TV in every image, and has no `candidates` method."""

    resolution = (32, 24)

    def detect(self, images):
        return [[navstress.Detection("tv", 0.9, (0, 0, 32, 24))] for _ in images]


class DetachedGradientDetector(NonDifferentiableDetector):
    def candidates(self, image, category):
        return image.mean().detach()[None], torch.tensor([[0.0, 0, 32, 24]])


class CrashingDetector(NonDifferentiableDetector):
    def candidates(self, image, category):
        raise KeyError("no such head")
