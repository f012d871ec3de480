"""The context in which a run prepares its attacks. It creates one patch for each scene and goal."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from navstress.attacks.base import PreparationError
from navstress.attacks.patch.settings import PatchAttack
from navstress.core.contracts import Capability
from navstress.core.descriptors import DEFAULT_MAPPER_DETECTOR
from navstress.core.records import Decal, Episode
from navstress.evaluation.executors.base import WorkerInfo
from navstress.runner.plan import AgentTaskPlan
from navstress.utils.validation import parse_resolution
lazy from navstress.attacks.patch.target import TargetNotDetectedError
lazy from navstress.runner.patch_context import PatchContext
lazy from navstress.runner.patch_job import PatchJob


class PreparationInterruptedError(Exception):
    """The run's budget was exhausted while an attack was being prepared."""


def _inherit_detector_settings(settings: PatchAttack, plan: AgentTaskPlan) -> PatchAttack:
    """Makes the mapper's detector the default target of a patch. The detector inside any other agent is unknown."""
    agent_spec = plan.worker_spec.agent
    if agent_spec.spec != "mapper":
        return settings
    arguments = agent_spec.arguments
    detector = str(arguments.get("perception", DEFAULT_MAPPER_DETECTOR))
    if settings.detector not in (None, detector):
        return settings
    inherited: dict[str, Any] = {"detector": detector}
    if settings.threshold is None and 0 < (arguments.get("threshold") or 0) < 1:
        inherited["threshold"] = arguments["threshold"]
    if settings.input_size is None and arguments.get("input_size"):
        width, height = parse_resolution(arguments["input_size"])
        inherited["input_size"] = f"{width}x{height}"
    return settings.model_copy(update=inherited)


class RunPreparationContext:
    """The `PreparationContext` of one agent on one task. PyTorch is imported only if a patch is requested.

    Args:
        plan: The agent and the task.
        worker_info: Has the robot and the resolution that the agent runs with.
        patch_directory: The parent of each patch's directory.
        should_stop: Returns true once the run's budget is exhausted.
        progress: Whether to show a progress bar for each patch.
    """

    def __init__(
        self,
        plan: AgentTaskPlan,
        worker_info: WorkerInfo,
        patch_directory: Path,
        should_stop: Callable[[], bool],
        progress: bool,
    ) -> None:
        self._plan = plan
        self._worker_info = worker_info
        self._patch_directory = patch_directory
        self._should_stop = should_stop
        self._progress = progress
        self._patch_context: PatchContext | None = None
        self._decals: dict[tuple[PatchAttack, str, str, bool], Decal | PreparationError] = {}

    @property
    def capabilities(self) -> frozenset[Capability]:
        """Implements `PreparationContext.capabilities`."""
        return self._worker_info.capabilities

    def close(self) -> None:
        """Stops any world that was started for a patch."""
        if self._patch_context:
            self._patch_context.close()

    def create_decal(self, settings: PatchAttack, episode: Episode, is_control: bool) -> Decal:
        """Implements `PreparationContext.create_decal`.

        Raises:
            PreparationInterruptedError: If `should_stop` returns true before the patch is finished.
        """
        key = (settings, episode.scene, episode.goal, is_control)
        if key not in self._decals:
            if self._should_stop():
                raise PreparationInterruptedError
            try:
                self._decals[key] = self._run_job(self._create_job(settings, episode), is_control)
            except TargetNotDetectedError as cause:
                self._decals[key] = PreparationError(str(cause))
        decal = self._decals[key]
        if isinstance(decal, PreparationError):
            raise decal
        return decal

    def _create_job(self, settings: PatchAttack, episode: Episode) -> PatchJob:
        worker_spec = self._plan.worker_spec
        if self._patch_context is None:
            robot = self._worker_info.robot
            bridge = self._plan.suite.bridge.detector
            self._patch_context = PatchContext(self._progress, worker_spec.world, robot, worker_spec.camera, bridge)
        settings = _inherit_detector_settings(settings, self._plan)
        resolution = parse_resolution(self._worker_info.resolution)
        return PatchJob(self._patch_context, episode.scene, episode.goal, settings, self._plan.suite.seed, resolution)

    def _run_job(self, job: PatchJob, is_control: bool) -> Decal:
        if is_control or not job.needs_optimization:
            provided_texture = job.provided_patch[0]
            texture = job.make_random_texture() if is_control or provided_texture is None else provided_texture
            return job.layout.make_decal(texture)
        output_directory = self._patch_directory / job.name
        with job.lock_output_directory(output_directory):
            result = job.create_patch(output_directory, self._should_stop)
        if result is None:
            raise PreparationInterruptedError
        return job.layout.make_decal(result.texture)
