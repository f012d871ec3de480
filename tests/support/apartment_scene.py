"""Two-room scene with known dimensions, for the Stretch robot.

A wall along z = 0 leaves a doorway at x > 2. The south room has a table 0.7 m high with its edge at x = -1, and the
north room has a TV.
"""

from dataclasses import replace

from navstress.core.contracts import ObservationRequest
from navstress.core.records import Episode, Pose
from navstress.core.robot import STRETCH, Resolution
from navstress.scenes import mesh
from navstress.scenes.scene import Material, Rect, Room, Scene, SceneObject
from navstress.sim.world import SimWorld
from tests.support.patch_scene import GRAY

APPLE = {"kind": "apple", "position": [-1.1, 0.7, -1.5]}
LAPTOP = {"kind": "laptop", "position": [-1.2, 0.7, -2.1], "heading": 1.6}
BESIDE_THE_APPLE = Pose(-0.5, -1.476, 0)
"""The robot faces +z, so its right is -x. The apple is 0.6 m away, on the arm's axis."""
DEPLOY_ARM = 6 * ["arm_up"] + 18 * ["wrist_right"]
GRAB = [*DEPLOY_ARM, "arm_out", "arm_out", "pick_up"]


def make_apartment_world(*extra_objects, robot=STRETCH, size=(192, 112), **options):
    shell = mesh.make_box(6, 2.5, 6)
    emissive_material = Material((0.5, 0.5, 0.5), emission=(600, 600, 600), lamp="only")
    objects = (
        SceneObject.from_meshes("room", (GRAY, [replace(shell, normals=-shell.normals, faces=shell.faces[:, ::-1])])),
        SceneObject.from_meshes("wall", (GRAY, [mesh.make_box(5, 2.5, 0.1).translate(-0.5)])),
        SceneObject.from_meshes("table", (GRAY, [mesh.make_box(0.6, 0.7, 1.4).translate(-1.3, 0, -1.8)])),
        SceneObject.from_meshes("tv", (GRAY, [mesh.make_box(0.4, 1, 0.4).translate(-2, 0, 0.6)])),
        SceneObject.from_meshes("lamp", (emissive_material, [mesh.make_sphere(0.2).translate(0, 2.0, -1.5)])),
        *extra_objects,
    )
    rooms = (Room("south", "kitchen", Rect(-3, -3, 3, -0.05)), Room("north", "bedroom", Rect(-3, 0.05, 3, 3)))
    return SimWorld(robot, Resolution(*size), load_scene=lambda name: Scene(name, objects, rooms), **options)


def spawn_body(world, task, start, goal="", seed=None, **details):
    return world.spawn(Episode("mine", "flat", goal, "", start, task=task, details=details), seed)


def apply_actions(body, *actions):
    for action in actions:
        body.step(action)
    return body


def run_expert(body):
    """Runs the expert until the episode ends, and returns the outcome."""
    while not body.finished:
        body.step(body.expert_action())
    return body.outcome()


def get_observation(world, body, *sensors, level=1.0, lamps=(), seed=1):
    return world.observe([ObservationRequest(body, level, lamps, seed)], sensors)[0]
