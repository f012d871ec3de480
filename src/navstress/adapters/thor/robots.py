"""Maps navstress robots and actions to AI2-THOR. Its LoCoBot matches the Habitat 2022 robot to within about 2 cm."""

import math
from typing import Any

from navstress.adapters.thor.base import MAX_LOOK_DOWN_DEGREES, MAX_LOOK_UP_DEGREES
from navstress.adapters.thor.session import UnityState
from navstress.core.robot import Resolution, Robot

Command = dict[str, Any]

SPOC_BUILD = "5e43486351ac6339c399c199e601c9dd18daecc3"
"""The Unity build that supports the CHORES configuration of the Stretch's camera mounts and gripper."""
_LOCOBOT_ACTIONS = {
    "forward": "MoveAhead",
    "left": "RotateLeft",
    "right": "RotateRight",
    "look_up": "LookUp",
    "look_down": "LookDown",
}
"""Step sizes are the controller's `gridSize` and `rotateStepDegrees`. The camera tilts by 30 degrees."""
_ARM_STEP, _WRIST_STEP = 0.1, 10
_ARM_MOVES = {"arm_up": (1, 0), "arm_down": (-1, 0), "arm_out": (0, 1), "arm_in": (0, -1)}
_WRIST_LIMITS = (75, 100)
"""The wrist cannot enter the range between these angles, in degrees."""


def _compute_vertical_fov(robot: Robot, resolution: Resolution) -> float:
    return math.degrees(2 * math.atan(resolution.height / 2 / robot.compute_focal_length(resolution.width)))


def build_controller_arguments(robot: Robot, resolution: Resolution) -> dict[str, Any]:
    """Returns the `ai2thor` Controller arguments for `robot`, with cameras of size `resolution`."""
    common_arguments = {
        **resolution._asdict(),
        "fieldOfView": _compute_vertical_fov(robot, resolution),
        "snapToGrid": False,
        "rotateStepDegrees": round(math.degrees(robot.turn), 6),
        # Real-time physics would make rollouts nondeterministic.
        "autoSimulation": False,
        "renderDepthImage": True,
    }
    if robot.has_arm:
        return common_arguments | {
            "agentMode": "stretch",
            "commit_id": SPOC_BUILD,
            "gridSize": 0.15,
            "visibilityScheme": "Distance",
            "massThreshold": 10,
            "autoSyncTransforms": True,
            "cameraNearPlane": 0.01,
        }
    # The LoCoBot's moves are noisy by default, from a generator that cannot be seeded.
    return common_arguments | {
        "agentMode": "locobot",
        "gridSize": robot.stride,
        "applyActionNoise": False,
        "maxUpwardLookAngle": MAX_LOOK_UP_DEGREES,  # later builds read these two
        "maxDownwardLookAngle": MAX_LOOK_DOWN_DEGREES,
    }


def build_setup_commands(robot: Robot, resolution: Resolution) -> list[Command]:
    """Returns the commands that configure the Stretch's cameras and gripper after a scene is loaded."""
    if not robot.has_arm:
        return []
    fov = _compute_vertical_fov(robot, resolution)
    return [
        {"action": "Teleport", "horizon": 0, "forceAction": True},  # in SPOC's build, it adds to the mount's pitch
        {"action": "RotateCameraMount", "degrees": -math.degrees(robot.camera_pitch), "secondary": False},
        {"action": "RotateCameraMount", "degrees": 33, "secondary": True},
        *(
            {"action": "ChangeFOV", "fieldOfView": fov, "camera": name}
            for name in ("FirstPersonCharacter", "SecondaryCamera")
        ),
        {"action": "SetGripperOpenness", "openness": 30},
        {"action": "ToggleMagnetVisibility", "visible": False},
        {"action": "AdvancePhysicsStep", "simSeconds": 1},
    ]


def build_action_commands(robot: Robot, action: str, state: UnityState) -> list[Command]:
    """Translates an action to Unity commands.

    Args:
        robot: The embodiment.
        action: One of `robot.actions`.
        state: The current state, from which arm and wrist targets are computed.

    Returns:
        The commands in execution order. Empty for `stop` and `mark_room`, which affect only the task.
    """
    translation = robot.drive(action)
    clockwise_degrees = -round(math.degrees(robot.swing(action)), 6)
    if not robot.has_arm:
        return [{"action": _LOCOBOT_ACTIONS[action]}] if action in _LOCOBOT_ACTIONS else []
    if translation:
        return [{"action": "MoveAgent", "ahead": translation, "returnToStart": False, "speed": 1}]
    if clockwise_degrees:
        return [{"action": "RotateAgent", "degrees": clockwise_degrees}]
    arm_direction = _ARM_MOVES.get(action.removesuffix("_small"))
    if arm_direction:
        step = _ARM_STEP / 5 if action.endswith("_small") else _ARM_STEP
        position = {"x": 0, "y": state["lift"] + arm_direction[0] * step, "z": state["reach"] + arm_direction[1] * step}
        return [{"action": "MoveArm", "position": position, "returnToStart": True, "speed": 1}]
    if action.startswith("wrist"):
        sign, limit = (1, _WRIST_LIMITS[0]) if action == "wrist_right" else (-1, _WRIST_LIMITS[1])
        yaw = sign * min(_WRIST_STEP, abs(state["wrist"] - limit))
        return [{"action": "RotateWristRelative", "yaw": yaw, "returnToStart": True, "speed": 1}]
    if action == "release":
        return [{"action": "ReleaseObject"}, {"action": "AdvancePhysicsStep", "simSeconds": 2}]
    return [{"action": "PickupObject"}] if action == "pick_up" else []
