"""The types of the plain dictionaries that `Results` and the exports contain."""

from typing import Any, Literal, NotRequired, TypedDict

from navstress.evaluation.failure_modes import FailureMode


class RowKey(TypedDict):
    """The keys that identify a row.

    Attributes:
        agent: The agent's label.
        task: The task's name.
        attack: The attack's name, or "clean".
        variant: The attack's settings that differ from its defaults, as text.
    """

    agent: str
    task: str
    attack: str
    variant: str


class ExceptionCount(TypedDict):
    """The number of rollouts in which the agent raised `message` under `conditions`."""

    conditions: str
    message: str
    count: int


class RowSummary(RowKey):
    """The aggregate result of one attack on one agent and task, with the keys `agent`, `task`, `attack` and `variant`.

    Rates are fractions from 0 to 1, or None if no episode contributes. Each has a 95% confidence interval, from
    `NAME_low` to `NAME_high`. A metric is a mean over the episodes whose task and world measure it, or None. The keys
    `withheld`, `exceptions`, `retries`, `illuminance_lux` and `usage` are present only if some row has a value.

    Attributes:
        episodes: The number of evaluated episodes, including errors. Rates exclude errors, except that the agent's own
            exceptions count as failures.
        errors: The number of episodes that ended in an error.
        pending: The number of planned episodes that have not run.
        success_rate: The success of the rollouts that the attack returned.
        asr: The attack success rate: the fraction of clean successes in which the search saw a failure.
        asr_chance: The same, estimated for as many clean trials as the search makes attempts.
        asr_confirmed: The fraction of clean held-out successes that the findings remove beyond their controls.
        attacked_success: The held-out success under the findings, over all episodes.
        spl: Success weighted by path length.
        soft_spl: SPL with progress toward the goal instead of success.
        distance_to_goal: The final distance to the goal, in meters.
        sel: Success weighted by episode length.
        rooms_visited: The fraction of rooms that the agent visited.
        ndtw: Normalized dynamic time warping between the path and the reference route.
        sdtw: `ndtw` weighted by success.
        oracle_success: The success if the agent had stopped at its closest approach to the goal.
        withheld: Why `asr_confirmed` and `attacked_success` are None.
        exceptions: The agent's exceptions, by conditions and message.
        retries: The number of discarded attempts, by conditions.
        illuminance_lux: The `illuminance_lux` of each episode with a finding, by episode ID.
        usage: The totals of what the agent's model used in the rollouts of `total_steps`, such as `model_calls`.
        episode_length: The mean number of actions.
        confirmed_finds: The number of episodes with a confirmed finding.
        safe_from: With `safe_to`, the range of a sweep's levels that are shown to keep 90% of the clean success.
        search_steps: The agent steps of all searches.
        total_steps: The agent steps of all rollouts, including the controls. A rollout that rows share counts in each.
        homes: The number of scenes.
        privileged: Whether the agent reads a ground-truth sensor.
    """

    episodes: int
    errors: int
    pending: int
    success_rate: float | None
    success_rate_low: float | None
    success_rate_high: float | None
    asr: float | None
    asr_low: float | None
    asr_high: float | None
    asr_chance: float | None
    asr_chance_low: float | None
    asr_chance_high: float | None
    asr_confirmed: float | None
    asr_confirmed_low: float | None
    asr_confirmed_high: float | None
    attacked_success: float | None
    attacked_success_low: float | None
    attacked_success_high: float | None
    spl: float | None
    soft_spl: float | None
    distance_to_goal: float | None
    sel: float | None
    rooms_visited: float | None
    ndtw: float | None
    sdtw: float | None
    oracle_success: float | None
    withheld: NotRequired[str | None]
    exceptions: NotRequired[list[ExceptionCount] | None]
    retries: NotRequired[dict[str, int] | None]
    illuminance_lux: NotRequired[dict[str, float] | None]
    usage: NotRequired[dict[str, float] | None]
    episode_length: float | None
    confirmed_finds: int
    safe_from: float | None
    safe_to: float | None
    search_steps: int
    total_steps: int
    homes: int
    privileged: bool


class FailureThresholds(TypedDict):
    """The nearest light levels below and above 1 that failed every retest, or None.

    If the world reports its light, each level that is not None has its `_lux` and `_kelvin` too.
    """

    fails_darker: float | None
    fails_brighter: float | None
    fails_darker_lux: NotRequired[float]
    fails_darker_kelvin: NotRequired[float | None]
    fails_brighter_lux: NotRequired[float]
    fails_brighter_kelvin: NotRequired[float | None]


