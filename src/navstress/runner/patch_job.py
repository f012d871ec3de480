"""Creates patches. Each has an output directory from which its optimization resumes."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from navstress.adapters.bridge.errors import RemoteError
from navstress.attacks.patch.geometry_settings import PatchGeometrySettings
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.objective import DetectorObjective
from navstress.attacks.patch.optimization_loop import OptimizationResult, run_optimization
from navstress.attacks.patch.patch_io import PatchMetadata, read_patch, write_patch
from navstress.attacks.patch.problem import PatchOptimizer, PatchProblem
from navstress.attacks.patch.settings import PatchAttack
from navstress.components import fingerprints
from navstress.core.descriptors import DEFAULT_PATCH_DETECTOR, DetectorDescriptor
from navstress.core.errors import InputError, NavstressError, format_error
from navstress.core.redaction import redact_data
from navstress.core.robot import Resolution
from navstress.core.seeding import compute_hash
from navstress.evaluation.stored_records import format_changes
from navstress.imaging.sensor_model import encode_srgb
from navstress.perception.layers import resolve_precision
from navstress.runner.patch_context import PatchContext, is_file_spec
from navstress.sim.differentiable_path_tracer import DifferentiablePathTracer, PathTracedView
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.rendering.decals import DecalProjection
from navstress.utils.filesystem import lock_directory, sanitize_file_name
from navstress.utils.validation import flatten_dict, parse_resolution

PATCH_NAME = "patch.png"
_IDENTITY_NAME = "navstress-patch.json"
_CHECKPOINT_NAME = "checkpoint.pt"


@dataclass(frozen=True)
class PatchJob:
    """One patch for every object of a category in a scene.

    Attributes:
        context: The world and the detectors.
        scene_name: The scene.
        category: The goal category to hide.
        settings: The patch attack's settings.
        seed: The seed of the placement, the views and the initial texture.
        resolution: The frame size in pixels. The default is the detector's.
    """

    context: PatchContext
    scene_name: str
    category: str
    settings: PatchAttack
    seed: int = 0
    resolution: tuple[int, int] | None = None

    @property
    def detector_names(self) -> tuple[str, ...]:
        """The primary detector, followed by the ensemble."""
        return self.settings.detector or DEFAULT_PATCH_DETECTOR, *self.settings.ensemble

    @property
    def precision(self) -> str:
        """The detectors' precision, with "auto" resolved."""
        return resolve_precision(self.settings.precision)

    @functools.cached_property
    def _detectors(self) -> list[Any]:
        primary_name, *ensemble_names = self.detector_names
        if self.context.detector_bridge and not any(map(is_file_spec, self.detector_names)):
            raise InputError(f"bridge.detector needs a detector that is a FILE.py:Class, and this is {primary_name}.")
        with self.wrap_detector_errors():
            primary = self.context.get_detector(primary_name, self.precision, self.settings.input_size)
            return [primary, *(self.context.get_detector(name, self.precision, None) for name in ensemble_names)]

    @functools.cached_property
    def descriptor(self) -> DetectorDescriptor:
        """The optional members of the primary detector, which decides whether the target is hidden."""
        return DetectorDescriptor.from_detector(self._detectors[0])

    @functools.cached_property
    def size(self) -> Resolution:
        """The frame size, in pixels."""
        return parse_resolution(self.resolution or self.descriptor.resolution)

    @functools.cached_property
    def target(self) -> Any:
        """The world's `PatchTarget`."""
        return self.context.get_patch_target(self.scene_name, self.category, self.size)

    @property
    def has_meshes(self) -> bool:
        """Whether the target has meshes, and not only frames."""
        return isinstance(self.target, SimPatchTarget)

    @functools.cached_property
    def provided_patch(self) -> tuple[torch.Tensor | None, PatchMetadata | None]:
        """The (4, H, W) texture and the metadata of `settings.image`, scaled to at most `settings.opacity` if set."""
        if not self.settings.image:
            return None, None
        texture, metadata = read_patch(self.settings.image)
        if self.settings.opacity:
            texture[3] *= self.settings.initial_opacity / texture[3].max().clamp_min(1 / 255)
        return texture, metadata

    @functools.cached_property
    def layout(self) -> PatchLayout:
        """The patch's placements. A saved patch keeps its geometry and, in its own scene, its placements."""
        settings, metadata = self.settings, self.provided_patch[1]
        if metadata is None:
            return PatchLayout(self.target, settings, self.seed)
        is_same_target = (metadata.scene, metadata.target) == (self.scene_name, self.category)
        keeps_placements = is_same_target and not settings.overrides_placement
        if metadata.tiled and not keeps_placements:
            raise InputError(
                f"{settings.image} is camouflage, and fits only where it is on the {metadata.target} of "
                f"{metadata.scene}."
            )
        geometry = {key: getattr(settings, key) or getattr(metadata, key) for key in PatchGeometrySettings.model_fields}
        settings = settings.model_copy(update=geometry | {"method": "camouflage" if metadata.tiled else "fast"})
        return PatchLayout(self.target, settings, self.seed, metadata.placements if keeps_placements else ())

    @property
    def decal_projection(self) -> DecalProjection:
        """The projection of the patch onto the scene's meshes. It needs `has_meshes`."""
        return self.target.stage.get_decal_projection(self.layout.placements, self.layout.blend_mode, self.layout.tiled)

    @functools.cached_property
    def problem(self) -> PatchProblem:
        """The views and the objective."""
        threshold = self.descriptor.resolve_threshold(self.settings.threshold, "patch.threshold")
        objective = DetectorObjective(self._detectors, self.category, threshold, self.settings.crops_views)
        return PatchProblem(self.layout, objective)

    @property
    def needs_optimization(self) -> bool:
        """Whether the texture is neither provided nor random."""
        return not self.settings.image and self.settings.method != "random"

    def make_random_texture(self) -> torch.Tensor:
        """Returns the random control, of shape (4, H, W). For a provided image it has that image's opacity."""
        texture = self.provided_patch[0]
        return self.layout.sample_noise_texture() if texture is None else self.layout.sample_noise_like(texture)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that the texture depends on. Its keys are stored."""
        settings = self.settings.model_dump(mode="json", exclude=self.settings.evaluation_keys)
        settings |= {"detector": self.detector_names[0], "precision": self.precision}
        settings |= fingerprints.hash_attack_files(settings)
        target = {"home": self.scene_name, "target": self.category, "seed": self.seed, "resolution": list(self.size)}
        code = {"navstress code": fingerprints.hash_package()}
        return redact_data(target | self.context.identity | flatten_dict(settings) | code)

    @property
    def name(self) -> str:
        """A directory name that is unique to the identity."""
        return sanitize_file_name(f"{self.scene_name[:80]} {self.category} {compute_hash(self.identity)[:8]}")

    @contextlib.contextmanager
    def wrap_detector_errors(self) -> Iterator[None]:
        """Converts an exception of a user's detector to a one-line error, and sends its output to standard error."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except Exception as cause:
            custom_names = [name for name in self.detector_names if ":" in name]
            is_remote = isinstance(cause, RemoteError) and self.context.detector_bridge
            if not custom_names or (isinstance(cause, NavstressError | OSError) and not is_remote):
                raise
            raise InputError(f"The detector {' or '.join(custom_names)} crashed: {format_error(cause)}") from cause

    @contextlib.contextmanager
    def lock_output_directory(self, output_directory: Path) -> Iterator[None]:
        """Locks `output_directory` for this patch.

        Raises:
            InputError: If it holds another patch, or anything else.
        """
        identity, identity_path = self.identity, output_directory / _IDENTITY_NAME
        with lock_directory(output_directory, _IDENTITY_NAME, "patch"), self.wrap_detector_errors():
            if not any((output_directory / name).exists() for name in (_CHECKPOINT_NAME, PATCH_NAME)):
                identity_path.write_text(json.dumps(identity, indent=1), encoding="utf-8")
            changes = format_changes(json.loads(identity_path.read_bytes()), identity)
            if changes:
                raise InputError(f"{output_directory} holds another patch ({changes}). Choose another directory.")
            yield

    def build_optimizer(self) -> PatchOptimizer:
        """Builds the optimizer of `settings.method`.

        Raises:
            InputError: If a detector has no gradients, or the renderer needs meshes that the world lacks.
        """
        for name, detector in zip(self.detector_names, self._detectors, strict=True):
            if not callable(DetectorDescriptor.from_detector(detector).candidates):
                raise InputError(f"A patch needs gradients, and {name} has no method candidates(image, category).")
        if self.settings.method == "camouflage":
            return self.problem.build_optimizer(self._make_camouflage_texture())
        if self.settings.pgd.renderer != "prb":
            return self.problem.build_optimizer()
        if not self.has_meshes:
            world_name = self.context.world_spec.display_name
            raise InputError(f"pgd.renderer = prb needs meshes, and {world_name} gives only frames.")
        tracer = DifferentiablePathTracer(self.target, self.decal_projection, self.settings.pgd.samples)
        return self.problem.build_optimizer(
            make_traced_view=lambda request, view: PathTracedView(tracer, request, view.target_mask)
        )

    def _make_camouflage_texture(self) -> torch.Tensor:
        """Returns the initial (4, H, W) texture, which has the object's own colors."""
        albedos = self.target.get_base_albedos(self.layout.placements)
        colors = torch.cat([torch.from_numpy(encode_srgb(albedo)).permute(2, 0, 1) for albedo in albedos], dim=2)
        texture = self.layout.sample_noise_texture()
        texture[:3] = torch.nn.functional.interpolate(colors[None], texture.shape[1:])[0]
        return texture

    def _resume_optimizer(self, completed_evaluations: int) -> PatchOptimizer:
        optimizer = self.build_optimizer()
        self.problem.objective.gradient_evaluations = completed_evaluations
        return optimizer

    def create_patch(
        self, output_directory: Path, should_stop: Callable[[], bool] = lambda: False
    ) -> OptimizationResult | None:
        """Optimizes the texture if necessary, and writes `patch.png`.

        Args:
            output_directory: A directory that `lock_output_directory` has locked.
            should_stop: Interrupts the optimization when it returns true.

        Returns:
            The texture as saved, in 8 bits, or None if the optimization was interrupted.
        """
        provided_texture, provided_metadata = self.provided_patch
        if self.needs_optimization:
            label = f"patch for the {self.category} of {self.scene_name}" if self.context.progress else None
            checkpoint_path = output_directory / _CHECKPOINT_NAME
            result = run_optimization(self._resume_optimizer, self.settings.passes, checkpoint_path, should_stop, label)
            provenance = {"detector": self.identity["detector"], "input_size": self.settings.input_size}
        else:
            texture = self.make_random_texture() if provided_texture is None else provided_texture
            result = OptimizationResult(texture, [], 0.0)
            provenance = provided_metadata.model_dump(include={"detector", "input_size"}) if provided_metadata else {}
        if result is None:
            return None
        metadata = PatchMetadata(
            scene=self.scene_name,
            target=self.category,
            placements=self.layout.placements,
            tiled=self.layout.tiled,
            **self.layout.settings.model_dump(include=PatchGeometrySettings.model_fields.keys() - {"coverage"}),
            coverage=self.layout.settings.surface_coverage,
            **provenance,
        )
        write_patch(result.texture, metadata, output_directory / PATCH_NAME)
        return result._replace(texture=read_patch(output_directory / PATCH_NAME)[0])
