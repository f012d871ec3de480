"""Keeps the world and the detectors that patches share."""

import functools
from typing import Any

from navstress.adapters.bridge.detector import BridgedDetector
from navstress.components.component_spec import RemoteInterpreterPool
from navstress.components.detector_loader import load_detector, reject_input_size
from navstress.components.world_spec import WorldSpec
from navstress.core.contracts import Detector, World
from navstress.core.descriptors import WorldDescriptor
from navstress.core.errors import InputError
from navstress.core.robot import HABITAT_2022, Resolution, Robot
from navstress.imaging.auto_exposure import CameraSettings
from navstress.utils.validation import flatten_dict


def is_file_spec(name: str) -> bool:
    """Returns whether the detector `name` is a `FILE.py:Name`."""
    return ".py:" in name


class PatchContext:
    """Keeps a world and detectors loaded from one patch to the next.

    Args:
        progress: Whether to show a progress bar during optimization.
        world_spec: The world. The default is the procedural scenes.
        robot: The robot whose camera sees the patch.
        camera: The built-in world's camera settings.
        detector_bridge: The command that starts the interpreter of the detectors that are a `FILE.py:Name`.
    """

    def __init__(
        self,
        progress: bool = True,
        world_spec: WorldSpec | None = None,
        robot: Robot = HABITAT_2022,
        camera: CameraSettings | None = None,
        detector_bridge: str | None = None,
    ) -> None:
        self.progress = progress
        self.world_spec = world_spec or WorldSpec()
        self.robot = robot
        self.camera = camera or CameraSettings()
        self.get_detector = functools.cache(self._load_detector)
        self.detector_bridge = detector_bridge
        self._interpreters = RemoteInterpreterPool()
        self._worlds: dict[Resolution, World] = {}

    def close(self) -> None:
        """Stops the worlds and the bridged detectors."""
        self._interpreters.close()

    def _load_detector(self, name: str, precision: str, input_size: str | None) -> Detector:
        if not (self.detector_bridge and is_file_spec(name)):
            return load_detector(name, precision, input_size)
        reject_input_size(name, input_size)
        return BridgedDetector(self._interpreters[self.detector_bridge], name)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The world, the robot and the camera, as a patch's identity records them."""
        fingerprint = self.world_spec.compute_fingerprint(self.world_spec.load_factory(), self._interpreters)
        return fingerprint | {"robot": self.robot.name} | self.camera_overrides

    @property
    def camera_overrides(self) -> dict[str, Any]:
        """The `camera.*` settings that differ from their defaults."""
        return flatten_dict(self.camera.model_dump(exclude_defaults=True), "camera.")

    def get_patch_target(self, scene: str, category: str, resolution: Resolution) -> Any:
        """Returns the world's `PatchTarget` for the objects of `category` in `scene`, rendered at `resolution`.

        Raises:
            InputError: If the world has no `target` method.
        """
        if resolution not in self._worlds:
            self._worlds[resolution] = self.world_spec.build(
                self.robot, resolution, self._interpreters, max_cached_scenes=2, settings=self.camera
            )
        get_target = WorldDescriptor.from_world(self._worlds[resolution]).target
        if not get_target:
            raise InputError(
                f"{self.world_spec.display_name} cannot carry a patch: it has no method target(scene, category)."
            )
        return get_target(scene, category)
