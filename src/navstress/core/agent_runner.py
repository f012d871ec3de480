"""Calls an agent: converts its observations, seeds its random generators and validates its actions."""

import contextlib
import functools
import inspect
import random
from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from navstress.core.actions import Chunk, parse_action
from navstress.core.agent_forking import fork_agent
from navstress.core.agent_runtime import TORCH_SEEDER, get_torch_generators
from navstress.core.call_limiter import CallLimiter, CallLimitError
from navstress.core.contracts import Agent, Capability, Observation, World
from navstress.core.descriptors import AgentDescriptor
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.model_calls import ModelCallMeter, UndeclaredCallsError
from navstress.core.replay_forks import AgentCall, ReplayFork
from navstress.core.replies import Reply
from navstress.core.robot import GOAL_CATEGORIES, Robot
from navstress.core.seeding import derive_seed
from navstress.core.timeouts import defer_timeouts

HABITAT_SENSOR_NAMES = {"point_goal": "pointgoal_with_gps_compass", "image_goal": "imagegoal"}
"""habitat-lab's names for the sensors that have the same values in both formats."""
_OBSERVATION_FORMATS = ("navstress", "habitat")
_REQUIRED_METHODS = {"reset": ("instruction", "seed"), "act": ("observation",)}


@contextlib.contextmanager
def preserve_global_rng_state() -> Iterator[None]:
    """Restores the global generators of `random`, NumPy and PyTorch when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_states = [(generator, generator.get_state()) for generator in get_torch_generators()]
    try:
        yield
    finally:
        TORCH_SEEDER.disarm()
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)


def to_habitat_observation(observation: Observation, robot: Robot) -> Observation:
    """Converts an observation to habitat-lab's keys and shapes.

    Args:
        observation: Sensor values in navstress's format.
        robot: Its `depth_range` is mapped to [0, 1].

    Returns:
        The observation with `depth` of shape (H, W, 1), `compass` of shape (1,), and `objectgoal` for `goal`.

    Raises:
        InputError: If Habitat has no category ID for the goal.
    """
    converted = {HABITAT_SENSOR_NAMES.get(name, name): value for name, value in observation.items()}
    if "depth" in converted:
        near, far = robot.depth_range
        converted["depth"] = ((converted["depth"].clip(near, far) - near) / (far - near))[..., None]
    if "compass" in converted:
        converted["compass"] = np.array([converted["compass"]], np.float32)
    goal = converted.pop("goal", None)
    if goal is not None:
        if goal not in GOAL_CATEGORIES:
            raise InputError(
                f"Habitat's objectgoal has no number for the goal {goal!r}, only for {', '.join(GOAL_CATEGORIES)}. "
                "Omit that sensor and read the instruction, or choose other goals."
            )
        converted["objectgoal"] = np.array([GOAL_CATEGORIES.index(goal)], np.int64)
    return converted


def check_agent_methods(agent: Agent, display_name: str) -> None:
    """Raises `InputError`, naming `display_name`, unless `agent` has `reset` and `act` with the right signatures."""
    for name, parameters in _REQUIRED_METHODS.items():
        method: Any = getattr(agent, name, None)
        try:
            with contextlib.suppress(ValueError):  # A compiled method may have no signature.
                inspect.signature(method, annotation_format=Format.STRING).bind(*parameters)
        except TypeError:
            message = f"{display_name} is not an agent: it has no method {name}({', '.join(parameters)})."
            raise InputError(message) from None


def _record_agent_error(replies: Sequence[Reply], error: BaseException) -> None:
    """Stores `error` as the result of each of `replies`, or raises it if it is not the agent's."""
    if isinstance(error, CallLimitError | UndeclaredCallsError):
        raise error
    for reply in replies:
        reply.result = error


