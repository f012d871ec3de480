import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from navstress.attacks.patch import multiscale_adam, view_sampling
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.metrics import compute_patch_metrics
from navstress.attacks.patch.objective import DetectorObjective, compute_crop_box, compute_overlap_mask
from navstress.attacks.patch.pgd import apply_pgd_step
from navstress.attacks.patch.problem import PatchProblem
from navstress.attacks.patch.settings import PatchAttack
from navstress.attacks.patch.visibility import VisibilityConstraint, compute_color_difference
from navstress.core.errors import InputError
from navstress.scenes import mesh
from navstress.scenes.scene import SceneObject
from tests.support.patch_scene import COLUMN, GRAY, SCREEN, GreenPixelDetector, make_patch_target


@pytest.fixture(scope="module")
def screen():
    return make_patch_target(SCREEN, size=(64, 48))


def make_problem(patch_target, **settings):
    return PatchProblem(
        PatchLayout(patch_target, PatchAttack(**settings), seed=0), DetectorObjective([GreenPixelDetector()], "tv", 0.5)
    )


def optimize_texture(problem):
    optimizer = problem.build_optimizer()
    while problem.objective.gradient_evaluations < problem.layout.settings.passes:
        optimizer.step()
    return optimizer.texture


def test_default_placement_covers_screen_or_two_thirds(screen):
    assert PatchLayout(screen, PatchAttack(), 0).areas == pytest.approx([0.6], rel=0.02)
    layout = PatchLayout(screen, PatchAttack(method="paper"), 0)
    (placement,) = layout.placements
    assert placement.normal == (0, 0, 1) and placement.centre == pytest.approx((0, 0.88, -2.948), abs=0.005)
    assert 0.39 < layout.areas[0] <= 0.4 and layout.areas[0] == pytest.approx(math.prod(placement.size))
    assert PatchLayout(screen, PatchAttack(surface="side", coverage=1), 0).areas[0] == pytest.approx(0.96, rel=0.02)


@pytest.mark.parametrize("placement", ["auto", "random"])
def test_max_area_holds_on_curved_surface(placement):
    assert (
        0.09
        < sum(PatchLayout(make_patch_target(COLUMN), PatchAttack(max_area=0.1, placement=placement), 0).areas)
        <= 0.1
    )


def test_random_and_manual_placements(screen):
    first, repeated, other = (
        PatchLayout(screen, PatchAttack(placement="random", max_area=0.05), seed).placements for seed in (0, 0, 1)
    )
    assert first == repeated != other
    spot = {"centre": (0.2, 0.9, -2.95), "normal": (0, 0, 5), "size": (0.3, 0.2)}
    assert PatchLayout(screen, PatchAttack(spot=spot), 0).areas == pytest.approx([0.06])
    with pytest.raises(InputError, match="misses the tv"):
        PatchLayout(screen, PatchAttack(spot=spot | {"centre": (2, 0.9, -2.95)}), 0)


def test_camouflage_covers_every_side():
    layout = PatchLayout(make_patch_target(COLUMN), PatchAttack(method="camouflage"), 0)
    for render_request in view_sampling.sample_ring_views(
        layout.target, layout.visibility_samples, np.random.default_rng(0)
    )[::17]:
        view = layout.render_view(render_request)
        assert len(view.pixel_indices) > 0.95 * view.target_mask.sum()
    assert np.isfinite(layout.target.stage.get_decal_projection(layout.placements, "blend", True).base_albedos).all()


def test_enclosed_target_raises_input_error():
    with pytest.raises(InputError, match="never visible"):
        PatchLayout(
            make_patch_target(COLUMN, SceneObject.from_meshes("crate", (GRAY, [mesh.make_box(1, 2, 1)]))),
            PatchAttack(),
            0,
        )


def test_ring_views_exclude_unreachable_and_occluded_poses():
    def sample_ring_poses(*objects):
        layout = PatchLayout(make_patch_target(*objects), PatchAttack(), 0)
        return [
            render_request.pose
            for render_request in view_sampling.sample_ring_views(
                layout.target, layout.visibility_samples, np.random.default_rng(0)
            )
        ]

    poses = sample_ring_poses(COLUMN)
    assert len(poses) == 8 * 40 and all(abs(pose.bearing_of((0, 0))) < 1e-6 for pose in poses)
    assert sorted({round(math.hypot(pose.x, pose.z), 6) for pose in poses}) == [0.75, 1, 1.25, 1.5, 1.75, 2, 2.25, 2.5]
    occluded_poses = sample_ring_poses(
        COLUMN, SceneObject.from_meshes("wall", (GRAY, [mesh.make_box(3, 2.5, 0.1).translate(0, 0, -1)]))
    )
    assert len(occluded_poses) > 150 and not [pose for pose in occluded_poses if pose.z < -0.8 and abs(pose.x) < 1]


