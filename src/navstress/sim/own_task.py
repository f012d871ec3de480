"""The base class for custom tasks in the built-in world."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np

from navstress.core.records import Episode, Pose
from navstress.core.robot import ROBOTS
from navstress.sim.bodies.base import SimBody
from navstress.sim.scene_instance import SceneInstance
from navstress.tasks.objectnav import NavigableScene
from navstress.tasks.registry import TaskSpec


class OwnTask(SimBody):
    """A custom task. Subclasses implement `draw`, `targets`, `outcome` and `expert_action`.

    One instance is created per rollout.

    Attributes:
        goals: The goals that episodes cycle through.
        robots: The names of the supported robots. The first is the default.
        stage: The loaded scene: its objects, its navigation grid and the robot.
        episode: The episode of this rollout.
    """

    max_steps = 500
    goals: ClassVar[tuple[str, ...]] = ("",)
    robots: ClassVar[tuple[str, ...]] = tuple(ROBOTS)

    @classmethod
    @abstractmethod
    def draw(
        cls, stage: SceneInstance, goal: str, rng: np.random.Generator
    ) -> tuple[str, Pose, Mapping[str, Any]] | None:
        """Samples an episode.

        Args:
            stage: The scene.
            goal: One of `goals`.
            rng: The source of all randomness.

        Returns:
            The instruction, start pose and details, or None if the scene is unsuitable.
        """

    @classmethod
    def by_robot(cls, name: str) -> dict[str, TaskSpec]:
        """Returns the task's specification for each supported robot, as if it were registered in `TASKS` as `name`."""

        def sample_episode(
            episode_id: str, scene: NavigableScene, goal: str, _: bool, rng: np.random.Generator
        ) -> Episode | None:
            sample = cls.draw(cast(SceneInstance, scene), goal, rng)
            if sample is None:
                return None
            instruction, start, details = sample
            return Episode(episode_id, scene.name, goal, instruction, start, task=name, details=details)

        failure_message = f"{cls.__name__}.draw finds no episode"
        return {
            robot: TaskSpec(f"{name}-{robot}", cls.goals, cls.max_steps, sample_episode, failure_message)
            for robot in cls.robots
        }
