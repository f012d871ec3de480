"""The state of one rollout in progress, and what a step derives from its trial."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from navstress.core import light_schedule
from navstress.core.actions import Chunk
from navstress.core.actuation_noise import sample_actuation_noise
from navstress.core.agent_forking import fork_agent
from navstress.core.contracts import (
    Agent,
    Body,
    ObservationRequest,
    World,
)
from navstress.core.errors import WorldError, format_error
from navstress.core.everyday_records import RoomLight
from navstress.core.records import CLEAN, Conditions, Episode, Pose, Rollout, RolloutSpec
from navstress.core.robot import Robot
from navstress.core.seeding import derive_seed
from navstress.core.transient import is_transient


def derive_step_seed(seed: int, trial: RolloutSpec, step: int, purpose: str) -> int:
    """Returns a seed that is independent of the conditions, so that clean and attacked rollouts are paired.

    Args:
        seed: The run's seed.
        trial: The trial, of which only the episode ID and the trial index are used.
        step: The step index.
        purpose: The name of the random stream, such as `camera`.
    """
    return derive_seed(seed, trial.episode.id, trial.number, step, purpose)


def make_observation_request(conditions: Conditions, body: Body, lamps_on: bool, noise_seed: int) -> ObservationRequest:
    """Returns the request for one step's observation.

    Args:
        conditions: The trial's conditions.
        body: The observing robot.
        lamps_on: The state of the switched lamps at this step.
        noise_seed: The seed of the sensor noise.
    """
    static = conditions.resolve_switching(lamps_on)
    return ObservationRequest(
        body,
        static.level,
        static.lamps,
        noise_seed,
        static.decal,
        static.wallpaper,
        static.daylight,
        static.surfaces,
        static.camera,
    )


def apply_actuation_noise(body: Body, trial: RolloutSpec, seed: int, step: int) -> None:
    """Sets `body.motion` for one step, if the trial has motion corruptions.

    Args:
        body: The robot.
        trial: The trial.
        seed: The run's seed.
        step: The step index.
    """
    corruptions = trial.conditions.corruptions
    if not corruptions:
        return
    motion = sample_actuation_noise(corruptions, derive_step_seed(seed, trial, step, "motion"))
    if motion:
        body.motion = motion  # type: ignore[attr-defined]


def _to_finite_floats(values: Iterable[float], description: str) -> list[float]:
    """Converts to Python floats, since neither NumPy scalars nor NaN can be stored."""
    floats = list(map(float, values))
    if not all(map(math.isfinite, floats)):
        raise WorldError(f"The world gave {floats} as {description}, which must be finite.")
    return floats


def _read_pose(body: Body) -> Pose:
    pose = Pose.from_values(body.pose)
    _to_finite_floats((*pose, pose.y) if pose.y else pose, "a pose")
    return pose


def _read_outcome(body: Body) -> tuple[bool, dict[str, float]]:
    """Omits metrics that are not finite, such as the distance to an unreachable goal."""
    success, metrics = body.outcome()
    return bool(success), {name: float(value) for name, value in metrics.items() if math.isfinite(value)}


class Branch(NamedTuple):
    """One lamp state to evaluate at a step, and the agent or fork that observes it."""

    agent: Agent
    lamps_on: bool


class RolloutState:
    """One rollout in progress.

    Each step calls `create_branches`, then `select_branch` if `needs_reply`, and then `apply_action`.

    Args:
        trial: The trial to run.
        agent: The agent or fork that runs it.
        seed: The run's seed.
        robot: The world's robot.

    Attributes:
        actions: The steps that have been executed.
        error: The exception that ended the rollout, if any.
        agent_error: The same exception, if the agent raised it.
    """

    body: Body

    def __init__(self, trial: RolloutSpec, agent: Agent, seed: int, robot: Robot) -> None:
        self.trial = trial
        self.agent = self.initial_agent = agent
        self.actions: list[str] = []
        self.error: BaseException | None = None
        self.agent_error: BaseException | None = None
        self._seed = seed
        self._robot = robot
        self._poses: list[Pose] = []
        self._goal_distances: list[float] = []
        self._schedule = light_schedule.LightScheduleState(trial.conditions.switching)
        self._pending_actions: deque[str] = deque()
        self._agent_steps = 0
        self._annotations: dict[int, dict[str, str | float]] = {}
        self._usage: dict[str, float] = {}
        self._lamps_overhead: tuple[str, ...] = ()
        self._light_survey: tuple[RoomLight, ...] = ()
        self._room_lux: dict[str, float] = {}
        self._outcome: tuple[bool, dict[str, float]] | None = None

    def derive_seed(self, purpose: str) -> int:
        """Returns the current step's seed for the random stream `purpose`."""
        return derive_step_seed(self._seed, self.trial, len(self.actions), purpose)

    def spawn_body(self, world: World) -> None:
        """Starts the episode in `world`."""
        perturbation_seed = self.derive_seed("start") if self.trial.number else None
        self.body = world.spawn(self.trial.episode, perturbation_seed)
        self._poses.append(_read_pose(self.body))

    @property
    def needs_reply(self) -> bool:
        """Whether this step calls `act`. It does not while a chunk has steps left."""
        return not self._pending_actions

    def create_branches(self) -> list[Branch]:
        """Returns the current agent, and a fork for a lookahead. Within a chunk there is no reply to look ahead to."""
        first_state, *other_states = self._schedule.get_candidate_states(self._poses[-1])
        forked_branches = [Branch(fork_agent(self.agent), lamps_on) for lamps_on in other_states if self.needs_reply]
        return [Branch(self.agent, first_state), *forked_branches]

    def make_request(self, branch: Branch) -> ObservationRequest:
        """Returns the request for what `branch` observes at this step."""
        return make_observation_request(self.trial.conditions, self.body, branch.lamps_on, self.derive_seed("camera"))

    def select_branch(self, replies: Sequence[Chunk | BaseException]) -> int | None:
        """Selects a branch by its reply, and queues that reply's steps.

        Args:
            replies: Each branch's result of `parse_action`, or its exception.

        Returns:
            The index of the branch, or None if any reply is an exception, which ends the rollout.
        """
        self._agent_steps += len(replies)
        chunks = [reply for reply in replies if isinstance(reply, tuple)]
        if len(chunks) < len(replies):
            self.error = self.agent_error = next(reply for reply in replies if isinstance(reply, BaseException))
            return None
        index = 0
        if len(chunks) == 2:
            apply_actuation_noise(self.body, self.trial, self._seed, len(self.actions))
            index = int(light_schedule.should_switch(self.body, chunks, self._robot))
        self._pending_actions.extend(chunks[index])
        return index

    def record_reply(self, annotations: Mapping[str, str | float], usage: Mapping[str, float]) -> None:
        """Records what the agent attached to the current step. Call it before `apply_action`.

        Args:
            annotations: Validated and redacted values by name. Those of a discarded branch must be omitted.
            usage: Counts that are added to the rollout's totals, for every branch.
        """
        if annotations:
            self._annotations.setdefault(len(self.actions), {}).update(annotations)
        for name, count in usage.items():
            self._usage[name] = self._usage.get(name, 0) + count

    def apply_action(self, branch: Branch) -> None:
        """Executes the next queued step, and continues with the agent of `branch`. The other branch is discarded."""
        self.agent = branch.agent
        action = self._pending_actions.popleft()
        goal_distance = math.dist(self._poses[-1][:2], _to_finite_floats(self.body.goal_point(), "the goal point"))
        apply_actuation_noise(self.body, self.trial, self._seed, len(self.actions))
        self.body.step(action)
        self._poses.append(_read_pose(self.body))
        self._schedule.record_state(branch.lamps_on)
        self._goal_distances.append(goal_distance)
        self.actions.append(action)
        self._outcome = _read_outcome(self.body) if self.body.finished else None

    @property
    def _is_clean_first_trial(self) -> bool:
        """The clean trial 0 is what searches start from. An everyday attack's has a real camera."""
        return self.trial.number == 0 and replace(self.trial.conditions, camera=None) == CLEAN

    def record_lamps_overhead(self) -> None:
        """Has an effect only at the end of the clean trial 0."""
        if self._outcome and self._is_clean_first_trial:
            self._lamps_overhead = tuple(self.body.lamps_overhead())  # type: ignore[attr-defined]

    def record_light(
        self,
        survey_light: Callable[[Episode, Sequence[Pose]], Iterable[RoomLight]] | None,
        measure_room_lux: Callable[[Episode, Conditions], Mapping[str, float]] | None,
    ) -> None:
        """Records the rooms' light. It has an effect only once trial 0 has an outcome or an agent's error.

        Args:
            survey_light: The world's method, if it has one. It is called only for the clean trial.
            measure_room_lux: The world's method, if it has one.
        """
        if self.trial.number or not (self._outcome or self.agent_error):
            return
        if survey_light and self._is_clean_first_trial:
            self._light_survey = tuple(survey_light(self.trial.episode, self._poses))
        if measure_room_lux:
            room_lux = measure_room_lux(self.trial.episode, self.trial.conditions)
            self._room_lux = dict(zip(room_lux, _to_finite_floats(room_lux.values(), "room illuminances"), strict=True))

    @property
    def is_finished(self) -> bool:
        """Whether the episode has ended, or an error has aborted it."""
        return bool(self.error or self._outcome)

    def to_rollout(self) -> Rollout:
        """Returns the record of the steps so far."""
        success, metrics = self._outcome if self._outcome and not self.error else (False, {})
        is_agent_error = self.error is not None and self.error is self.agent_error and not is_transient(self.error)
        return Rollout(
            success=success,
            actions=tuple(self.actions),
            poses=tuple(self._poses),
            goal_distances=tuple(self._goal_distances),
            lamps_on=tuple(self._schedule.history),
            metrics=metrics,
            agent_steps=self._agent_steps,
            error=format_error(self.error) if self.error else None,
            lamps_overhead=self._lamps_overhead,
            is_agent_error=is_agent_error,
            light_survey=self._light_survey,
            room_lux=self._room_lux,
            annotations=self._annotations,
            usage=self._usage,
        )
