"""The gate on a drop in success, decided block by block so that a comparison can stop early.

As in `drop_gate`, a pass needs every condition to pass, so only failing is corrected for their number.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from navstress.evaluation.drop_gate import format_change, format_floor_reason, format_location, get_condition_noun
from navstress.evaluation.gates import FALSE_ALARM_RATE, GateResult, GateStatus
from navstress.evaluation.paired_outcomes import ComparedCondition, Pair, PairChanges
from navstress.evaluation.sequential_bounds import SequentialCounts
from navstress.evaluation.statistics import Estimate

FALSE_PASS_RATE = 0.035
"""The nominal probability of passing a drop above the limit. The test is asymptotic, so this is set under 5%."""


class ConditionTest:
    """The sequential test of one condition: a row, or one of its light levels or factor ranges.

    A scene's episodes form a cluster. A block with only one scene, or with no new one, says nothing more about other
    scenes. Each of its episodes is then a cluster, and the result holds only for the tested scenes.

    Args:
        max_drop: The limit, as a fraction of all episodes.
        confidence: The two-sided confidence of the interval that is reported, and that can fail the gate.

    Attributes:
        pairs: The outcomes so far.
        has_episode_clusters: Whether some clusters are single episodes of a shared scene.
        decided_at: The number of episodes at which `status` was reached.
    """

    def __init__(self, max_drop: float, confidence: float) -> None:
        self._max_drop = max_drop
        self._confidence = confidence
        self._look = 0
        self._scene_clusters: dict[str, int] = {}
        self._sums = np.zeros((0, len(PairChanges._fields) + 1))
        """The sum of each of `PairChanges`, and then the episode count, for each cluster."""
        self.pairs: list[Pair] = []
        self.status: GateStatus = "undecided"
        self.has_episode_clusters = False
        self.decided_at = 0

    def _assign_clusters(self, scenes: Sequence[str]) -> list[int]:
        cluster_count = len(self._sums)
        distinct_scenes = dict.fromkeys(scenes)
        new_scenes = [scene for scene in distinct_scenes if scene not in self._scene_clusters]
        self._scene_clusters |= {scene: cluster_count + index for index, scene in enumerate(new_scenes)}
        if new_scenes and (len(distinct_scenes) > 1 or len(scenes) == 1):
            return [self._scene_clusters[scene] for scene in scenes]
        self.has_episode_clusters = True
        return list(range(cluster_count, cluster_count + len(scenes)))

    def _get_counts(self, case: str) -> SequentialCounts:
        sums = self._sums[:, [PairChanges._fields.index(case), -1]]
        return SequentialCounts(sums, self._sums[:, -1], len(self.pairs), self.has_episode_clusters, look=self._look)

    def add_block(self, pairs: Sequence[Pair]) -> None:
        """Adds the `pairs` of one complete block, and updates `status`. A pass stands unless a later block fails."""
        clusters = self._assign_clusters([pair.episode.scene for pair in pairs])
        new_sums = np.zeros((max(max(clusters) + 1 - len(self._sums), 0), self._sums.shape[1]))
        self._sums = np.vstack([self._sums, new_sums])
        np.add.at(self._sums, clusters, [(*PairChanges.from_pair(pair), 1) for pair in pairs])
        self.pairs += pairs
        self._look += 1
        limit = -self._max_drop
        if self._get_counts("best_case").is_difference_below(limit, (1 - self._confidence) / 2):
            self.status, self.decided_at = "failed", len(self.pairs)
        elif self.status == "undecided" and all(
            self._get_counts(case).is_difference_above(limit, FALSE_PASS_RATE)
            for case in ("worst_case", "first_trial_case")
        ):
            self.status, self.decided_at = "passed", len(self.pairs)

    @property
    def success_rates(self) -> tuple[float, float]:
        """The baseline's and the candidate's mean success. There must be a pair."""
        before, after = np.mean([(pair.baseline.success, pair.candidate.success) for pair in self.pairs], axis=0)
        return float(before), float(after)

    @property
    def has_unmeasured_outcomes(self) -> bool:
        """Whether the worst case, which decides a pass, is below the recorded change."""
        totals = PairChanges(*self._sums[:, :-1].sum(axis=0))
        return bool(min(totals.worst_case, totals.first_trial_case) < totals.recorded - 1e-9)

    def estimate_change(self) -> Estimate | None:
        """Returns the recorded change with its repeated confidence interval, or None before the first block."""
        return self._get_counts("recorded").estimate_difference(confidence=self._confidence)


class SequentialGate:
    """The tests of all the conditions of a comparison. The false alarm rate is divided as in `compare_results`.

    Args:
        levels_by_row: The compared parts of each row.
        max_drop: The limit, as a fraction of all episodes.

    Attributes:
        tests: The test of each level, for each row.
    """

    def __init__(self, levels_by_row: Sequence[Sequence[ComparedCondition]], max_drop: float) -> None:
        self._max_drop = max_drop
        self.tests = [
            {
                level: ConditionTest(max_drop, 1 - FALSE_ALARM_RATE / len(levels_by_row) / len(levels))
                for level in levels
            }
            for levels in levels_by_row
        ]

    def get_open_levels(self) -> Mapping[int, list[ComparedCondition]]:
        """Returns the undecided levels by row index. After a failure there are none, since the result is known."""
        open_levels = defaultdict(list)
        for row_index, tests in enumerate(self.tests):
            for level, test in tests.items():
                if test.status == "failed":
                    return {}
                if test.status == "undecided":
                    open_levels[row_index].append(level)
        return dict(open_levels)

    def check_row(self, row_index: int, name: str, stop_reason: str) -> GateResult:
        """Returns the gate of one row.

        Args:
            row_index: The row's index in `tests`.
            name: The gate's name.
            stop_reason: Why the comparison ended, for a row that is undecided.
        """
        tests = self.tests[row_index]
        estimates = {level: test.estimate_change() for level, test in tests.items()}
        changes = {level: estimate for level, estimate in estimates.items() if estimate}
        if not changes:
            return GateResult(name, "undecided", stop_reason)

        def describe_worst(status: GateStatus) -> str:
            levels = [level for level in tests if tests[level].status == status]
            level = min(levels, key=lambda level: changes[level].value if level in changes else -1)
            if level not in changes:
                return f"nothing has been run{format_location(level)}"
            extent = f"; {len(levels)} of {len(tests)} {get_condition_noun(tests)} {status}" if len(tests) > 1 else ""
            return f"{format_change(changes[level], level)} in {len(tests[level].pairs)} episodes{extent}"

        statuses = {test.status for test in tests.values()}
        if "failed" in statuses:
            return GateResult(name, "failed", describe_worst("failed"))
        if all(max(tests[level].success_rates) <= self._max_drop for level in changes):
            return GateResult(name, "undecided", format_floor_reason(self._max_drop))
        if statuses == {"passed"}:
            episode_count = max(test.decided_at for test in tests.values())
            extent = f", at all {len(tests)} {get_condition_noun(tests)}" if len(tests) > 1 else ""
            return GateResult(
                name, "passed", f"a one-sided test ruled out a larger drop in {episode_count} episodes{extent}"
            )
        reasons = [describe_worst("undecided"), stop_reason]
        if any(test.has_unmeasured_outcomes for test in tests.values() if test.status == "undecided"):
            reasons.append("errors and unmeasured or unreliable outcomes count against the candidate")
        return GateResult(name, "undecided", "; ".join(reasons))
