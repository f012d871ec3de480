"""The registries of attacks, agents, worlds, detectors and tasks, with built-in names and plug-ins."""

import inspect

from navstress.attacks.base import BaseAttack
from navstress.attacks.corruptions import CORRUPTIONS
from navstress.components import builtin_components
from navstress.components.plugins import Registry
from navstress.core.errors import InputError
from navstress.tasks import registry
from navstress.utils.importing import import_object


def load_attack(spec: str) -> type[BaseAttack]:
    """Imports the attack class that `spec` names as `file.py:Class` or `module:Class`.

    Raises:
        InputError: If it is not a subclass of `BaseAttack`, or a setting has no default.
    """
    attack_class = import_object(spec)
    if not (inspect.isclass(attack_class) and issubclass(attack_class, BaseAttack)):
        raise InputError(f"{spec} is not an attack: it must be a subclass of navstress.attacks.base.BaseAttack.")
    required_names = [name for name, field in attack_class.model_fields.items() if field.is_required()]
    if required_names:
        listing = ", ".join(required_names)
        raise InputError(f"Each setting of an attack needs a default, and {spec} has none for {listing}.")
    return attack_class


ATTACKS = Registry(
    "attack", {name: load_attack(spec) for name, spec in builtin_components.ATTACKS.items()} | CORRUPTIONS, load_attack
)
# These hold import paths, so that only a worker imports PyTorch or a simulator.
AGENTS = Registry("agent", builtin_components.AGENTS, str)
WORLDS = Registry("world", builtin_components.WORLDS, str)
DETECTORS = Registry("detector", builtin_components.DETECTORS, str)
TASKS = Registry("task", dict.fromkeys(registry.TASKS, ""), str)
