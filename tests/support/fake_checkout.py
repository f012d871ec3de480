"""A minimal fake checkout with the SPOC and FLaRe modules that navstress calls, including their side effects."""

import copy
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from ai2thor.controller import Controller

ALL_STRETCH_ACTIONS = "m r l b end sub_done ls rs p zm zp yp ym wp wm yms zms zps yps d".split()  # noqa: SIM905
STRETCH_ENV_ARGS = {"agentMode": "stretch", "width": 396, "height": 224, "snapToGrid": False, "fastActionEmit": True}
MAX_EPISODE_LEN_PER_TASK = {"ObjectNavType": 600, "FetchType": 600, "PickupType": 600, "RoomVisit": 1000}
UNITY_COMMANDS = {
    "m": {"action": "MoveAgent", "ahead": 0.2},
    "l": {"action": "RotateAgent", "degrees": -30},
    "p": "PickupObject",
}
MODULES = (
    "architecture/agent",
    "architecture/models/allenact_transformer_models/inference_agent",
    "architecture/models/transformer_models",
    "environment/stretch_controller",
    "online_evaluation/max_episode_configs",
    "online_evaluation/online_evaluation_types_and_utils",
    "tasks/multi_task_eval_sampler",
    "tasks/task_specs",
    "training/online/dinov2_vits_tsfm_rgb_augment_objectnav",
    "utils/constants/stretch_initialization_utils",
)
PACKAGES = {module.partition("/")[0] for module in MODULES}


def write_checkout(directory):
    """Writes a copy of this file as each module. As in FLaRe, two need the checkout as the working directory."""
    for module in MODULES:
        path = Path(directory, f"{module}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        relative_open = "open('tasks/task_specs.py').close()" if "sampler" in module or "dinov2" in module else ""
        path.write_text(Path(__file__).read_text() + relative_open)
    return str(directory)


class StretchController:
    def __init__(self, **arguments):
        self.controller = Controller(**arguments)
        self.step = self.controller.step

    navigation_camera = property(lambda self: self.controller.last_event.frame[:, 6:-6])
    manipulation_camera = property(lambda self: self.controller.last_event.third_party_camera_frames[0][:, 6:-6, :3])


def map_task_type(name):
    return "RoomVisit" if name == "SimpleExploreHouse" else name


def eval_sample_to_normalized_eval_sample(task_type, row, index):
    return row | {"task_type": task_type}


normalized_eval_sample_to_task_spec, TaskSpecDatasetList = dict, list


class MultiTaskSampler:
    def __init__(self, task_args, houses, controller, task_spec_sampler, **_):
        self.action_names = task_args["action_names"]
        self.max_steps = task_args["max_steps"]
        self.step = controller.step
        self.thor = controller.controller
        (self.house,) = houses
        (self.task_info,) = task_spec_sampler

    def next_task(self):
        """Resets the scene and returns the sampler, which also implements the task interface."""
        self.thor.reset(self.house)
        self.step("SetObjectFilter", objectIds=[])
        self.step("RotateCameraMount", degrees=33 + random.uniform(-2, 2), secondary=True)
        position = dict(zip("xyz", self.task_info["agent_starting_position"], strict=True))
        if not self.step("TeleportFull", position=position, rotation=self.task_info["agent_y_rotation"]):
            raise RuntimeError(self.task_info["starting_pose"])
        self.action_history = []
        if self.task_info["task_type"] == "RoomVisit":
            self.seen_rooms, self.room_poly_map = set(), {}
            for room in self.house["rooms"]:
                x, z = np.mean([(vertex["x"], vertex["z"]) for vertex in room["floorPolygon"]], axis=0)
                self.room_poly_map[room["id"]] = SimpleNamespace(centroid=SimpleNamespace(x=x, y=z))
        return self

    def step_with_action_str(self, code):
        self.action_history.append(code)
        if code == "sub_done":
            self.seen_rooms.add(self.get_current_room())
        elif code in UNITY_COMMANDS:
            self.step(UNITY_COMMANDS[code])

    def get_current_room(self):
        return f"room|{int(self.thor.last_event.metadata['agent']['position']['z'] > 3)}"

    def is_done(self):
        return "end" in self.action_history or len(self.action_history) >= self.max_steps

    def is_successful(self):
        if hasattr(self, "seen_rooms"):
            return "end" in self.action_history and len(self.seen_rooms) == self.task_info["num_rooms_in_house"]
        metadata = self.step("GetVisibleObjects", maxDistance=2).metadata
        is_fetch = self.task_info["task_type"] in ("FetchType", "PickupType")
        object_ids = metadata["arm"]["heldObjects"] if is_fetch else metadata["actionReturn"]
        return "end" in self.action_history and any(name in object_ids for name in self.task_info["extras"].values())

    def metrics(self):
        if hasattr(self, "seen_rooms"):
            return {"coverage": len(self.seen_rooms) / len(self.room_poly_map)}
        return {"sel": 0}


def _select_action(logits, greedy):
    probabilities = logits.softmax(0)
    index = logits.argmax() if greedy else torch.multinomial(probabilities, 1)
    return ALL_STRETCH_ACTIONS[index], probabilities


def _extract_features(observations, gain):
    assert observations["an_object_is_in_hand"].shape == (1,) and not torch.is_grad_enabled()
    return torch.tensor(
        [gain * observations[f"raw_{name}_camera"].mean() / 255 for name in ("navigation", "manipulation")]
    ).float()


class SpocAgent:
    """Stores its history in a dictionary, and augments each frame unless that is disabled before a reset."""

    def __init__(self, sampling):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 20), torch.nn.Dropout())
        self.preprocessor, self.sampling = SimpleNamespace(cfg=SimpleNamespace(data_augmentation=True)), sampling
        self.reset()

    def reset(self):
        self.cache, self.preprocessor.use_jitter = {"history": torch.zeros(2)}, self.preprocessor.cfg.data_augmentation

    def get_action(self, observations, goal):
        gain = 0.6 + 0.8 * torch.rand(()).item() if self.preprocessor.use_jitter else 1
        self.cache["history"] = self.cache["history"] + _extract_features(observations, gain)
        return _select_action(self.model(self.cache["history"]), self.sampling == "greedy")


