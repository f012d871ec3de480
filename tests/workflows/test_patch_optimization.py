"""End-to-end tests of the patch, run and reproduce commands."""

import functools
import itertools
import json
import shlex
import sqlite3
from collections import Counter
from pathlib import Path

import numpy as np
import pypdf
import pytest
from PIL import Image

import navstress
from navstress.attacks.patch.objective import DetectorObjective, filter_target_detections
from navstress.attacks.patch.patch_io import read_patch
from navstress.attacks.patch.settings import PatchAttack
from navstress.components import fingerprints
from navstress.components.detector_loader import load_detector
from navstress.config.suite_loader import expand_matrix
from navstress.core.errors import InputError
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob
from navstress.workflows.patch_optimization import PatchSummary
from tests.support.paths import SUPPORT_DIRECTORY

PATCH_SCENE, FAKE_AGENTS = SUPPORT_DIRECTORY / "patch_scene.py", SUPPORT_DIRECTORY / "fake_agents.py"
NO_CONTROLS = {"controls.trials": 0, "controls.retests": 0, "controls.chance": False}


def optimize_patch(output_directory, method=None, **settings):
    settings = {"passes": 120, "held_out": 12} | settings
    return navstress.patch(
        "tv",
        world="train-0",
        detector="segmenter",
        method=method,
        settings=settings,
        out=output_directory,
        progress=False,
    )


@pytest.fixture
def skip_artifacts(monkeypatch):
    """Omits the PDF, the figures and the glTF file of a patch."""
    monkeypatch.setattr("navstress.workflows.patch_optimization.write_patch_artifacts", lambda *_: None)


@pytest.fixture(scope="module")
def patch_result(tmp_path_factory):
    return optimize_patch(tmp_path_factory.mktemp("a patch"))


def test_patch_evades_detection_and_prints_to_scale(patch_result):
    summary = json.loads((patch_result.output_directory / "summary.json").read_text())
    assert summary["asr_held_out"] > 0.8 and summary["asr_random"] < 0.2 and summary["detector_passes"] == 120
    patch_image = Image.open(patch_result.output_directory / "patch.png")
    opacity = np.array(patch_image)[..., 3] / 255
    assert (
        patch_image.mode == "RGBA" and opacity.max() <= 0.3 and opacity.mean() == pytest.approx(summary["mean_opacity"])
    )
    assert all(
        (patch_result.output_directory / name).stat().st_size for name in ("loss.png", "views.png", "patched.glb")
    )

    page, transforms = pypdf.PdfReader(patch_result.output_directory / "patch.pdf").pages[1], []
    page.extract_text(
        visitor_operand_before=lambda operator, _, matrix, __: operator == b"Do" and transforms.append(matrix)
    )
    size_meters = np.abs([transforms[0][0], transforms[0][3]]) / 72 * 0.0254
    assert size_meters == pytest.approx(summary["placements"][0]["size"], abs=0.001)


@pytest.mark.parametrize(("directory", "metric"), [("held_out", "asr_held_out"), ("held_out_everyday", "asr_everyday")])
def test_saved_held_out_views_reproduce_asr(patch_result, directory, metric):
    detector, hidden_counts = load_detector("segmenter"), Counter()
    mask_paths = sorted((patch_result.output_directory / directory).glob("*-mask.png"))
    for mask_path, kind in itertools.product(mask_paths, ("clean", "patched")):
        frame = np.array(Image.open(mask_path.with_name(mask_path.name.replace("mask", kind))))
        detections = [item for item in detector.detect(frame[None])[0] if item.category == "tv" and item.score >= 0.7]
        hidden_counts[kind] += not filter_target_detections(detections, np.array(Image.open(mask_path)))
    assert len(mask_paths) == 12 and hidden_counts["clean"] == 0
    assert hidden_counts["patched"] / 12 == patch_result.summary[metric]


def test_summary_keys_match_typed_dict(patch_result):
    assert patch_result.summary.keys() == PatchSummary.__required_keys__


def test_printed_command_makes_mapper_fail(patch_result, tmp_path, navstress_command, captured_replays):
    options = [f"--set={key}={value}" for key, value in NO_CONTROLS.items()]
    status, output, _ = navstress_command(
        *shlex.split(patch_result.command)[1:], *options, "--episodes=3", "--workers=0", "--out", tmp_path
    )
    clean, patched, noise = navstress.load(tmp_path).rows
    assert (
        status == 0 and "to goal" in output and [row["attack"] for row in (patched, noise)] == ["patch", "random-patch"]
    )
    assert clean["success_rate"] == noise["success_rate"] == 1 and patched["success_rate"] < 0.5
    description = "a patch on {area:.2f} m², at opacity {mean_opacity:.2f}".format_map(patch_result.summary)
    assert description in (tmp_path / "report.html").read_text(encoding="utf-8")
    navstress.replay(tmp_path, "tv-000", "patch")
    clean_replay, patched_replay = captured_replays[0].rollouts
    assert not clean_replay.conditions.decal and patched_replay.conditions.decal
    assert len(patched_replay.frames) == patched_replay.rollout.steps
    assert sqlite3.connect(tmp_path / "results.sqlite").execute("SELECT count(*) FROM images").fetchone() == (1,)
    assert len(navstress.report(tmp_path, format="json")) < 30_000


