"""Runs in the `ai2thor` client's interpreter: a Unity watchdog, and the task sampler of SPOC or FLaRe.

This module may be sent across the bridge, so it supports Python 3.6, does not import navstress and returns only plain
data. Positions and angles use Unity's conventions.
"""

import contextlib
import math
import os
import random
import re
import subprocess
import sys
import threading
import time
from importlib import import_module
from typing import Any, Iterator

_POLL_SECONDS = 0.05
_LIFT_AT_ZERO = 0.16297650337219238
"""The height of the arm's first joint when MoveArm's y is 0."""
_METRIC_NAMES = {"spl": "spl", "dist_to_target": "distance_to_goal", "coverage": "rooms_marked"}


def build_launch_arguments(arguments: "dict[str, Any]") -> "dict[str, Any]":
    """Returns a copy of the Controller `arguments`, with a headless default if this process has no display.

    The check runs here because a container does not inherit its host's display.
    """
    if sys.platform != "linux" or "x_display" in arguments or os.environ.get("DISPLAY"):
        return dict(arguments)
    # The client starts a local build with DISPLAY set, and fails if it finds nothing to set it to.
    return (
        {"x_display": ":0", **arguments}
        if "local_executable_path" in arguments
        else {"platform": "CloudRendering", **arguments}
    )


def _list_gpu_uuids() -> "dict[int, str]":
    """Returns each GPU's UUID, and those of its MIG instances, by its index in `nvidia-smi`."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], stdout=subprocess.PIPE, timeout=60).stdout.decode()
    except FileNotFoundError:
        return {}
    sections = re.split(r"^GPU (\d+):", listing, flags=re.MULTILINE)[1:]
    return {int(sections[start]): sections[start + 1] for start in range(0, len(sections), 2)}


def select_gpu_index(arguments: "dict[str, Any]") -> "int | None":
    """Returns the `nvidia-smi` index of the GPU for Unity, or None to leave the choice to Unity.

    The client ignores UUIDs in CUDA_VISIBLE_DEVICES, and would take `gpu_device` as an index into this worker's
    devices. Here `gpu_device` indexes the run's devices, and the default is this worker's first device.

    Raises:
        ValueError: If `gpu_device` is out of range, or `nvidia-smi` does not list the device.
    """
    requested = arguments.get("gpu_device")
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if requested is not None:
        if type(requested) is not int or requested < 0:
            raise ValueError(f"world.controller.gpu_device must be an integer from 0, got {requested!r}")
        visible_devices = os.environ.get("NAVSTRESS_RUN_CUDA_DEVICES", visible_devices)
    devices = [device.strip() for device in visible_devices.split(",") if device.strip() not in ("", "-1")]
    if not devices:
        return requested
    if (requested or 0) >= len(devices):
        raise ValueError(f"world.controller.gpu_device is {requested}, but the run has {len(devices)} visible GPUs")
    device = devices[requested or 0]
    uuids = _list_gpu_uuids()
    # Given an index, the client needs `vulkaninfo`. Only CloudRendering uses the index, and one GPU leaves no choice.
    may_use_index = arguments.get("platform") == "CloudRendering" or "local_executable_path" in arguments
    if requested is None and (len(uuids) < 2 or not may_use_index):
        return None
    if device.isdigit():
        return int(device)
    for index, description in uuids.items():
        if f"UUID: {device}" in description:  # CUDA also accepts a prefix of a UUID
            return index
    raise ValueError(f"CUDA_VISIBLE_DEVICES names {device}, which `nvidia-smi -L` does not list")


class UnityProcess:
    """One Unity process, monitored by a watchdog thread.

    Args:
        arguments: The `ai2thor` Controller's arguments.
        timeout: Maximum duration of one call, in seconds.
    """

    def __init__(self, arguments: "dict[str, Any]", timeout: float) -> None:
        self._arguments, self._timeout = build_launch_arguments(arguments), timeout
        self._gpu_index = select_gpu_index(self._arguments)
        self._arguments.pop("gpu_device", None)
        # The watchdog must fire before the client's timeouts, which FLaRe handles by skipping the episode.
        self._arguments.update(server_timeout=2 * timeout + 60, server_start_timeout=2 * timeout + 60)
        if self._arguments.get("platform"):
            self._arguments["platform"] = getattr(import_module("ai2thor.platform"), self._arguments["platform"])
        self._client: Any = None
        self._exit_reason = ""
        self._call_start_time = math.inf
        self._closed = threading.Event()
        threading.Thread(target=self._run_watchdog, daemon=True).start()

    def start(self) -> None:
        """Launches Unity, downloading the build if necessary."""
        with self._monitor_call():
            self._create_client_class()(**self._arguments)

    def load(self, scene: Any) -> "dict[str, Any]":
        """Loads an iTHOR scene name or a ProcTHOR house record, and returns the state."""
        with self._monitor_call():
            return _parse_state(self._client.reset(scene))

    def step(self, command: "dict[str, Any]") -> "dict[str, Any]":
        """Executes `command` and returns the state, with `misunderstood` set if the build does not support it."""
        with self._monitor_call():
            try:
                return _parse_state(self._client.step(**command))
            except ValueError:  # also raised when Unity replies that the build does not support the action
                event = self._client.last_event
                if self._exit_reason or event:
                    raise
                return dict(_parse_state(event), misunderstood=True)

    def get_frames(self) -> "dict[str, Any]":
        """Returns the last event's frames by sensor name: (H, W, 3) uint8 color and (H, W) depth in meters."""
        event = self._client.last_event
        third_party_frames = event.third_party_camera_frames
        frames = {
            "rgb": event.frame,
            "depth": event.depth_frame,
            "rgb_arm": third_party_frames[0][..., :3] if third_party_frames else None,
        }
        return {name: frame for name, frame in frames.items() if frame is not None}

    def close(self) -> None:
        """Stops the watchdog and Unity."""
        self._closed.set()
        if getattr(self._client, "server", None):
            with contextlib.suppress(BrokenPipeError):
                self._client.stop()

    def _create_client_class(self) -> type:
        """Returns a Controller subclass that is monitored before launch and raises if a house fails to build."""
        owner = self

        class Client(import_module("ai2thor.controller").Controller):  # type: ignore[misc]
            def __init__(self, **arguments: Any) -> None:
                owner._client = self
                super().__init__(**arguments)

            def start(self, *arguments: Any, **keywords: Any) -> Any:
                self.gpu_device = owner._gpu_index  # replaces what the constructor read from CUDA_VISIBLE_DEVICES
                return super().start(*arguments, **keywords)

            def reset(self, scene: Any = None, **arguments: Any) -> Any:
                event = super().reset(scene, **arguments)
                if not event:
                    raise RuntimeError(f"Unity could not build the house: {event.metadata['errorMessage']}")
                return event

        return Client

    @contextlib.contextmanager
    def _monitor_call(self) -> Iterator[None]:
        self._call_start_time = time.monotonic()
        try:
            yield
        except Exception as error:
            process = getattr(getattr(self._client, "server", None), "unity_proc", None)
            if process is None or process.poll() is None:
                raise
            exit_reason = self._exit_reason or f"exited with status {process.returncode}"
            raise RuntimeError(f"Unity {exit_reason}. See ~/.ai2thor/log/unity.log and Unity's Player.log") from error
        finally:
            self._call_start_time = math.inf

    def _run_watchdog(self) -> None:
        """Kills Unity on a timeout, and unblocks the client after Unity exits.

        The client does not detect an exit: it polls until its timeout, or blocks indefinitely opening a pipe.
        """
        launch_time = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            server: Any = getattr(self._client, "server", None)
            if not getattr(server, "unity_proc", None):  # a build may be downloading, which has no limit
                launch_time = time.monotonic()
            elif server.unity_proc.poll() is not None:
                with contextlib.suppress(OSError):  # the pipes are removed as Python exits
                    for path in (server.server_pipe_path, server.client_pipe_path):
                        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
                if server.server_pipe:
                    server.server_pipe.close()
            elif time.monotonic() - max(self._call_start_time, launch_time) > self._timeout:
                self._exit_reason = f"did not answer in {self._timeout:g} s"
                server.unity_proc.kill()