class AgentRunner:
    """Validates an agent against a world, and makes every call to the agent and its forks.

    Args:
        agent: The agent.
        world: The world that it will run in.
        descriptor: The agent's members, if they have been read already.
        limiter: The limits on model calls. By default there are none.
        build_agent: Builds another instance for a concurrent rollout. If None, the agent is forked instead.

    Attributes:
        agent: The first rollout's agent. It is a `ReplayFork` if the agent sets `fork = "replay"`.
        sensors: The world's names for the sensors that the agent reads.
        capabilities: The world's capabilities, and "fork" if the agent can be copied.
        batch_size: The number of rollouts that advance together, in a batch or concurrently.

    Raises:
        InputError: If a member of the agent is invalid, or names a sensor or an action that the world lacks.
    """

    def __init__(
        self,
        agent: Agent,
        world: World,
        descriptor: AgentDescriptor | None = None,
        limiter: CallLimiter | None = None,
        build_agent: Callable[[], Agent] | None = None,
    ) -> None:
        self._class_name = type(agent).__name__
        check_agent_methods(agent, self._class_name)
        self.robot = world.robot
        self.descriptor = descriptor = descriptor or AgentDescriptor.from_agent(agent)
        self.agent = self._wrap_agent(agent)
        self.limiter = limiter or CallLimiter()
        self._meter = ModelCallMeter(descriptor, self.limiter)
        self.build_agent = build_agent if descriptor.concurrent_rollouts else None
        if descriptor.observations not in _OBSERVATION_FORMATS:
            raise UnknownNameError("style of observations", descriptor.observations, _OBSERVATION_FORMATS)
        self.sensors = self._resolve_sensors(world)
        self._action_names: tuple[str, ...] = ()
        if descriptor.actions is not None:
            self._action_names = self._validate_names("actions", descriptor.actions, self.robot.actions)
        agent_capabilities: list[Capability] = ["fork"] if descriptor.is_forkable else []
        self.capabilities = frozenset([*world.capabilities, *agent_capabilities])
        for member in ("max_batch", "concurrent_rollouts", "max_calls_per_act"):
            value = getattr(descriptor, member)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise InputError(f"{self._class_name}.{member} must be a whole number above 0, not {value!r}.")
        max_rollouts = descriptor.max_batch if descriptor.act_batch else descriptor.concurrent_rollouts or 1
        self.batch_size = min(max_rollouts, world.max_lanes)
        can_copy = descriptor.is_forkable and not descriptor.forks_by_replay
        if self.batch_size > 1 and not (can_copy or build_agent):
            raise InputError(
                f"{self._class_name} has concurrent_rollouts = {descriptor.concurrent_rollouts} and cannot be "
                "copied, so pass its class or factory instead of an instance."
            )

    def _validate_names(self, member: str, names: object, valid_names: Sequence[str]) -> tuple[str, ...]:
        if not isinstance(names, list | tuple):
            raise InputError(
                f"{self._class_name}.{member} must be a tuple of names, not {names!r}. "
                f"Choose from: {', '.join(valid_names)}."
            )
        for name in names:
            if name not in valid_names:
                raise UnknownNameError(member.removesuffix("s"), name, valid_names)
        return tuple(names)

    def _resolve_sensors(self, world: World) -> tuple[str, ...]:
        # Datasets number their goals differently, so a world's own `objectgoal` sensor takes precedence.
        goal_sensor = "objectgoal" if "objectgoal" in world.sensors else "goal"
        aliases = {}
        if self.descriptor.observations == "habitat" and goal_sensor in world.sensors:
            aliases = {"goal": goal_sensor, "objectgoal": goal_sensor}
        if self.descriptor.observations == "habitat":
            aliases |= {alias: name for name, alias in HABITAT_SENSOR_NAMES.items() if name in world.sensors}
        declared: object = self.descriptor.sensors
        if isinstance(declared, set | frozenset):
            declared = tuple(declared)
        sensors = self._validate_names("sensors", declared, list(dict.fromkeys((*world.sensors, *aliases))))
        return tuple(aliases.get(sensor, sensor) for sensor in sensors)

    def _wrap_agent(self, agent: Agent) -> Any:
        return ReplayFork(agent) if self.descriptor.forks_by_replay else agent

    def create_agent(self) -> Agent:
        """Returns an agent for one more simultaneous rollout."""
        return self._wrap_agent(self.build_agent()) if self.build_agent else fork_agent(self.agent)

    def reset(self, agent: Agent, instruction: str, seed: int) -> None:
        """Seeds the global generators with `seed`, and starts an episode in `agent`, which may be a fork."""
        self._call_fork(agent, AgentCall("reset", (instruction, seed), seed), Reply())

    def observe(self, agent: Agent, observation: Observation, seed: int) -> Reply:
        """Passes `agent` an `observation` from within a chunk, after seeding the global generators with `seed`."""
        reply = Reply()
        try:
            self._call_fork(agent, AgentCall("observe", (self.convert_observation(observation),), seed), reply)
        except (Exception, SystemExit) as error:
            _record_agent_error([reply], error)
        return reply

    def act(self, agents: Sequence[Agent], observations: Sequence[Observation], seeds: Sequence[int]) -> list[Reply]:
        """Calls each agent with its observation.

        Args:
            agents: The agent or its forks.
            observations: One for each agent, in navstress's format.
            seeds: One for each agent. The global generators are seeded before every call, so two branches of one
                step draw the same random numbers.

        Returns:
            Each agent's reply. An exception in any call is the result of all of them.

        Raises:
            CallLimitError: If `limits.model_calls` has been reached.
        """
        observations = [self.convert_observation(observation) for observation in observations]
        replies = [Reply() for _ in agents]
        try:
            if self.descriptor.act_batch:
                call_batch = functools.partial(self._call_batch, agents, observations, derive_seed(*seeds))
                actions = self._meter.call_model(call_batch, agents, replies)
                for reply, action in zip(replies, actions, strict=True):
                    reply.result = self._parse_action(action)
                return replies
            calls = list(zip(agents, observations, seeds, replies, strict=True))
            # A server holds the state of the last call. The first branch usually continues, so that saves a replay.
            for agent, observation, seed, reply in reversed(calls) if self.descriptor.forks_by_replay else calls:
                reply.result = self._call_fork(agent, AgentCall("act", (observation,), seed), reply)
        except (Exception, SystemExit) as error:
            _record_agent_error(replies, error)
        return replies

    def convert_observation(self, observation: Observation) -> Observation:
        """Returns `observation` in the format that the agent declares."""
        is_habitat = self.descriptor.observations == "habitat"
        return to_habitat_observation(observation, self.robot) if is_habitat else observation

    def _call_batch(self, agents: Sequence[Agent], observations: Sequence[Observation], seed: int) -> list[object]:
        assert self.descriptor.act_batch
        self.descriptor.seed_global_generators(seed)
        actions = list(self.descriptor.act_batch(agents, observations))
        if len(actions) != len(agents):
            raise InputError(f"act_batch returned {len(actions)} actions for {len(agents)} agents.")
        return actions

    def _call_fork(self, agent: Agent, call: AgentCall, reply: Reply) -> Any:
        if not isinstance(agent, ReplayFork):
            return self._call_method(reply, agent, call)
        return agent.call_agent(
            call, functools.partial(self._call_method, reply), functools.partial(self._replay_call, reply)
        )

    def _replay_call(self, reply: Reply, agent: Agent, call: AgentCall, expected: object) -> None:
        with defer_timeouts(self.limiter.timeout):  # Each call has the whole of `limits.step_timeout`.
            result = self._call_method(reply, agent, call)
        if call.method == "act":
            reply.add_usage({"replayed_steps": 1, "replay_mismatches": result != expected})

    def _call_method(self, reply: Reply, agent: Agent, call: AgentCall) -> Chunk | BaseException:
        """Returns the parsed action of `act`, and otherwise an empty chunk."""
        # Each concurrent instance of a bridged agent has a process of its own.
        seed_generators = getattr(agent, "seed_global_generators", None) or self.descriptor.seed_global_generators

        def invoke() -> object:
            seed_generators(call.seed)
            return getattr(agent, call.method)(*call.arguments)

        if call.method == "act":
            return self._parse_action(self._meter.call_model(invoke, [agent], [reply]))
        invoke()
        if call.method == "observe":
            self._meter.record_observation(agent, reply)
        return ()

    def _parse_action(self, reply: object) -> Chunk | BaseException:
        try:
            return parse_action(reply, self.robot, self._action_names, "move any distance" in self.capabilities)
        except InputError as error:
            return error
