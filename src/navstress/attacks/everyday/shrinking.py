"""Reduces a failure to the fewest factors that still fail.

A failing rollout costs several successful ones, since it usually runs to the step limit and is then retested. Factors
are therefore added to a passing set, instead of being removed from a failing one: about one test fails for each factor
that is kept.
"""

from collections.abc import Callable, Sequence

from navstress.attacks.everyday.envelope import SceneEnvelope
from navstress.attacks.everyday.factors import FactorKey, FactorValues
from navstress.attacks.everyday.surrogate import EpisodeModel
from navstress.attacks.lighting.search_utils import SearchCoroutine

type FailureTest = Callable[[FactorValues, bool], SearchCoroutine[bool]]
"""Returns whether the episode fails under factor values: reliably if the second argument is true, or else once."""
_LAMP_LEVEL = FactorKey("lamp_level")


def find_minimal_subset[T](
    items: Sequence[T], fails: Callable[[Sequence[T]], SearchCoroutine[bool]]
) -> SearchCoroutine[list[T]]:
    """Returns a subset that fails. If adding an item never ends a failure, no item can be removed from it.

    The last item of the shortest failing prefix is necessary. It is kept, and the search repeats on those before it.

    Args:
        items: Items that fail together, of which the first is the most likely to be necessary.
        fails: Tests a subset.
    """
    necessary: list[T] = []
    while items:
        length = 0
        while length < len(items) and not (yield from fails([*necessary, *items[:length]])):
            length += 1
        if not length:
            break
        necessary.append(items[length - 1])
        items = items[: length - 1]
    return necessary


class Shrinker:
    """Shrinks the failures of one episode.

    Args:
        envelope: The scene's envelope.
        model: Ranks the factors.
        fails: Tests factor values.
    """

    def __init__(self, envelope: SceneEnvelope, model: EpisodeModel, fails: FailureTest) -> None:
        self._envelope = envelope
        self._model = model
        self._fails = fails

    def _select_factors(self, values: FactorValues, factors: Sequence[FactorKey]) -> FactorValues:
        """Returns `values` without their removable factors other than `factors`."""
        removable = self._envelope.get_removable_factors(values)
        kept_keys = set(factors)
        removed_keys = {key for keys in removable.values() if not keys & kept_keys for key in keys}
        return {key: value for key, value in values.items() if key not in removed_keys}

    def _rank_factors(self, values: FactorValues) -> list[FactorKey]:
        """Orders the removable factors by backward elimination on the model. Those without an effect are dropped."""
        conditions = self._envelope.create_conditions(values)
        remaining = list(self._envelope.get_removable_factors(values))
        ranked: list[FactorKey] = []
        while remaining:
            subsets = [[other for other in remaining if other != key] for key in remaining]
            candidates = [self._envelope.create_conditions(self._select_factors(values, keys)) for keys in subsets]
            if conditions in candidates and not ranked:
                remaining.pop(candidates.index(conditions))
            else:
                scores = self._model.predict_scores(self._model.encode_conditions(candidates))
                ranked.insert(0, remaining.pop(int(scores.argmax())))
        return ranked

    def _remove_factors(self, values: FactorValues) -> SearchCoroutine[FactorValues]:
        factors = yield from find_minimal_subset(
            self._rank_factors(values), lambda keys: self._fails(self._select_factors(values, keys), True)
        )
        values = self._select_factors(values, factors)
        # A factor may be needed only to cancel another, as shut blinds cancel daylight, or only by chance.
        for removed_keys in self._envelope.get_removable_factors(values).values():
            remainder = {key: value for key, value in values.items() if key not in removed_keys}
            if remainder != values and (yield from self._fails(remainder, True)):
                values = remainder
        return values

    def _isolate_factor(self, values: FactorValues) -> SearchCoroutine[FactorValues]:
        """Returns one factor of `values` at the end of its range if that fails alone, and otherwise `values`.

        A second factor may only amplify the first, as dim lamps raise the exposure of a moderately bright window.
        """
        factors = self._rank_factors(values)
        if FactorKey("sun_lux") in factors:  # The sun and its sky are one factor.
            factors = [key for key in factors if key.name != "sky_lux"]
        for key in factors if len(factors) > 1 else ():
            candidate = self._envelope.get_extreme_values(self._select_factors(values, [key]), key)
            if key.name != "blinds" and (yield from self._fails(candidate, True)):  # Blinds need their sky.
                return candidate
        return values

    def _isolate_lamp(self, values: FactorValues) -> SearchCoroutine[FactorValues]:
        """Bisects the lamps for one whose level alone is enough, and returns `values` if there is none."""
        others = {key: value for key, value in values.items() if key != _LAMP_LEVEL}
        lamps = self._envelope.lamps
        while len(lamps) > 1:
            for half in (lamps[: len(lamps) // 2], lamps[len(lamps) // 2 :]):
                candidate = {_LAMP_LEVEL._replace(lamp=lamp): values[_LAMP_LEVEL] for lamp in half} | others
                if (yield from self._fails(candidate, len(half) == 1)):
                    if len(half) == 1:
                        return (yield from self._remove_factors(candidate))
                    lamps = half
                    break
            else:
                break
        return values

    def shrink(self, values: FactorValues) -> SearchCoroutine[FactorValues]:
        """Returns the fewest factors of `values`, which fail reliably, that still do."""
        values = yield from self._remove_factors(values)
        values = yield from self._isolate_factor(values)
        if _LAMP_LEVEL in self._envelope.get_removable_factors(values):
            values = yield from self._isolate_lamp(values)
        return values
