"""Compares the `fast` patch method with the paper's.

gradient  Time for one view's image and texture gradient: cached, re-rendered, and through Mitsuba's prb integrator
grid      Several step sizes and radii on a training scene, because the paper's values are ambiguous
race      Held-out ASR against detector passes on a test scene, with the same placement and views
"""

import itertools
from pathlib import Path

import harness
import numpy as np
import torch
from matplotlib.figure import Figure

from navstress.attacks.patch.settings import PatchAttack
from navstress.imaging.decal import decode_texture, encode_texture
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob
from navstress.sim.differentiable_path_tracer import DifferentiablePathTracer

# (norm, radius, step). The first two are the published values.
PGD_GRID = [("l2", 5, 1), ("linf", 5, 1), ("l2", 255, 3), ("linf", 255, 24)]
EVALUATION_PASSES = (10, 20, 30, 40, 60, 80, 100, 150, 200, 300, 400, 500, 600, 800, 1000)


def compute_asr_curve(job, evaluation_passes):
    """Yields (detector passes, held-out ASR of the 8-bit patch) at each count in `evaluation_passes`."""
    objective = job.problem.objective
    views = list(job.problem.held_out_views.values())
    optimizer = job.build_optimizer()
    for pass_count in evaluation_passes:
        while objective.gradient_evaluations < pass_count:
            optimizer.step()
        yield (
            objective.gradient_evaluations,
            objective.detect_target(views, decode_texture(encode_texture(optimizer.texture))).count(False) / len(views),
        )


def time_gradients(context, args, report):
    """Times a forward and backward pass through each renderer."""
    job = PatchJob(context, args.home or "test-0", "tv", PatchAttack())
    tracer, layout = DifferentiablePathTracer(job.target, job.decal_projection, samples=16), job.layout
    views = dict(itertools.islice(job.problem.ring_views.items(), 6))
    renderers = {
        "prb": tracer.render,
        "cached": lambda request, texture: views[request].render(texture),
        "re-rendered": lambda request, texture: layout.render_view(request).render(texture),
    }
    for texture_size in (128, 512):
        texture = torch.rand(4, texture_size, texture_size, requires_grad=True)
        durations = {name: [] for name in renderers}
        for request, (name, render) in itertools.product(views, renderers.items()):
            with harness.Timer() as timer:
                torch.autograd.grad(render(request, texture).square().sum(), texture)
            durations[name].append(timer.seconds)
        medians = {name: np.median(seconds[1:]) for name, seconds in durations.items()}  # The first call compiles.
        rows = [
            {"renderer": name, "ms": 1000 * median, "speedup": medians["prb"] / median}
            for name, median in medians.items()
        ]
        report.add_table(f"Texture of {texture_size} x {texture_size} texels", rows, floatfmt=".1f")


def search_pgd_grid(context, args, report):
    """Reports the held-out ASR after 200 passes for each entry of `PGD_GRID`."""
    for norm, radius, step in PGD_GRID:
        pgd = {"norm": norm, "radius": radius, "step": step, "opacity_stage": False, "views": 2}
        settings = PatchAttack(method="paper", passes=200, held_out=30, pgd=pgd)
        job = PatchJob(context, args.home or "train-0", "tv", settings)
        report.add_values(f"ASR by passes: {norm}, radius {radius}, step {step}", dict(compute_asr_curve(job, [200])))


def compare_convergence(context, args, report):
    """Runs the paper's method, then runs `fast` until it reaches the paper's best ASR."""

    def create_job(**settings):
        return PatchJob(context, args.home or "test-0", "tv", PatchAttack(held_out=30, coverage=2 / 3, **settings))

    evaluation_passes = [count for count in EVALUATION_PASSES if count <= args.passes]
    paper_passes = [count for count in evaluation_passes if count in (20, 60) or count % 100 == 0]
    fast_passes = [count for count in evaluation_passes if count <= 800]
    paper_curve = dict(compute_asr_curve(create_job(method="paper", passes=1000), paper_passes))
    report.add_values("ASR by passes: paper", paper_curve)
    curves = {"paper, from opacity 0.6": paper_curve}
    for opacity in (0.6, 0.3):
        curve = {}
        for pass_count, asr in compute_asr_curve(create_job(opacity=opacity, passes=800), fast_passes):
            curve[pass_count] = asr
            if asr >= max(paper_curve.values()):
                break
        curves[f"fast, opacity {opacity}"] = curve
        report.add_values(f"ASR by passes: fast, opacity {opacity}", curve)
    plot_curves(curves, args.plot)


def plot_curves(curves, path):
    """Saves a plot of `curves`, which maps a label to the ASR by pass count."""
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="detector passes", ylabel="held-out ASR", ylim=(0, 1.03))
    for label, curve in curves.items():
        axes.plot(curve.keys(), curve.values(), marker="o", markersize=4, label=label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


BENCHMARKS = {"gradient": time_gradients, "grid": search_pgd_grid, "race": compare_convergence}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--home", help="the scene")
    parser.add_argument("--passes", type=int, choices=EVALUATION_PASSES[1:], default=1000, help="the limit for `race`")
    parser.add_argument("--plot", type=Path, default=Path("patch-race.png"))
    with harness.record_benchmark(parser) as (args, report):
        BENCHMARKS[args.benchmark](PatchContext(), args, report)


if __name__ == "__main__":
    main()