def _parse_state(event: Any) -> "dict[str, Any]":
    metadata = event.metadata
    agent, arm = metadata["agent"], metadata.get("arm")
    state = {
        "refusal": None if event else metadata["errorMessage"] or "no reason given",
        "misunderstood": False,
        "returned": metadata["actionReturn"],
        "position": agent["position"],
        "yaw": agent["rotation"]["y"],
        "horizon": agent["cameraHorizon"],
        "objects": [_parse_object(fields) for fields in metadata["objects"]],
    }
    if arm:
        lift, wrist = arm["joints"][0], arm["joints"][-1]
        wrist_rotation = wrist["rootRelativeRotation"]  # an axis, and in w an angle
        state.update(
            holding=bool(arm["heldObjects"]),
            lift=lift["rootRelativePosition"]["y"] - _LIFT_AT_ZERO,
            reach=wrist["rootRelativePosition"]["z"],
            wrist=math.fmod(wrist_rotation["w"] * wrist_rotation["y"], 360),
        )
    return state


def _parse_object(fields: "dict[str, Any]") -> "dict[str, Any]":
    center = fields["axisAlignedBoundingBox"]["center"]
    return {
        "id": fields["objectId"],
        "type": fields["objectType"],
        "visible": fields["visible"],
        "centre": (center["x"], center["z"]),
    }


