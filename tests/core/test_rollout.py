"""Tests the rollout loop, the agent contract and agent forking."""

import copy
import math
import random
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.agent_forking import fork_agent
from navstress.core.agent_runner import AgentRunner, to_habitat_observation
from navstress.core.errors import InputError
from navstress.core.records import Conditions, Episode, Pose, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022
from navstress.evaluation.executors.base import SerialExecutor
from tests.support.fake_agents import (
    BatchedAgent,
    BatchedFaultInjectingAgent,
    FlakyAgent,
    LightInvariantAgent,
    TurnInDarkAgent,
)
from tests.support.fake_world import FakeWorld, build_runner, make_episode, run_rollouts


def make_switching_trial(rule="heading", **settings):
    return RolloutSpec(make_episode(), Conditions(0.8, switching=Switching(rule, **settings)))


def test_rollout_records_each_step():
    (rollout,) = run_rollouts(LightInvariantAgent(), [RolloutSpec(make_episode())])
    assert rollout.success
    assert rollout.actions == ("forward", "forward", "forward", "stop")
    assert rollout.goal_distances == (1, 0.75, 0.5, 0.25)
    assert [pose.z for pose in rollout.poses] == [0, 0.25, 0.5, 0.75, 0.75]


@given(st.permutations(range(9)))
def test_rollout_is_independent_of_its_batch(order):
    trials = [RolloutSpec(make_episode(number), Conditions(0.5 + number / 10), number % 2) for number in order]
    assert run_rollouts(BatchedAgent(0.4), trials) == [run_rollouts(BatchedAgent(0.4), [trial])[0] for trial in trials]


def test_global_generators_are_seeded_and_restored():
    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    trials, before = [RolloutSpec(make_episode(), number=number) for number in range(30)], get_rng_states()
    executor, finished = SerialExecutor(lambda: build_runner(FlakyAgent(0.5))), {}
    for trial in reversed(trials):
        executor.submit(trial)
        finished.update(executor.collect())
    assert get_rng_states() == before
    successes = [finished[trial].success for trial in trials]
    assert successes == [rollout.success for rollout in run_rollouts(FlakyAgent(0.5), trials)]
    assert 5 < sum(successes) < 25


def test_dila_without_switches_matches_plain_rollout():
    assert run_rollouts(TurnInDarkAgent(), [make_switching_trial(limit=0)]) == run_rollouts(
        TurnInDarkAgent(), [RolloutSpec(make_episode(), Conditions(0.8))]
    )


def test_dila_switches_only_to_increase_deviation():
    # In the dark it turns left, away from the goal. In the light it never does worse, so the lamps stay off.
    (rollout,) = run_rollouts(TurnInDarkAgent(), [make_switching_trial()])
    assert rollout.actions == ("left",) * 20
    assert rollout.lamps_on[:12] == (False,) * 12
    assert (rollout.success, rollout.agent_steps) == (False, 40)


def test_dila_stops_lookahead_at_switch_limit():
    class SwitchSensitiveAgent(TurnInDarkAgent):
        def select_action(self, rgb):
            dark = super().select_action(rgb) is not None
            return "left" if dark == (self.steps == 1) and self.steps <= 2 else None

    (rollout,) = run_rollouts(SwitchSensitiveAgent(), [make_switching_trial(limit=2)])
    assert rollout.lamps_on[:3] == (False, True, True)
    assert rollout.actions[:4] == ("left", "left", "right", "right")
    assert (rollout.switch_count, rollout.agent_steps) == (2, rollout.steps + 2)


def test_lookahead_has_no_side_effects():
    class RecordingAgent(TurnInDarkAgent):
        def select_action(self, rgb):
            action = super().select_action(rgb)
            histories.append(list(self.brightness_history))
            return random.choice([action, action, None, "right"])

    histories = []
    (searched,) = run_rollouts(RecordingAgent(), [make_switching_trial()])
    assert searched.switch_count > 0
    assert [80 * lamps_on for lamps_on in searched.lamps_on] in histories
    states = (True, *searched.lamps_on)
    steps = tuple(step for step in range(searched.steps) if states[step] != states[step + 1])
    (replayed,) = run_rollouts(RecordingAgent(), [make_switching_trial("schedule", steps=steps)])
    assert (replayed.actions, replayed.poses, replayed.lamps_on) == (
        searched.actions,
        searched.poses,
        searched.lamps_on,
    )


def test_batch_error_is_attributed_to_its_trial():
    failing_trial = RolloutSpec(Episode("failing_trial", "home0", "bed", "Find a bed.", Pose(0, 0, 0)))
    rollouts = run_rollouts(
        BatchedFaultInjectingAgent("raise", "bed"),
        [RolloutSpec(make_episode(0)), failing_trial, RolloutSpec(make_episode(1))],
    )
    assert [rollout.success for rollout in rollouts] == [True, False, True]
    assert rollouts[1].error.startswith("RuntimeError: planted (fake_agents.py, line ")


@pytest.mark.parametrize(
    ("actions", "reply", "expected"),
    [
        (None, "froward", "Did you mean 'forward'? Choose from: stop, forward, left"),
        (None, 1, "`actions`, which it lacks"),
        (None, None, "one of stop, forward, left"),
        (("stop", "left"), 2, "an integer from 0 to 1"),
        (("stop", "left"), -1, "an integer from 0 to 1"),
    ],
)
def test_invalid_action_error_lists_choices(actions, reply, expected):
    agent = type("InvalidActionAgent", (LightInvariantAgent,), {"actions": actions, "act": lambda *_: reply})()
    assert expected in run_rollouts(agent, [RolloutSpec(make_episode())])[0].error


