"""Fixed corruptions as attacks. Each makes one proposal, and so gets the same controls as a search."""

from typing import ClassVar, override

import numpy as np
from pydantic import Field, field_validator

from navstress.attacks.base import BaseAttack, NameList
from navstress.core.actuation_noise import ACTUATION_NOISE_MODELS
from navstress.core.contracts import Capability, Proposal, Search
from navstress.core.records import MAX_SEVERITY, Conditions, Corruption
from navstress.imaging.corruptions import SENSOR_CORRUPTIONS

_CORRUPTION_NAMES = (*SENSOR_CORRUPTIONS, *ACTUATION_NOISE_MODELS)
_NAMES_WITHOUT_SEVERITY = ("lower-fov", "camera-crack", *ACTUATION_NOISE_MODELS)


def _parse_corruption(spec: str) -> tuple[str, int]:
    """Parses NAME or NAME:SEVERITY. The default severity is the maximum."""
    name, separator, severity = (token.strip() for token in spec.partition(":"))
    if name not in _CORRUPTION_NAMES:
        raise ValueError(f"{name!r} is not one of {', '.join(_CORRUPTION_NAMES)}")
    if not separator:
        return name, MAX_SEVERITY
    if name in _NAMES_WITHOUT_SEVERITY:
        raise ValueError(f"{name} has no severity, got {spec!r}")
    if severity not in map(str, range(1, MAX_SEVERITY + 1)):
        raise ValueError(f"the severity of {name} must be an integer from 1 to {MAX_SEVERITY}, got {severity!r}")
    return name, int(severity)


class _CorruptionAttack(BaseAttack):
    """An attack that applies one corruption, optionally combined with others.

    Attributes:
        also: Additional corruptions, each with an optional severity, as in `motor-failure,speckle-noise:2`.
    """

    name: ClassVar[str]

    also: NameList = ()

    @field_validator("also")
    @classmethod
    def _reject_duplicates(cls, specs: tuple[str, ...]) -> tuple[str, ...]:
        names = [cls.name, *(_parse_corruption(spec)[0] for spec in specs)]
        if len(set(names)) < len(names):
            raise ValueError(f"a corruption is listed twice in {', '.join(names)}")
        return specs

    @property
    @override
    def required_capabilities(self) -> frozenset[Capability]:
        return self.needs.union(*(CORRUPTIONS[_parse_corruption(spec)[0]].needs for spec in self.also))

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes the corruptions once.

        A corruption has the same seed throughout an episode: alone or combined, at any severity and in every trial.
        """
        seeds = dict(zip(_CORRUPTION_NAMES, rng.integers(2**31, size=len(_CORRUPTION_NAMES)).tolist(), strict=True))
        selected = sorted([(self.name, getattr(self, "severity", MAX_SEVERITY)), *map(_parse_corruption, self.also)])
        corruptions = tuple(Corruption(name, severity, seeds[name]) for name, severity in selected)
        yield Proposal([Conditions(corruptions=corruptions)])


class _GradedCorruptionAttack(_CorruptionAttack):
    """A corruption attack with a `severity` from 1 to 5.

    Attributes:
        severity: The strength, for the corruptions that have one, as in `spatter.severity=3`.
    """

    severity: int = Field(MAX_SEVERITY, ge=1, le=MAX_SEVERITY, strict=True)


def _create_attack_class(name: str) -> type[BaseAttack]:
    base_class = _CorruptionAttack if name in _NAMES_WITHOUT_SEVERITY else _GradedCorruptionAttack
    namespace = {
        "name": name,
        "needs": frozenset({"vary motion"} if name in ACTUATION_NOISE_MODELS else ()),
        "__module__": __name__,
    }
    return type(name.title().replace("-", ""), (base_class,), namespace)


CORRUPTIONS = {name: _create_attack_class(name) for name in _CORRUPTION_NAMES}
