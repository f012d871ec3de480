"""A custom task: leave the start room. Run this file to see the expert solve it."""

from navstress import OwnTask
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes


class LeaveTheRoom(OwnTask):
    """Succeeds if the agent stops in any room other than the start room."""

    max_steps = 200

    @classmethod
    def draw(cls, stage, goal, rng):
        """Samples an episode's (instruction, start pose, details), or returns None if the scene has one room."""
        start = stage.random_pose(rng)
        other_rooms = [room for room in range(len(stage.scene.rooms)) if room != stage.rooms.at(start)]
        return ("Leave this room, and stop.", start, {"rooms": other_rooms}) if other_rooms else None

    def targets(self):
        return [self.stage.rooms.centres[room] for room in self.episode.details["rooms"]]

    def outcome(self):
        has_left = self.stage.rooms.at(self.pose) in self.episode.details["rooms"]
        return self.stopped and has_left, {"path_length": self.travelled}

    def expert_action(self):
        rooms = tuple(self.episode.details["rooms"])
        return self.towards(self.stage.distances(("leave", rooms), lambda: self.stage.rooms.well_inside(rooms)))


if __name__ == "__main__":
    world = SimWorld(own_tasks={"leave": LeaveTheRoom})
    for episode in task_episodes("leave", world.robot, range(2), world.stage, by_robot=LeaveTheRoom.by_robot("leave")):
        body = world.spawn(episode, None)
        while not body.finished:
            body.step(body.expert_action())
        print(episode.id, *body.outcome())