def test_held_out_views_are_diverse_and_disjoint(screen):
    problem, rng = make_problem(screen), np.random.default_rng(0)
    requests = list(problem.held_out_views)
    training_requests = [
        view_sampling.sample_training_view(screen, problem.layout.visibility_samples, rng) for _ in range(3000)
    ] + problem.detected_ring_requests
    assert len(requests) == 50 and not {render_request.pose[:2] for render_request in requests} & {
        render_request.pose[:2] for render_request in training_requests
    }
    ranges = np.ptp(
        [
            (
                math.dist(render_request.pose[:2], (0, -2.96)),
                render_request.pose.bearing_of((0, -2.96)),
                render_request.level,
            )
            for render_request in requests
        ],
        axis=0,
    )
    assert (ranges > (1.5, 0.6, 0.8)).all()


def test_overlap_mask_requires_target_pixel():
    mask = np.zeros((10, 20), bool)
    mask[4:6, 12:15] = True
    boxes = torch.tensor([[0, 0, 12, 10], [0, 0, 12.5, 4.5], [15, 0, 20, 10], [-9, -9, 99, 99], [12, 6, 15, 9.0]])
    assert compute_overlap_mask(boxes, mask).tolist() == [False, True, False, True, False]


def test_pgd_step_matches_worked_example():
    start, gradient = torch.full((1, 1, 2), 0.5), torch.tensor([[[3.0, -4.0]]])
    assert apply_pgd_step(start, gradient, start, "linf", 51, 255).flatten().tolist() == pytest.approx([0.3, 0.7])
    assert apply_pgd_step(start, gradient, start, "l2", 0.1, 5).flatten().tolist() == pytest.approx([0.44, 0.58])
    assert apply_pgd_step(start, gradient, start, "l2", 0.1, 0.05).flatten().tolist() == pytest.approx([0.47, 0.54])


@given(st.sampled_from(["linf", "l2"]), st.floats(0.01, 50), st.floats(0.01, 50), st.integers(0, 99))
def test_pgd_step_respects_constraints(norm, step, radius, seed):
    values = start = torch.rand(3, 4, 5, generator=(generator := torch.Generator().manual_seed(seed)))
    for _ in range(4):
        values = apply_pgd_step(values, torch.randn(3, 4, 5, generator=generator), start, norm, step, radius)
    size = 255 * (values - start).abs().max() if norm == "linf" else (values - start).norm(dim=(0, 2)).max()
    assert size <= radius + 1e-3 and values.min() >= 0 and values.max() <= 1


def test_paper_method_optimizes_color_then_opacity(screen):
    problem = make_problem(screen, method="paper", texels=16, passes=10, ring_views=10)
    optimizer, start = problem.build_optimizer(), problem.layout.sample_noise_texture()
    optimizer.step()
    first = optimizer.texture.clone()
    optimizer.step()
    assert torch.equal(first[3], start[3]) and not torch.equal(first[:3], start[:3]) and start[3].unique() == 0.6
    assert torch.equal(optimizer.texture[:3], first[:3]) and not torch.equal(optimizer.texture[3], first[3])


@pytest.mark.parametrize("method", ["fast", "paper", "2d", "single-view"])
def test_each_method_learns_red_texture(screen, method):
    problem = make_problem(
        screen, method=method, surface="side", coverage=1, opacity=0.15, texels=8, passes=61, held_out=20, ring_views=30
    )
    texture = optimize_texture(problem)
    metrics = compute_patch_metrics(problem, texture, problem.layout.sample_noise_texture())
    assert (
        problem.objective.gradient_evaluations == 61 and texture[0, 2:6, 2:6].mean() > texture[1, 2:6, 2:6].mean() + 0.3
    )
    assert metrics["asr_random"] < 0.1 and (metrics["asr_held_out"] > 0.9 or method in ("2d", "single-view"))


def test_fast_method_reduces_opacity_within_limit(screen):
    problem = make_problem(screen, surface="side", coverage=1, opacity=0.8, texels=8, passes=100, held_out=20)
    metrics = compute_patch_metrics(problem, optimize_texture(problem), problem.layout.sample_noise_texture())
    assert metrics["asr_held_out"] == 1 and metrics["mean_opacity"] < 0.75 and metrics["max_opacity"] <= 0.8 + 1e-6


def test_ensemble_uses_detectors_round_robin(screen):
    class CountingDetector(GreenPixelDetector):
        calls = 0

        def candidates(self, image, category):
            self.calls += image.requires_grad
            return super().candidates(image, category)

    detectors = [CountingDetector() for _ in range(3)]
    optimize_texture(
        PatchProblem(PatchLayout(screen, PatchAttack(passes=12), 0), DetectorObjective(detectors, "tv", 0.5))
    )
    assert [detector.calls for detector in detectors] == [4, 4, 4]


