"""The rollout loop, which advances several rollouts in lockstep so that rendering and inference are batched."""

import contextlib
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from navstress.core.agent_runner import AgentRunner
from navstress.core.attribution import FailedBatch
from navstress.core.contracts import (
    CorruptionFunction,
    Observation,
    ObservationRequest,
    World,
    get_required_capabilities,
)
from navstress.core.descriptors import WorldDescriptor
from navstress.core.errors import InputError, NavstressError, SetupError, format_error
from navstress.core.records import Conditions, Rollout, RolloutSpec
from navstress.core.replies import Reply, sanitize_annotations, sanitize_usage
from navstress.core.rollout_state import Branch, RolloutState

_MAX_PRINTED_TRACEBACKS = 5
_CONNECTION_ERRORS = (ConnectionError, TimeoutError)


@contextlib.contextmanager
def capture_world_errors(states: list[RolloutState]) -> Iterator[None]:
    """Stores an exception of the block as the error of each of `states`, unless it must abort the run."""
    try:
        yield
    except Exception as error:
        # An invalid episode or a full disk would fail every retry too. A lost connection would not.
        if isinstance(error, InputError | SetupError | OSError) and not isinstance(error, _CONNECTION_ERRORS):
            raise
        for state in states:
            state.error = error


class _PendingStep(NamedTuple):
    """A step that awaits the agent. It has no `observations` within a chunk, unless the agent has `observe`."""

    state: RolloutState
    branches: list[Branch]
    requests: list[ObservationRequest]
    observations: list[Observation]


def _record_replies(state: RolloutState, replies: list[Reply]) -> int | None:
    """Returns the index of the branch that continues, or None after an exception."""
    index: int | None = 0
    if state.needs_reply:
        index = state.select_branch([reply.result for reply in replies])
    elif isinstance(replies[0].result, BaseException):
        state.error = state.agent_error = replies[0].result
        index = None
    for reply_index, reply in enumerate(replies):
        is_kept = reply_index == index or reply.result is state.error
        if reply.annotations or reply.usage:
            state.record_reply(reply.annotations if is_kept else {}, reply.usage)
    return index


