"""The built-in world's tasks by name, including those that entry points add."""

import inspect

from navstress.components.registry import TASKS
from navstress.core.errors import InputError
from navstress.tasks import registry
from navstress.utils.importing import import_object
lazy from navstress.sim.own_task import OwnTask


def load_plugin_task(task: str) -> dict[str, type[OwnTask]]:
    """Returns `{task: its class}` if a plug-in provides `task`, and otherwise an empty dictionary.

    Raises:
        InputError: If the plug-in's object is not a subclass of `OwnTask`.
    """
    if task not in TASKS.plugins:
        return {}
    task_class = import_object(TASKS[task])
    if not (inspect.isclass(task_class) and issubclass(task_class, OwnTask)):
        raise InputError(f"{TASKS[task]} is not a task: it must be a subclass of navstress.sim.own_task.OwnTask.")
    return {task: task_class}


def get_task_specs(task: str) -> dict[str, registry.TaskSpec]:
    """Returns the specification of `task` by robot name, with the default robot first.

    Raises:
        UnknownNameError: If there is no such task.
    """
    TASKS.require(task)
    return registry.TASKS.get(task) or load_plugin_task(task)[task].by_robot(task)
