"""A fake Unity process that serves the real ai2thor client over the client's pipes.

Rooms are rectangles, and objects are red stripes on gray. Actions have Unity's names and parameters. STAND_IN_FAULTS is
a JSON object of faults to inject, and each action is appended to the file STAND_IN_LOG.
"""

import colorsys
import inspect
import json
import math
import os
import signal
import struct
import sys
import time
from pathlib import Path

import msgpack
import numpy as np

METADATA, RGB, DEPTH, OTHER_CAMERA, PATCH, END = 1, 4, 5, 10, 11, 255
QUERIES = ("GetObjectMetadata", "GetVisibleObjects", "GetReachablePositions", "GetShortestPath")
MATERIALS = {"PureWhite": 200, "RedBrick": 90}
FLOOR_Y, RADIUS = 0.901, 0.18
FAULTS = json.loads(os.environ.get("STAND_IN_FAULTS", "{}"))


def make_vector(x=0.0, y=0.0, z=0.0):
    return {"x": x, "y": y, "z": z}


def make_house(*objects, rooms=((0, 0, 6, 3), (0, 3, 6, 6))):
    """Returns a ProcTHOR house from (id, x, z) per object and (min x, min z, max x, max z) per room."""
    return {
        "metadata": {
            "agent": {"position": make_vector(1, 0.95, 1), "rotation": make_vector(), "horizon": 30, "standing": True}
        },
        "rooms": [
            {
                "id": f"room|{number}",
                "roomType": ("Kitchen", "Bedroom")[number % 2],
                "floorPolygon": [make_vector(x, 0, z) for x, z in ((x0, z0), (x0, z1), (x1, z1), (x1, z0))],
            }
            for number, (x0, z0, x1, z1) in enumerate(rooms)
        ],
        "walls": [
            {"id": f"wall|{number}|0.00", "roomId": f"room|{number}", "material": {"name": "PureWhite"}}
            for number in range(len(rooms))
        ],
        "objects": [{"id": name, "assetId": "asset", "position": make_vector(x, 0.5, z)} for name, x, z in objects],
    }


SCENES = {
    "FloorPlan1_physics": make_house(),
    "FloorPlan201_physics": make_house(("Sofa|1", 5, 5)),
    "FloorPlan226_physics": make_house(("Sofa|1", 5, 5), ("Television|1", 1, 5)),
    "FloorPlan426_physics": make_house(("Toilet|1", 0.3, 0.3), rooms=((0, 0, 1.8, 1.8),)),
    "FloorPlan326_physics": make_house(("Bed|1", 5, 1)),
}


class ActionError(Exception):
    pass


