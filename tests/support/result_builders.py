"""Builds episode results and writes them as runs, for tests of the code that reads a run."""

from navstress.config.suite import Suite
from navstress.core.records import Conditions
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import RuntimeMetadata
from tests.support.fake_world import make_episode

METRICS = {"spl": 0.5, "soft_spl": 0.5, "distance_to_goal": 1.0}


def make_episode_result(number, clean=True, find_wins=None, clean_wins=5, scene_count=20):
    """Returns a result that succeeds clean if `clean`, and has a finding if `find_wins` is given."""
    episode = make_episode(number, scene_count)
    if not clean:
        return EpisodeResult(episode, metrics=METRICS)
    has_finding = find_wins is not None
    return EpisodeResult(
        episode,
        clean_success=True,
        success=not has_finding,
        steps=10,
        metrics=METRICS,
        find=Conditions(0.5) if has_finding else None,
        trials=5,
        clean_wins=clean_wins,
        find_wins=find_wins if has_finding else clean_wins,
        fails_by_chance=False,
    )


def write_run(run_directory, results, name="agent", gates=(), planned_episodes=None, seed=0):
    """Writes a `sila` row with `results` and the matching clean row, and returns `run_directory`."""
    identity = {"agent name": name, "world": "homes", "world.split": "test", "controls": {}, "seed": seed}
    with ResultStore.open_for_writing(run_directory) as store:
        suite = Suite(gates=list(gates)).model_dump(mode="json")
        store.add_run({"started": "2027-01-01T00:00", "suite": suite, "versions": {}, "machine": "any"})
        agent_task_id = store.add_agent_task(name, "objectnav", identity)
        store.update_agent_task(agent_task_id, False, "32x24", RuntimeMetadata())
        clean_id, sila_id = (
            store.add_attack_record(agent_task_id, attack, "", {}, planned_episodes or len(results))
            for attack in ("clean", "sila")
        )
        for result in results:
            store.add_episode_result(sila_id, result)
            success = result.clean_success
            clean_result = EpisodeResult(result.episode, result.error, success, success, 10, METRICS)
            store.add_episode_result(clean_id, clean_result)
    return run_directory
