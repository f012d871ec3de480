"""Loads the episodes and the findings of `regression.run`. Only stored data is read, and no code is imported."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from pydantic import TypeAdapter

from navstress.attacks.regression import RegressionAttack
from navstress.config.suite import Suite
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Conditions, Episode, RolloutSpec
from navstress.core.seeding import compute_hash
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.results import Results
from navstress.evaluation.sham import convert_to_schedule, looks_ahead
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.utils.validation import expand_user_path

_FINDINGS_ADAPTER = TypeAdapter(dict[str, list[Conditions]])
_FINDING_FILTERS: dict[str, Callable[[EpisodeResult], bool]] = {
    "unrefuted": lambda result: result.has_unrefuted_finding or not result.trials or result.has_identical_trials,
    "confirmed": lambda result: result.is_confirmed,
    "all": lambda result: True,
}


class RegressionSet(NamedTuple):
    """One task's episodes and findings in a stored run.

    Attributes:
        episodes: The episodes that the run evaluated, with or without a finding, numbered from 0.
        findings: The distinct findings of each episode that has any, mildest first, by episode ID.
        world: The fingerprint of the run's world.
        split: The run's `world.split`.
        seeds: The run's seeds.
    """

    episodes: list[Episode]
    findings: dict[str, list[Conditions]]
    world: str
    split: str
    seeds: frozenset[int]

    @property
    def fingerprint(self) -> str:
        """Identifies the findings by content, so that the stored run may move, and a change gives another row."""
        checksum = compute_hash(_FINDINGS_ADAPTER.dump_python(self.findings, mode="json", exclude_defaults=True))
        return f"{sum(map(len, self.findings.values()))} findings #{checksum[:8]}"

    def check_world(self, world: str) -> None:
        """Raises `InputError` unless `world` is the fingerprint of the world in which the findings were made."""
        if world != self.world:
            raise InputError(
                f"regression.run was made in the world {self.world}, and this run is in {world}. Its episodes need "
                "the same --world and its settings."
            )


def _select_rows(attack: RegressionAttack) -> list[AttackSummary]:
    if not attack.run:
        raise InputError("The attack regression needs the run with the findings: --set regression.run=DIR.")
    summaries = Results([expand_user_path(attack.run)]).attack_summaries
    rows = [row for row in summaries if row.attack != CLEAN_ATTACK_NAME]
    for kind, names in (("attack", attack.attacks), ("agent", attack.agents)):
        available = dict.fromkeys(getattr(row, kind) for row in rows)
        for name in names:
            if name not in available:
                raise UnknownNameError(f"{kind} in regression.run:", name, available)
        rows = [row for row in rows if not names or getattr(row, kind) in names]
    return rows


def _get_fixed_conditions(row: AttackSummary, result: EpisodeResult, finding: Conditions) -> Conditions:
    """Replaces a lookahead, whose switches depend on the agent, by the switches that it made in trial 0."""
    if not looks_ahead(finding):
        return finding
    rollout = row.load_rollout(RolloutSpec(result.episode, finding, 0, result.repeat))
    if rollout is None:
        raise InputError(f"regression.run lacks the rollout of its {row.label} finding in {result.episode.id}.")
    return convert_to_schedule(finding, rollout)


def _collect_episodes(rows: Sequence[AttackSummary]) -> list[Episode]:
    episodes: dict[str, Episode] = {}
    for row in rows:
        for result in row.valid_results:
            episode = result.episode
            if replace(episodes.setdefault(episode.id, episode), number=episode.number) != episode:
                raise InputError(
                    f"The agents in regression.run have different episodes with the ID {episode.id}. "
                    "Select one of them with regression.agents."
                )
    return sorted(episodes.values(), key=lambda episode: (episode.number, episode.id))


def _filter_episodes(episodes: list[Episode], suite: Suite, file_episodes: Sequence[Episode]) -> list[Episode]:
    """Keeps those that the suite's episode file, `world.homes` and `world.goals` select."""
    if file_episodes:  # The scenes and the goals have already been selected.
        file_keys = {(episode.id, episode.scene, episode.goal, episode.start) for episode in file_episodes}
        return [item for item in episodes if (item.id, item.scene, item.goal, item.start) in file_keys]
    homes, goals = suite.world.homes, suite.world.goals
    return [item for item in episodes if (not homes or item.scene in homes) and (not goals or item.goal in goals)]