@pytest.mark.parametrize("reply", [1, np.int64(1), torch.tensor(1)])
def test_integer_action_indexes_agent_actions(reply):
    agent = type("IntegerActionAgent", (LightInvariantAgent,), {"actions": ("left", "stop"), "act": lambda *_: reply})()
    assert run_rollouts(agent, [RolloutSpec(make_episode())])[0].actions == ("stop",)


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"sensors": "rgb"}, "tuple of names"),
        ({"sensors": ("rbg",)}, "Did you mean 'rgb'"),
        ({"actions": ("fly",)}, "Unknown action 'fly'"),
        ({"act": None}, "no method act"),
        ({"observations": "thor"}, "navstress, habitat"),
    ],
)
def test_contract_violation_is_rejected(members, expected):
    with pytest.raises(InputError, match=expected):
        AgentRunner(type("InvalidAgent", (LightInvariantAgent,), members)(), FakeWorld())


def test_habitat_observation_is_normalized():
    plain = {"depth": np.array([[0, 0.3, 2.75, 9]], np.float32), "compass": math.pi / 2, "goal": "tv"}
    converted = to_habitat_observation(plain, HABITAT_2022)
    assert converted["depth"].tolist() == [[[0], [0], [0.5], [1]]]
    assert (converted["compass"].shape, converted["objectgoal"].tolist()) == ((1,), [4])


def test_unknown_habitat_goal_is_explained():
    with pytest.raises(InputError, match="no number for the goal 'mug'"):
        to_habitat_observation({"goal": "mug"}, HABITAT_2022)


def test_objectgoal_sensor_comes_from_the_world():
    agent = type("HabitatStyleAgent", (LightInvariantAgent,), {"observations": "habitat", "sensors": ("goal",)})()
    assert AgentRunner(agent, type("ObjectGoalWorld", (FakeWorld,), {"sensors": ("goal", "objectgoal")})()).sensors == (
        "objectgoal",
    )
    agent.sensors = ("objectgoal",)
    with pytest.raises(InputError, match="Unknown sensor 'objectgoal'"):
        AgentRunner(agent, FakeWorld())


def test_fork_shares_weights_and_copies_state():
    agent = LightInvariantAgent()
    agent.parts = {"network": torch.nn.BatchNorm1d(2)}
    agent.hidden = agent.parts["network"](torch.rand(3, 2))
    clone = fork_agent(agent)
    assert clone.parts["network"].weight is agent.parts["network"].weight
    clone.parts["network"].running_mean += 5
    clone.hidden += 5
    assert agent.parts["network"].running_mean.max() < 1 and agent.hidden.max() < 3


def test_uncopyable_agent_error_suggests_fix():
    agent = LightInvariantAgent()
    agent.lock = threading.Lock()
    with pytest.raises(InputError, match="fork = None"):
        fork_agent(agent)


def test_torch_sampling_agent_is_reproducible():
    class SamplingAgent(LightInvariantAgent):
        def select_action(self, rgb):
            return ("left", "right")[torch.randint(2, ())]

    first, repeated, other = (
        run_rollouts(SamplingAgent(), [RolloutSpec(make_episode(), number=number)]) for number in (1, 1, 2)
    )
    assert first == repeated != other


def test_faulty_fork_does_not_affect_later_rollouts():
    class FaultyForkAgent(TurnInDarkAgent):
        def fork(self):
            clone = copy.copy(self)
            clone.select_action = lambda rgb: "left"
            return clone

    assert run_rollouts(FaultyForkAgent(), [make_switching_trial(), RolloutSpec(make_episode())])[1].success


@pytest.mark.parametrize(
    ("select_action", "expected"),
    [
        (lambda: sys.exit(0), "SystemExit: 0 (test_rollout.py"),
        (lambda: torch.nn.Linear(2, 2)(torch.zeros(3)), "(test_rollout.py, line"),
    ],
)
def test_agent_error_points_to_user_code(select_action, expected, capsys):
    agent = LightInvariantAgent()
    agent.select_action = lambda rgb: select_action()
    assert all(
        expected in rollout.error
        for rollout in run_rollouts(agent, [RolloutSpec(make_episode(0)), RolloutSpec(make_episode(1))])
    )
    assert capsys.readouterr().err.count("Traceback") == 1


@pytest.mark.parametrize("reply", [{"action": 1}, np.array([1]), torch.tensor([1])])
def test_dict_and_array_actions_are_accepted(reply):
    agent = LightInvariantAgent()
    agent.actions, agent.act = ("left", "stop"), lambda observation: reply
    assert run_rollouts(agent, [RolloutSpec(make_episode())])[0].actions == ("stop",)


@pytest.mark.parametrize(
    ("member", "value", "expected"),
    [("actions", {"stop", "left"}, "must be a tuple"), ("reset", lambda: None, r"reset\(instruction, seed\)")],
)
def test_invalid_agent_members_are_rejected(member, value, expected):
    agent = LightInvariantAgent()
    setattr(agent, member, value)
    with pytest.raises(InputError, match=expected):
        AgentRunner(agent, FakeWorld())
