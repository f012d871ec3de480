"""`inspect.signature` evaluates annotations, so each name in one must exist at run time."""

import importlib
import inspect

import pytest

import navstress

PUBLIC_MODULES = [
    "adapters.rgbd",
    "workflows.agent_checker.checks",
    "envs.wrappers",
    "api.gym",
    "runner.reporting",
    "attacks.base",
    "core.contracts",
    "core.errors",
    "core.records",
    "core.robot",
    "evaluation.comparison",
    "evaluation.results",
    "sim.own_task",
    "sim.world",
    "tasks.episodes",
    "tasks.odometry",
]


def list_functions(value):
    """Returns a navstress function itself, or a navstress class's constructor and public methods."""
    candidates = [value]
    if inspect.isclass(value):
        members = inspect.getmembers(value, callable)
        candidates = [member for name, member in members if name == "__init__" or not name.startswith("_")]
    return [
        candidate
        for candidate in candidates
        if inspect.isroutine(candidate) and (getattr(candidate, "__module__", None) or "").startswith("navstress")
    ]


@pytest.mark.parametrize("name", [name for name in navstress.__all__ if name.islower()])
def test_exported_function_and_its_result_have_signatures(name):
    result_type = inspect.signature(getattr(navstress, name)).return_annotation
    assert result_type is not inspect.Signature.empty
    for method in list_functions(result_type):
        inspect.signature(method)


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_module_has_signatures(module_name):
    module = importlib.import_module(f"navstress.{module_name}")
    values = [value for name, value in vars(module).items() if not name.startswith("_")]
    signatures = [inspect.signature(function) for value in values for function in list_functions(value)]
    assert signatures
