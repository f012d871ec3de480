"""SPOC and FLaRe as agents, built from a checkout of their source code.

This module may be sent across the bridge, so it supports Python 3.6 and does not import navstress.
"""

import collections
import copy
import io
import os
import pickle
import sys
import types
import zipfile
from importlib import import_module
from typing import Any

import numpy as np
import torch

_ACTIONS = {
    **{"m": "forward", "b": "back", "l": "left", "r": "right", "ls": "left_small", "rs": "right_small"},
    **{"yp": "arm_up", "ym": "arm_down", "yps": "arm_up_small", "yms": "arm_down_small"},
    **{"zp": "arm_out", "zm": "arm_in", "zps": "arm_out_small", "zms": "arm_in_small"},
    **{"wp": "wrist_left", "wm": "wrist_right", "p": "pick_up", "d": "release", "sub_done": "mark_room", "end": "stop"},
}
_SENSORS = {"raw_navigation_camera": "rgb", "raw_manipulation_camera": "rgb_arm", "an_object_is_in_hand": "holding"}
_SAMPLING_MODES = ("sample", "greedy", "sample_done_only_if_argmax", "sample_done_only_if_prob_gt_thresh")
_PRETRAINED_PREFIXES = ("visual_encoder.image_encoder.", "visual_encoder.text_encoder.")


