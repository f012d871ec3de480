"""Fake of the habitat-sim 0.3 API that navstress calls, with the same defaults and failure modes.

A scene is a GLB or a scene instance, and each mesh is rendered as its bounding box: in a flat color, or with Phong's
diffuse term under directional lights. It needs Python 3.6 and NumPy.
"""

import collections
import enum
import glob
import heapq
import itertools
import json
import math
import os
import struct
from types import SimpleNamespace

import numpy as np

CELL_SIZE = 0.1
NAVMESH_OFFSET = 0.1
"""Height of the navigation mesh above the floor, in meters."""
NO_LIGHT_KEY = "no_lights"
gfx = SimpleNamespace(LightInfo=collections.namedtuple("LightInfo", "vector color model"))
SensorType = enum.Enum("SensorType", "COLOR DEPTH SEMANTIC")


def make_record_class(**defaults):
    """Returns a class with these fields. As with the real bindings, setting an unknown field raises."""

    def set_defaults(self):
        for name, value in defaults.items():
            setattr(self, name, value)

    return type("Record", (), {"__slots__": tuple(defaults), "__init__": set_defaults, "set_defaults": set_defaults})


SimulatorConfiguration = make_record_class(
    scene_id="", scene_dataset_config_file="default", gpu_device_id=0, allow_sliding=True, load_semantic_mesh=True
)
AgentConfiguration = make_record_class(height=1.5, radius=0.1, sensor_specifications=())
CameraSensorSpec = make_record_class(
    uuid="", sensor_type=SensorType.COLOR, resolution=(128, 128), hfov=90, position=(0, 1.5, 0)
)
NavMeshSettings = make_record_class(
    agent_height=1.5,
    agent_radius=0.1,
    agent_max_climb=0.2,
    agent_max_slope=45,
    cell_height=0.2,
    include_static_objects=False,
)
AgentState = make_record_class(position=np.zeros(3), rotation=(0, 0, 0, 1))
MultiGoalShortestPath = make_record_class(requested_start=None, requested_ends=(), geodesic_distance=0.0)


def Configuration(sim_cfg, agents, metadata_mediator=None):
    return SimpleNamespace(sim_cfg=sim_cfg, agents=agents, metadata_mediator=metadata_mediator)


def read_json(path):
    """Returns the file's object, or an empty one if there is no such file."""
    if not os.path.isfile(path):
        return {}
    with open(path) as file:
        return json.load(file)


class MetadataMediator:
    """Finds a dataset's configuration files in the subdirectories beside it."""

    def __init__(self, sim_cfg=None):
        self.active_dataset = sim_cfg.scene_dataset_config_file if sim_cfg else "default"

    def find_files(self, pattern):
        if self.active_dataset == "default":
            return []
        return sorted(glob.glob(os.path.join(os.path.dirname(self.active_dataset), "*", pattern)))

    def get_scene_handles(self):
        return self.find_files("*.scene_instance.json")


metadata = SimpleNamespace(MetadataMediator=MetadataMediator)


def convert_quaternion_to_matrix(x, y, z, w):
    assert abs(x * x + y * y + z * z + w * w - 1) < 1e-4
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * skew + 2 * skew @ skew


def read_boxes(path, is_z_up):
    """Returns (N, 3, 3) rows of (min corner, max corner, color). A Z-up file's (x, y, z) is the world's (x, z, -y)."""
    with open(path, "rb") as file:
        gltf = json.loads(file.read(struct.unpack("<I", file.read(20)[12:16])[0]))
    boxes = []
    for primitive in (mesh["primitives"][0] for mesh in gltf["meshes"]):
        bounds = np.array([gltf["accessors"][primitive["attributes"]["POSITION"]][key] for key in ("min", "max")])
        color = gltf["materials"][primitive["material"]]["pbrMetallicRoughness"]["baseColorFactor"][:3]
        boxes.append([*np.sort(bounds[:, [0, 2, 1]] * (1, 1, -1) if is_z_up else bounds, axis=0), color])
    return np.array(boxes)


