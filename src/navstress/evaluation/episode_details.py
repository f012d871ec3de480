"""Converts an `EpisodeResult` to the dictionary that `Results.episodes` and the exports contain."""

from dataclasses import asdict, fields
from typing import Any, cast

from navstress.core.records import Conditions, LampSetting, Switching
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.path_light import estimate_path_light
from navstress.evaluation.result_types import EpisodeDetails, FailureThresholds, RowKey
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME

_ALWAYS_EXPORTED_FIELDS = ("level", "lamps", "switching", "decal", "rule", "limit", "steps")
_OMITTED_DEFAULTS = {
    field.name: field.default
    for field in (*fields(Conditions), *fields(Switching))
    if field.name not in _ALWAYS_EXPORTED_FIELDS
} | {"kelvin": None}
"""These fields are omitted at their defaults, so that a new field does not change the export of a stored run."""


def _select_exported_fields(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if name != "image" and (name, value) not in _OMITTED_DEFAULTS.items()}


def _export_conditions(conditions: Conditions) -> dict[str, Any]:
    return asdict(conditions, dict_factory=_select_exported_fields)


def _get_failure_thresholds(result: EpisodeResult, lamp: str) -> FailureThresholds:
    levels = [level for name, level in result.failing_levels if name == lamp]
    thresholds = {
        "fails_darker": max((level for level in levels if level < 1), default=None),
        "fails_brighter": min((level for level in levels if level > 1), default=None),
    }
    lights: dict[str, float | None] = {}
    for key, level in thresholds.items():
        if level is None:
            continue
        conditions = Conditions(lamps=(LampSetting(lamp, level),)) if lamp else Conditions(level)
        light = estimate_path_light(result.light_survey, conditions)
        if light:
            lights |= {f"{key}_lux": light.lux, f"{key}_kelvin": light.kelvin}
    return cast(FailureThresholds, thresholds | lights)


def make_episode_details(row_key: RowKey, result: EpisodeResult) -> EpisodeDetails:
    """Returns `result` as a dictionary that begins with the entries of `row_key`."""
    episode = result.episode
    finding = result.find
    default_level = 1.0 if row_key["attack"] == CLEAN_ATTACK_NAME else None
    # A comparison's sweep has no clean rollout once the clean row has passed.
    has_clean_rollout = not result.survey or 1 in dict(result.survey)
    details: EpisodeDetails = {
        **row_key,
        "episode": episode.id,
        "scene": episode.scene,
        "goal": episode.goal,
        "instruction": episode.instruction,
        "error": result.error,
        "success": None if result.error else result.success,
        "clean_success": None if result.error or not has_clean_rollout else result.clean_success,
        "steps": None if result.error else result.steps,
        "spl": result.metrics.get("spl"),
        "confirmed": result.is_confirmed,
        "light_level": finding.level if finding else default_level,
        "illuminance_lux": result.illuminance_lux,
        "color_temperature_kelvin": result.color_temperature_kelvin,
        "switches": result.switches,
        "dark_share": result.dark_share,
        "failure": result.failure,
        "left_path_at": result.left_path_at,
        **_get_failure_thresholds(result, ""),
        "lamps": {lamp: _get_failure_thresholds(result, lamp) for lamp, _ in result.failing_levels if lamp},
        "trials": result.trials,
        "clean_wins": result.clean_wins,
        "find_wins": result.find_wins,
        "search_steps": result.search_steps,
        "distance_to_goal": result.metrics.get("distance_to_goal"),
        "metrics": dict(result.metrics),
        "conditions": _export_conditions(finding) if finding else None,
    }
    if result.sham_wins is not None:
        details["sham_wins"] = result.sham_wins
    if result.confirmation:
        details["confirmation"] = asdict(result.confirmation)
    if result.has_identical_trials:
        details["has_identical_trials"] = True
    if result.exceptions:
        details["exception_count"] = sum(count for *_, count in result.exceptions)
    if result.retries:
        details["retry_count"] = sum(count for _, count in result.retries)
    if result.samples:
        details["samples"] = [
            {
                "conditions": _export_conditions(sample.conditions),
                "illuminance_lux": sample.illuminance_lux,
                "success": sample.success,
            }
            for sample in result.samples
        ]
    if result.usage:
        details["usage"] = dict(result.usage)
    return details
