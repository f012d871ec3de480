"""`build_mapper` and `patch` read a detector's optional members alike."""

from pathlib import Path

import pytest

from navstress.attacks.patch.settings import PatchAttack
from navstress.components.detector_loader import build_mapper
from navstress.core.errors import InputError
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob


class MinimalDetector:
    def detect(self, images):
        return [[] for _ in images]


class ConfiguredDetector(MinimalDetector):
    threshold = 0.3
    min_score = 0.05
    resolution = (48, 32)


def build_job(class_name, **settings):
    return PatchJob(
        PatchContext(False), "train-0", "tv", PatchAttack(detector=f"{Path(__file__)}:{class_name}", **settings)
    )


@pytest.mark.parametrize(
    ("class_name", "expected"), [("MinimalDetector", (0.7, (320, 240))), ("ConfiguredDetector", (0.3, (48, 32)))]
)
def test_mapper_and_patch_share_defaults(class_name, expected):
    job = build_job(class_name)
    agent = build_mapper(job.settings.detector)
    assert (agent.threshold, agent.resolution) == expected
    assert (job.problem.objective.threshold, job.size) == expected


def test_patch_rejects_threshold_below_min_score():
    with pytest.raises(InputError, match=r"patch\.threshold must be a number from 0\.05 to 1, not 0\.02"):
        _ = build_job("ConfiguredDetector", threshold=0.02).problem
