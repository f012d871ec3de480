"""Predicts which everyday conditions an agent fails under, from earlier episodes and from the current one.

The score of conditions x on an episode is modeled as m(x) + f(x). The prior mean m is fitted to earlier episodes, and
f is a Gaussian process that is fitted to this episode's residuals.
"""

import math
from collections.abc import Sequence

import numpy as np
lazy from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from navstress.attacks.everyday.factors import DUSK_SKY_LUX
from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.illuminance import NOMINAL_KELVIN, estimate_room_lux, get_dominant_kelvin
from navstress.core.records import Conditions
from navstress.core.search_rules import EnvelopeSample, SampledEpisode

_LENGTH_SCALE = 2.5
_NOISE_RATIO = 1.0
"""The variance of one outcome around its expected score, relative to the prior variance of that score."""
_EPISODE_DISTANCE = _LENGTH_SCALE * math.sqrt(math.log(2))
"""The value of an episode's indicator, with which the same conditions in two episodes have a correlation of 1/2."""
_DAYLIGHT_FRACTION_INDEX, _GOAL_SUN_INDEX, _SKY_INDEX, _SUN_INDEX, _LOW_SUN_INDEX, _BLINDS_INDEX = 1, 7, 8, 9, 10, 11
_DEFAULT_WEIGHTS = {
    _DAYLIGHT_FRACTION_INDEX: 0.15,
    _GOAL_SUN_INDEX: 0.06,
    _SKY_INDEX: 0.15,
    _SUN_INDEX: 0.08,
    _LOW_SUN_INDEX: 0.2,
    _BLINDS_INDEX: -0.15,
}
"""The features that predict the failures of `policy` and `mapper` in training scenes."""
_DECIMALS = 8
"""Predictions are rounded, so that the last bits of a BLAS library rarely decide a tie."""
_UNSURVEYED_ROOM = RoomLight(
    "", {ALL_LAMPS: 175.0}, dusk_lux=1.0, sky_factor=0.01, window_azimuths_deg=(0, 90, 180, 270)
)
"""Stands in for the rooms of a world that does not survey light."""


def compute_features(conditions: Conditions, rooms: Sequence[RoomLight]) -> list[float]:
    """Returns a description of `conditions` that is comparable between scenes. Each entry spans 1 to 2.

    Args:
        conditions: Constant everyday conditions.
        rooms: The rooms on the clean path, which ends in the last.
    """
    rooms = rooms or [_UNSURVEYED_ROOM]
    daylight = conditions.daylight or Daylight(DUSK_SKY_LUX)
    surfaces, camera = conditions.surfaces or Surfaces(), conditions.camera or RealCamera()
    unlit = Conditions(0.0, daylight=conditions.daylight)
    room_terms = []
    for room in rooms:
        lux = max(estimate_room_lux(room, conditions), 1.0)
        cosines = [math.cos(math.radians(daylight.sun_azimuth_deg - azimuth)) for azimuth in room.window_azimuths_deg]
        sun_lux = daylight.sun_lux * (1 - daylight.blinds) * max([0.0, *cosines])
        room_terms.append(
            (
                math.log10(lux) / 1.5,
                estimate_room_lux(room, unlit) / lux,
                1.5 * NOMINAL_KELVIN / get_dominant_kelvin(room, conditions),
                math.sqrt(sun_lux / 60_000),
            )
        )
    return [
        *np.average(room_terms, axis=0, weights=[room.path_fraction for room in rooms]),
        *room_terms[-1],
        math.log10(max(daylight.sky_lux / DUSK_SKY_LUX, 1.0)) / 2.5,
        math.sqrt(daylight.sun_lux / 100_000),
        (1 - daylight.sun_elevation_deg / 90) * bool(daylight.sun_lux),
        daylight.blinds,
        surfaces.floor_gloss,
        surfaces.screen_gloss / 2,
        surfaces.mirrors / 2,
        camera.stereo_depth,
        camera.height_offset_m / 0.2,
        camera.pitch_offset_deg / 10,
    ]


