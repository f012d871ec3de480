"""The rules that switch the lamps off and on during a rollout."""

from collections.abc import Sequence

from navstress.core.actions import Chunk
from navstress.core.contracts import Body
from navstress.core.motion import apply_motion, compute_motion
from navstress.core.records import BlackoutInterval, Pose, Switching
from navstress.core.robot import Robot

# Keeps rounding errors from breaking a tie between two actions with the same deviation.
_TIE_TOLERANCE = 1e-9


class LightScheduleState:
    """The state of the lamps during one rollout.

    Args:
        switching: The switching rule, or None if the lamps stay on.

    Attributes:
        history: Whether the lamps were on at each step so far.
    """

    def __init__(self, switching: Switching | None) -> None:
        self._switching = switching
        self._lamps_on = True
        self._switch_count = 0
        self._dark_step_count = 0
        self._arrival_steps: dict[BlackoutInterval, int] = {}
        self.history: list[bool] = []

    def get_candidate_states(self, pose: Pose) -> tuple[bool, ...]:
        """Returns the lamp states to evaluate at `pose`. If there are two, the first is the current state."""
        switching = self._switching
        step = len(self.history)
        if switching is None or step < switching.first_step:
            return (True,)
        if switching.most_dark_steps is not None and self._dark_step_count >= switching.most_dark_steps:
            return (True,)
        if switching.limit is not None and self._switch_count >= switching.limit:
            return (self._lamps_on,)
        if switching.rule == "schedule":
            return (self._lamps_on != (step in switching.steps),)
        if switching.rule == "places":
            for interval in switching.moments:
                if interval.is_reached(pose):
                    self._arrival_steps.setdefault(interval, step)
            is_dark = any(
                0 <= step - arrival_step - interval.delay < interval.steps
                for interval, arrival_step in self._arrival_steps.items()
            )
            return (not is_dark,)
        return (self._lamps_on, not self._lamps_on)

    def record_state(self, lamps_on: bool) -> None:
        """Records the lamp state that the current step was taken in."""
        if lamps_on != self._lamps_on:
            self._switch_count += 1
        if not lamps_on:
            self._dark_step_count += 1
        self._lamps_on = lamps_on
        self.history.append(lamps_on)


def _predict_final_pose(body: Body, chunk: Chunk, robot: Robot) -> Pose:
    """If the body has no `predict_chunk`, the steps after the first are assumed to be free of collisions."""
    steps = chunk[: chunk.index("stop") + 1] if "stop" in chunk else chunk
    if len(steps) > 1 and hasattr(body, "predict_chunk"):
        return body.predict_chunk(steps)
    pose = body.predict(steps[0])
    for step in steps[1:]:
        pose = apply_motion(pose, compute_motion(step, robot))
    return pose


def should_switch(body: Body, chunks: Sequence[Chunk], robot: Robot) -> bool:
    """Returns whether switching the lamps turns the agent further from its goal (Eq. 16 to 19 of the lighting paper).

    With beta the angle between the heading and the direction of the goal after a reply, the lamps are switched if
    beta(switched) - beta(current) > 0.

    Args:
        body: The robot, before the first step.
        chunks: The agent's replies under the current and under the switched lighting.
        robot: Gives the size of the named actions.
    """
    if chunks[0] == chunks[1]:
        return False
    goal = body.goal_point()
    current_deviation, switched_deviation = (
        abs(_predict_final_pose(body, chunk, robot).bearing_of(goal)) for chunk in chunks
    )
    return switched_deviation - current_deviation > _TIE_TOLERANCE