class BatchedRolloutRunner:
    """Runs trials in batches. Append them to `pending`, and call `step` while `is_busy`.

    An agent without `act_batch` has a batch size of 1. An agent with it is forked once for each batch slot.

    Args:
        world: The world.
        agent_runner: Calls the agent.
        seed: The run's seed.
        close: Releases the resources of the agent and the world.
        corrupt_observation: Applies a trial's sensor corruptions to an observation.
    """

    def __init__(
        self,
        world: World,
        agent_runner: AgentRunner,
        seed: int,
        close: Callable[[], None] = lambda: None,
        corrupt_observation: CorruptionFunction | None = None,
    ) -> None:
        self.close = close
        self.pending: deque[RolloutSpec] = deque()
        self._world = world
        self._agent_runner = agent_runner
        self._seed = seed
        self._corrupt_observation = corrupt_observation
        self._world_descriptor = WorldDescriptor.from_world(world)
        self._active_rollouts: list[RolloutState] = []
        self._idle_agents = [agent_runner.agent]
        self._failed_batches: deque[FailedBatch] = deque()
        self._is_rerunning = False
        has_camera = any("rgb" in name for name in agent_runner.sensors)
        self._reads_images = has_camera or any("depth" in name for name in agent_runner.sensors)
        self._records_lamps = "set one lamp" in agent_runner.capabilities and has_camera
        self._printed_errors: set[str] = set()

    @property
    def is_busy(self) -> bool:
        """Whether any trial is pending or in progress."""
        return bool(self._active_rollouts or self.pending or self._failed_batches)

    @property
    def has_capacity(self) -> bool:
        """Whether another trial could start at the next step."""
        trial_count = len(self._active_rollouts) + len(self.pending)
        return not self._failed_batches and trial_count < self._agent_runner.batch_size

    def step(self) -> list[tuple[RolloutSpec, Rollout]]:
        """Advances every active rollout by one action, and returns those that have finished."""
        self._fill_batch()
        running = [state for state in self._active_rollouts if not state.error]
        if running:
            with capture_world_errors(running):
                self._advance_batch(running)
        finished = [state for state in self._active_rollouts if state.is_finished]
        if not finished:
            return []
        self._remove_rollouts(finished)
        # Lookahead forks are not reused, so that a faulty fork cannot affect later rollouts.
        self._idle_agents += [state.initial_agent for state in finished]
        return self._attribute_errors(finished)

    def _remove_rollouts(self, finished: list[RolloutState]) -> None:
        self._active_rollouts = [state for state in self._active_rollouts if state not in finished]
        self._print_new_errors(finished)

    def _create_rollout(self, state: RolloutState) -> Rollout:
        """Redacts here, because only this process knows the secrets that the agent has loaded."""
        rollout = state.to_rollout()
        return replace(
            rollout, annotations=sanitize_annotations(rollout.annotations), usage=sanitize_usage(rollout.usage)
        )

    def _attribute_errors(self, finished: list[RolloutState]) -> list[tuple[RolloutSpec, Rollout]]:
        """Returns the final rollouts. Those that share one error are withheld until each has run again alone."""
        if self._is_rerunning and finished:
            self._is_rerunning = False
            batch = self._failed_batches[0]
            batch.add_rerun(self._create_rollout(finished[0]))
            return self._failed_batches.popleft().get_results() if batch.is_complete else []
        withheld = [
            state for state in finished if state.error and sum(other.error is state.error for other in finished) > 1
        ]
        if withheld:
            self._failed_batches.append(FailedBatch([(state.trial, self._create_rollout(state)) for state in withheld]))
        return [(state.trial, self._create_rollout(state)) for state in finished if state not in withheld]

    def _print_new_errors(self, states: list[RolloutState]) -> None:
        for error in (state.error for state in states if state.error):
            if isinstance(error, NavstressError) and not hasattr(error, "__notes__"):  # a remote traceback is a note
                continue
            if len(self._printed_errors) < _MAX_PRINTED_TRACEBACKS and format_error(error) not in self._printed_errors:
                self._printed_errors.add(format_error(error))
                traceback.print_exception(error)

    def _fill_batch(self) -> None:
        if self._failed_batches:
            queue = deque([self._failed_batches[0].next_spec])
            batch_size = 1
            self._is_rerunning |= not self._active_rollouts
        else:
            queue = self.pending
            batch_size = self._agent_runner.batch_size
        while queue and len(self._active_rollouts) < batch_size:
            state = self._add_rollout(queue.popleft())
            with capture_world_errors([state]):
                self._spawn_body(state)
                self._reset_agent(state)

    def _add_rollout(self, spec: RolloutSpec) -> RolloutState:
        agent = self._idle_agents.pop() if self._idle_agents else self._agent_runner.create_agent()
        self._active_rollouts.append(RolloutState(spec, agent, self._seed, self._world.robot))
        return self._active_rollouts[-1]

    def _spawn_body(self, state: RolloutState) -> None:
        self._check_capabilities(state.trial.conditions)
        state.spawn_body(self._world)

    def _reset_agent(self, state: RolloutState) -> None:
        try:
            self._agent_runner.reset(state.agent, state.trial.episode.instruction, state.derive_seed("reset"))
        except (Exception, SystemExit) as error:
            state.error = state.agent_error = error

    def _check_capabilities(self, conditions: Conditions) -> None:
        """An attack may propose conditions that it did not declare, and a world would silently run them as clean."""
        missing = get_required_capabilities(conditions) - self._agent_runner.capabilities
        if missing:
            raise InputError(f"An attack would {' and '.join(sorted(missing))}, which the agent and its world cannot.")

    def _advance_batch(self, states: list[RolloutState]) -> None:
        steps = self._observe_branches(states, [state.create_branches() for state in states])
        self._apply_replies(steps, self._call_agents(steps))

    def _observe_branches(self, states: list[RolloutState], branch_lists: list[list[Branch]]) -> list[_PendingStep]:
        steps = [
            _PendingStep(state, branches, [state.make_request(branch) for branch in branches], [])
            for state, branches in zip(states, branch_lists, strict=True)
        ]
        has_observe = self._agent_runner.descriptor.has_observe
        views = [
            (step, request) for step in steps if has_observe or step.state.needs_reply for request in step.requests
        ]
        if views:
            observations = self._world.observe([request for _, request in views], self._agent_runner.sensors)
            for (step, request), observation in zip(views, observations, strict=True):
                step.observations.append(self._apply_corruptions(step.state, request, observation))
        return steps

    def _call_agents(self, steps: list[_PendingStep]) -> list[list[Reply]]:
        """Returns the reply of each branch of each step. It changes neither the world nor a rollout's state."""
        agents, observations, seeds = [], [], []
        for state, branches, _, step_observations in steps:
            if state.needs_reply:
                agents += [branch.agent for branch in branches]
                observations += step_observations
                seeds += [state.derive_seed("act")] * len(branches)
        act_replies = iter(self._agent_runner.act(agents, observations, seeds) if agents else ())
        replies = []
        for state, branches, _, step_observations in steps:
            if state.needs_reply:
                replies.append([next(act_replies) for _ in branches])
            elif step_observations:
                replies.append(
                    [self._agent_runner.observe(state.agent, step_observations[0], state.derive_seed("act"))]
                )
            else:
                replies.append([Reply()])
        return replies

    def _apply_replies(self, steps: list[_PendingStep], reply_lists: list[list[Reply]]) -> None:
        world = self._world_descriptor
        indices = [_record_replies(step.state, replies) for step, replies in zip(steps, reply_lists, strict=True)]
        selected = [(step, index) for step, index in zip(steps, indices, strict=True) if index is not None]
        if world.adapt_to:
            requests = [step.requests[index] for step, index in selected]
            # A real camera renders a frame to adapt to, which is wasted on an agent that reads none.
            world.adapt_to([request for request in requests if self._reads_images or not request.camera])
        for step, index in selected:
            step.state.apply_action(step.branches[index])
            if self._records_lamps:
                step.state.record_lamps_overhead()
        for step in steps:
            if step.state.is_finished:
                step.state.record_light(world.survey_light, world.measure_room_lux)

    def _apply_corruptions(
        self, state: RolloutState, request: ObservationRequest, observation: Observation
    ) -> Observation:
        corruptions = state.trial.conditions.corruptions
        if self._corrupt_observation and corruptions:
            return self._corrupt_observation(observation, corruptions, request.noise_seed, self._world.robot)
        return observation
