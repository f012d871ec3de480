"""Random sampling of sizes, colors and materials."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from navstress.scenes.procedural.textures import sample_texture
from navstress.scenes.scene import Color, Material

Range = tuple[float, float]


@dataclass(frozen=True)
class StyleSampler:
    """Sampler of sizes, colors and materials.

    Attributes:
        rng: Random generator. The order of the calls determines the generated scene.
        split: "train" or "test", which selects the set of textures.
    """

    rng: np.random.Generator
    split: str

    def sample_uniform(self, low: float, high: float) -> float:
        """Samples uniformly from [low, high)."""
        return float(self.rng.uniform(low, high))

    def sample_bool(self, probability: float) -> bool:
        """Returns True with the given probability."""
        return bool(self.rng.random() < probability)

    def choose[T](self, options: Sequence[T]) -> T:
        """Samples one element of `options` uniformly."""
        return options[int(self.rng.integers(len(options)))]

    def sample_color(self, hue: Range = (0, 1), saturation: Range = (0, 0.6), value: Range = (0.3, 0.85)) -> Color:
        """Samples a color uniformly in gamma-encoded HSV and returns it as a linear RGB albedo.

        Args:
            hue: (low, high) range. Samples wrap around at 1.
            saturation: (low, high) range within [0, 1].
            value: (low, high) range within [0, 1].
        """
        display_rgb = colorsys.hsv_to_rgb(
            self.sample_uniform(*hue) % 1, self.sample_uniform(*saturation), self.sample_uniform(*value)
        )
        red, green, blue = (channel**2.2 for channel in display_rgb)
        return red, green, blue

    def sample_textured_material(self, pattern: str, color: Color, tile_size: float = 1.0) -> Material:
        """Samples a textured material.

        Args:
            pattern: Texture pattern, such as "wood".
            color: Linear RGB color that multiplies the texture.
            tile_size: Size of one texture repeat, in meters.
        """
        return Material(color, sample_texture(pattern, self.split, self.rng), tile_size)

    def sample_white(self) -> Material:
        """Samples an off-white material."""
        return Material(self.sample_color((0.08, 0.16), (0, 0.05), (0.88, 0.94)))

    def sample_black(self) -> Material:
        """Samples a near-black material."""
        return Material(self.sample_color(saturation=(0, 0.1), value=(0.08, 0.16)))

    def sample_steel(self) -> Material:
        """Samples a blue-gray material."""
        return Material(self.sample_color((0.55, 0.65), (0, 0.06), (0.5, 0.72)))

    def sample_paint(self) -> Material:
        """Samples an untextured material of any hue."""
        return Material(self.sample_color())

    def sample_wood(self, pattern: str = "wood", tile_size: float = 0.7) -> Material:
        """Samples a brown material whose texture `pattern` repeats every `tile_size` meters."""
        return self.sample_textured_material(
            pattern, self.sample_color((0.055, 0.095), (0.35, 0.62), (0.38, 0.85)), tile_size
        )

    def sample_cabinet_material(self) -> Material:
        """Samples a wood, white or painted material for a cabinet or a frame."""
        return self.choose(
            [
                self.sample_wood,
                self.sample_wood,
                self.sample_wood,
                self.sample_white,
                self.sample_white,
                self.sample_paint,
            ]
        )()

    def sample_fabric(self, patterns: Sequence[str] = ("weave",)) -> Material:
        """Samples a neutral or saturated fabric with one of the texture `patterns`."""
        is_neutral = self.sample_bool(0.35)
        color = self.sample_color((0.05, 0.14), (0, 0.3)) if is_neutral else self.sample_color(saturation=(0.25, 0.65))
        return self.sample_textured_material(self.choose(patterns), color, self.sample_uniform(0.4, 0.7))

    def sample_printed_fabric(self) -> Material:
        """Samples a plain, striped, plaid or lattice fabric."""
        return self.sample_fabric(("weave", "stripes", "plaid", "lattice"))

    def sample_porcelain(self) -> Material:
        """Samples a white material with probability 0.7, and a pastel one otherwise."""
        return (
            self.sample_white()
            if self.sample_bool(0.7)
            else Material(self.sample_color(saturation=(0.06, 0.2), value=(0.82, 0.92)))
        )

    def sample_wall_material(self, room_kind: str) -> Material:
        """Samples a wall material for a room of type `room_kind`."""
        is_warm = self.sample_bool(0.5)
        color = self.sample_color((0.07, 0.15) if is_warm else (0, 1), (0.03, 0.24), (0.74, 0.93))
        if room_kind == "bathroom":
            return self.sample_textured_material(
                self.choose(["tiles", "tiles", "bricks"]), color, self.sample_uniform(0.7, 1.2)
            )
        return self.sample_textured_material(self.choose(["plaster"] * 5 + ["stripes", "lattice", "bricks"]), color)

    def sample_floor_material(self, room_kind: str) -> Material:
        """Samples a tile, carpet or plank material for a room of type `room_kind`."""
        if room_kind == "bathroom" or (room_kind == "kitchen" and self.sample_bool(0.6)):
            color = self.sample_color((0.03, 0.16), (0, 0.3), (0.45, 0.85))
            return replace(
                self.sample_textured_material("tiles", color, self.sample_uniform(1.0, 1.8)), surface="hard floor"
            )
        if room_kind != "kitchen" and self.sample_bool(0.25):
            return self.sample_textured_material("weave", self.sample_color(saturation=(0.03, 0.22), value=(0.5, 0.8)))
        return replace(self.sample_wood("planks", self.sample_uniform(1.1, 1.6)), surface="hard floor")
