"""Samples the conditions that training frames are rendered under."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from navstress.core.records import CLEAN, Conditions, Decal, Pose, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.core.search_rules import REAL_CAMERA_BASELINE
from navstress.core.seeding import compute_hash
from navstress.evaluation.findings import Finding
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.rendering import rasterizer
from navstress.sim.rendering.gbuffer_cache import METERING_RESOLUTION, FrameRequest, GBufferCache
from navstress.sim.rendering.rasterizer import DynamicObject
from navstress.sim.rendering.renderer import FrameBatch
from navstress.sim.scene_instance import SceneInstance
from navstress.sim.still_frames import capture_still
from navstress.training.everyday_augmentation import EverydayFailure, is_everyday, list_everyday_failures

_FRAMES_PER_VARIANT = 6
"""The mean number of frames that share one set of everyday conditions, whose light costs several frames to mix."""


class _View(NamedTuple):
    pose: Pose
    conditions: Conditions
    noise_seed: int
    objects: Sequence[DynamicObject]


def _sample_previous_pose(pose: Pose, robot: Robot, rng: np.random.Generator) -> Pose | None:
    """Returns the pose before a step forward or a turn, or None for a robot at rest."""
    turn = rng.choice([-1, 1]) * robot.turn
    return [None, pose.ahead(-robot.stride), pose._replace(heading=pose.heading + turn)][rng.integers(3)]


def get_perturbed_conditions(finding: Finding) -> list[Conditions]:
    """Returns the constant conditions of `finding` that differ from clean, without their corruptions."""
    without_corruptions = (replace(conditions, corruptions=()) for conditions in finding.constant_conditions)
    return [conditions for conditions in without_corruptions if conditions != CLEAN]


@dataclass(frozen=True)
class ConditionSampler:
    """A mixture of clean conditions and findings.

    Any auto-exposure has converged. Frames under an everyday finding go through the real camera, with the motion blur
    of a random step.

    Attributes:
        findings: The findings. An everyday one is transferred to every scene. Any other that has a patch or a single
            lamp is sampled only in its own scene.
        finding_probability: The probability that a frame is rendered under a finding.
        camera: The camera settings of every frame.
    """

    findings: Sequence[Finding] = ()
    finding_probability: float = 0.0
    camera: CameraSettings = field(default_factory=CameraSettings)

    @cached_property
    def cache_suffix(self) -> str:
        """The file name suffix that distinguishes its frames from another sampler's. It is empty for the default."""
        if not self.findings and self.camera == CameraSettings():
            return ""
        perturbations = [
            (finding.rollout_spec.episode.scene, list(map(asdict, get_perturbed_conditions(finding))))
            for finding in self.findings
        ]
        perturbations += [("", [asdict(item.conditions) for item in group]) for group in self._everyday_failures]
        return f"-{compute_hash(self.finding_probability, perturbations, self.camera.model_dump())[:12]}"

    @property
    def decals(self) -> list[Decal]:
        """The distinct patches of the findings."""
        decals = (finding.rollout_spec.conditions.decal for finding in self.findings)
        return list(dict.fromkeys(filter(None, decals)))

    def build_scene_instance(self, scene_name: str, robot: Robot) -> SceneInstance:
        """Generates the procedural scene `scene_name` for `robot`, with the camera's lamp color."""
        return SceneInstance(generate_scene(scene_name), robot, self.camera.tint)

    @cached_property
    def _everyday_failures(self) -> list[list[EverydayFailure]]:
        return [list_everyday_failures(finding) for finding in self.findings if is_everyday(finding)]

    def _sample_everyday_conditions(self, lamp_names: Sequence[str], rng: np.random.Generator) -> Conditions:
        failures = self._everyday_failures[rng.integers(len(self._everyday_failures))]
        return failures[rng.integers(len(failures))].transfer_conditions(lamp_names, rng)

    def sample_conditions(
        self, scene_name: str, count: int, rng: np.random.Generator, lamp_names: Sequence[str] = ()
    ) -> list[Conditions]:
        """Samples the conditions of `count` frames in the scene `scene_name`, whose lamps are `lamp_names`.

        With everyday findings, half of the other frames have the real camera under nominal light.
        """
        candidates = [
            conditions
            for finding in self.findings
            if not is_everyday(finding) and finding.is_applicable_to(scene_name)
            for conditions in get_perturbed_conditions(finding)
        ]
        finding_count = len(candidates) + len(self._everyday_failures)
        variant_count = math.ceil(count * self.finding_probability / _FRAMES_PER_VARIANT)
        variants = [
            self._sample_everyday_conditions(lamp_names, rng) for _ in range(variant_count) if self._everyday_failures
        ]
        samples = []
        for _ in range(count):
            if finding_count and rng.random() < self.finding_probability:
                index = rng.integers(finding_count)
                samples.append(candidates[index] if index < len(candidates) else variants[rng.integers(variant_count)])
            else:
                samples.append(REAL_CAMERA_BASELINE if variants and rng.random() < 0.5 else CLEAN)
        return samples

    def _apply_auto_exposure(self, requests: list[FrameRequest], robot: Robot) -> list[FrameRequest]:
        brightnesses = GBufferCache(robot, METERING_RESOLUTION, SensorModel(), 0).measure_brightness(requests)
        exposures = map(self.camera.compute_target_exposure, brightnesses)
        return [
            request._replace(render_request=request.render_request._replace(exposure=exposure))
            for request, exposure in zip(requests, exposures, strict=True)
        ]

    def _render_plain_frames(
        self, scene: SceneInstance, views: Sequence[_View], resolution: Resolution
    ) -> list[tuple[FrameRequest, FrameBatch]]:
        requests = [
            FrameRequest(
                scene, conditions.lamps, RenderRequest(pose, conditions.level, seed, wallpaper=conditions.wallpaper)
            )
            for pose, conditions, seed, _ in views
        ]
        if self.camera.auto_exposure:
            requests = self._apply_auto_exposure(requests, scene.robot)
        frames = GBufferCache(scene.robot, resolution, SensorModel(), capacity_bytes=0).render_frames(requests)
        for frame, (_, lamps, request), view in zip(frames, requests, views, strict=True):
            decal, sensor = view.conditions.decal, SensorModel().apply_exposure(request.exposure)
            if decal:
                projection = scene.get_decal_projection(decal.placements, decal.ink, decal.tiled)
                frame.rgb[0] = projection.composite_decal(decal, request, sensor, lamps, frame)
            if view.objects:
                rasterizer.rasterize_objects(
                    view.objects,
                    scene.light_lookup,
                    request,
                    scene.robot,
                    sensor,
                    lamps,
                    frame.rgb[0],
                    frame.depth[0].copy(),
                )
        return list(zip(requests, frames, strict=True))

    def render_frames(
        self,
        scene: SceneInstance,
        poses: Sequence[Pose],
        resolution: Resolution,
        rng: np.random.Generator,
        objects: Sequence[Sequence[DynamicObject]] | None = None,
    ) -> tuple[list[FrameRequest], FrameBatch]:
        """Renders each pose under its own sample of the conditions, with any auto-exposure converged.

        Args:
            scene: The scene.
            poses: The camera poses.
            resolution: The frame size, in pixels.
            rng: Samples the conditions, the noise seeds, and the motion that blurs a real camera's frame.
            objects: The dynamic objects of each frame. They appear only in its colors.

        Returns:
            The request of each frame, and the frames.
        """
        sampled_conditions = self.sample_conditions(scene.name, len(poses), rng, scene.scene.lamps)
        views_by_conditions: dict[Conditions, dict[int, _View]] = defaultdict(dict)
        for index, (pose, conditions) in enumerate(zip(poses, sampled_conditions, strict=True)):
            view = _View(pose, conditions, int(rng.integers(2**32)), objects[index] if objects else ())
            views_by_conditions[conditions][index] = view
        rendered: dict[int, tuple[FrameRequest, FrameBatch]] = {}
        for conditions, views in views_by_conditions.items():  # The light is mixed once for each group.
            if not conditions.camera:
                rendered |= zip(views, self._render_plain_frames(scene, list(views.values()), resolution), strict=True)
                continue
            for index, view in views.items():
                previous_pose = _sample_previous_pose(view.pose, scene.robot, rng)
                rendered[index] = capture_still(
                    scene,
                    view.pose,
                    conditions,
                    view.noise_seed,
                    resolution,
                    objects=view.objects,
                    previous_pose=previous_pose,
                    settings=self.camera,
                )
        requests, frames = zip(*(rendered[index] for index in range(len(poses))), strict=True)
        return list(requests), FrameBatch(*map(np.concatenate, zip(*frames, strict=True)))


NOMINAL_SAMPLER = ConditionSampler()
