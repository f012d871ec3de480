"""The benchmark harness's JSON results, and the imports of the benchmark scripts."""

import ast
import datetime
import json
import os
import platform
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
BENCHMARKS = ROOT / "benchmarks"
SCRIPTS = sorted(path for path in BENCHMARKS.glob("*.py") if path.stem != "harness")
harness = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "harness.py")))


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    """Returns a function that runs a fake benchmark and returns all results by file name."""
    directory = tmp_path / "results"
    monkeypatch.setenv(harness.RESULTS_VARIABLE, str(directory))
    monkeypatch.delenv("NAVSTRESS_DEVICE", raising=False)

    def run(*arguments, measure=lambda report: None):
        parser = harness.create_parser("A fake benchmark.")
        parser.add_argument("benchmark")
        parser.add_argument("--episodes", type=int, default=200)
        parser.add_argument("--scene", type=Path)
        parser.add_argument("--out", type=Path)
        parser.add_argument("--remote")
        monkeypatch.setattr(sys, "argv", [str(BENCHMARKS / "fake.py"), *map(str, arguments)])
        with harness.record_benchmark(parser, private_options=["remote"]) as (_, report):
            measure(report)
        return {path.name: json.loads(path.read_text()) for path in directory.iterdir()}

    return run


def test_result_records_measurements_and_provenance(run_benchmark, capsys):
    def measure(report):
        report.add_table("Speed", [{"size": "8x8", "fps": np.float32(2.5), "steps": np.int64(3), "error": np.nan}])

    result = run_benchmark("speed", measure=measure)["fake-speed.json"]
    assert result["results"] == [{"title": "Speed", "data": [{"size": "8x8", "fps": 2.5, "steps": 3, "error": None}]}]
    assert "2.50" in capsys.readouterr().out
    assert result["command"] == "python benchmarks/fake.py speed"
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(result["date"])
    assert datetime.timedelta() <= age < datetime.timedelta(minutes=10)
    if (ROOT / ".git").exists():
        assert len(result["git"]["commit"]) == 40
    hardware = result["hardware"]
    assert hardware["cpu_model"] and hardware["memory_gib"] > 0 and isinstance(hardware["gpus"], list)
    assert hardware["core_count"] == os.process_cpu_count()
    assert result["versions"]["python"] == platform.python_version()
    assert result["versions"]["numpy"] == np.__version__


def test_result_omits_paths_and_hosts(run_benchmark, tmp_path):
    def measure(report):
        report.add_values("Paths", {"agent": f"{ROOT}/examples/a.py:A", "weights": tmp_path / "w.pt", "rate": "3/20"})

    arguments = ["--scene", tmp_path / "my scenes" / "a.glb", f"--out={tmp_path}/run", "--remote", "ssh node7 python"]
    (result,) = run_benchmark("speed", *arguments, measure=measure).values()
    assert result["command"] == "python benchmarks/fake.py speed --scene a.glb --out=run --remote REMOTE"
    assert result["results"][0]["data"] == {"agent": "examples/a.py:A", "weights": "w.pt", "rate": "3/20"}


def test_non_default_run_preserves_published_result(run_benchmark):
    published = run_benchmark("speed")["fake-speed.json"]
    run_benchmark("speed", "--episodes", 2)
    results = run_benchmark("speed", "--episodes", 3)
    assert len(results) == 3
    assert results["fake-speed.json"] == published


def test_result_name_ignores_output_directory(run_benchmark):
    assert list(run_benchmark("speed", "--episodes", 200, "--out", "elsewhere")) == ["fake-speed.json"]


def test_result_name_tracks_input_contents(run_benchmark, tmp_path):
    scene = tmp_path / "scene.glb"
    for contents in ("first", "second"):
        scene.write_text(contents)
        results = run_benchmark("speed", "--scene", scene)
    assert len(results) == 2


def test_failed_benchmark_writes_no_result(run_benchmark, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_benchmark("speed", measure=lambda report: 1 / 0)
    assert not (tmp_path / "results").exists()


def test_cold_scene_cache_restores_environment():
    original = dict(os.environ)
    with harness.use_cold_scene_cache():
        assert not Path(os.environ["NAVSTRESS_CACHE"]).exists()
    assert dict(os.environ) == original


def list_imported_modules(path):
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module.partition(".")[0])
    return modules


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_script_imports_harness(path):
    assert "harness" in list_imported_modules(path)


@pytest.mark.parametrize("path", sorted(BENCHMARKS.rglob("*.py")), ids=lambda path: path.name)
def test_benchmark_imports_no_script_or_test(path):
    forbidden = {"tests"} | {script.stem for script in SCRIPTS}
    assert not list_imported_modules(path) & forbidden
    assert '"tests"' not in path.read_text()
