"""The public function `train`, which trains the built-in models or fine-tunes them on a run's findings."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from navstress.agents.policy.agent import PolicyAgent
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.redacted_output import redact_output
from navstress.evaluation.findings import Finding
from navstress.imaging.auto_exposure import CameraSettings
from navstress.perception.layers import get_default_device
from navstress.reports.learning_curves import plot_learning_curves
from navstress.runner.execution import run
from navstress.runner.replay_renderer import get_camera_settings
from navstress.runner.training_findings import load_training_findings
from navstress.sim.rendering import backend
from navstress.training.adversarial_training import (
    AdversarialTrainingSettings,
    PolicyAdversarialTrainingSettings,
    build_condition_sampler,
    select_validation_scenes,
    train_policy_adversarially,
    train_segmenter_adversarially,
)
from navstress.training.policy.pipelines import (
    PolicyTrainingSettings,
    RlTrainingSettings,
    train_policy,
    train_rl_policy,
)
from navstress.training.segmenter import SegmenterTrainingSettings, train_segmenter
from navstress.training.small_object_detector import SmallObjectTrainingSettings, train_small_object_detector
from navstress.utils.arithmetic import pin_cuda_arithmetic
from navstress.utils.filesystem import lock_directory
from navstress.utils.validation import apply_overrides, expand_user_path, map_strings, validate_model

_MARKER_FILE_NAME = "training.json"


class _TrainingPipeline(NamedTuple):
    """How one model is trained.

    Attributes:
        settings_class: The schema of its settings.
        train: Takes the settings and the output directory, after a `ConditionSampler` in adversarial training.
            Returns each category's IoU, or the path of a policy's weights.
    """

    settings_class: Any
    train: Callable[..., dict[str, float] | Path]


_PIPELINES = {
    "segmenter": _TrainingPipeline(SegmenterTrainingSettings, train_segmenter),
    "spotter": _TrainingPipeline(SmallObjectTrainingSettings, train_small_object_detector),
    "policy": _TrainingPipeline(PolicyTrainingSettings, train_policy),
    "policy-rl": _TrainingPipeline(RlTrainingSettings, train_rl_policy),
}
_ADVERSARIAL_PIPELINES = {
    "segmenter": _TrainingPipeline(AdversarialTrainingSettings, train_segmenter_adversarially),
    **{
        name: _TrainingPipeline(PolicyAdversarialTrainingSettings, functools.partial(train_policy_adversarially, name))
        for name in ("policy", "policy-rl")
    },
}
_MODELS_BY_AGENT = {"mapper": "segmenter", "policy": "policy", "policy-rl": "policy-rl"}


class TrainingResult(dict[str, float]):
    """Validation scores from 0 to 1: a policy's success rate by task, or a perception model's IoU by category.

    The validation scenes belong to the training split, and were not trained on.

    Args:
        scores: The score of each task or category.
        headers: The column headers that `str()` prints.
        weights: The path of the new weights.

    Attributes:
        weights: The path of the new weights.
    """

    def __init__(self, scores: Mapping[str, float], headers: tuple[str, str], weights: Path) -> None:
        super().__init__(scores)
        self._headers = headers
        self.weights = weights

    def __str__(self) -> str:
        return f"{tabulate(self.items(), self._headers, floatfmt='.3f')}\n\nWeights: {self.weights}"


def _evaluate_policy(weights: Path, episode_count: int, scene_indices: Iterable[int]) -> dict[str, float]:
    """Returns the success rate of each task, measured with `run` as a user would."""
    scenes = [f"train-{index}" for index in scene_indices]
    settings = {"agent.weights": str(weights), "tasks": PolicyAgent.tasks, "world.homes": scenes}
    with tempfile.TemporaryDirectory() as run_directory:
        result = run(agent=PolicyAgent.name, episodes=episode_count, settings=settings, out=run_directory)
        return {row["task"]: math.nan if row["success_rate"] is None else row["success_rate"] for row in result.rows}


def _infer_model(findings: Sequence[Finding]) -> str:
    """Returns the model of the findings' agent, if that is one built-in agent with its shipped weights."""
    identities = [finding.attack_summary.agent_task.identity for finding in findings]
    agent, *other_agents = {identity["agent"] for identity in identities}
    has_custom_weights = any({"weights", "perception"} & identity["agent arguments"].keys() for identity in identities)
    if other_agents or has_custom_weights or agent not in _MODELS_BY_AGENT:
        raise InputError(
            "The findings do not come from one built-in agent with its shipped weights. "
            f"Name the model ({', '.join(_ADVERSARIAL_PIPELINES)}), and pass any custom weights with --set start=FILE. "
            "For another agent, use `navstress export`."
        )
    return _MODELS_BY_AGENT[agent]


def _get_common_camera_settings(findings: Sequence[Finding]) -> CameraSettings:
    camera, *other_cameras = {get_camera_settings(finding.attack_summary.agent_task) for finding in findings}
    if other_cameras:
        raise InputError("The findings have different camera settings. Pass --harden a run that has only one.")
    return camera


def _plot_training_logs(output_directory: Path) -> None:
    for log_path in output_directory.glob("*.csv"):
        plot_learning_curves(log_path)


@redact_output()
def train(
    model: str | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    harden: str | Path | None = None,
) -> TrainingResult:
    """Trains a built-in model, and writes its weights and learning curves. The same call resumes the training.

    Args:
        model: `segmenter`, `spotter`, `policy` or `policy-rl`. The default is `segmenter`, or the model of the agent
            in `harden`.
        out: The output directory. The default is `runs/MODEL`, or `runs/MODEL-hardened` with `harden`.
        settings: The model's training settings in dotted form, such as `{"imitation.rounds": 100}`.
        harden: A run directory. The model is then fine-tuned on that run's unrefuted findings, and not trained from
            scratch. `spotter` does not support this.

    Returns:
        The validation scores, with the path of the new weights in `weights`.

    Raises:
        InputError: If the model or a setting is invalid, `out` holds a training with other settings, or `harden` has
            no unrefuted finding or has one in a test scene.
    """
    findings = load_training_findings(harden) if harden else []
    pipelines = _ADVERSARIAL_PIPELINES if findings else _PIPELINES
    if not model:
        model = _infer_model(findings) if findings else "segmenter"
    if model not in pipelines:
        raise UnknownNameError("model", model, pipelines)
    settings_class, train_model = pipelines[model]
    overrides = map_strings(apply_overrides({}, settings or {}), expand_user_path)
    training_settings = validate_model(settings_class, overrides)
    sampler = None
    if findings:
        sampler = build_condition_sampler(findings, training_settings.share, _get_common_camera_settings(findings))
        train_model = functools.partial(train_model, sampler)
    output_directory = Path(out or Path("runs", f"{model}-hardened" if findings else model))
    backend.initialize_backend()
    with (
        lock_directory(output_directory, _MARKER_FILE_NAME, "training"),
        contextlib.ExitStack() as stack,
        pin_cuda_arithmetic(get_default_device()),
    ):
        (output_directory / _MARKER_FILE_NAME).touch()
        stack.callback(_plot_training_logs, output_directory)
        output = train_model(training_settings, output_directory)
        if not isinstance(output, Path):
            return TrainingResult(output, ("category", "IoU"), output_directory / f"{model}.safetensors")
        scene_indices: Iterable[int] = range(training_settings.validation_homes)
        if sampler is not None:
            scene_indices = select_validation_scenes(sampler, training_settings)
        success_rates = _evaluate_policy(output, training_settings.validation_episodes, scene_indices)
        return TrainingResult(success_rates, ("task", "success"), output)