@pytest.mark.parametrize("method", ["fast", "paper"])
@pytest.mark.usefixtures("skip_artifacts")
def test_interrupted_optimization_resumes_identically(tmp_path, monkeypatch, method):
    settings = {"passes": 40, "texels": 32, "held_out": 1, "ring_views": 12}
    uninterrupted = optimize_patch(tmp_path / "whole", method, **settings)
    compute_gradients = DetectorObjective.compute_gradients
    evaluation_counts = []

    def interrupt_once(objective, *arguments, **keywords):
        evaluation_counts.append(objective.gradient_evaluations)
        if objective.gradient_evaluations == evaluation_counts.count(20) * 20 == 20:
            raise KeyboardInterrupt
        return compute_gradients(objective, *arguments, **keywords)

    monkeypatch.setattr(DetectorObjective, "compute_gradients", interrupt_once)
    monkeypatch.setattr("navstress.attacks.patch.optimization_loop._CHECKPOINT_SECONDS", 1e-3)
    with pytest.raises(KeyboardInterrupt):
        optimize_patch(tmp_path / "cut", method, **settings)
    resumed = optimize_patch(tmp_path / "cut", method, **settings)
    assert evaluation_counts.count(0) == 1
    assert (resumed.output_directory / "patch.png").read_bytes() == (
        uninterrupted.output_directory / "patch.png"
    ).read_bytes()


@pytest.mark.usefixtures("skip_html_report")
def test_run_patches_all_instances_and_respects_limit(tmp_path):
    def run(**settings):
        settings |= NO_CONTROLS | {"world.goals": "tv", "patch.passes": 4, "patch.detector": "segmenter"}
        return navstress.run(
            agent=f"{FAKE_AGENTS}:LightInvariantAgent",
            world="train-1",
            attacks=["patch"],
            episodes=2,
            settings=settings,
            workers=0,
            out=tmp_path,
            progress=False,
        )

    assert run(**{"limits.minutes": 1e-4}).exit_status == 4
    result = run()
    (saved,) = tmp_path.glob("patches/train-1-tv-*/patch.png")
    assert len({placement.instance for placement in read_patch(saved)[1].placements}) == 2  # the scene has two TVs
    assert [(row["success_rate"], row["episodes"]) for row in result.rows] == [(1, 2)] * 3


def test_patch_rejects_conflicting_output_directory(patch_result, tmp_path):
    before = (patch_result.output_directory / "patch.png").read_bytes()
    with pytest.raises(InputError, match=r"holds another patch \(opacity: None -> 0.2\)"):
        optimize_patch(patch_result.output_directory, opacity=0.2)
    (tmp_path / "patch.png").write_text("mine")
    with pytest.raises(InputError, match="something other than a navstress patch"):
        optimize_patch(tmp_path)
    assert (patch_result.output_directory / "patch.png").read_bytes() == before and (
        tmp_path / "patch.png"
    ).read_text() == "mine"


def test_saved_patch_reproduces_metrics(patch_result, tmp_path):
    summary = optimize_patch(tmp_path, image=str(patch_result.output_directory / "patch.png")).summary
    assert summary["detector_passes"] == 0
    assert all(summary[key] == patch_result.summary[key] for key in ("asr_held_out", "placements", "colour_difference"))


@pytest.mark.usefixtures("skip_artifacts")
def test_saved_geometry_transfers_unless_overridden(tmp_path):
    image = str(
        optimize_patch(tmp_path / "small", "random", max_area=0.05, ink="film", held_out=1, texels=32).output_directory
        / "patch.png"
    )

    def make_decal(scene_name, **settings):
        job = PatchJob(PatchContext(), scene_name, "tv", PatchAttack(image=image, **settings), resolution=(32, 24))
        return job.layout.make_decal(job.provided_patch[0])

    transferred, overridden = make_decal("train-2"), make_decal("train-0", max_area=0.02, ink="blend", opacity=0.2)
    assert (transferred.ink, overridden.ink, overridden.opacity) == ("film", "blend", 0.2)
    assert (transferred.area, overridden.area) == pytest.approx((0.05, 0.02), rel=0.03)