class Unity:
    def __init__(self, width, height):
        self.width, self.height = width, height
        self.Reset("FloorPlan1_physics")

    def Reset(self, sceneName):
        self.scene, self.house = sceneName, SCENES.get(sceneName, make_house(rooms=()))
        self.position = make_vector(1, FLOOR_Y, 1) if sceneName in SCENES else make_vector(0, -38, 0)
        self.yaw = self.horizon = self.lift = self.reach = 0.0
        self.wrist, self.level, self.mounts = 180.0, 1.0, [30.0, 50.0]
        self.light_color = (1, 1, 1)
        self.settings, self.object_filter, self.held = {}, None, []

    def Initialize(self, **settings):
        if settings.get("snapToGrid", True) and settings.get("rotateStepDegrees", 90) % 90:
            raise ActionError("snapToGrid needs right angles")
        self.settings = settings
        return {"cameraNearPlane": 0.1, "cameraFarPlane": 20}

    def CreateHouse(self, house):
        for wall in house["walls"]:
            if wall["material"]["name"] not in MATERIALS:
                raise ActionError(f"Invalid materials: {wall['material']['name']}")
        self.house = house

    def GetScenesInBuild(self):
        return [*SCENES, "Procedural"]

    def ChangeResolution(self, x, y):
        self.width, self.height = x, y

    def ResetLighting(self):
        self.level, self.light_color = 1.0, (1, 1, 1)

    def RandomizeLighting(
        self, brightness=(0.5, 1.5), synchronized=False, randomizeColor=True, hue=(0, 1), saturation=(0.5, 1)
    ):
        ranges = (brightness, hue, saturation) if randomizeColor else (brightness,)
        if not synchronized or any(low != high for low, high in ranges):
            raise ActionError("the stand-in has no random light")
        if randomizeColor:
            self.light_color = colorsys.hsv_to_rgb(hue[0], saturation[0], 1)
        if not FAULTS.get("ignores_light"):
            self.level = brightness[0] * (self.level if FAULTS.get("compounds") else 1)

    def is_free(self, x, z):
        corners = [corner for room in self.house["rooms"] for corner in room["floorPolygon"]]
        return all(
            min(corner[axis] for corner in corners) + RADIUS
            <= coordinate
            <= max(corner[axis] for corner in corners) - RADIUS
            for axis, coordinate in (("x", x), ("z", z))
        )

    def Teleport(self, position=None, rotation=None, horizon=None, standing=None, forceAction=False):
        if standing is not None and not self.is_stretch:
            raise TypeError("the LoCoBot cannot stand")
        if position and not forceAction and not self.is_free(position["x"], position["z"]):
            raise ActionError("Collided")
        self.position = position | {"y": FLOOR_Y} if position else self.position
        self.yaw = rotation["y"] % 360 if rotation else self.yaw
        self.horizon = self.horizon if horizon is None else horizon

    TeleportFull = Teleport

    def move(self, distance):
        if not self.is_stretch and self.settings.get("applyActionNoise", True):
            distance += np.random.normal(0.001, 0.005)
        x, z = (
            self.position[axis] + distance * part(math.radians(self.yaw))
            for axis, part in (("x", math.sin), ("z", math.cos))
        )
        self.Teleport(make_vector(x, FLOOR_Y, z))

    def MoveAhead(self, moveMagnitude=None):
        self.move(moveMagnitude or self.settings["gridSize"])

    def MoveAgent(self, ahead, returnToStart=True, speed=1):
        self.move(ahead)

    def MoveBackQuick(self, moveMagnitude):
        self.move(-moveMagnitude)

    def RotateAgent(self, degrees):
        self.yaw = (self.yaw + degrees) % 360

    MoveAheadQuick, RotateRightQuick = MoveAhead, RotateAgent

    def RotateRight(self):
        self.RotateAgent(self.settings["rotateStepDegrees"])

    def RotateLeft(self):
        self.RotateAgent(-self.settings["rotateStepDegrees"])

    def tilt_camera(self, down):
        """The limits are constants in the released build's LocobotFPSAgentController.InitializeBody."""
        if not -30 <= self.horizon + down <= 60:
            raise ActionError("can't look that far")
        self.horizon += down

    def LookUp(self):
        self.tilt_camera(-30)

    def LookDown(self):
        self.tilt_camera(30)

    def MoveArm(self, position, returnToStart=True, speed=1):
        self.lift, self.reach = position["y"], position["z"]

    def RotateWristRelative(self, yaw, returnToStart=True, speed=10):
        self.wrist = (self.wrist + yaw) % 360

    def PickupObject(self):
        self.held = [entry["id"] for entry in self.house["objects"] if self.get_polar_position(entry)[0] < 1][:1]

    def ReleaseObject(self):
        self.held = []

    def RotateCameraMount(self, degrees, secondary=False):
        """As in FLaRe's build, the first mount is the same angle as the horizon."""
        self.mounts[secondary] = degrees
        self.horizon = self.horizon if secondary else degrees

    def SetObjectFilter(self, objectIds):
        self.object_filter = objectIds

    def ResetObjectFilter(self):
        self.object_filter = None

    def GetReachablePositions(self, gridSize=None):
        if self.position["y"] < 0 or not self.house["objects"]:
            raise ActionError("Too many steps taken in GetReachablePositions.")
        steps = np.arange(-12, 13) / 2
        points = [(self.position["x"] + right, self.position["z"] + ahead) for right in steps for ahead in steps]
        return [make_vector(float(x), FLOOR_Y, float(z)) for x, z in points if self.is_free(x, z)]

    def GetShortestPath(self, objectId, position, allowedError=None, navMeshId=None):
        if FAULTS.get("no_paths"):
            raise ActionError("Path to target could not be found")
        # As getReachablePositionToObjectVisible: breadth first over the grid, up to the first viewpoint.
        target, grid_size = self.GetObjectMetadata([objectId])[0]["position"], self.settings.get("gridSize", 0.25)
        queue, visited = [(0, 0)], {(0, 0)}
        for column, row in queue:
            x, z = position["x"] + column * grid_size, position["z"] + row * grid_size
            if not self.is_free(x, z):
                continue
            if math.hypot(target["x"] - x, target["z"] - z) <= self.settings.get("visibilityDistance", 1.5):
                return {"corners": [position, make_vector(x, position["y"], z)]}
            neighbors = [(column + 1, row), (column, row + 1), (column - 1, row), (column, row - 1)]
            queue += [cell for cell in neighbors if cell not in visited]
            visited.update(neighbors)
        raise ActionError("No point on NavMesh near targetPosition")

    def GetObjectMetadata(self, objectIds):
        return [self.describe(entry) for entry in self.house["objects"] if entry["id"] in objectIds]

    def GetVisibleObjects(self, maxDistance, objectIds=None):
        return [
            entry["id"]
            for entry in self.house["objects"]
            if self.is_visible(entry, maxDistance) and entry["id"] in (objectIds or [entry["id"]])
        ]

    def Pass(self): ...
    def ResetMaterials(self): ...
    def ChangeFOV(self, fieldOfView, camera): ...
    def SetGripperOpenness(self, openness): ...
    def ToggleMagnetVisibility(self, visible): ...
    def AdvancePhysicsStep(self, simSeconds): ...

    @property
    def is_stretch(self):
        return self.settings.get("agentMode") == "stretch"

    def get_polar_position(self, entry):
        """Returns the object's distance in meters and its clockwise bearing in degrees."""
        x, z = (entry["position"][axis] - self.position[axis] for axis in "xz")
        return math.hypot(x, z), math.remainder(math.degrees(math.atan2(x, z)) - self.yaw, 360)

    def is_visible(self, entry, max_distance):
        distance, bearing = self.get_polar_position(entry)
        return distance <= max_distance and abs(bearing) < 40

    def describe(self, entry):
        return {
            "objectId": entry["id"],
            "objectType": entry["id"].partition("|")[0],
            "assetId": entry["assetId"],
            "position": entry["position"],
            "axisAlignedBoundingBox": {"center": entry["position"]},
            "visible": self.is_visible(entry, self.settings.get("visibilityDistance", 1.5)),
            "parentReceptacles": None,
        }

    def build_arm_metadata(self):
        lift = {"rootRelativePosition": make_vector(y=self.lift + 0.16297650337219238)}
        wrist = {
            "name": "stretch_robot_wrist_2_jnt",
            "rootRelativePosition": make_vector(0, self.lift, self.reach),
            "rootRelativeRotation": make_vector(y=1) | {"w": self.wrist},
        }
        return {"joints": [lift, wrist], "heldObjects": self.held, "handSphereCenter": self.position}

    def build_metadata(self):
        agent = {"position": self.position, "rotation": make_vector(y=self.yaw), "cameraHorizon": self.horizon % 360}
        reported_objects = [
            entry for entry in self.house["objects"] if self.object_filter is None or entry["id"] in self.object_filter
        ]
        return {
            "sceneName": self.scene,
            "screenWidth": self.width,
            "screenHeight": self.height,
            "depthFormat": "Meters",
            "agent": agent | {"isStanding": True},
            "arm": self.build_arm_metadata() if self.is_stretch else None,
            "objects": [self.describe(entry) for entry in reported_objects],
            "thirdPartyCameras": [{"fieldOfView": 59}] if self.is_stretch else [],
        }

    def render_frames(self):
        """Returns the frames, bottom row first as in Unity. The top row is a white ceiling."""
        wall = (self.house["walls"] or [{"material": {"name": "PureWhite"}}])[0]["material"]
        color = MATERIALS[wall["name"]] * np.array([wall.get("color", {}).get(part, 1) for part in "rgb"])
        row, depths = np.tile(color, (self.width, 1)), np.full(self.width, 8, np.float32)
        for distance, bearing in sorted(map(self.get_polar_position, self.house["objects"]), reverse=True):
            stripe = abs(np.linspace(-40, 40, self.width) - bearing) < 4
            row[stripe], depths[stripe] = (200, 0, 0), distance
        row, white = (
            np.clip(entry * (0.1 + 0.9 * self.level * np.array(self.light_color)), 0, 255).astype(np.uint8)
            for entry in (row, 0 * row + 255)
        )
        fields = [(RGB, row.tobytes() * (self.height - 1) + white.tobytes())]
        if self.settings.get("renderDepthImage"):
            fields.append((DEPTH, depths.tobytes() * self.height))
        if self.is_stretch:
            fields.append(
                (OTHER_CAMERA, bytes([white[0, 0] // 2, int(self.mounts[1]), 0, 255]) * self.width * self.height)
            )
        return fields

    def execute_action(self, action, arguments):
        result = {
            "lastAction": action,
            "lastActionSuccess": False,
            "errorCode": None,
            "errorMessage": "",
            "actionReturn": None,
        }
        if not hasattr(self, action) or action == FAULTS.get("lacks"):
            return result | {"errorCode": "InvalidAction", "errorMessage": f"Invalid action: {action}"}
        try:
            inspect.signature(getattr(self, action)).bind(**arguments)
            return result | {"actionReturn": getattr(self, action)(**arguments), "lastActionSuccess": True}
        except TypeError as error:
            return result | {"errorCode": "InvalidArgument", "errorMessage": str(error)}
        except ActionError as failure:
            return result | {"errorMessage": str(failure)}


def inject_faults(action):
    """Injects faults. `dies` and `hangs` name an action and trigger once; `delays` maps actions to seconds."""
    time.sleep(FAULTS.get("delays", {}).get(action, 0))
    triggered_marker = Path(os.environ["STAND_IN_LOG"] + ".struck")
    if action in (FAULTS.get("dies"), FAULTS.get("hangs")) and not triggered_marker.exists():
        triggered_marker.touch()
        time.sleep(60 * ("hangs" in FAULTS))
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    inject_faults("launch")
    unity = Unity(*(int(sys.argv[sys.argv.index(f"-screen-{side}") + 1]) for side in ("width", "height")))
    with open(os.environ["AI2THOR_FIFO_SERVER_PIPE_PATH"], "wb") as replies:

        def send(*fields):
            replies.writelines(struct.pack("!BI", kind, len(body)) + body for kind, body in (*fields, (END, b"")))
            replies.flush()

        def send_event(result, sequence, frames):
            event = {"agents": [unity.build_metadata() | result], "sequenceId": sequence, "thirdPartyCameras": []}
            send((METADATA, msgpack.dumps(event)), *frames)

        send_event(unity.execute_action("Pass", {}), 0, unity.render_frames())
        with open(os.environ["AI2THOR_FIFO_CLIENT_PIPE_PATH"], "rb") as requests:
            while header := requests.read(5):
                arguments = json.loads(requests.read(struct.unpack("!BI", header)[1]))
                requests.read(5)
                with open(os.environ["STAND_IN_LOG"], "a") as log:
                    print(json.dumps(arguments | {"pid": os.getpid(), "argv": sys.argv[1:]}), file=log)
                action, sequence = arguments.pop("action"), arguments.pop("sequenceId")
                inject_faults(action)
                stale_frames = FAULTS.get("lags") and action == "RandomizeLighting" and unity.render_frames()
                result = unity.execute_action(
                    action,
                    {
                        key: value
                        for key, value in arguments.items()
                        if action == "Initialize" or not key.startswith("render")
                    },
                )
                if action in QUERIES and unity.settings.get("fastActionEmit"):
                    send((PATCH, msgpack.dumps(result | {"agentId": 0})))
                else:
                    send_event(result, sequence, stale_frames or unity.render_frames())


def install(directory, python=sys.executable):
    """Returns environment variables and Controller arguments that launch this fake without network access."""
    executable = Path(directory, "unity")
    executable.write_text(f'#!/bin/sh\nexec "{python}" "{Path(__file__).resolve()}" "$@"\n')
    executable.chmod(0o755)
    # The client prunes the builds under HOME. Given an executable and a display, it looks for neither.
    variables = {
        "HOME": str(directory),
        "STAND_IN_LOG": str(Path(directory, "actions.jsonl")),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return variables, {"local_executable_path": str(executable), "x_display": "unused:0"}


if __name__ == "__main__":
    main()
