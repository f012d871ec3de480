"""Exit statuses and JUnit output of incomplete runs, inherited gates and internal errors."""

from xml.etree import ElementTree

import pytest

import navstress
from navstress.cli.commands import COMMANDS
from tests.support.fake_world import FakeWorld, make_episode
from tests.support.result_builders import make_episode_result, write_run

pytestmark = pytest.mark.usefixtures("skip_html_report")

# One episode decides the first gate, and leaves the second undecided.
GATES = [{"metric": "error_share", "max": 0.5}, {"metric": "clean_success", "min": 0.9}]


class CorridorWorld(FakeWorld):
    def episodes(self, task, indices):
        return [make_episode(index) for index in indices]


def run_expert(directory, **options):
    return navstress.run(
        agent="expert", world=f"{__file__}:CorridorWorld", workers=0, out=directory, progress=False, **options
    )


def test_report_on_incomplete_run_is_undecided(tmp_path, navstress_command):
    write_run(tmp_path, [make_episode_result(0), make_episode_result(1)], planned_episodes=12)
    status, xml, _ = navstress_command("report", tmp_path, "--format", "junit")
    messages = [error.get("message") for error in ElementTree.fromstring(xml).iter("error")]
    assert (status, messages) == (4, ["10 of 12 planned episodes have not been run"] * 2)


def test_report_needs_every_shard(tmp_path, navstress_command):
    shards = [write_run(tmp_path / str(index), [make_episode_result(index)], planned_episodes=3) for index in range(3)]
    assert [navstress_command("report", *shards[:count])[0] for count in (1, 2, 3)] == [4, 4, 0]


def test_gates_persist_until_replaced(tmp_path):
    gated = run_expert(tmp_path, episodes=1, settings={"gates": GATES, "limits.error_share": 0.01})
    repeated = run_expert(tmp_path, episodes=1)
    assert (repeated.exit_status, repeated.gate_results) == (4, gated.gate_results)
    assert repeated.suites[0]["limits"]["error_share"] == 0.01
    assert 'tests="2"' in (tmp_path / "junit.xml").read_text() and "removed" not in str(repeated)

    replaced = run_expert(tmp_path, episodes=1, settings={"gates": GATES[:1]})
    assert replaced.exit_status == 0 and "removed a gate: clean_success at least 90.0%" in str(replaced)
    cleared = run_expert(tmp_path, episodes=1, settings={"gates": []})
    assert not cleared.gate_results and "removed a gate: error_share at most 50.0%" in str(cleared)


@pytest.mark.parametrize("error", [KeyError("bug"), MemoryError(), RecursionError(), SystemExit(1)])
def test_internal_error_exits_with_status_5(monkeypatch, navstress_command, error):
    def raise_error(_):
        raise error

    monkeypatch.setitem(COMMANDS, "doctor", raise_error)
    status, _, output = navstress_command("doctor")
    assert status == 5 and "Traceback" in output and "in raise_error" in output
