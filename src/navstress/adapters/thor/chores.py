"""The CHORES benchmark, run by the task sampler of SPOC or FLaRe, which also evaluates success."""

from collections.abc import Mapping
from typing import Any

from navstress.adapters.thor.base import (
    LIGHT_NOTE,
    UnityBody,
    UnityWorld,
    get_candidate_start_poses,
    require_positive,
    to_unity_pose,
)
from navstress.adapters.thor.houses import WallMaterials
from navstress.adapters.thor.session import UnityState
from navstress.core.contracts import Loader
from navstress.core.errors import InputError, WorldError
from navstress.core.records import Episode, Point
from navstress.core.robot import STRETCH, Resolution, Robot
from navstress.core.seeding import derive_seed
from navstress.tasks.chores import compute_sel


class ChoresBody(UnityBody):
    """The Stretch robot in one CHORES episode."""

    @property
    def finished(self) -> bool:
        """Whether the CHORES task has ended."""
        return self.state["finished"]

    def _execute_action(self, action: str) -> UnityState:
        return self._session.call("act", STRETCH.actions.index(action))

    def _get_goal_positions(self) -> list[Point]:
        return self.state["goals"]

    def outcome(self) -> tuple[bool, dict[str, float]]:
        """Returns the task's success flag and metrics, including success weighted by episode length (SEL)."""
        success, metrics = self._session.call("compute_metrics")
        # The sampler does not pass the expert's length to its tasks, so their SEL is always 0.
        expert_length = self.episode.details["chores"].get("expert_length")
        if expert_length:
            metrics["sel"] = compute_sel(success, expert_length, self._step_count)
        return success, metrics


class ChoresWorld(UnityWorld):
    """The CHORES benchmark as a world.

    Args:
        load: Imports objects in the world's interpreter.
        checkout: Directory of a SPOC or FLaRe checkout.
        houses: Path of the ProcTHOR house file, such as the benchmark's `val.jsonl.gz`.
        robot: Must be the Stretch.
        resolution: Must be None or the Stretch's resolution.
        walls: Wall materials, or None for the original ones.
        timeout: Maximum duration of one Unity call, in seconds.
        redraws: Extra renders per frame, for builds whose frames lag behind a lighting change.
        controller: Overrides of the `ai2thor` Controller's arguments.
    """

    default_robot = STRETCH.name
    tasks = ("objectnav", "fetch", "pickup", "roomvisit")
    sensors: tuple[str, ...] = ("rgb", "rgb_arm", "holding", "gps", "compass", "goal")
    notes = (LIGHT_NOTE, "CHORES tilts each camera by up to 2 degrees at each reset. Here that is seeded by the trial.")

    def __init__(
        self,
        load: Loader,
        checkout: str,
        houses: str,
        robot: Robot = STRETCH,
        resolution: Resolution | None = None,
        walls: WallMaterials | None = None,
        timeout: float = 600,
        redraws: int = 0,
        controller: Mapping[str, Any] | None = None,
    ) -> None:
        if robot != STRETCH or resolution not in (None, STRETCH.resolution):
            raise InputError('CHORES has only the Stretch, at 384x224. Give the agent `robot = "stretch"`.')
        super().__init__(houses, walls)
        self.robot, self.resolution = STRETCH, STRETCH.resolution
        self._connect(
            load, "ChoresProcess", {}, controller, redraws, require_positive("timeout", timeout), str(checkout)
        )

    def spawn(self, episode: Episode, nudge_seed: int | None) -> ChoresBody:
        """Starts `episode`, with its start pose perturbed unless `nudge_seed` is None.

        Raises:
            InputError: If `episode` is not a CHORES episode.
            WorldError: If the start pose is not navigable.
        """
        record = episode.details.get("chores")
        if not record:
            raise InputError(f"Episode {episode.id} is not one of CHORES. Give --episode-file a file of CHORES.")
        for start in get_candidate_start_poses(episode, nudge_seed):
            x, z, yaw = to_unity_pose(start)
            start_fields = {
                "agent_starting_position": [x, record["agent_starting_position"][1], z],
                "agent_y_rotation": yaw,
            }
            state = self._session.call(
                "start_episode",
                record if start == episode.start else record | start_fields,
                self._load_house(episode.scene),
                derive_seed("cameras", episode.id, nudge_seed),
            )
            if state:
                self._session.clear_light_level()
                self._session.verify_relighting()
                return ChoresBody(self._session, STRETCH, episode, state)
        raise WorldError(f"Episode {episode.id} starts where the robot cannot stand in {episode.scene}.")