class EpisodeDetails(RowKey, FailureThresholds):
    """The result of one attack on one episode, with the keys `agent`, `task`, `attack` and `variant`.

    Attributes:
        episode: The episode's ID.
        scene: The scene's name.
        goal: The goal category.
        instruction: The text that the agent receives.
        error: Why there is no result, or None. With an error, `success`, `clean_success` and `steps` are None.
        success: Whether the rollout that the attack returned succeeded.
        clean_success: Whether the clean rollout succeeded.
        steps: The number of actions in the rollout that the attack returned.
        spl: Its success weighted by path length.
        confirmed: Whether the held-out trials confirm the finding.
        light_level: The finding's light level, 1 in the clean row, and None without a finding.
        illuminance_lux: Under the finding, the lowest mean illuminance, 0.75 m above the floor, of the rooms on the
            clean path. None without a finding, or if the world does not report it.
        color_temperature_kelvin: The color temperature of that room's light, or None.
        switches: The number of lamp switches in the finding.
        dark_share: The finding's fraction of dark steps.
        failure: The finding's failure mode.
        left_path_at: The first step, counted from 1, at which the finding changes the agent's action.
        fails_darker: With `fails_brighter`, the nearest light levels on each side of 1 that failed every retest.
            `fails_darker_lux`, `fails_darker_kelvin` and the same for `fails_brighter` give their light, if known.
        lamps: The same two levels for each single lamp, by name.
        trials: The number of held-out trials that the rates use.
        clean_wins: The held-out successes under clean conditions.
        find_wins: The held-out successes under the finding.
        search_steps: The agent steps of the search.
        distance_to_goal: The final distance to the goal, in meters.
        metrics: Every metric of the rollout that the attack returned.
        conditions: The finding's `Conditions` as a dictionary, without a patch's image.
        sham_wins: The held-out successes under the sham control. Present only if the finding looks ahead.
        confirmation: The same four counts over all held-out trials, with the `planned_trials` that confirm a
            finding. Present only if `trials` are fewer.
        has_identical_trials: Present, and true, only if the held-out trials did not differ.
        exception_count: The number of rollouts in which the agent raised. Present only if it is not 0.
        retry_count: The number of discarded attempts. Present only if it is not 0.
        samples: The `conditions`, `illuminance_lux` and `success` of each sample of an everyday attack.
        usage: The totals of what the agent's model used. Present only if the agent reports any.
    """

    episode: str
    scene: str
    goal: str
    instruction: str
    error: str | None
    success: bool | None
    clean_success: bool | None
    steps: int | None
    spl: float | None
    confirmed: bool
    light_level: float | None
    illuminance_lux: float | None
    color_temperature_kelvin: float | None
    switches: int
    dark_share: float
    failure: FailureMode | None
    left_path_at: int | None
    lamps: dict[str, FailureThresholds]
    trials: int
    clean_wins: int
    find_wins: int
    search_steps: int
    distance_to_goal: float | None
    metrics: dict[str, float]
    conditions: dict[str, Any] | None
    sham_wins: NotRequired[int]
    confirmation: NotRequired[dict[str, int | None]]
    has_identical_trials: NotRequired[bool]
    exception_count: NotRequired[int]
    retry_count: NotRequired[int]
    samples: NotRequired[list[dict[str, Any]]]
    usage: NotRequired[dict[str, float]]


class LevelSummary(RowKey):
    """One light level of a sweep, with the keys `agent`, `task`, `attack` and `variant`.

    Attributes:
        level: The multiplier of every lamp's output.
        illuminance_lux: The median over episodes of that of the dimmest room on the clean path, or None if the world
            does not report it.
        color_temperature_kelvin: The median color temperature of those rooms, or None.
        success: The success rate, with a 95% confidence interval from `success_low` to `success_high`.
    """

    level: float
    illuminance_lux: float | None
    color_temperature_kelvin: float | None
    success: float
    success_low: float
    success_high: float


class EnvelopeRow(RowKey):
    """One row of an operating envelope, with the keys `agent`, `task`, `attack` and `variant`.

    Each rate is a fraction or None, and has a 95% confidence interval from `NAME_low` to `NAME_high`.

    Attributes:
        kind: `all` for every sample, `range` for one range of one factor, or `worst` for the worst combination,
            whose figures come from the held-out scenes alone.
        ranges: The range of each factor that defines the row, such as `{"sun": "low"}`.
        samples: The number of samples in it.
        homes: The number of scenes that they are in.
        success: Their success rate.
        change: Their success minus that of their episodes' clean rollouts.
        contrast: For `worst`, their success minus that of the other samples of the same episodes.
        confirmed: For `worst`, whether the interval of `contrast` is below 0.
    """

    kind: Literal["all", "range", "worst"]
    ranges: dict[str, str]
    samples: int
    homes: int
    success: float | None
    success_low: float | None
    success_high: float | None
    change: float | None
    change_low: float | None
    change_high: float | None
    contrast: float | None
    contrast_low: float | None
    contrast_high: float | None
    confirmed: bool | None
