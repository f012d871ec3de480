"""Rates, gates and comparisons of stored runs."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import navstress
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.gates import check_error_rates, check_gates
from tests.support.fake_world import make_episode
from tests.support.result_builders import make_episode_result, write_run


def test_row_rates_match_manual_calculation(tmp_path):
    results = [
        make_episode_result(0, find_wins=1),
        make_episode_result(1, clean_wins=3),
        make_episode_result(2, clean=False),
        EpisodeResult(make_episode(3), "crash"),
    ]
    row = navstress.load(write_run(tmp_path, results)).rows[1]
    expected = {"episodes": 4, "errors": 1, "success_rate": 1 / 3, "asr": 1 / 2, "asr_confirmed": 1 - 4 / 8}
    assert {key: row[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("limit", "status", "element"), [(0.7, 0, "system-out"), (0.05, 1, "failure"), (0.4, 4, "error")]
)
def test_gate_uses_whole_interval(tmp_path, navstress_command, limit, status, element):
    results = [make_episode_result(number, find_wins=0 if number % 3 == 0 else None) for number in range(40)]
    write_run(tmp_path, results, gates=[{"metric": "asr_confirmed", "max": limit}])
    exit_status, xml, _ = navstress_command("report", tmp_path, "--format", "junit")
    assert exit_status == status
    assert [child.tag for child in ElementTree.fromstring(xml).find("*/testcase")] == [element]


@pytest.mark.parametrize(("failure_period", "limit"), [(5, 0.7), (10**6, 0.95)])
def test_required_episodes_decide_gate(tmp_path, failure_period, limit):
    def run_gate(episodes):
        results = [make_episode_result(number, clean=(number + 1) % failure_period > 0) for number in range(episodes)]
        scenes = [str(number // 50 * 25 + (number + number // 25) % 25) for number in range(episodes)]
        results = [
            replace(result, episode=replace(result.episode, scene=scene))
            for result, scene in zip(results, scenes, strict=True)
        ]
        run_directory = write_run(tmp_path / str(episodes), results, gates=[{"metric": "clean_success", "min": limit}])
        return navstress.load(run_directory).gate_results[0]

    required_count = int(re.search(r"about (\d+) episodes", run_gate(20).reason)[1])
    assert run_gate(round(1.2 * required_count)).status == "passed"


def test_gates_count_errors_as_failures(tmp_path):
    gates = [{"metric": "clean_success", "min": 0.91}, {"metric": "attacked_success", "min": 0.91}]
    gates.append({"metric": "asr_confirmed", "max": 0.09})
    for errors, expected in ((0, "passed"), (10, "undecided")):
        results = [
            EpisodeResult(make_episode(n, 25), "crash") if n < errors else make_episode_result(n, scene_count=25)
            for n in range(200)
        ]
        run = navstress.load(write_run(tmp_path / expected, results, gates=gates))
        assert [gate_result.status for gate_result in run.gate_results] == [expected] * 3


def test_error_rate_fails_junit(tmp_path):
    write_run(tmp_path, [make_episode_result(0), EpisodeResult(make_episode(1), "crash")])
    assert navstress.load(tmp_path).exit_status == 3 and 'failures="2"' in navstress.report(tmp_path, format="junit")


@pytest.mark.parametrize(("errors", "status"), [(29, "passed"), (30, "failed")])
def test_error_rate_at_limit_passes(tmp_path, errors, status):
    results = [
        EpisodeResult(make_episode(number), "crash") if number < errors else make_episode_result(number)
        for number in range(100)
    ]
    results = navstress.load(write_run(tmp_path, results, gates=[{"metric": "error_share", "max": 0.29}]))
    results.suites[0]["limits"]["error_share"] = 0.29  # 0.29 * 100 is below 29
    assert [gate_result.status for gate_result in check_gates(results, int)] == [status] * 2
    assert bool(check_error_rates(results)) == (status == "failed")


def test_merge_keeps_all_gates(tmp_path):
    failures = [make_episode_result(number, clean=False) for number in range(20)]
    strict = write_run(tmp_path / "a", failures, "a", [{"metric": "clean_success", "min": 0.5}])
    lenient = write_run(tmp_path / "b", failures, "b", [{"metric": "error_share", "max": 0.5}])
    assert navstress.load(strict, lenient).exit_status == navstress.load(lenient, strict).exit_status == 1


def test_pending_count_ignores_unplanned_episodes(tmp_path):
    assert (
        navstress.load(write_run(tmp_path, list(map(make_episode_result, (1, 3, 5, 7))), planned_episodes=4)).rows[0][
            "pending"
        ]
        == 2
    )


def test_incomplete_run_is_undecided(tmp_path):
    write_run(
        tmp_path,
        list(map(make_episode_result, range(60))),
        gates=[{"metric": "clean_success", "min": 0.1}],
        planned_episodes=80,
    )
    assert navstress.load(tmp_path).exit_status == 4


def test_compare_lists_and_gates_regressions(tmp_path, navstress_command):
    before = write_run(tmp_path / "a", list(map(make_episode_result, range(100))))
    after = write_run(
        tmp_path / "b", [make_episode_result(number, find_wins=0 if number % 3 == 0 else None) for number in range(100)]
    )
    clean, attacked = navstress.compare(before, after).differences
    assert (clean.change.value, clean.regressed_episodes) == (0, [])
    assert (attacked.change.value, attacked.regressed_episodes[:3]) == (pytest.approx(-0.34), ["e0", "e3", "e6"])
    statuses = [navstress_command("compare", before, after, "--max-drop", drop)[0] for drop in (0.05, 0.34, 0.6)]
    assert statuses == [1, 4, 0]


def test_compare_needs_enough_episodes(tmp_path):
    small_run, large_run = (
        write_run(tmp_path / str(count), list(map(make_episode_result, range(count)))) for count in (8, 200)
    )
    assert [navstress.compare(run, run, 0.05).exit_status for run in (small_run, large_run)] == [4, 0]


@pytest.mark.parametrize(
    "make_worse_result",
    [
        lambda number: make_episode_result(number, clean=False),
        lambda number: EpisodeResult(make_episode(number, 20), "crash"),
    ],
)
def test_compare_fails_lower_clean_success(tmp_path, make_worse_result):
    # The second agent fails, or crashes, in the episodes that the attack broke and in more, so its ASR is 0.
    before = write_run(
        tmp_path / "a", [make_episode_result(number, find_wins=0 if number % 7 == 0 else None) for number in range(105)]
    )
    after = write_run(
        tmp_path / "b",
        [make_worse_result(number) if number % 7 < 3 else make_episode_result(number) for number in range(105)],
    )
    assert navstress.load(after).rows[1]["asr_confirmed"] == 0
    assert [gate_result.status for gate_result in navstress.compare(before, after, 0.05).gate_results] == [
        "failed",
        "failed",
    ]


def test_required_episodes_for_single_scene(tmp_path):
    # With no discordant pair, the bound is -ln(0.05) / n, which is within 5% from n = 60.
    run = write_run(tmp_path, [make_episode_result(number, scene_count=1) for number in range(10)])
    reason = navstress.compare(run, run, 0.05).gate_results[0].reason
    assert 60 <= int(re.search(r"about (\d+) episodes", reason)[1]) <= 68