def read_configured_boxes(config_path):
    """Returns the boxes of a stage or object configuration."""
    config = read_json(config_path)
    return read_boxes(os.path.join(os.path.dirname(config_path), config["render_asset"]), config["up"] == [0, 0, 1])


class PathFinder:
    """A navigation grid in which each cell has one node per walkable surface."""

    is_loaded = False

    def build(self, boxes, height, radius, max_climb):
        self._max_climb = max_climb
        low, high, nodes = boxes[:, 0], boxes[:, 1], []
        for i, j in itertools.product(
            *(range(int(low[:, k].min() / CELL_SIZE), int(high[:, k].max() / CELL_SIZE)) for k in (0, 2))
        ):
            cell_position = np.array([i, j]) * CELL_SIZE
            gaps = np.linalg.norm(cell_position - cell_position.clip(low[:, ::2], high[:, ::2]), axis=1)
            for top in high[gaps < 1e-6, 1]:
                is_obstacle = (low[:, 1] < top + height) & (high[:, 1] > top + max_climb * (gaps > 1e-6) + 1e-6)
                if not (is_obstacle & (gaps < radius)).any():
                    nodes.append((i, j, top + NAVMESH_OFFSET))
        self._cells, self._distance_fields = {}, {}
        for index, (i, j, _) in enumerate(nodes):
            self._cells.setdefault((i, j), []).append(index)
        self._points = np.array([(i * CELL_SIZE, y, j * CELL_SIZE) for i, j, y in nodes])
        self.is_loaded = bool(nodes)

    def _find_node_at(self, point, tolerance):
        nodes = self._cells.get((round(float(point[0]) / CELL_SIZE), round(float(point[2]) / CELL_SIZE)), ())
        return next((node for node in nodes if abs(self._points[node, 1] - point[1]) <= tolerance), None)

    def _find_nearest_node(self, point):
        return int(np.linalg.norm(self._points - point, axis=1).argmin())

    def is_navigable(self, pt, max_y_delta=0.5):
        return self._find_node_at(pt, max_y_delta) is not None

    def snap_point(self, point):
        if self._find_node_at(point, 0.5) is not None:
            return np.float32([point[0], self._points[self._find_node_at(point, 0.5), 1], point[2]])
        nearest = self._points[self._find_nearest_node(point)]
        return np.float32(nearest if (np.abs(nearest - point) <= (2, 4, 2)).all() else [np.nan] * 3)

    def _step(self, start, end, sliding):
        assert start.dtype == end.dtype == np.float32
        position, move = self.snap_point(start).astype(float), (end - start) * (1, 0, 1) / 25
        for _ in range(25):
            for displacement in (move, move * (1, 0, 0), move * (0, 0, 1))[: 3 if sliding else 1]:
                if self._find_node_at(position + displacement, self._max_climb) is not None:
                    position += displacement
                    position[1] = self._points[self._find_node_at(position, self._max_climb), 1]
                    break
        return np.float32(position)

    def try_step(self, start, end):
        return self._step(start, end, True)

    def try_step_no_sliding(self, start, end):
        return self._step(start, end, False)

    def _compute_distance_field(self, ends):
        field, queue = {}, [(0.0, node) for node in sorted({self._find_nearest_node(end) for end in ends})]
        while queue:
            distance, node = heapq.heappop(queue)
            if node not in field:
                field[node], (x, y, z) = distance, self._points[node].tolist()
                for dx, dz in itertools.product((-CELL_SIZE, 0, CELL_SIZE), repeat=2):
                    neighbor = self._find_node_at((x + dx, y, z + dz), self._max_climb)
                    if neighbor is not None and neighbor not in field:
                        rise = self._points[neighbor, 1] - y
                        heapq.heappush(queue, (distance + math.sqrt(dx**2 + dz**2 + rise**2), neighbor))
        return field

    def find_path(self, path):
        start, ends = path.requested_start, np.asarray(path.requested_ends)
        assert ends.ndim == 2
        if ends.tobytes() not in self._distance_fields:
            self._distance_fields[ends.tobytes()] = self._compute_distance_field(ends)
        euclidean_distance = np.linalg.norm(ends - start, axis=1).min()
        grid_distance = self._distance_fields[ends.tobytes()].get(self._find_nearest_node(start), math.inf)
        path.geodesic_distance = float(euclidean_distance if euclidean_distance < 3 * CELL_SIZE else grid_distance)
        return math.isfinite(path.geodesic_distance)


