"""Saved patches and checkpoints, across versions and preprocessing settings."""

import json

import pytest
from PIL import Image, PngImagePlugin

from navstress.attacks.patch.patch_io import read_patch
from navstress.attacks.patch.settings import PatchAttack
from navstress.core.errors import InputError
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob


def test_patch_saved_by_version_0_2_0_loads(tmp_path):
    placement = {"instance": 3, "centre": [0, 1, 2], "normal": [0, 0, 1], "size": [0.5, 0.25]}
    note = dict.fromkeys(("ink", "surface", "coverage", "max_area"))
    note |= {"scene": "test-0", "target": "tv", "placements": [placement], "tiled": False}
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("navstress", json.dumps(note))
    Image.new("RGBA", (8, 8)).save(tmp_path / "patch.png", pnginfo=chunks)
    texture, loaded = read_patch(tmp_path / "patch.png")
    assert texture.shape == (4, 8, 8)
    assert (loaded.placements[0].size, loaded.detector, loaded.input_size) == ((0.5, 0.25), None, None)


def test_checkpoint_is_not_resumed_at_another_input_size(tmp_path):
    def build_job(input_size):
        return PatchJob(PatchContext(False), "test-0", "tv", PatchAttack(input_size=input_size), resolution=(400, 300))

    with build_job("400x300").lock_output_directory(tmp_path):
        (tmp_path / "checkpoint.pt").write_bytes(b"state")
    with (
        pytest.raises(InputError, match="input_size: 400x300 -> None"),
        build_job(None).lock_output_directory(tmp_path),
    ):
        pass
    assert (tmp_path / "checkpoint.pt").read_bytes() == b"state"
