"""Runs, exports and comparisons of the everyday attacks, on agents with faults planted in the light."""

import csv
import io
import json

import pytest

import navstress
from navstress.reports.exports import format_csv
from navstress.reports.formatting import format_usage
from tests.support.daylit_world import BlindAgent, DaylitWorld
from tests.support.fake_world import make_episode

MODULE = "tests.support.daylit_world"
WORLD = f"{__name__}:ManyDaylitScenesWorld"
SETTINGS = {"everyday-random.samples": 8, "controls": {"chance": False, "confirmations": 0}}


class ManyDaylitScenesWorld(DaylitWorld):
    max_lanes = 64

    def episodes(self, task, indices):
        return [make_episode(index, scene_count=10_000) for index in indices]


class LowSunAgent(BlindAgent):
    def fails_under(self, conditions):
        return bool(conditions.daylight and conditions.daylight.sun_lux and conditions.daylight.sun_elevation_deg < 25)


def run_agent(directory, agent, attacks, episodes, **settings):
    return navstress.run(
        agent=f"{MODULE}:{agent}", world=WORLD, attacks=attacks, episodes=episodes,
        settings=SETTINGS | settings, workers=0, out=directory, progress=False,
    )  # fmt: skip


@pytest.fixture(scope="module")
def warm_run(tmp_path_factory):
    gates = [{"metric": "envelope_success", "min": 0.99}]
    directory = tmp_path_factory.mktemp("warm")
    return run_agent(
        directory, "WarmLightAgent", ["everyday-random", "sweep"], 20, gates=gates, sweep={"levels": [0.5]}
    )


def test_envelope_appears_in_every_format(warm_run):
    worst = warm_run.envelope[-1]
    assert worst["kind"] == "worst" and worst["confirmed"] and worst["ranges"]["lamp color"] == "under 3,000 K"
    assert warm_run.exit_status == 1 and "lamp color: under 3,000 K" in warm_run.gate_results[0].reason
    directory = warm_run.run_directories[0]
    for report_format in ("table", "markdown", "latex"):
        assert "worst, held out" in navstress.report(directory, format=report_format)
    assert json.loads(navstress.report(directory, format="json"))["envelope"] == warm_run.envelope
    rows = list(csv.DictReader(io.StringIO(format_csv(warm_run, "envelope"))))
    assert [json.loads(row["ranges"]) for row in rows] == [row["ranges"] for row in warm_run.envelope]


def test_findings_export_their_illuminance(warm_run):
    episodes = [entry for entry in warm_run.episodes if entry["attack"] == "everyday-random"]
    assert all((entry["illuminance_lux"] is None) == (entry["conditions"] is None) for entry in episodes)
    expected = {entry["episode"]: entry["illuminance_lux"] for entry in episodes if entry["conditions"]}
    row = next(row for row in csv.DictReader(io.StringIO(format_csv(warm_run))) if row["attack"] == "everyday-random")
    assert json.loads(row["illuminance_lux"]) == expected and min(expected.values()) >= 30


def test_sweep_levels_have_lux(warm_run):
    hall_lamp_lux, hall_dusk_lux = 128, 0.2
    lux_by_level = {entry["level"]: entry["illuminance_lux"] for entry in warm_run.levels}
    assert lux_by_level == pytest.approx({level: level * hall_lamp_lux + hall_dusk_lux for level in (0.5, 1)})
    assert "from 0.5x (64 lux at 4,000 K) to 1x (130 lux at 4,000 K)" in " ".join(str(warm_run).split())
    assert "0.5 (64 lux at 4,000 K)" in str(navstress.compare(warm_run, warm_run))


def test_regression_replays_everyday_findings(warm_run, tmp_path):
    settings = {"regression.run": str(warm_run.run_directories[0])}
    expected = {
        entry["episode"]: entry["conditions"] for entry in warm_run.episodes if entry["attack"] == "everyday-random"
    }
    result = run_agent(tmp_path, "WarmLightAgent", ["regression"], 20, **settings)
    assert {entry["episode"]: entry["conditions"] for entry in result.episodes[20:]} == expected


def test_regression_rejects_mixed_cameras(tmp_path):
    run_agent(tmp_path / "found", "TableLampAgent", ["everyday", "lamps-off"], 1)
    with pytest.raises(navstress.InputError, match=r"one kind with regression\.attacks"):
        run_agent(tmp_path / "run", "BlindAgent", ["regression"], 1, **{"regression.run": str(tmp_path / "found")})


def compare_suite(directory, candidate, max_drop, attack="everyday-random"):
    agents = "".join(
        f'[[agents]]\nspec = "{__name__}:{agent}"\nname = "{name}"\n'
        for name, agent in (("old", "BlindAgent"), ("new", candidate))
    )
    suite = directory / "suite.toml"
    suite.write_text(f'world = "{WORLD}"\nattacks = ["{attack}"]\neveryday-random.samples = 2\n{agents}')
    return navstress.compare(suite, max_drop=max_drop, episodes=50, out=directory / "run", workers=0, progress=False)


def test_sequential_comparison_names_regressed_range(tmp_path):
    comparison = compare_suite(tmp_path, "LowSunAgent", 0.3)
    differences = {item.factor_range: item for item in comparison.differences if item.attack != "clean"}
    assert comparison.exit_status == 1 and differences[None].episodes == 50 and differences[None].change.value > -0.3
    assert "with sun: under 25° high" in comparison.gate_results[-1].reason
    assert differences["sun: none"].change.value == 0
    assert str(navstress.compare(tmp_path / "run")) == str(comparison)


def test_sequential_comparison_passes_equal_agents(tmp_path):
    comparison = compare_suite(tmp_path, "BlindAgent", 0.8)
    assert comparison.exit_status == 0 and "ranges" in comparison.gate_results[-1].reason


def test_sequential_comparison_rejects_everyday_search(tmp_path):
    with pytest.raises(navstress.InputError, match="depend on the agent"):
        compare_suite(tmp_path, "BlindAgent", 0.05, "everyday")


def test_usage_phrase_omits_zero_counts():
    usage = {"model_calls": 1200.0, "latency_s": 600.0, "retried_calls": 0.0, "unparsable_replies": 0.0}
    assert format_usage(usage) == "1,200 model calls, 0 unparsable replies, 600.0 s of latency (0.5 s per call)"
