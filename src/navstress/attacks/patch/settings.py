"""The patch attacks and their settings. This module does not import torch."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, override

import numpy as np
from pydantic import Field, model_validator

from navstress.attacks.base import BaseAttack, NameList, PreparationContext
from navstress.attacks.patch.geometry_settings import PatchGeometrySettings
from navstress.core.contracts import Capability, Proposal, Search
from navstress.core.errors import InputError
from navstress.core.records import Conditions, Decal, Episode
from navstress.utils.settings import Settings
lazy from navstress.attacks.patch.patch_io import read_patch

PatchMethod = Literal["fast", "paper", "random", "2d", "single-view", "camouflage"]
Coordinate = Annotated[float, Field(ge=-1000, le=1000)]
Length = Annotated[float, Field(ge=0.01, le=10)]

_DEFAULT_OPACITIES: dict[PatchMethod, float] = {
    "fast": 0.3,
    "paper": 0.6,
    "single-view": 0.6,
    "random": 0.8,
    "2d": 0.8,
    "camouflage": 1.0,
}


class ManualPlacement(Settings):
    """A placement that the user specifies, in scene coordinates.

    Attributes:
        centre: The patch's center (x, y, z), in meters.
        normal: The outward direction of the surface, of any nonzero length.
        size: The patch's width and height, in meters.
    """

    centre: tuple[Coordinate, Coordinate, Coordinate]
    normal: tuple[Coordinate, Coordinate, Coordinate]
    size: tuple[Length, Length]

    @model_validator(mode="after")
    def _validate_normal(self) -> Self:
        if not any(self.normal):
            raise ValueError("normal must not be zero")
        return self


class PgdSettings(Settings):
    """Projected gradient descent hyperparameters, for the "paper" method and the optimized baselines.

    Attributes:
        norm: The norm of the step and of the constraint.
        radius: The maximum distance of the color from its initialization, in units of 1/255 for "linf".
        step: The step size, in the same units.
        views: The number of views per step.
        opacity_stage: Whether the second half of the budget optimizes the opacity.
        renderer: "kept" for cached geometry and lighting, or "prb" for path replay backpropagation.
        samples: The samples per pixel for "prb".
    """

    norm: Literal["linf", "l2"] = "l2"
    radius: float = Field(5, gt=0)
    step: float = Field(1, gt=0)
    views: int = Field(5, ge=1, le=1000)
    opacity_stage: bool = True
    renderer: Literal["kept", "prb"] = "kept"
    samples: int = Field(16, ge=1, le=4096)


class FixedPatchAttack(BaseAttack):
    """An attack that proposes one fixed decal."""

    needs: ClassVar[frozenset[Capability]] = frozenset({"carry a patch"})

    decal: Decal

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes the decal once."""
        yield Proposal([Conditions(decal=self.decal)])


