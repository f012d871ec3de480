"""Agents that wait on I/O or report on their steps, and a concurrent runner for them."""

import os
import random
import threading
import time

from navstress.core.agent_runner import AgentRunner
from navstress.core.call_limiter import CallLimiter
from navstress.core.concurrent_rollout import ConcurrentRolloutRunner
from tests.support.fake_world import FakeWorld


def build_concurrent_runner(agent, build_agent=None, **limits):
    """Returns a concurrent runner for `agent` in `FakeWorld`. `limits` are the arguments of `CallLimiter`."""
    agent_runner = AgentRunner(agent, FakeWorld(), limiter=CallLimiter(**limits), build_agent=build_agent)
    return ConcurrentRolloutRunner(FakeWorld(), agent_runner, seed=0)


class WaitingAgent:
    """Waits, and returns chunks that depend on every frame so far. Its lock prevents a deep copy."""

    sensors = ("rgb",)
    fork = None

    def __init__(self, concurrent_rollouts=4):
        self.concurrent_rollouts = concurrent_rollouts
        self.lock = threading.Lock()

    def reset(self, instruction, seed):
        self.rng = random.Random(seed)
        self.total = 0

    def observe(self, observation):
        self.total += int(observation["rgb"].sum())
        self.step_usage = {"frames": 1}
        self.step_annotations = {"total": self.total, "process": str(os.getpid())}

    def act(self, observation):
        self.observe(observation)
        time.sleep(0.002)
        return [self.rng.choice(["left", "right"]), {"forward_m": 0.25 * (1 + self.total % 2)}]


class GlobalGeneratorAgent(WaitingAgent):
    """Samples from a generator that concurrent rollouts share."""

    def act(self, observation):
        time.sleep(0.002)
        return random.choice(["left", "right"])