REGISTERED_MODELS = {
    "FakeModel": SimpleNamespace(build_agent=lambda version, sensors, loss, device, sampling: SpocAgent(sampling))
}
DinoViTPreprocessor = SimpleNamespace(DINO_RGB_MEANS=0, DINO_RGB_STDS=1)
DinoV2ViTSTSFMObjectNav, DinoV2ViTSTSFMObjectNavParams = object, SimpleNamespace


class InferenceAgentVIDA:
    """Mutates its history inside its model. A reset clears neither the history nor the augmentation."""

    @classmethod
    def build_agent(cls, params, greedy_sampling, ckpt_path, **_):
        agent, attention = cls(), SimpleNamespace(cache_k=torch.zeros(500, 2), cache_v=torch.zeros(500, 2))
        agent.head, agent.greedy, agent.use_jitter = (
            torch.nn.Linear(2, 20),
            greedy_sampling,
            params.use_data_augmentation,
        )
        agent.head.load_state_dict(torch.load(ckpt_path)["model_state_dict"])
        model = SimpleNamespace(
            time_step_counter=0, decoder=SimpleNamespace(layers=[SimpleNamespace(attention=attention)])
        )
        agent.actor_critic = SimpleNamespace(**vars(model), critic_tsfm=copy.deepcopy(model))
        agent.sensor_preprocessor_graph = SimpleNamespace(
            preprocessors={"rgb": SimpleNamespace(num_steps=0, augmentations=None)}
        )
        return agent

    def reset(self):
        pass

    def get_action(self, observations, goal):
        preprocessor, model = self.sensor_preprocessor_graph.preprocessors["rgb"], self.actor_critic
        preprocessor.augmentations = preprocessor.augmentations if preprocessor.num_steps else random.uniform(0.6, 1.4)
        history = model.decoder.layers[0].attention.cache_k
        history[model.time_step_counter] = _extract_features(
            observations, preprocessor.augmentations if self.use_jitter else 1
        )
        preprocessor.num_steps, model.time_step_counter = preprocessor.num_steps + 1, model.time_step_counter + 1
        return _select_action(self.head(history[: model.time_step_counter].sum(0)), self.greedy)
