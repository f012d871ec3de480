"""Loads the findings that an agent may be trained on."""

from pathlib import Path

from navstress.core.errors import InputError
from navstress.evaluation.findings import Finding, collect_findings
from navstress.evaluation.results import Results
from navstress.scenes.procedural.names import SCENE_NAME_PATTERN, get_split


def load_training_findings(run_directory: str | Path) -> list[Finding]:
    """Returns the findings in `run_directory` that are confirmed or await confirmation.

    Raises:
        InputError: If there are none, or if one is in a test scene.
    """
    findings = collect_findings(Results([run_directory]))
    for finding in findings:
        scene = finding.rollout_spec.episode.scene
        if SCENE_NAME_PATTERN.fullmatch(scene) and get_split(scene) == "test":
            raise InputError(
                f"{run_directory} has findings in the test scene {scene}, and an agent trained on them could not be "
                "tested fairly. Make a run with --set world.split=train."
            )
    return findings