class Agent:
    def __init__(self, config):
        self.agent_config, self.buffers = config, {}
        self.set_state(AgentState())

    def set_state(self, state):
        self.position = np.float32(state.position)
        self.rotation = convert_quaternion_to_matrix(*state.rotation)
        self.tilt = np.eye(3)


_PATHFINDERS = {}


class Simulator:
    """`last` is the most recent instance, and `render_count` is the total number of rendered frames."""

    last, render_count = None, 0

    def __init__(self, config):
        if config.sim_cfg.gpu_device_id > 0:
            os._exit(1)
        Simulator.last = self
        self.metadata_mediator = config.metadata_mediator or MetadataMediator()
        self.reconfigure(config)

    def reconfigure(self, config):
        settings = config.sim_cfg
        sensor_types = [spec.sensor_type for agent in config.agents for spec in agent.sensor_specifications]
        settings.load_semantic_mesh |= SensorType.SEMANTIC in sensor_types
        self.metadata_mediator.active_dataset = settings.scene_dataset_config_file
        self.config, self.agents, self.pathfinder = config, list(map(Agent, config.agents)), PathFinder()
        self.semantic_scene, self._has_semantic_mesh = SimpleNamespace(objects=[]), False
        self._objects, self._light_key, self._light_setups = [], NO_LIGHT_KEY, {NO_LIGHT_KEY: []}
        if settings.scene_id == "NONE":
            return
        if not (os.path.isfile(settings.scene_id) and os.path.getsize(settings.scene_id)):
            os._exit(134)
        if settings.scene_id.endswith(".scene_instance.json"):
            self._load_scene_instance(read_json(settings.scene_id))
        else:
            self._load_stage(settings)
        self._boxes = np.concatenate([self._stage_boxes, *(boxes for boxes, _ in self._objects)])

    def _load_stage(self, settings):
        stem = os.path.splitext(os.path.splitext(settings.scene_id)[0])[0]
        if os.path.isfile(stem + ".stage_config.json"):
            self._stage_boxes = read_configured_boxes(stem + ".stage_config.json")
        else:
            self._stage_boxes = read_boxes(settings.scene_id, is_z_up=True)
        defaults = read_json(settings.scene_dataset_config_file).get("stages", {}).get("default_attributes", {})
        has_descriptor, self._has_semantic_mesh = (
            os.path.isfile(os.path.join(os.path.dirname(stem), defaults.get(key, "")))
            for key in ("semantic_descriptor_filename", "semantic_asset")
        )
        self.semantic_scene.objects = list(range(len(self._stage_boxes))) if has_descriptor else []

    def _load_scene_instance(self, instance):
        def find_config(name, kind):
            return self.metadata_mediator.find_files(f"{name}.{kind}_config.json")[0]

        self._stage_boxes = read_configured_boxes(find_config(instance["stage_instance"]["template_name"], "stage"))
        for placement in instance["object_instances"]:
            boxes = read_configured_boxes(find_config(placement["template_name"], "object"))
            boxes[:, :2] += placement["translation"]
            self._objects.append((boxes, placement["motion_type"] == "STATIC"))
        self._light_key = find_config(instance["default_lighting"], "lighting")
        self._light_setups[self._light_key] = [
            gfx.LightInfo(np.array([*light["direction"], 0]), np.multiply(light["color"], light["intensity"]), "global")
            for light in read_json(self._light_key)["lights"].values()
        ]

    def get_agent(self, agent_id):
        return self.agents[agent_id]

    def get_rigid_object_manager(self):
        return SimpleNamespace(get_num_objects=self._objects.__len__)

    def get_stage_initialization_template(self):
        return {"light_setup_key": self._light_key}

    def get_current_light_setup(self):
        return list(self._light_setups[self._light_key])

    def set_light_setup(self, light_setup, key=""):
        self._light_setups[key] = light_setup

    def recompute_navmesh(self, pathfinder, navmesh_settings):
        obstacles = [
            boxes for boxes, is_static in self._objects if is_static and navmesh_settings.include_static_objects
        ]
        boxes = np.concatenate([self._stage_boxes, *obstacles])
        max_climb = navmesh_settings.agent_max_climb // navmesh_settings.cell_height * navmesh_settings.cell_height
        limits = navmesh_settings.agent_height, navmesh_settings.agent_radius, max_climb
        key = (boxes.tobytes(), limits)
        if key not in _PATHFINDERS:
            _PATHFINDERS[key] = PathFinder()
            _PATHFINDERS[key].build(boxes, *limits)
        vars(pathfinder).update(vars(_PATHFINDERS[key]))
        return pathfinder.is_loaded

    def _compute_shading(self, rays, entry_axes):
        """Returns the (N, 3) factor of the color for (3, N) `rays` that enter a box along `entry_axes`."""
        normals = -np.sign(rays) * np.eye(3)[:, entry_axes]
        lights = self.get_current_light_setup()
        cosines = [np.maximum(-light.vector[:3] @ normals / np.linalg.norm(light.vector), 0) for light in lights]
        return sum(np.outer(cosine, light.color) for cosine, light in zip(cosines, lights))

    def _render_frame(self, agent, spec):
        """Renders with OpenGL's conventions: the camera faces -Z, and row 0 is the bottom row."""
        Simulator.render_count += 1
        height, width = spec.resolution
        right, up = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
        scale = math.tan(math.radians(spec.hfov) / 2) / (width / 2)
        rays = np.stack([right * scale, up * scale, -np.ones_like(up)]).reshape(3, -1)
        rays = np.float32(agent.rotation @ agent.tilt @ rays + 1e-12)
        slab_distances = (
            np.float32(self._boxes[:, :2] - agent.position - agent.rotation @ spec.position)[..., None] / rays
        )
        near, far = slab_distances.min(axis=1).max(axis=1), slab_distances.max(axis=1).min(axis=1)
        depths = np.where((near < far) & (near > 0.01), near, np.inf).reshape(-1, height, width)
        box, hit = depths.argmin(axis=0), np.isfinite(depths.min(axis=0))
        if spec.sensor_type == SensorType.DEPTH:
            return np.where(hit, depths.min(axis=0), 0).astype(np.float32)
        if spec.sensor_type == SensorType.SEMANTIC:
            return np.uint32(box * hit * self._has_semantic_mesh)
        colors = self._boxes[box, 2] * hit[..., None]
        if self.get_current_light_setup():
            entry_axes = slab_distances.min(axis=1)[box.ravel(), :, np.arange(box.size)].argmax(axis=1)
            colors = np.minimum(colors * self._compute_shading(rays, entry_axes).reshape(colors.shape), 1)
        return np.uint8(np.dstack([colors, np.ones_like(up)]) * 255 + 0.5)

    def get_sensor_observations(self, agent_ids=0):
        agent = self.agents[agent_ids]
        for spec in agent.agent_config.sensor_specifications:
            frame = self._render_frame(agent, spec)
            agent.buffers.setdefault(spec.uuid, frame)[...] = frame
        return {name: np.flip(buffer, axis=0) for name, buffer in agent.buffers.items()}

    def close(self):
        self.agents = []
