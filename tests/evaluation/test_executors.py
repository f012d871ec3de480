"""Tests how executors divide rollouts and functions among worker processes, with a runner that simulates nothing."""

import contextlib
import functools
import os
from collections import defaultdict

import pytest

from navstress.core.errors import InputError
from navstress.core.records import RolloutSpec
from navstress.evaluation.executors.base import ResourceLimits, SerialExecutor
from navstress.evaluation.executors.subprocess_executor import SubprocessExecutor
from tests.support.fake_runner import build_fake_runner, exit_unless_in_process, raise_input_error
from tests.support.fake_world import make_episode

MAX_SCENE_COUNT = 3


@pytest.fixture
def executor():
    with contextlib.closing(SubprocessExecutor(build_fake_runner, [{}, {}], ResourceLimits(), MAX_SCENE_COUNT)) as pool:
        yield pool


def run_specs(executor, specs):
    for spec in specs:
        executor.submit(spec)
    rollouts = {}
    while len(rollouts) < len(specs):
        rollouts.update(executor.collect())
    return rollouts


def make_specs(scene_count, trial_count):
    episodes = [make_episode(index, scene_count) for index in range(scene_count)]
    return [RolloutSpec(episode, number=number) for episode in episodes for number in range(trial_count)]


def test_worker_respects_scene_limit(executor):
    rollouts = run_specs(executor, make_specs(20, 2))
    assert max(rollout.metrics["scene_count"] for rollout in rollouts.values()) == MAX_SCENE_COUNT


def test_scene_stays_with_one_worker(executor):
    pids_by_scene = defaultdict(set)
    for spec, rollout in run_specs(executor, make_specs(4, 3)).items():
        pids_by_scene[spec.episode.scene].add(rollout.metrics["pid"])
    assert [len(pids) for pids in pids_by_scene.values()] == [1] * 4
    assert len(set.union(*pids_by_scene.values())) == 2


def test_single_scene_uses_all_workers(executor):
    pids = [rollout.metrics["pid"] for rollout in run_specs(executor, make_specs(1, 8)).values()]
    assert [pids.count(pid) for pid in set(pids)] == [4, 4]


def test_serial_capacity_respects_scene_limit():
    executor = SerialExecutor(build_fake_runner, MAX_SCENE_COUNT)
    for spec in make_specs(MAX_SCENE_COUNT, 1):
        assert executor.has_capacity
        executor.submit(spec)
    assert not executor.has_capacity
    executor.collect()
    assert executor.has_capacity


def test_functions_run_in_workers(executor):
    assert executor.call_functions([functools.partial(pow, 2, power) for power in range(5)]) == [1, 2, 4, 8, 16]
    assert len(set(executor.call_functions([os.getpid] * 2)) - {os.getpid()}) == 2


def test_function_of_dead_worker_runs_in_parent(executor):
    functions = [functools.partial(exit_unless_in_process, os.getpid()), functools.partial(abs, -1)]
    assert executor.call_functions(functions) == [os.getpid(), 1]
    assert len(run_specs(executor, make_specs(2, 1))) == 2


def test_function_error_reaches_parent(executor):
    with pytest.raises(InputError, match="no episode"):
        executor.call_functions([raise_input_error])
