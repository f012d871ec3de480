"""Checks that the tests mirror the source tree, and share code only through `tests.support`."""

import ast

import pytest

from tests.support.paths import REPOSITORY_ROOT

TESTS_DIRECTORY = REPOSITORY_ROOT / "tests"
SOURCE_DIRECTORY = REPOSITORY_ROOT / "src" / "navstress"
UNMIRRORED_DIRECTORIES = {"integration", "support", "data", "benchmarks"}


def find_test_imports(source, test_module_names):
    """Returns the dotted names that `source` imports and that contain one of `test_module_names`."""
    imported_names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported_names += [f"{node.module or ''}.{alias.name}" for alias in node.names]
    return [name for name in imported_names if test_module_names.intersection(name.split("."))]


@pytest.mark.parametrize(
    "source",
    ["import tests.sim.test_a", "from tests.sim import test_a", "from .test_a import b", "from . import test_a"],
)
def test_find_test_imports_detects_each_form(source):
    assert find_test_imports(source, {"test_a"})


def test_no_file_imports_test_module():
    test_module_names = {path.stem for path in TESTS_DIRECTORY.rglob("test_*.py")}
    violations = [
        f"{path.relative_to(REPOSITORY_ROOT)} imports {name}"
        for path in TESTS_DIRECTORY.rglob("*.py")
        for name in find_test_imports(path.read_bytes(), test_module_names)
    ]
    assert test_module_names and not violations


def test_directories_mirror_source_packages():
    directories = {path.parent.relative_to(TESTS_DIRECTORY) for path in TESTS_DIRECTORY.glob("*/**/*.py")}
    mirrored = [directory for directory in directories if directory.parts[0] not in UNMIRRORED_DIRECTORIES]
    unmatched = [directory for directory in mirrored if not (SOURCE_DIRECTORY / directory / "__init__.py").is_file()]
    assert mirrored and not unmatched