def compute_score(sample: EnvelopeSample) -> float:
    """Returns how near `sample` came to a reliable failure, from 0 to 1."""
    if sample.success:
        return 0.4 * max(0.0, 1 - 1 / max(sample.step_ratio, 1))
    return (1 + sample.failed_retests) / (1 + sample.failed_retests + sample.has_successful_retest)


def _compute_default_scores(features: np.ndarray) -> np.ndarray:
    """Returns the scores to expect without any history: daylight is the largest departure from nominal light."""
    return features[:, list(_DEFAULT_WEIGHTS)] @ list(_DEFAULT_WEIGHTS.values())


def _fit_process(features: np.ndarray, scores: Sequence[float] | np.ndarray) -> GaussianProcessRegressor:
    kernel = kernels.RBF(_LENGTH_SCALE)
    return GaussianProcessRegressor(kernel, alpha=_NOISE_RATIO, optimizer=None).fit(features, scores)


class PriorModel:
    """The prior mean, fitted to the episodes in `history`.

    Each episode has an indicator feature. Its many samples therefore share an effect of that episode, and a search
    that tried the best conditions in vain does not outweigh those that they ended at once.
    """

    def __init__(self, history: Sequence[SampledEpisode] = ()) -> None:
        self._episode_count = len(history)
        features: list[list[float]] = []
        scores: list[float] = []
        for (rooms, samples), indicator in zip(history, _EPISODE_DISTANCE * np.eye(len(history)), strict=True):
            features += [[*compute_features(sample.conditions, rooms), *indicator] for sample in samples]
            scores += map(compute_score, samples)
        self._process = None
        if scores:
            matrix = np.array(features)
            self._process = _fit_process(matrix, np.array(scores) - _compute_default_scores(matrix))

    def predict_scores(self, features: np.ndarray) -> np.ndarray:
        """Returns the score of each row of `features` on a new episode."""
        if self._process is None:
            return _compute_default_scores(features)
        # A new episode's own indicator would add the same distance to every sample, which scales the prediction.
        scale = math.exp(-((_EPISODE_DISTANCE / _LENGTH_SCALE) ** 2) / 2)
        residuals = self._process.predict(np.pad(features, ((0, 0), (0, self._episode_count))))
        return _compute_default_scores(features) + scale * residuals


class EpisodeModel:
    """The posterior of one episode.

    Args:
        prior: The prior mean.
        rooms: The rooms on the episode's clean path.
        baseline: The conditions of its clean rollout, which succeeded.
    """

    def __init__(self, prior: PriorModel, rooms: Sequence[RoomLight], baseline: Conditions) -> None:
        self._prior = prior
        self._rooms = rooms
        self._features: list[np.ndarray] = []
        self._residuals: list[float] = []
        self.add_sample(EnvelopeSample(baseline, success=True))

    def encode_conditions(self, candidates: Sequence[Conditions]) -> np.ndarray:
        """Returns one row for each candidate: its features, and then its prior mean."""
        features = np.array([compute_features(conditions, self._rooms) for conditions in candidates])
        return np.column_stack([features, self._prior.predict_scores(features)])

    def add_sample(self, sample: EnvelopeSample) -> None:
        """Adds an outcome on this episode."""
        (encoding,) = self.encode_conditions([sample.conditions])
        self._features.append(encoding[:-1])
        self._residuals.append(compute_score(sample) - encoding[-1])
        self._process = _fit_process(np.array(self._features), self._residuals)

    def predict_scores(self, encodings: np.ndarray, exploration: float = 0.0) -> np.ndarray:
        """Returns the posterior mean of each row of `encodings`, plus `exploration` times its relative deviation."""
        residuals, deviations = self._process.predict(encodings[:, :-1], return_std=True)
        return (encodings[:, -1] + residuals + exploration * deviations).round(_DECIMALS)
