"""Finds, in simulation, the everyday conditions that make an indoor navigation agent fail."""

# The imports are lazy, so that `navstress --help` does not load a ray tracer.
lazy from navstress.attacks.base import BaseAttack, BoundedAttack
lazy from navstress.core.contracts import (
    Agent,
    Attack,
    Body,
    Capability,
    Detection,
    Detector,
    DifferentiableDetector,
    Observation,
    ObservationRequest,
    Proposal,
    Search,
    World,
)
lazy from navstress.core.errors import InputError, NavstressError, SetupError, WorldError
lazy from navstress.core.everyday_records import Daylight, RealCamera, RoomLight, Surfaces
lazy from navstress.core.records import Conditions, Episode, LampSetting, Pose, Rollout, Switching
lazy from navstress.core.robot import Resolution, Robot
lazy from navstress.evaluation.comparison import Comparison
lazy from navstress.evaluation.gates import GateResult
lazy from navstress.evaluation.result_types import EnvelopeRow, EpisodeDetails, LevelSummary, RowSummary
lazy from navstress.reports.reproduction import ReproductionResult
lazy from navstress.runner.comparing import compare
lazy from navstress.runner.cost_estimate import WorkEstimate, count_work
lazy from navstress.runner.execution import demo, run
lazy from navstress.runner.pilot import CostEstimate, run_pilot
lazy from navstress.runner.reporting import RunResult, load, replay, report
lazy from navstress.sim.own_task import OwnTask
lazy from navstress.workflows.agent_checker.checks import CheckReport, check
lazy from navstress.workflows.dataset_export import export
lazy from navstress.workflows.installation_check import InstallationCheckResult, doctor
lazy from navstress.workflows.patch_optimization import PatchResult, PatchSummary, patch
lazy from navstress.workflows.reproductions.dispatch import reproduce
lazy from navstress.workflows.scene_summary import SceneSummary, scene
lazy from navstress.workflows.training import TrainingResult, train

__all__ = [
    "Agent",
    "Attack",
    "BaseAttack",
    "Body",
    "BoundedAttack",
    "Capability",
    "CheckReport",
    "Comparison",
    "Conditions",
    "CostEstimate",
    "Daylight",
    "Detection",
    "Detector",
    "DifferentiableDetector",
    "EnvelopeRow",
    "Episode",
    "EpisodeDetails",
    "GateResult",
    "InputError",
    "InstallationCheckResult",
    "LampSetting",
    "LevelSummary",
    "NavstressError",
    "Observation",
    "ObservationRequest",
    "OwnTask",
    "PatchResult",
    "PatchSummary",
    "Pose",
    "Proposal",
    "RealCamera",
    "ReproductionResult",
    "Resolution",
    "Robot",
    "Rollout",
    "RoomLight",
    "RowSummary",
    "RunResult",
    "SceneSummary",
    "Search",
    "SetupError",
    "Surfaces",
    "Switching",
    "TrainingResult",
    "WorkEstimate",
    "World",
    "WorldError",
    "check",
    "compare",
    "count_work",
    "demo",
    "doctor",
    "export",
    "load",
    "patch",
    "replay",
    "report",
    "reproduce",
    "run",
    "run_pilot",
    "scene",
    "train",
]
