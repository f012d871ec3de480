"""Tests that cached episodes, and those that workers generate, equal those that one world generates."""

from types import SimpleNamespace

import pytest

from navstress.core.robot import STRETCH
from navstress.runner import episode_source
from navstress.runner.planner import plan_run


@pytest.fixture
def generated_indices(monkeypatch, tmp_path):
    """Empties the cache, and returns the list of the indices of each call that generates episodes."""
    monkeypatch.setenv("NAVSTRESS_CACHE", str(tmp_path))
    calls, request_world_episodes = [], episode_source.request_world_episodes

    def record_call(world_spec, world, indices):
        calls.append(list(indices))
        return request_world_episodes(world_spec, world, indices)

    monkeypatch.setattr(episode_source, "request_world_episodes", record_call)
    return calls


def get_episodes(indices, task="fetch", executor=None, world=None, **settings):
    (plan,) = plan_run(None, "expert", settings, world=None, tasks=task)
    return plan.get_episodes(indices, {}, STRETCH, STRETCH.resolution, world, executor)


def test_cached_episodes_are_not_generated_again(generated_indices):
    (first,) = get_episodes([0])
    assert get_episodes([0, 25], seed=1)[0] == first
    assert generated_indices == [[0], [25]]


def test_cache_distinguishes_task_and_split(generated_indices):
    episodes = get_episodes([0]) + get_episodes([0], "roomvisit") + get_episodes([0], **{"world.split": "train"})
    assert len({episode.id for episode in episodes}) == len(generated_indices) == 3


def test_workers_generate_episodes_by_scene(generated_indices):
    executor = SimpleNamespace(
        worker_info=SimpleNamespace(robot=STRETCH), call_functions=lambda functions: [call() for call in functions]
    )
    episodes = get_episodes([0, 1, 25], executor=executor)
    assert generated_indices == [[0, 25], [1]]
    (plan,) = plan_run(None, "expert", {}, world=None, tasks="fetch")
    assert episodes == get_episodes([0, 1, 25], world=plan.worker_spec.world.build_built_in_world(STRETCH))
