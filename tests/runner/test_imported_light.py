"""Runs in imported scenes report their own light, and vary only the light that they have."""

import pytest

import navstress
from navstress.core.errors import InputError
from tests.support.gltf_models import build_room


@pytest.fixture
def run_attack(tmp_path):
    def run(attack, settings):
        model = build_room(8, 2.5)
        model.add_box("Sofa", (0.9, 0.8, 2), (3.5, 0, 0))
        world = model.write(tmp_path / "room.glb")
        common_settings = {"world.resolution": "32x24", "controls.chance": False}
        return navstress.run(
            agent="expert", world=world, attacks=[attack], episodes=1, workers=0, progress=False,
            settings=common_settings | settings, out=tmp_path / "run",
        )  # fmt: skip

    return run


def test_default_envelope_runs_in_baked_scene(run_attack):
    run = run_attack("everyday-random", {"world.baked_light": True, "everyday-random.samples": 4})
    (result,) = run.attack_summaries[-1].valid_results
    assert len(result.samples) == 4
    assert not any(sample.conditions.daylight for sample in result.samples)


def test_baked_scene_rejects_lamp_kelvin(run_attack):
    with pytest.raises(InputError, match="lamp_kelvin needs to set color temperature"):
        run_attack("everyday", {"world.baked_light": True, "everyday.lamp_kelvin": 2700})


def test_levels_report_world_lamp_kelvin(run_attack):
    run = run_attack("sweep", {"camera.lamp_kelvin": 2700, "sweep.step": 1})
    assert run.levels[-1]["color_temperature_kelvin"] == pytest.approx(2700, rel=0.02)
