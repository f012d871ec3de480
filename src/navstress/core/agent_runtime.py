"""Operations that run in the agent's process: seeding its random generators, building it and copying it.

The bridge sends this file to its remote interpreter, so it needs only Python 3.6 and NumPy.
"""

import copy
import gc
import importlib.util
import inspect
import numbers
import random
import sys
import types
from typing import Any, Mapping

import numpy as np

_UNCOPIED_TYPES = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def get_torch_generators() -> "list[Any]":
    """Returns torch's default CPU and CUDA generators, or none if torch has not been imported."""
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


class _TorchSeeder:
    """A `sys.meta_path` finder that seeds torch immediately after its import."""

    _seed = 0
    _is_searching = False

    def arm(self, seed: int) -> None:
        self._seed = seed
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def disarm(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            exec_module = spec.loader.exec_module
            spec.loader.exec_module = lambda torch: (exec_module(torch), torch.manual_seed(self._seed))
        return spec


TORCH_SEEDER = _TorchSeeder()


def seed_global_generators(seed: int) -> None:
    """Seeds `random`, NumPy and torch with `seed`, even if torch is imported or CUDA is initialized only later."""
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if not torch:
        TORCH_SEEDER.arm(seed)
    elif torch.cuda.is_available() and not torch.cuda.is_initialized():
        torch.manual_seed(seed)
    else:  # much faster than torch.manual_seed
        for generator in get_torch_generators():
            generator.manual_seed(seed)


def call_seeded(seed: int, agent: Any, method: str, *arguments: Any) -> Any:
    """Seeds the global generators and calls the agent's `method`, which saves one round trip across the bridge."""
    seed_global_generators(seed)
    return getattr(agent, method)(*arguments)


def _to_text_or_number(value: Any) -> "str | float":
    """Converts a NumPy scalar or a tensor too. JSON has no NaN or infinity, so those become text."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    is_finite = isinstance(value, (int, float)) and abs(value) <= sys.float_info.max
    return float(value) if is_finite else str(value)


def _take_dict(agent: Any, name: str) -> "dict[str, Any]":
    member = getattr(agent, name, None)
    if not (isinstance(member, dict) and member):
        return {}
    items = {str(key): value for key, value in member.items() if value is not None}
    member.clear()
    return items


def take_reports(agent: Any) -> "tuple[dict[str, Any], dict[str, Any]]":
    """Returns the agent's `step_annotations` and `step_usage` as plain data, and empties both.

    A `model_calls` that was left at 0 would exempt every later call from `limits.model_calls`.
    """
    annotations, usage = _take_dict(agent, "step_annotations"), _take_dict(agent, "step_usage")
    return (
        {name: _to_text_or_number(value) for name, value in annotations.items()},
        {name: float(count) for name, count in usage.items() if isinstance(count, numbers.Real)},
    )


def call_and_take_reports(seed: int, agent: Any, method: str, *arguments: Any) -> Any:
    """Returns the results of `call_seeded` and `take_reports`. For `act_batch`, the reports are those of the batch."""
    result = call_seeded(seed, agent, method, *arguments)
    return result, [take_reports(item) for item in (arguments[0] if method == "act_batch" else [agent])]


def is_agent_instance(factory: object) -> bool:
    """Returns whether `factory` is itself an agent, as opposed to a class or function that builds one."""
    return not inspect.isclass(factory) and (hasattr(factory, "act") or not callable(factory))


def build_agent(factory: Any, arguments: Mapping[str, Any], seed: int) -> Any:
    """Seeds the global generators, and builds an agent.

    Args:
        factory: A class or function that builds the agent, or the agent itself.
        arguments: The factory's keyword arguments.
        seed: The seed of the global generators.
    """
    seed_global_generators(seed)
    return factory if is_agent_instance(factory) else factory(**arguments)


def _build_torch_memo(agent: object) -> "dict[int, Any]":
    """Returns a `deepcopy` memo that shares the parameters reachable from `agent`, and detaches non-leaf tensors."""
    torch = sys.modules.get("torch")
    memo: dict[int, Any] = {}
    visited_ids: set[int] = set()
    pending = [agent] if torch else []
    while torch and pending:
        item = pending.pop()
        if id(item) in visited_ids or isinstance(item, _UNCOPIED_TYPES):
            continue
        visited_ids.add(id(item))
        if isinstance(item, torch.nn.Parameter):
            memo[id(item)] = item
        elif not isinstance(item, torch.Tensor):
            pending += gc.get_referents(item)
        elif not item.is_leaf:  # a hidden state computed outside no_grad, which deepcopy rejects
            memo[id(item)] = item.detach().clone()
    return memo


def copy_agent(agent: Any) -> Any:
    """Returns `agent.fork()` if it exists, and otherwise a deep copy that shares the parameters of torch modules."""
    fork = getattr(agent, "fork", None)
    return fork() if fork else copy.deepcopy(agent, _build_torch_memo(agent))
