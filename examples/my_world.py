"""A minimal custom world: a beacon on an unbounded plane, and an agent that steers toward it.

navstress run --world examples/my_world.py:Field --agent examples/my_world.py:Moth --attack sweep --episodes 10
"""

import math

import numpy as np

from navstress import Episode, Pose
from navstress.tasks.odometry import nudge

BEACON = (0.0, 0.0)


class Rover:
    """The body: the robot's state in one episode."""

    def __init__(self, robot, start):
        self.robot = robot
        self.pose = start
        self.actions = []

    @property
    def finished(self):
        return "stop" in self.actions or len(self.actions) >= 60

    def predict(self, action):
        next_pose = self.pose.ahead(self.robot.drive(action))
        return next_pose._replace(heading=next_pose.heading + self.robot.swing(action))

    def step(self, action):
        self.pose = self.predict(action)
        self.actions.append(action)

    def goal_point(self):
        return BEACON

    def outcome(self):
        distance = math.dist(self.pose[:2], BEACON)
        return "stop" in self.actions and distance < 1, {"distance_to_goal": distance}


class Field:
    """The world. Each episode starts `distance` meters from the beacon, with a different heading."""

    sensors = ("rgb",)
    capabilities = frozenset({"relight", "predict a pose"})
    max_lanes = 1
    notes = ("The field has no obstacles.",)

    def __init__(self, robot, resolution, distance=4.0):
        self.robot = robot
        self.resolution = resolution
        self.distance = distance

    def episodes(self, task, indices):
        starts = [Pose(0, self.distance, heading=index) for index in indices]
        return [Episode(f"turn-{start.heading}", "field", "beacon", "Go to the beacon.", start) for start in starts]

    def spawn(self, episode, nudge_seed):
        turn = 0 if nudge_seed is None else nudge(nudge_seed)[2]
        return Rover(self.robot, episode.start._replace(heading=episode.start.heading + turn))

    def observe(self, glances, sensors):
        return [{"rgb": self.render_frame(request.body.pose, request.level)} for request in glances]

    def render_frame(self, pose, level):
        """Returns an (H, W, 3) uint8 image in which the beacon is a red vertical stripe."""
        width, height = self.resolution
        bearings = np.linspace(0.5, -0.5, width) * self.robot.horizontal_fov
        is_beacon = np.abs(bearings - pose.bearing_of(BEACON)) < math.atan2(0.3, math.dist(pose[:2], BEACON))
        row = level * np.where(is_beacon[:, None], (200, 60, 40), 70)
        return np.tile(row.clip(0, 255).astype(np.uint8), (height, 1, 1))


class Moth:
    """The agent. Its fixed threshold misses the beacon in dim light, and matches the background in bright light."""

    sensors = ("rgb",)
    resolution = (64, 48)

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        columns = np.flatnonzero(observation["rgb"][0, :, 0] > 120)
        if len(columns) > 32:
            return "stop"
        if not len(columns) or columns.mean() < 16:
            return "left"
        return "right" if columns.mean() > 47 else "forward"
