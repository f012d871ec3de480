"""The lighting paper's Texture-GA baseline: a genetic algorithm over the wall texture."""

from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from navstress.attacks.base import BaseAttack
from navstress.attacks.lighting.sila import compute_weighted_deviation
from navstress.core.contracts import Capability, Proposal, Search
from navstress.core.records import Conditions, WallTexture

_TILE_SIZE_RANGE = (0.4, 4.0)
_PALETTE_SIZE = 4


class _Genome(NamedTuple):
    """An indexed-color texture. A small palette keeps its contrast at a distance, where many colors average to gray.

    Attributes:
        palette: `_PALETTE_SIZE` x 3 sRGB colors in 0..1.
        pattern: A square array of indices into `palette`.
        tile_size: The side of one repetition on the wall, in meters.
    """

    palette: np.ndarray
    pattern: np.ndarray
    tile_size: float

    def to_conditions(self) -> Conditions:
        """Returns the conditions that apply this texture to the walls."""
        encoded = np.rint(255 * self.palette[self.pattern]).astype(np.uint8).tobytes().hex()
        return Conditions(wallpaper=WallTexture(encoded, round(self.tile_size, 3)))


def _cross_over_rows(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Takes each row from `first` or `second` with equal probability."""
    return np.where(rng.random((len(first), 1)) < 0.5, first, second)


class TextureGaAttack(BaseAttack):
    """A genetic algorithm whose fitness is SILA's loss, Eq. 9.

    Attributes:
        rollouts: The rollout budget. The default is SILA's maximum.
        population: The size of a generation, and the number of fittest genomes so far that can be parents.
        side: The number of cells along each side of the pattern.
        mutation: The probability that a pattern cell, or a channel of a palette color, is resampled.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset({"change walls"})

    rollouts: int = Field(40, ge=1, le=2000)
    population: int = Field(8, ge=2, le=200)
    side: Literal[1, 2, 4, 8, 16, 32] = 8
    mutation: float = Field(0.15, gt=0, le=1)

    def _sample_genome(self, rng: np.random.Generator) -> _Genome:
        pattern = rng.choice(_PALETTE_SIZE, (self.side, self.side), p=rng.dirichlet(np.ones(_PALETTE_SIZE)))
        palette = rng.beta(0.5, 0.5, (_PALETTE_SIZE, 3))
        tile_size = float(np.exp(rng.uniform(*np.log(_TILE_SIZE_RANGE))))
        return _Genome(palette, pattern, tile_size)

    def _sample_offspring(self, ranked_parents: list[_Genome], rng: np.random.Generator) -> _Genome:
        """Selects two parents by binary tournament, then applies row-wise crossover and mutation."""
        first, second = (ranked_parents[rng.integers(len(ranked_parents), size=2).min()] for _ in range(2))
        palette = _cross_over_rows(first.palette, second.palette, rng)
        pattern = _cross_over_rows(first.pattern, second.pattern, rng)
        random_genome = self._sample_genome(rng)
        palette = np.where(rng.random(palette.shape) < self.mutation, random_genome.palette, palette)
        pattern = np.where(rng.random(pattern.shape) < self.mutation, random_genome.pattern, pattern)
        tile_size = np.sqrt(first.tile_size * second.tile_size) * rng.lognormal(0, 0.2)
        return _Genome(palette, pattern, float(np.clip(tile_size, *_TILE_SIZE_RANGE)))

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes one generation at a time, and returns the conditions of the fittest genome."""
        scored: list[tuple[float, _Genome]] = []
        while len(scored) < self.rollouts:
            count = min(self.population, self.rollouts - len(scored))
            parents = [genome for _, genome in scored[: self.population]]
            if parents:
                generation = [self._sample_offspring(parents, rng) for _ in range(count)]
            else:
                generation = [self._sample_genome(rng) for _ in range(count)]
            rollouts = yield Proposal([genome.to_conditions() for genome in generation])
            scored += zip(map(compute_weighted_deviation, rollouts), generation, strict=True)
            scored.sort(key=lambda pair: -pair[0])
        _, fittest = scored[0]
        return fittest.to_conditions()
