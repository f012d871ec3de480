"""Holds an agent and its world for `check`, which usually runs it in a subprocess and calls it through a proxy."""

import pickle
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal, TypedDict

from navstress.components.component_spec import RemoteInterpreterPool
from navstress.core.actions import Chunk
from navstress.core.agent_forking import fork_agent
from navstress.core.call_limiter import CallLimitError
from navstress.core.contracts import Agent, Capability, Observation, ObservationRequest
from navstress.core.errors import NavstressError, SetupError, format_error
from navstress.core.replies import Reply, sanitize_annotations, sum_usage
from navstress.runner.planner import plan_run

EPISODE_COUNT = 2
CallStatus = Literal["ok", "agent_error", "setup_error"]


class HarnessMetadata(TypedDict):
    """Properties of a built agent and its world.

    Attributes:
        capabilities: The world's capabilities, and "fork" if the agent can be copied.
        batch_size: The number of rollouts that advance together.
        resolution: The (width, height) of the frames in pixels.
        concurrency: The agent's `concurrent_rollouts`, or None.
        forks_by_replay: Whether the agent sets `fork = "replay"`.
        has_observe: Whether the agent receives the frames within a chunk.
    """

    capabilities: set[Capability]
    batch_size: int
    resolution: tuple[int, ...]
    concurrency: int | None
    forks_by_replay: bool
    has_observe: bool


class AgentHarness:
    """An agent and its world. Every argument and result is plain data or an agent, so it can cross the bridge."""

    def __init__(self) -> None:
        self._durations: dict[str, list[float]] = defaultdict(list)
        self._interpreters = RemoteInterpreterPool()
        self._annotations: dict[str, str | float] = {}
        self._usage: dict[str, float] = {}

    def try_call(self, method_name: str, *arguments: Any, **keywords: Any) -> tuple[CallStatus, Any]:
        """Serves `HarnessClient.call`. The method is timed here, so that its duration excludes the bridge's latency.

        Returns:
            "ok" and the method's result, or the kind of error and its message.
        """
        start_time = time.perf_counter()
        try:
            result = getattr(self, method_name)(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            if not isinstance(error, NavstressError) or hasattr(error, "__notes__"):
                traceback.print_exception(error, file=sys.stderr)
            return "setup_error" if isinstance(error, SetupError | CallLimitError) else "agent_error", format_error(
                error
            )
        self._durations[method_name].append(time.perf_counter() - start_time)
        return "ok", result

    def build(
        self, agent: object, world: str | None, settings: Mapping[str, Any], pickled_limiter: bytes
    ) -> tuple[Agent, HarnessMetadata]:
        """Builds what these arguments of `navstress.run` describe. All harnesses share the command's `CallLimiter`."""
        self._plan = plan_run(None, agent, settings, world=world, episodes=EPISODE_COUNT)[0]
        self._interpreters = RemoteInterpreterPool(self._plan.worker_spec.timeout)
        worker_spec = replace(self._plan.worker_spec, call_limiter=pickle.loads(pickled_limiter))
        self._world, self._runner, self._resolution = worker_spec.build(self._interpreters)
        metadata = HarnessMetadata(
            capabilities=set(self._runner.capabilities),
            batch_size=self._runner.batch_size,
            resolution=tuple(self._resolution),
            concurrency=self._runner.descriptor.concurrent_rollouts,
            forks_by_replay=self._runner.descriptor.forks_by_replay,
            has_observe=self._runner.descriptor.has_observe,
        )
        return self._runner.agent, metadata

    def select_episodes(self) -> list[str]:
        """Loads up to `EPISODE_COUNT` episodes, and returns their instructions."""
        indices = range(self._plan.episode_count)[:EPISODE_COUNT]
        self._episodes = self._plan.get_episodes(indices, {}, self._world.robot, self._resolution, self._world)
        return [episode.instruction for episode in self._episodes]

    def spawn_body(self, episode_index: int, perturbation_seed: int | None) -> None:
        """Starts a selected episode. With a `perturbation_seed`, the start pose is perturbed."""
        self._body = self._world.spawn(self._episodes[episode_index], perturbation_seed)

    def observe(self, light_level: float, noise_seed: int) -> Observation:
        """Returns the agent's sensors at the current pose, in navstress's format."""
        request = ObservationRequest(self._body, light_level, (), noise_seed)
        return self._world.observe([request], self._runner.sensors)[0]

    def step(self, action: str) -> bool:
        """Applies `action` to the body, and returns whether the episode has finished."""
        self._body.step(action)
        return self._body.finished

    def to_agent_observation(self, observation: Observation) -> Observation:
        """Converts `observation` to the format that the agent receives."""
        return self._runner.convert_observation(observation)

    def reset(self, agent: Agent, instruction: str, seed: int) -> None:
        """Starts an episode in `agent`, which may be a fork."""
        self._runner.reset(agent, instruction, seed)

    def act(self, agent: Agent, observation: Observation, seed: int) -> Chunk:
        """Returns the steps that `agent` selects."""
        return self.act_batch([agent], [observation], [seed])[0]

    def act_batch(self, agents: Sequence[Agent], observations: Sequence[Observation], seeds: list[int]) -> list[Chunk]:
        """Returns each agent's steps, or raises the first agent's error."""
        return [self._unpack_reply(reply) for reply in self._runner.act(agents, observations, seeds)]

    def send_observations(self, agent: Agent, observations: Sequence[Observation], seed: int) -> None:
        """Passes `agent` the `observations` within a chunk, or raises its error."""
        for observation in observations:
            self._unpack_reply(self._runner.observe(agent, observation, seed))

    def _unpack_reply(self, reply: Reply) -> Chunk:
        if isinstance(reply.result, BaseException):
            raise reply.result
        self._annotations = self._annotations or reply.annotations
        self._usage = sum_usage(self._usage, reply.usage)
        return reply.result

    def get_reports(self) -> tuple[dict[str, str | float], dict[str, float]]:
        """Returns the first annotations of the agent, as they would be stored, and its total usage so far."""
        return sanitize_annotations({0: self._annotations})[0], self._usage

    def replay_concurrently(self, trajectories: Sequence[Any]) -> list[list[Chunk]]:
        """Replays each `RecordedTrajectory` in its own thread and agent, and returns the replies for each."""

        def replay(agent: Agent, trajectory: Any) -> list[Chunk]:
            self.reset(agent, trajectory.instruction, trajectory.seed)
            chunks = []
            for step in trajectory.steps:
                chunks.append(self.act(agent, step.observation, step.seed))
                self.send_observations(agent, step.chunk_observations, step.seed)
            return chunks

        agents = [self._runner.agent, *(self._runner.create_agent() for _ in trajectories[1:])]
        with ThreadPoolExecutor(len(agents)) as executor:
            return list(executor.map(replay, agents, trajectories))

    def fork(self, agent: Agent) -> Agent:
        """Returns an independent copy of `agent`."""
        return fork_agent(agent)

    def get_median_durations(self) -> dict[str, float]:
        """Returns the median duration in seconds of each method that has been called, by name."""
        return {method_name: statistics.median(durations) for method_name, durations in self._durations.items()}

    def close(self) -> None:
        """Stops the world and any bridged interpreters."""
        self._interpreters.close()