class _Placeholder:
    """Replaces every class and function that a checkpoint references, except those that rebuild tensors."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _TensorOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter"):
            return getattr(torch._utils, name)
        return collections.OrderedDict if (module, name) == ("collections", "OrderedDict") else _Placeholder


def read_weights(path: str, key: str) -> "dict[str, torch.Tensor]":
    """Returns the tensors under `key` in the checkpoint at `path`, without importing or running code from it.

    `weights_only` is insufficient: it rejects the other objects in a trainer's checkpoint, and is unsafe before torch
    2.6.

    Raises:
        ValueError: If the file is not a `torch.save` zip archive, or has no `key`.
    """
    with open(path, "rb") as file:
        # torch passes its legacy format and TorchScript archives to other loaders.
        is_zip = file.read(4) == b"PK\x03\x04" and zipfile.is_zipfile(file)
        if not is_zip or any(name.lower().endswith("constants.pkl") for name in zipfile.ZipFile(file).namelist()):
            raise ValueError(f"{path} is not a whole checkpoint, as torch.save writes them")
        file.seek(0)
        pickle_module = types.SimpleNamespace(Unpickler=_TensorOnlyUnpickler, __name__=__name__)
        checkpoint = torch.load(file, map_location="cpu", pickle_module=pickle_module, weights_only=False)
    if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get(key), dict)):
        raise ValueError(f"{path} holds no {key}. Is it the checkpoint of another agent?")
    return {name: value for name, value in checkpoint[key].items() if isinstance(value, torch.Tensor)}


class _ChoresAgent:
    robot = "stretch"
    resolution = "384x224"
    _agent: Any
    _inputs = tuple(_SENSORS)

    def __init__(
        self, checkout: str, sampling: str, sampling_modes: "tuple[str, ...]", jitter: bool, device: Any
    ) -> None:
        if sampling not in sampling_modes:
            raise ValueError(f"sampling must be one of {', '.join(sampling_modes)}, not {sampling!r}")
        if not isinstance(jitter, bool):
            raise ValueError(f"jitter must be true or false, not {jitter!r}")
        root = os.path.realpath(os.path.expanduser(checkout))
        if not os.path.isfile(os.path.join(root, "architecture", "agent.py")):
            raise FileNotFoundError(f"{root} is not a checkout of SPOC or FLaRe")
        sys.path.insert(0, root)
        if not os.path.realpath(str(import_module("architecture.agent").__file__)).startswith(root + os.sep):
            raise ImportError("SPOC and FLaRe name their packages alike, so each checkout needs a Python of its own")
        if os.environ.get("ACTION_DICT") or os.environ.get("LONG_ACTION_NAME", "0") != "0":
            raise ValueError("LONG_ACTION_NAME and ACTION_DICT change the names of actions. Unset them")
        self._device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)

    @property
    def sensors(self) -> "tuple[str, ...]":
        return tuple(_SENSORS[name] for name in self._inputs)

    def act(self, observation: "dict[str, Any]") -> str:
        """Returns the next action, and stores the policy's 20 `probabilities` in the Stretch's action order."""
        inputs = {name: observation[_SENSORS[name]] for name in self._inputs}
        if "an_object_is_in_hand" in inputs:
            inputs["an_object_is_in_hand"] = np.array([observation["holding"]], np.int64)
        with torch.no_grad():
            code, probabilities = self._agent.get_action(inputs, self._instruction)
        self.probabilities = probabilities.cpu().numpy()
        return _ACTIONS[code]

    def reset(self, instruction: str, seed: int) -> None:
        self._instruction = instruction
        self._agent.reset()


class Spoc(_ChoresAgent):
    """The SPOC agent. The defaults match SPOC's evaluation script.

    The `double-det` checkpoints are rejected, because no world supplies their bounding boxes.

    Args:
        checkout: Directory of a SPOC checkout.
        checkpoint: A .ckpt file, with its config.yaml in the same directory.
        sampling: `sample`, `greedy`, `sample_done_only_if_argmax` or `sample_done_only_if_prob_gt_thresh`.
        jitter: Whether to apply SPOC's test-time image augmentation: a random gain of 0.6 to 1.4, with color jitter,
            blur and cropping.
        device: A torch device. Defaults to CUDA if it is available.
    """

    name = "spoc"

    def __init__(
        self, checkout: str, checkpoint: str, sampling: str = "sample", jitter: bool = True, device: Any = None
    ) -> None:
        super().__init__(checkout, sampling, _SAMPLING_MODES, jitter, device)
        weights = {
            name.partition("model.")[2]: tensor for name, tensor in read_weights(checkpoint, "state_dict").items()
        }
        with open(os.path.join(os.path.dirname(checkpoint), "config.yaml"), "rb") as file:
            entries = import_module("yaml").safe_load(file).items()
        config: Any = {key: value.get("value") if isinstance(value, dict) else value for key, value in entries}
        unsupported = set(config["input_sensors"]) - {*_SENSORS, "last_actions"}
        if unsupported:
            raise ValueError(
                f"This checkpoint also reads {', '.join(sorted(unsupported))}, which no world here supplies"
            )
        self._inputs = tuple(name for name in _SENSORS if name in config["input_sensors"])
        self._agent = (
            import_module("architecture.models.transformer_models")
            .REGISTERED_MODELS[config["model"]]
            .build_agent(config["model_version"], config["input_sensors"], config["loss"], self._device, sampling)
        )
        # SPOC's loader would silently leave missing weights randomly initialized.
        missing = self._agent.model.load_state_dict(weights, strict=False).missing_keys
        missing = [name for name in missing if not name.startswith(_PRETRAINED_PREFIXES)]
        if missing:
            raise ValueError(f"{checkpoint} lacks {len(missing)} of the model's weights, such as {missing[0]}")
        self._agent.model.eval()
        self._agent.preprocessor.cfg.data_augmentation = jitter
        self.notes = (
            f"SPOC chose its actions with sampling={sampling}; its own evaluation uses sample.",
            "SPOC's jitter was on, as in its own evaluation: each frame had a gain of 0.6 to 1.4, a blur and a crop."
            if jitter
            else "SPOC's jitter of brightness, blur and crop was off; its own evaluation has it on.",
        )

    def fork(self) -> "Spoc":
        """Returns an independent copy. Cached tensors are replaced rather than mutated, so they are shared."""
        clone = copy.copy(self)
        clone._agent = copy.copy(self._agent)
        clone._agent.cache = dict(self._agent.cache)
        return clone


class Flare(_ChoresAgent):
    """The FLaRe agent. The defaults match FLaRe's evaluation script.

    FLaRe resets its history and its jitter every 500 steps, and its own evaluation carries that counter across
    episodes. Here the counter starts at 0, so that a result does not depend on earlier episodes.

    Part of FLaRe's recurrent state is stored in modules that forks share, so each fork restores its state before it
    acts.

    Args:
        checkout: Directory of a FLaRe checkout.
        checkpoint: The task's checkpoint file.
        sampling: `sample` or `greedy`.
        jitter: Whether to apply FLaRe's test-time image augmentation.
        device: A torch device. Defaults to CUDA if it is available.
    """

    name = "flare"

    def __init__(
        self, checkout: str, checkpoint: str, sampling: str = "sample", jitter: bool = True, device: Any = None
    ) -> None:
        super().__init__(checkout, sampling, _SAMPLING_MODES[:2], jitter, device)
        tensors = io.BytesIO()
        torch.save({"model_state_dict": read_weights(checkpoint, "model_state_dict")}, tensors)
        tensors.seek(0)
        previous_directory = os.getcwd()
        try:
            os.chdir(os.path.expanduser(checkout))  # at import, FLaRe opens a path relative to the checkout
            training = import_module("training.online.dinov2_vits_tsfm_rgb_augment_objectnav")
        finally:
            os.chdir(previous_directory)
        dino = training.DinoViTPreprocessor
        inference = import_module("architecture.models.allenact_transformer_models.inference_agent")
        self._agent = inference.InferenceAgentVIDA.build_agent(
            # Inference does not need the houses that the experiment would load.
            exp_config_type=type(
                "Experiment", (training.DinoV2ViTSTSFMObjectNav,), {"get_houses": lambda *_, **__: None}
            ),
            params=training.DinoV2ViTSTSFMObjectNavParams(num_train_processes=0, use_data_augmentation=jitter),
            device=self._device,
            img_encoder_rgb_mean=dino.DINO_RGB_MEANS,
            img_encoder_rgb_std=dino.DINO_RGB_STDS,
            greedy_sampling=sampling == "greedy",
            test_augmentation=jitter,
            ckpt_path=tensors,
        )
        # Each step then overwrites all that it reads of the rollout storage, so forks can share that too.
        self._agent.steps_before_rollout_refresh = 1
        actor = self._agent.actor_critic
        stages = self._agent.sensor_preprocessor_graph.preprocessors.values()
        layers = [layer.attention for layer in actor.decoder.layers]  # the critic's cannot change an action
        self._state_slots = [
            *((model, "time_step_counter") for model in (actor, actor.critic_tsfm)),
            *(
                (stage, name)
                for stage in stages
                if hasattr(stage, "num_steps")
                for name in ("num_steps", "augmentations")
            ),
            *((layer, name) for layer in layers for name in ("cache_k", "cache_v")),
        ]
        self._state = self._initial_state = [getattr(*slot) for slot in self._state_slots]
        self.notes = (
            "FLaRe sampled its actions, as in its own evaluation."
            if sampling == "sample"
            else "FLaRe took its likeliest action, and as in its own code remembered a sampled one.",
            "FLaRe's jitter was on, as in its own evaluation: each camera had a gain of 0.6 to 1.4, a blur and a crop."
            if jitter
            else "FLaRe's jitter of brightness, blur and crop was off; its own evaluation has it on.",
            "FLaRe's history and jitter start afresh every 500 steps. Here the count starts with each episode; "
            "its own evaluation carries it over.",
        )

    def reset(self, instruction: str, seed: int) -> None:
        """Starts an episode from the initial recurrent state."""
        super().reset(instruction, seed)
        self._state = _clone_state(self._initial_state)

    def act(self, observation: "dict[str, Any]") -> str:
        """Restores this fork's recurrent state, and returns the next action."""
        for index, (owner, name) in enumerate(self._state_slots):
            setattr(owner, name, self._state[index])
        action = super().act(observation)
        self._state = [getattr(*slot) for slot in self._state_slots]
        return action

    def fork(self) -> "Flare":
        """Returns a copy with an independent recurrent state."""
        clone = copy.copy(self)
        clone._agent, clone._state = copy.copy(self._agent), _clone_state(self._state)
        return clone


def _clone_state(state: "list[Any]") -> "list[Any]":
    """Returns a copy of `state`. Only tensors are cloned, because only the attention caches are mutated."""
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in state]