def test_run_reports_undetected_target(tmp_path):
    settings = NO_CONTROLS | {"world.goals": "tv", "patch.detector": f"{PATCH_SCENE}:EmptyDetector"}
    result = navstress.run(
        agent=f"{FAKE_AGENTS}:LightInvariantAgent",
        world="train-0",
        attacks=["patch"],
        episodes=1,
        settings=settings,
        workers=0,
        out=tmp_path,
    )
    assert [row["errors"] for row in result.rows] == [0, 1, 0] and "never detected" in str(result)


def test_detector_fingerprint_tracks_file_contents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    names = []
    for version in "12":
        Path("model/model.safetensors").write_text(version)
        Path("own_detector.py").write_text(f"class Own: version = {version}")
        names += fingerprints.hash_attack_files({"ensemble": ["model", "own_detector:Own"]})["ensemble"]
    assert len(set(names)) == 4


def test_random_control_inherits_patch_settings():
    ((_, suite),) = expand_matrix({}, {"patch.max_area": 0.05, "random-patch.patch.opacity": 0.5})
    assert suite.build_attack("random-patch").patch == PatchAttack(max_area=0.05, opacity=0.5)


def test_read_patch_handles_modes_and_exif_rotation(tmp_path):
    gray = np.arange(6, dtype=np.uint8).reshape(2, 3) * 50
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(gray).convert("P").save(tmp_path / "palette.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "16 bits.png")
    Image.fromarray(np.rot90(gray)).save(tmp_path / "turned.png", exif=exif)
    for path in tmp_path.iterdir():
        texture, metadata = read_patch(path)
        assert (255 * texture).round().tolist() == [gray.tolist()] * 3 + [[[255] * 3] * 2] and metadata is None
    (tmp_path / "cut.png").write_bytes((tmp_path / "palette.png").read_bytes()[:40])
    with pytest.raises(InputError, match="Cannot read the patch"):
        read_patch(tmp_path / "cut.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target tele", "Unknown target 'tele'"),
        ("--target toilet --world train-16", "The target is absent: train-16 has no toilet. It has: "),
        (f"--target tv --detector {PATCH_SCENE}:EmptyDetector", "The target is never detected"),
        (f"--target tv --detector {PATCH_SCENE}:NonDifferentiableDetector", "has no method candidates"),
        (f"--target tv --detector {PATCH_SCENE}:DetachedGradientDetector", "keep their gradient"),
        (
            f"--target tv --detector {PATCH_SCENE}:CrashingDetector",
            "crashed: KeyError: 'no such head' (patch_scene.py, line",
        ),
        ("--target tv --method best", "'fast', 'paper', 'random'"),
        ("--target tv --set opacty=0.2", "Did you mean 'opacity'"),
        ("--target tv --set pgd.nrom=l2", "Did you mean 'norm'"),
        ("--target tv --set opacity=30", "less than or equal to 1"),
        ("--target tv --method paper --set color_difference=5", "that method=fast optimizes"),
        ("--target tv --method paper --set ring_views=0", "trains on the ring views"),
        ("--target tv --set image=none.png", "there is no file none.png"),
    ],
)
def test_invalid_input_error_names_cause(navstress_command, tmp_path, options, message):
    status, _, errors = navstress_command(
        "patch", "--world=train-0", "--detector=segmenter", *options.split(), "--out", tmp_path
    )
    assert status == 2 and message in errors


def test_patch_rejects_other_goal_category(patch_result, tmp_path):
    with pytest.raises(InputError, match=r"Add --set world\.goals=tv"):
        settings = {"patch.image": str(patch_result.output_directory / "patch.png")}
        navstress.run(agent="expert", attacks=["patch"], episodes=1, settings=settings, workers=0, out=tmp_path)


@pytest.mark.usefixtures("skip_html_report", "skip_artifacts")
def test_reproduce_fills_tables_and_resumes(tmp_path, monkeypatch):
    def reproduce():
        settings = {"passes": 5, "held_out": 2, "ring_views": 4, "episodes": 1, "detector": "segmenter"}
        return navstress.reproduce("patch", world="train-0", settings=settings, out=tmp_path, progress=False)

    monkeypatch.setattr("navstress.workflows.reproductions.patch.run", functools.partial(navstress.run, workers=0))
    monkeypatch.setattr("navstress.sim.bodies.base.MAX_STEPS", 60)
    monkeypatch.setattr("navstress.attacks.patch.target._MAX_POSITIONS", 300)
    first = reproduce()
    assert [len(rows) for rows in first.tables.values()] == [7, 4, 4, 8]
    assert [row["mean opacity"] for row in first.tables["Table IV: opacity"]] == ["0.20", "0.40", "0.60", "0.80"] * 2
    with sqlite3.connect(tmp_path / "navigation/results.sqlite") as database:  # as if the first patch had been last
        database.execute("DELETE FROM verdicts WHERE study = 2")
    monkeypatch.delattr(DetectorObjective, "compute_gradients")
    assert reproduce() == first and (tmp_path / "tables.md").read_text(encoding="utf-8") == f"{first}\n"
