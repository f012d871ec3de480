"""Records an agent's observations and actions, and replays the observations to it.

A replay does not involve the world, so a nondeterministic world cannot make the agent fail a check.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, NamedTuple

from navstress.adapters.bridge.errors import RemoteDisconnectedError
from navstress.core.actions import Chunk
from navstress.core.contracts import Agent, Observation
from navstress.core.errors import SetupError
from navstress.core.seeding import derive_seed
from navstress.workflows.agent_checker.harness import AgentHarness, HarnessMetadata

_MAX_STEPS_PER_TRAJECTORY = 30
_TARGET_STEP_COUNT = 90
_MAX_TRAJECTORIES = 12
_MAX_RECORDED_FRAMES = 100
"""A trajectory ends after the chunk that exceeds this many steps."""


class AgentCheckError(Exception):
    """The agent failed a check."""


class RecordedStep(NamedTuple):
    """One call to `act` in a recorded trajectory.

    Attributes:
        observation: The observation that the agent received, in navstress's format.
        switched_observation: The same view with the lamps switched, as in DILA's lookahead.
        seed: The seed of the global generators for this step.
        chunk: The steps that the agent selected.
        chunk_observations: What its `observe` received within the chunk.
    """

    observation: Observation
    switched_observation: Observation
    seed: int
    chunk: Chunk
    chunk_observations: list[Observation]

    @property
    def action(self) -> str:
        """The chunk as text."""
        return format_chunk(self.chunk)


def format_chunk(chunk: Chunk) -> str:
    """Returns a text such as "left + 3 x forward"."""
    counts = ((action, len(list(group))) for action, group in itertools.groupby(chunk))
    return " + ".join(action if count == 1 else f"{count} x {action}" for action, count in counts)


class RecordedTrajectory(NamedTuple):
    """The first steps of a rollout, with the `instruction` and `seed` that the agent was reset with."""

    instruction: str
    seed: int
    steps: list[RecordedStep]


def count_steps(trajectories: Sequence[RecordedTrajectory]) -> int:
    """Returns the total number of steps in `trajectories`."""
    return sum(len(trajectory.steps) for trajectory in trajectories)


class HarnessClient:
    """Records and replays trajectories through a harness.

    Args:
        harness: An `AgentHarness`, or a proxy of one in another process.

    Attributes:
        agent: With `metadata`, the result of `AgentHarness.build`, which the caller assigns.
    """

    agent: Agent
    metadata: HarnessMetadata

    def __init__(self, harness: AgentHarness) -> None:
        self._try_call = harness.try_call

    def call[**P, R](
        self, method: Callable[Concatenate[AgentHarness, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        """Calls a method of `AgentHarness` in the harness's process, and returns its result.

        Raises:
            SetupError: If the method raises one.
            AgentCheckError: If it raises any other exception, or its process crashes or times out.
        """
        try:
            status, result = self._try_call(method.__name__, *arguments, **keywords)
        except RemoteDisconnectedError as error:
            raise AgentCheckError(f"In {method.__name__}, the agent's process {error.exit_reason}.") from None
        if status == "setup_error":
            raise SetupError(result)
        if status == "agent_error":
            raise AgentCheckError(result)
        return result

    def close(self) -> None:
        """Closes the harness, unless its process has already exited."""
        with contextlib.suppress(AgentCheckError):
            self.call(AgentHarness.close)

    def _act(self, agent: Agent, observation: Observation, seed: int) -> Chunk:
        # The agent may modify its observation in place.
        return self.call(AgentHarness.act, agent, copy.deepcopy(observation), seed)

    def _send_chunk_observations(self, agent: Agent, step: RecordedStep) -> None:
        if step.chunk_observations:
            self.call(AgentHarness.send_observations, agent, copy.deepcopy(step.chunk_observations), step.seed)

    def _replay_step(self, agent: Agent, step: RecordedStep) -> Chunk:
        chunk = self._act(agent, step.observation, step.seed)
        self._send_chunk_observations(agent, step)
        return chunk

    def _execute_chunk(self, step: RecordedStep, light_level: float) -> bool:
        """Fills `step.chunk_observations`, and returns whether the episode has finished."""
        for index, action in enumerate(step.chunk):
            if index and self.metadata["has_observe"]:
                step.chunk_observations.append(self.call(AgentHarness.observe, light_level, step.seed + index))
            if self.call(AgentHarness.step, action):
                return True
        return False

    def _reset_agent(self, agent: Agent, trajectory: RecordedTrajectory) -> None:
        self.call(AgentHarness.reset, agent, trajectory.instruction, trajectory.seed)

    def _record_steps(self, trajectory_index: int) -> Iterator[RecordedStep]:
        can_relight = "relight" in self.metadata["capabilities"]
        has_blackouts = can_relight and trajectory_index % 3 == 2
        frame_count = 0
        for step_index in range(_MAX_STEPS_PER_TRAJECTORY):
            seed = derive_seed("check", trajectory_index, step_index)
            is_dark = has_blackouts and step_index % 8 < 4
            switched_observation = self.call(AgentHarness.observe, float(is_dark), seed) if can_relight else None
            observation = self.call(AgentHarness.observe, float(not is_dark), seed)
            chunk = self._act(self.agent, observation, seed)
            step = RecordedStep(observation, switched_observation or observation, seed, chunk, [])
            is_finished = self._execute_chunk(step, float(not is_dark))
            self._send_chunk_observations(self.agent, step)
            yield step
            frame_count += len(chunk)
            if is_finished or frame_count >= _MAX_RECORDED_FRAMES:
                return

    def record_trajectories(self) -> list[RecordedTrajectory]:
        """Records the first steps of several rollouts. In every third rollout, the lamps switch every four steps."""
        instructions = self.call(AgentHarness.select_episodes)
        trajectories = []
        for index in range(_MAX_TRAJECTORIES):
            episode_index = index % len(instructions)
            trajectory = RecordedTrajectory(instructions[episode_index], derive_seed("check", index), [])
            perturbation_seed = trajectory.seed if index >= len(instructions) else None
            self.call(AgentHarness.spawn_body, episode_index, perturbation_seed)
            self._reset_agent(self.agent, trajectory)
            trajectory.steps.extend(self._record_steps(index))
            trajectories.append(trajectory)
            if count_steps(trajectories) >= _TARGET_STEP_COUNT:
                break
        return trajectories

    def replay(self, trajectory: RecordedTrajectory) -> Iterator[Chunk]:
        """Resets the agent, and yields its action for each observation of `trajectory`."""
        self._reset_agent(self.agent, trajectory)
        for step in trajectory.steps:
            yield self._replay_step(self.agent, step)

    def replay_with_forks(self, trajectory: RecordedTrajectory, keep_fork: bool) -> Iterator[Chunk]:
        """Replays a trajectory, and forks the agent at every step.

        One of the two copies first acts on the switched observation, and is then discarded.

        Args:
            trajectory: The trajectory to replay.
            keep_fork: Whether the fork continues, and not the original.

        Yields:
            The actions of the copy that continues.
        """
        agent = self.agent
        self._reset_agent(agent, trajectory)
        for step in trajectory.steps:
            fork = self.call(AgentHarness.fork, agent)
            agent, discarded_agent = (fork, agent) if keep_fork else (agent, fork)
            self._act(discarded_agent, step.switched_observation, step.seed)
            yield self._replay_step(agent, step)

    def replay_batch(self, trajectories: Sequence[RecordedTrajectory]) -> list[list[Chunk]]:
        """Replays `trajectories` concurrently or in one batch, with an agent for each, and returns their actions."""
        if self.metadata["concurrency"]:
            return self.call(AgentHarness.replay_concurrently, copy.deepcopy(list(trajectories)))
        agents = []
        for trajectory in trajectories:
            agents.append(self.call(AgentHarness.fork, self.agent))
            self._reset_agent(agents[-1], trajectory)
        actions: list[list[Chunk]] = [[] for _ in trajectories]
        for step_index in range(max(len(trajectory.steps) for trajectory in trajectories)):
            slots = [slot for slot, trajectory in enumerate(trajectories) if step_index < len(trajectory.steps)]
            steps = [trajectories[slot].steps[step_index] for slot in slots]
            batch_actions = self.call(
                AgentHarness.act_batch,
                [agents[slot] for slot in slots],
                copy.deepcopy([step.observation for step in steps]),
                [step.seed for step in steps],
            )
            for slot, step, action in zip(slots, steps, batch_actions, strict=True):
                actions[slot].append(action)
                self._send_chunk_observations(agents[slot], step)
        return actions