def test_lateral_placements_respect_total_area():
    box = SceneObject.from_meshes("tv", (GRAY, [mesh.make_box(0.8, 0.6, 0.5).translate(0, 0.6, -2)]))
    layout = PatchLayout(make_patch_target(box), PatchAttack(coverage=2 / 3), 0)
    assert [placement.normal for placement in layout.placements] == [(0, 0, 1), (1, 0, 0), (-1, 0, 0)]
    assert layout.areas == pytest.approx(np.array([0.7, 0.15, 0.15]) * 0.8 * 0.6 * 2 / 3, rel=0.05)
    assert sum(layout.areas) <= 0.8 * 0.6 * 2 / 3


def test_hard_example_mining_selects_highest_loss(screen, monkeypatch):
    monkeypatch.setattr(multiscale_adam, "_HARD_EXAMPLE_MINING_START", 0)
    problem, mining_losses = make_problem(screen, passes=12, screened=5), []
    optimizer, compute_losses = problem.build_optimizer(), problem.objective.compute_losses
    monkeypatch.setattr(
        problem.objective,
        "compute_losses",
        lambda *arguments: mining_losses.append(compute_losses(*arguments)) or mining_losses[-1],
    )
    step_losses = [optimizer.step() for _ in range(3)]
    assert all(
        pytest.approx(max(mined), abs=1e-4) in used for mined, used in zip(mining_losses, step_losses, strict=True)
    )
    assert problem.objective.gradient_evaluations == 12 and all(len(set(losses)) == 5 for losses in mining_losses)


def test_default_patch_is_less_visible_against_weaker_detector(screen, monkeypatch):
    monkeypatch.setattr(multiscale_adam, "_LIMIT_STEP", 0.15)  # It converges in fewer passes.

    class WeakDetector(GreenPixelDetector):
        def candidates(self, image, category):
            log_odds, boxes = super().candidates(image, category)
            return log_odds - 3, boxes

    differences = []
    for detector in (GreenPixelDetector(), WeakDetector()):
        settings = PatchAttack(
            surface="side", coverage=1, opacity=0.8, texels=8, passes=240, held_out=20, everyday_conditions=False
        )
        problem = PatchProblem(PatchLayout(screen, settings, 0), DetectorObjective([detector], "tv", 0.5))
        metrics = compute_patch_metrics(problem, optimize_texture(problem), problem.layout.sample_noise_texture())
        assert metrics["asr_held_out"] >= 0.9 and metrics["unprintable_fraction"] == 0
        differences.append(metrics["colour_difference"])
    assert differences[1] < 0.75 * differences[0]


@pytest.mark.parametrize("limit", [3, 8])
def test_color_difference_limit_holds_in_held_out_views(limit):
    # There are more texels and pixels than the constraint samples, so the optimizer could overfit one sample.
    settings = {"surface": "side", "coverage": 1, "opacity": 0.8, "everyday_conditions": False, "held_out": 30}
    problem = make_problem(make_patch_target(SCREEN, size=(320, 240)), passes=60, color_difference=limit, **settings)
    texture = optimize_texture(problem)
    assert compute_color_difference([*problem.held_out_views.values()], texture) == pytest.approx(limit, rel=0.1)


@pytest.mark.parametrize("ink", ["blend", "film"])
def test_visibility_constraint_gradient_matches_finite_difference(screen, ink):
    views = make_problem(screen, ink=ink).view_sets.render_visibility_views()
    constraint, generator = VisibilityConstraint(views, np.random.default_rng(0)), torch.Generator().manual_seed(0)
    texture = (0.2 + 0.6 * torch.rand(4, 8, 8, generator=generator)).double().requires_grad_()
    (gradient,) = torch.autograd.grad(constraint.limit_texture(texture, 2)[3].sum(), texture)
    step = 0.02 * gradient / gradient.abs().max()
    with torch.no_grad():
        high, low = (constraint.limit_texture(texture + sign * step, 2) for sign in (1, -1))
    assert (high - low)[3].sum().item() == pytest.approx(2 * (gradient * step).sum().item(), rel=0.02)
    assert constraint.measure_texture(high) == pytest.approx(2, rel=1e-3)
    assert constraint.limit_texture(texture, 99) is texture


def test_hidden_placement_raises_input_error(screen):
    spot = {"centre": (0, 0.9, -2.99), "normal": (0, 0, -1), "size": (0.3, 0.2)}
    with pytest.raises(InputError, match="No view shows the patch"):
        make_problem(screen, spot=spot).build_optimizer()


@given(st.integers(0, 47), st.integers(0, 63), st.integers(1, 64))
def test_crop_box_contains_target_within_frame(row, column, size):
    mask = np.zeros((48, 64), bool)
    mask[row : row + size, column : column + size] = True
    left, top, right, bottom = compute_crop_box(mask)
    assert mask[top:bottom, left:right].sum() == mask.sum() and min(left, top) >= 0 and right <= 64 and bottom <= 48
    assert max(right - left, bottom - top) <= size + 8
