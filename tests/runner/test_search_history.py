"""A search that learns across episodes gives the same results however its run is scheduled."""

import pytest

import navstress

pytestmark = pytest.mark.usefixtures("skip_html_report")

_SUPPORT = "tests.support.daylit_world"


def run_everyday(directory, episode_count=10, settings=None, **options):
    run = navstress.run(
        agent=f"{_SUPPORT}:WarmLightAgent",
        world=f"{_SUPPORT}:DaylitWorld",
        attacks=["everyday"],
        episodes=episode_count,
        settings={"everyday.learning_episodes": 8, "controls.confirmations": 2} | (settings or {}),
        out=directory,
        **({"workers": 0, "progress": False} | options),
    )
    return {result.episode.number: result for result in run.attack_summaries[1].valid_results}


def get_searches(results):
    return {index: (result.samples, result.find, result.learned_from) for index, result in results.items()}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return run_everyday(tmp_path_factory.mktemp("run"))


def test_later_blocks_learn_from_earlier_ones(expected, tmp_path):
    assert [len(expected[index].learned_from) for index in range(10)] == [0] * 4 + [4] * 4 + [8] * 2
    unlearned = run_everyday(tmp_path, settings={"everyday.learning_episodes": 0, "everyday.shrink": False})
    costs = [sum(results[index].finding_cost for index in range(4, 10)) for results in (expected, unlearned)]
    assert costs[0] < costs[1]
    assert sum(result.is_confirmed for result in expected.values()) == 2


def test_interrupted_and_extended_run_is_identical(expected, tmp_path):
    assert len(run_everyday(tmp_path, 6, {"limits.steps": 150})) < 6
    run_everyday(tmp_path, 6, {"savings.lanes": 1})
    assert get_searches(run_everyday(tmp_path)) == get_searches(expected)


def test_shard_is_identical(expected, tmp_path):
    results = run_everyday(tmp_path, shard="1/4")
    assert get_searches(results) == get_searches({index: expected[index] for index in (1, 5, 9)})
