"""Tests the wheel, the CLI's startup imports, the installation check and the settings reference."""

import re
import shutil
import subprocess
import sys
import zipfile

import navstress
from navstress.attacks.corruptions import CORRUPTIONS
from navstress.components.registry import AGENTS, ATTACKS
from navstress.config.suite import Suite
from navstress.evaluation.determinism import CacheSettings
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.executors.base import ResourceLimits
from navstress.imaging.auto_exposure import CameraSettings
from tests.support.paths import REPOSITORY_ROOT


def test_wheel_contains_all_package_files(tmp_path):
    build_artifacts = shutil.ignore_patterns("__pycache__", "*.egg-info")
    source = shutil.copytree(REPOSITORY_ROOT / "src", tmp_path / "src", ignore=build_artifacts)
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert expected <= set(zipfile.ZipFile(wheel).namelist())


def test_help_lists_builtins_without_importing_numpy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "navstress", "run", "--help"], capture_output=True, text=True
    )
    assert all(name in re.sub(r"\s", "", process.stdout) for name in (*AGENTS, *ATTACKS))
    assert "numpy" not in process.stderr


def test_public_names_resolve():
    assert all(callable(getattr(navstress, name)) for name in navstress.__all__)


def test_doctor_reports_missing_dependency(navstress_command):
    assert navstress_command("doctor")[0] == 0
    without_torch = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('navstress', run_name='__main__')"
    process = subprocess.run([sys.executable, "-c", without_torch, "doctor"], capture_output=True, text=True)
    assert process.returncode == 2 and re.search("MISSING +segmenter.*pip install", process.stdout)


def test_settings_page_lists_all_settings():
    page = (REPOSITORY_ROOT / "docs/settings.md").read_text(encoding="utf-8")
    tables = {
        "": Suite,
        "controls.": ConfirmationSettings,
        "limits.": ResourceLimits,
        "savings.": CacheSettings,
        "camera.": CameraSettings,
    }
    for name, model in ATTACKS.items():
        tables["CORRUPTION." if name in CORRUPTIONS else f"{name}."] = model
    keys = {prefix + key for prefix, model in tables.items() for key in model.model_fields} - {"attack_tables"}
    keys -= {f"everyday-random.{key}" for key in ("everyday", *tables["everyday."].model_fields)}  # Listed once.
    assert not [key for key in keys if f"`{key}" not in page]