class PatchAttack(BaseAttack, PatchGeometrySettings):
    """The adversarial patch attack.

    A run optimizes one patch for each scene and goal category, and evaluates it as a `FixedPatchAttack`.

    Attributes:
        image: An optimized patch, or any PNG, JPEG or WebP of up to 64 megapixels, which is downscaled to 512 x 512.
            Optimization is then skipped.
        detector: As for `--detector`. The default is `detr`, or in a run the mapper's.
        input_size: The size, such as `400x300`, to which frames are resized for a Hugging Face detector. The default is
            the model's own, or in a run the mapper's.
        ensemble: Additional detectors, which alternate with the first between steps. Only the first is used for
            evaluation.
        precision: For the segmenter and Hugging Face detectors. `auto` is `bfloat16` if the processor supports it, and
            otherwise the slower `float32`.
        threshold: The minimum score at which the object counts as detected. The default is the detector's, or in a run
            the mapper's.
        method: `fast`, the patch paper's method, or one of its baselines.
        passes: The budget of gradient evaluations, one per image.
        crop: Whether gradients are computed on a crop around the target, where the detector allows it. By default only
            `fast` does so.
        everyday_conditions: Whether `fast` trains on, and `navstress patch` evaluates under, the everyday envelope. It
            applies in the built-in world.
        color_difference: A fixed limit on the mean CIEDE2000 color difference, for `fast`. The default is the lowest at
            which the patch hides the object in 90% of the new training views that have a detection without it.
        screened: The candidate views that `fast` scores per step without gradients, to train on the hardest. 0 disables
            this hard-example mining.
        opacity: The maximum opacity for `fast`, and the initial opacity for other methods. The default depends on the
            method. An `image` is scaled to reach it.
        texels: The texture's side length. The default is 128 for `fast`, 256 for `camouflage`, and otherwise 512.
        placement: `random` centers the patch on a random visible point of the surface.
        spot: A manual placement on one object of one scene, in scene coordinates.
        held_out: The number of views on which `navstress patch` evaluates.
        ring_views: The most ring views. The default is 16 for `fast` and `random`, and otherwise 160.
        control: Whether a run adds the `random-patch` baseline.
        pgd: The settings of projected gradient descent.
    """

    needs: ClassVar[frozenset[Capability]] = FixedPatchAttack.needs

    image: str | None = None
    detector: str | None = None
    input_size: str | None = Field(None, pattern=r"^\d+x\d+$")
    ensemble: NameList = ()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    threshold: float | None = Field(None, gt=0, lt=1)
    method: PatchMethod = "fast"
    passes: int = Field(700, ge=1, le=1_000_000, strict=True)
    crop: bool | None = None
    everyday_conditions: bool = True
    color_difference: float | None = Field(None, ge=0.5, le=100)
    screened: int = Field(0, ge=0, le=64, strict=True)
    opacity: float | None = Field(None, ge=1 / 255, le=1)
    texels: int | None = Field(None, ge=8, le=1024)
    placement: Literal["auto", "random"] = "auto"
    spot: ManualPlacement | None = None
    held_out: int = Field(50, ge=1, le=1000)
    ring_views: int | None = Field(None, ge=0, le=1000, strict=True)
    control: bool = True
    pgd: PgdSettings = PgdSettings()

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.image and not Path(self.image).is_file():
            raise ValueError(f"there is no file {self.image}")
        if self.image and (self.texels or self.method != "fast"):
            raise ValueError("image is applied without optimization, so it cannot be combined with method or texels")
        if self.color_difference and (self.image or self.method != "fast"):
            raise ValueError("color_difference limits a patch that method=fast optimizes, and applies to no other")
        if self.ring_views == 0 and self.trains_on_ring_views:
            raise ValueError(f"method={self.method} trains on the ring views, so ring_views must not be 0")
        if self.pgd.renderer == "prb" and self.method not in ("paper", "single-view"):
            raise ValueError(f"pgd.renderer=prb requires method=paper or method=single-view, got {self.method}")
        if self.spot and (self.placement == "random" or self.method == "camouflage"):
            raise ValueError("spot cannot be combined with placement=random or method=camouflage")
        return self

    @property
    @override
    def control_attacks(self) -> tuple[str, ...]:
        return ("random-patch",) if self.control else ()

    @property
    def initial_opacity(self) -> float:
        """The initial opacity, rounded down to a multiple of 1/255 so that the 8-bit patch does not exceed it."""
        return int(255 * (self.opacity or _DEFAULT_OPACITIES[self.method]) + 1e-6) / 255

    @property
    def overrides_placement(self) -> bool:
        """Whether any setting overrides the default placement."""
        return bool(self.spot or self.surface or self.coverage or self.max_area or self.placement == "random")

    @property
    def surface_coverage(self) -> float:
        """`coverage`, or its default. `fast` needs less color difference if it has the whole surface."""
        return self.coverage or (1.0 if self.method == "fast" and not self.image else 2 / 3)

    @property
    def crops_views(self) -> bool:
        """Whether a gradient is computed on the surroundings of the target only, where the detector allows it."""
        return self.method == "fast" if self.crop is None else self.crop

    @property
    def trains_on_ring_views(self) -> bool:
        """Whether the method is PGD. For any other, the ring views are only a metric."""
        return self.method not in ("fast", "random")

    @property
    def evaluation_keys(self) -> set[str]:
        """The fields that the texture does not depend on."""
        return {"held_out", "control", "everyday_conditions" if self.trains_on_ring_views else "ring_views"}

    @property
    def ring_view_count(self) -> int:
        """`ring_views`, or its default."""
        if self.ring_views is not None:
            return self.ring_views
        return 160 if self.trains_on_ring_views else 16

    @property
    def texture_size(self) -> int:
        """The width and height of one texture tile, in texels."""
        return self.texels or {"fast": 128, "camouflage": 256}.get(self.method, 512)

    @property
    @override
    def network_precision(self) -> str | None:
        return None if self.image else self.precision

    @override
    def check_goals(self, goals: Collection[str]) -> None:
        metadata = read_patch(self.image)[1] if self.image else None
        if metadata and set(goals) != {metadata.target}:
            raise InputError(f"{self.image} was made for a {metadata.target}. Add --set world.goals={metadata.target}.")

    @override
    def prepare(self, context: PreparationContext, episode: Episode) -> FixedPatchAttack:
        return FixedPatchAttack(decal=context.create_decal(self, episode, is_control=False))


class RandomPatchAttack(BaseAttack):
    """The control attack: noise with the placement, size and initial opacity of the patch attack.

    Attributes:
        patch: The patch whose placement, size and initial opacity the noise matches.
    """

    needs: ClassVar[frozenset[Capability]] = FixedPatchAttack.needs

    patch: PatchAttack = PatchAttack()

    @override
    def prepare(self, context: PreparationContext, episode: Episode) -> FixedPatchAttack:
        return FixedPatchAttack(decal=context.create_decal(self.patch, episode, is_control=True))