def _build_regression_set(rows: Sequence[AttackSummary], episodes: list[Episode], selection: str) -> RegressionSet:
    identities = [row.agent_task.identity for row in rows]
    worlds = sorted({identity["world"] for identity in identities})
    if len(worlds) > 1:
        raise InputError(f"regression.run has the worlds {' and '.join(worlds)}. Select one with regression.agents.")
    episode_ids = {episode.id for episode in episodes}
    sizes: dict[str, dict[Conditions, float]] = defaultdict(dict)
    for row in rows:
        for result in row.valid_results:
            if result.find and result.episode.id in episode_ids and _FINDING_FILTERS[selection](result):
                conditions = _get_fixed_conditions(row, result, result.find)
                sizes[result.episode.id].setdefault(conditions, result.perturbation_size)
    if len({conditions.camera is None for group in sizes.values() for conditions in group}) > 1:
        raise InputError(
            "regression.run has findings with the real camera and without it, which need different controls. Select "
            f"one kind with regression.attacks, from {', '.join(dict.fromkeys(row.attack for row in rows))}."
        )
    return RegressionSet(
        [replace(episode, number=index) for index, episode in enumerate(episodes)],
        {episode_id: sorted(group, key=group.__getitem__) for episode_id, group in sorted(sizes.items())},
        worlds[0],
        identities[0]["world.split"],
        frozenset(identity["seed"] for identity in identities),
    )


def load_regression_sets(suite: Suite, file_episodes: Mapping[str, Sequence[Episode]]) -> dict[str, RegressionSet]:
    """Returns the episodes and the findings of `regression.run` by task, or nothing if `suite` lacks that attack.

    Args:
        suite: The suite. Its default tasks are those of the stored run.
        file_episodes: The suite's tasks, each with its episodes from an episode file, if there is one.

    Raises:
        InputError: If `regression.run` is not a run, or has none of the selected tasks, episodes or findings.
    """
    if "regression" not in suite.attacks:
        return {}
    attack = cast(RegressionAttack, suite.build_attack("regression"))
    rows_by_task: dict[str, list[AttackSummary]] = defaultdict(list)
    for row in _select_rows(attack):
        if row.valid_results:
            rows_by_task[row.agent_task.task].append(row)
    has_own_tasks = "tasks" in suite.model_fields_set or suite.episode_file
    regression_sets = {}
    for task in list(file_episodes if has_own_tasks and rows_by_task else rows_by_task):
        if task not in rows_by_task:
            raise UnknownNameError("task in regression.run:", task, rows_by_task)
        rows = rows_by_task[task]
        episodes = _filter_episodes(_collect_episodes(rows), suite, file_episodes.get(task, ()))
        if not episodes:
            raise InputError(
                f"{attack.run} has none of the {task} episodes selected by the episode file, world.homes or goals."
            )
        regression_sets[task] = _build_regression_set(rows, episodes, attack.findings)
    if not any(regression.findings for regression in regression_sets.values()):
        kind = "finding" if attack.findings == "all" else f"{attack.findings} finding"
        hint = "" if attack.findings == "all" else " regression.findings=all also runs any that did not recur."
        raise InputError(f"{attack.run} has no {kind} in the selected attacks, agents and episodes.{hint}")
    return regression_sets


def remove_run_path(suite: Suite) -> Suite:
    """Returns `suite` with only the last component of `regression.run`, since a run stores no local path."""
    table = suite.attack_tables["regression"]
    attack_tables = suite.attack_tables | {"regression": table | {"run": Path(str(table["run"])).name}}
    return suite.model_copy(update={"attack_tables": attack_tables})


def select_unbiased_seed(suite: Suite, regression_sets: Iterable[RegressionSet]) -> Suite:
    """Returns `suite` with a seed that selected none of the findings, whose trials would repeat their chance failures.

    Raises:
        InputError: If `suite` sets such a seed itself.
    """
    used_seeds = {seed for regression in regression_sets for seed in regression.seeds}
    if "seed" not in suite.model_fields_set:
        # A regression run's findings were first selected with a lower seed, which it does not store.
        return suite.model_copy(update={"seed": max(used_seeds) + 1})
    if suite.seed in used_seeds:
        raise InputError(
            f"regression.run selected its findings with seed {suite.seed}, so that seed is biased against the agent "
            "that it ran. Set another seed, or none."
        )
    return suite
