"""Tests that a comparison detects a misconfigured endpoint before it spends a block on the other agent."""

import pytest

from navstress.core.errors import ErrorRateExceededError
from navstress.evaluation.scheduler import MAX_INITIAL_ERRORS
from tests.support.comparison_suites import compare_suite, count_rollouts
from tests.support.planted_regressions import PlantedAgent


def test_unreachable_candidate_stops_comparison_early(tmp_path, monkeypatch):
    act = PlantedAgent.act

    def refuse_candidate(self, observation):
        if self.salt:
            raise ConnectionError("refused")
        return act(self, observation)

    options = {"candidate": "salt = 1", "max_drop": 0.3, "settings": {"limits.retries": 0}}
    with monkeypatch.context() as patch, pytest.raises(ErrorRateExceededError, match="refused"):
        patch.setattr(PlantedAgent, "act", refuse_candidate)
        compare_suite(tmp_path, **options)
    assert count_rollouts(tmp_path / "run") == 2 * MAX_INITIAL_ERRORS
    comparison = compare_suite(tmp_path, **options, retry_errors=True)
    assert comparison.exit_status == 0 and not comparison.error_counts