class ChoresProcess(UnityProcess):
    """Runs episodes with the controller, sampler and tasks of a checkout of SPOC or FLaRe."""

    def __init__(self, arguments: "dict[str, Any]", timeout: float, checkout: str) -> None:
        checkout = os.path.realpath(os.path.expanduser(checkout))
        if not os.path.isfile(os.path.join(checkout, "tasks", "multi_task_eval_sampler.py")):
            raise FileNotFoundError(f"{checkout} is not a checkout of SPOC or FLaRe")
        sys.path.insert(0, checkout)
        self._constants = import_module("utils.constants.stretch_initialization_utils")
        if not os.path.realpath(str(self._constants.__file__)).startswith(checkout + os.sep):
            raise ImportError("The world and the agent come from two checkouts, so each needs its own bridge command")
        if self._constants.ALL_STRETCH_ACTIONS[0] != "m" or len(self._constants.ALL_STRETCH_ACTIONS) != 20:
            raise ValueError("The actions are not those of CHORES. Unset LONG_ACTION_NAME and ACTION_DICT")
        previous_directory = os.getcwd()
        try:
            os.chdir(checkout)  # at import, FLaRe opens a path that is relative to the checkout
            import_module("tasks.multi_task_eval_sampler")
        finally:
            os.chdir(previous_directory)
        super().__init__({**self._constants.STRETCH_ENV_ARGS, **arguments}, timeout)

    def start(self) -> None:
        """Launches Unity through the checkout's `StretchController`."""
        module: Any = import_module("environment.stretch_controller")
        module.Controller = self._create_client_class()
        with self._monitor_call():
            self._stretch = module.StretchController(**self._arguments)

    def step(self, command: "dict[str, Any]") -> "dict[str, Any]":
        """Executes `command` without image synthesis, and returns the state."""
        return super().step(dict(command, renderImageSynthesis=False))

    def get_frames(self) -> "dict[str, Any]":
        """Returns the controller's frames. FLaRe's task would return those from before a lighting change."""
        return {"rgb": self._stretch.navigation_camera, "rgb_arm": self._stretch.manipulation_camera}

    def start_episode(self, record: "dict[str, Any]", house: "dict[str, Any]", seed: int) -> "dict[str, Any] | None":
        """Starts an episode.

        Args:
            record: The episode's record in the CHORES file.
            house: The ProcTHOR house, which the sampler mutates.
            seed: Seed of the camera randomization.

        Returns:
            The initial state, or None if the start pose is not navigable.
        """
        samples = import_module("online_evaluation.online_evaluation_types_and_utils")
        max_steps_by_task = import_module("online_evaluation.max_episode_configs").MAX_EPISODE_LEN_PER_TASK
        task_type = samples.map_task_type(record["task_type"])
        sample = samples.eval_sample_to_normalized_eval_sample(
            task_type, {"num_rooms_in_house": len(house["rooms"]), **record}, 0
        )
        specs = [samples.normalized_eval_sample_to_task_spec(sample)]
        sampler = import_module("tasks.multi_task_eval_sampler").MultiTaskSampler(
            mode="val",
            # The default sensors call Unity many times per step, and the task retains all their outputs.
            task_args={
                "sensors": [],
                "action_names": self._constants.ALL_STRETCH_ACTIONS,
                "max_steps": max_steps_by_task[task_type],
            },
            houses=[house],
            house_inds=[record["house_index"]],
            controller_args=self._arguments,
            controller_type=type(self._stretch),
            controller=self._stretch,
            task_spec_sampler=import_module("tasks.task_specs").TaskSpecDatasetList(specs),
            visualize=False,
        )
        random_state = random.getstate()
        random.seed(seed)  # each reset randomizes the cameras' tilt and field of view
        try:
            with self._monitor_call():
                self._task = sampler.next_task()
                self._rooms_entered: set[Any] = set()
                return self._update_task_state()
        except KeyError as error:
            if error.args != ("starting_pose",):  # raised as the sampler formats its invalid-start message
                raise
            return None
        finally:
            random.setstate(random_state)

    def act(self, index: int) -> "dict[str, Any]":
        """Executes the task's action at `index` and returns the state."""
        with self._monitor_call():
            self._task.step_with_action_str(self._task.action_names[index])
            return self._update_task_state()

    def compute_metrics(self) -> "tuple[bool, dict[str, float]]":
        """Returns the task's success flag and its metrics under their navstress names."""
        with self._monitor_call():
            metrics = {
                _METRIC_NAMES[name]: float(value)
                for name, value in self._task.metrics().items()
                if name in _METRIC_NAMES
            }
            if "rooms_marked" in metrics:
                metrics["rooms_visited"] = len(self._rooms_entered - {None}) / len(self._task.room_poly_map)
            return bool(self._task.is_successful()), metrics

    def _update_task_state(self) -> "dict[str, Any]":
        task, state = self._task, _parse_state(self._client.last_event)
        if hasattr(task, "seen_rooms"):
            self._rooms_entered.add(task.get_current_room())
            rooms = {name: room.centroid for name, room in task.room_poly_map.items()}
            unvisited = [center for name, center in rooms.items() if name not in task.seen_rooms]
            goals = [(center.x, center.y) for center in unvisited or rooms.values()]
        else:  # the events hold no objects, and a target may have been pushed since the last step
            ids = task.task_info["broad_synset_to_object_ids"][task.task_info["synsets"][0]]
            event = self._stretch.step(action="GetObjectMetadata", objectIds=ids, raise_for_failure=True)
            goals = [_parse_object(fields)["centre"] for fields in event.metadata["actionReturn"]]
        return dict(state, goals=goals, finished=task.is_done())
