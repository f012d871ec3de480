"""A patch for a detector that the agent may not use is reported as a transfer attack."""

from types import SimpleNamespace

import pytest

import navstress
from navstress.evaluation.transfer import Transfer, describe_variant, find_transfer
from navstress.runner.attack_preparation import _inherit_detector_settings
from navstress.runner.planner import plan_run
from tests.support.paths import SUPPORT_DIRECTORY

BLIND_AGENT = f"{SUPPORT_DIRECTORY / 'fake_agents.py'}:LightInvariantAgent"


def plan_patch_attack(agent, settings):
    """Returns the agent's plan, and its patch attack with the fields of an `AttackRecord`."""
    (plan,) = plan_run(None, agent, settings, world=None, attacks=["patch"])
    attack_plan = next(record for record in plan.attack_plans if record.name == "patch")
    return plan, SimpleNamespace(
        attack="patch", variant=attack_plan.variant, settings=attack_plan.settings, agent_task=plan
    )


@pytest.mark.parametrize(
    ("agent", "settings", "expected"),
    [
        (BLIND_AGENT, {}, Transfer("detr", user_selected=False)),
        (BLIND_AGENT, {"patch.detector": "detr"}, Transfer("detr", user_selected=True)),
        (BLIND_AGENT, {"patch.method": "random"}, None),
        ("policy", {}, Transfer("detr", user_selected=False)),
        ("mapper", {}, None),
        ("mapper", {"patch.detector": "segmenter"}, None),
        ("mapper", {"agent.perception": "owlvit"}, None),
        ("mapper", {"patch.detector": "detr"}, Transfer("detr", user_selected=True)),
        ("mapper", {"patch.detector": "detr", "patch.ensemble": ["segmenter"]}, None),
    ],
)
def test_find_transfer(agent, settings, expected):
    assert find_transfer(plan_patch_attack(agent, settings)[1]) == expected


def test_patch_inherits_and_reports_mapper_input_size():
    settings = {"agent.perception": "detr", "agent.input_size": "400x300", "agent.threshold": 0.6}
    plan, record = plan_patch_attack("mapper", settings)
    patch = _inherit_detector_settings(plan.suite.patch, plan)
    assert (patch.detector, patch.input_size, patch.threshold) == ("detr", "400x300", 0.6)
    assert describe_variant(record) == "agent.input_size=400x300"


@pytest.mark.parametrize(("selection", "expected_status"), [({}, 4), ({"patch.detector": "segmenter"}, 0)])
def test_transfer_passes_only_with_user_selected_detector(tmp_path, monkeypatch, selection, expected_status):
    for module in ("runner.patch_job", "evaluation.transfer"):  # faster than DETR
        monkeypatch.setattr(f"navstress.{module}.DEFAULT_PATCH_DETECTOR", "segmenter")
    settings = {"world.goals": "tv", "patch.passes": 2, "patch.control": False}
    settings |= {"controls.trials": 0, "controls.retests": 0, "controls.chance": False}
    settings |= {"gates": [{"metric": "attacked_success", "min": 0.01}]}
    run_result = navstress.run(
        agent=BLIND_AGENT,
        world="train-0",
        attacks=["patch"],
        episodes=6,
        settings=settings | selection,
        workers=0,
        out=tmp_path,
        progress=False,
    )
    assert "transfer attack from segmenter" in run_result.rows[1]["variant"]
    assert "transfer attack from segmenter" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert run_result.exit_status == expected_status
    assert navstress.compare(tmp_path, tmp_path, max_drop=0.99).exit_status == expected_status
