"""The geometry of a patch on its target, and the renderers of its views."""

from functools import cached_property, partial

import torch

from navstress.attacks.patch import view_sampling
from navstress.attacks.patch.pgd import sample_noise_texture
from navstress.attacks.patch.placement import select_placements
from navstress.attacks.patch.settings import PatchAttack
from navstress.attacks.patch.target import PatchTarget, sample_visibility
from navstress.core.records import Decal, Placement, RenderRequest
from navstress.core.seeding import create_rng, derive_seed
from navstress.imaging.decal import decode_texture, encode_texture
from navstress.imaging.decal_projection import ProjectedSurface


class PatchLayout:
    """The geometry of a patch on its target, which is independent of the detector.

    Args:
        target: The objects to attack.
        settings: The patch attack's settings.
        seed: The base seed, which is combined with the scene and the category.
        placements: Existing placements to reuse. If empty, they are selected from `settings`.
    """

    def __init__(
        self, target: PatchTarget, settings: PatchAttack, seed: int, placements: tuple[Placement, ...] = ()
    ) -> None:
        self.target = target
        self.settings = settings
        self.seed = derive_seed(seed, target.scene, target.category)
        self.visibility_samples = sample_visibility(target)
        self.placements = placements or select_placements(
            target, self.visibility_samples, settings, create_rng(self.seed, "placement")
        )
        self.tiled = settings.method == "camouflage"
        self.blend_mode = settings.ink or "blend"
        self.render_view = target.make_view_renderer(self.placements, self.blend_mode, self.tiled)

    @cached_property
    def areas(self) -> list[float]:
        """The surface area that each placement covers, in m²."""
        return [
            ProjectedSurface.from_placement(placement, partial(self.target.trace, placement.instance)).area
            for placement in self.placements
        ]

    def sample_noise_texture(self) -> torch.Tensor:
        """Returns a seeded noise texture with the configured size and initial opacity."""
        size = self.settings.texture_size
        tile_count = len(self.placements) if self.tiled else 1
        return sample_noise_texture(
            size * tile_count, size, self.settings.initial_opacity, create_rng(self.seed, "noise")
        )

    def sample_noise_like(self, texture: torch.Tensor) -> torch.Tensor:
        """Returns a seeded noise texture with the size and the opacity channel of `texture`."""
        noise = sample_noise_texture(texture.shape[2], texture.shape[1], 1, create_rng(self.seed, "noise"))
        return torch.cat([noise[:3], texture[3:]])

    def get_frontal_request(self, placement: Placement) -> RenderRequest:
        """Returns the request for an unoccluded view of `placement`, from the most frontal navigable position."""
        matching_samples = (samples for samples in self.visibility_samples if samples.instance == placement.instance)
        return view_sampling.select_frontal_view(next(matching_samples, self.visibility_samples[0]), placement)

    def make_decal(self, texture: torch.Tensor) -> Decal:
        """Returns the decal that applies `texture`, quantized to 8 bits, at these placements."""
        encoded_image = encode_texture(texture)
        opacity = round(decode_texture(encoded_image)[3].mean().item(), 4)
        return Decal(encoded_image, self.placements, self.blend_mode, self.tiled, round(sum(self.areas), 4), opacity)
