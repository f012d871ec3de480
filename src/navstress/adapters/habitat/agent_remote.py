"""Adapts a `habitat.Agent`.

It runs in that agent's interpreter, so it supports Python 3.6 and imports only `module_loading` from navstress.
"""

import importlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from navstress.core.module_loading import (
    execute_module,
    find_package_root,
    get_signature,
    parse_object_spec,
    prepend_search_path,
)

_ACTIONS = {
    "stop": "stop",
    "move_forward": "forward",
    "turn_left": "left",
    "turn_right": "right",
    "look_up": "look_up",
    "look_down": "look_down",
}
"""Maps Habitat action names to navstress names, in the order of the 2022 challenge."""


def _make_absolute(name: Any) -> Any:
    """Makes `name` absolute if it refers to a file, so that it survives a change of working directory."""
    return os.path.abspath(name) if name and os.path.isfile(parse_object_spec(name).module_path or name) else name


def _import_object(spec: str) -> Any:
    """Imports `FILE.py:Name` or `MODULE:Name`. For a file, the parent of its top package is added to `sys.path`."""
    module_path, name = parse_object_spec(spec)
    if not module_path:
        raise ValueError(f"Name it as FILE.py:Name or MODULE:Name, not {spec!r}.")
    if not module_path.endswith(".py"):
        return getattr(importlib.import_module(module_path), name)
    path = Path(module_path).absolute()
    prepend_search_path(find_package_root(path))
    return getattr(execute_module(f"habitat_agent_{path.stem}", path, path.read_bytes()), name)


def _get_action_names(config: Any) -> "list[str]":
    """Returns the configured action names. habitat-lab moved to Hydra and lowercase keys after 2022."""
    return list(config.TASK.POSSIBLE_ACTIONS if hasattr(config, "TASK") else config.habitat.task.actions)


class HabitatAgent:
    """Builds a `habitat.Agent` as its evaluation script would, and translates its actions.

    Args:
        source: The agent's class or factory function, as `FILE.py:Name` or `MODULE:Name`.
        config: A task YAML file. It defines the action order, and is passed as `task_config` or `config`. It does not
            configure the world. The default is `$CHALLENGE_CONFIG_FILE`.
        parser: A function that parses the command line. Its result is passed as `args`.
        argv: The command line for `parser`.
        folder: The working directory during construction, in which the agent finds its weights.
        sensors: Sensor names. `instruction` provides a route's instruction as {"text": ...}, without tokens. For a
            route, omit `objectgoal`.
        **arguments: Keyword arguments of `source`.
    """

    observations = "habitat"

    def __init__(
        self,
        source: str,
        config: "str | None" = None,
        parser: "str | None" = None,
        argv: str = "",
        folder: str = ".",
        sensors: Any = "rgb,depth,gps,compass,objectgoal",
        **arguments: Any,
    ) -> None:
        names = sensors.replace(",", " ").split() if isinstance(sensors, str) else list(sensors)
        self.sensors, self._reads_instruction = (
            tuple(name for name in names if name != "instruction"),
            "instruction" in names,
        )
        self._actions, self._instruction = list(_ACTIONS), ""
        source, parser, config = map(
            _make_absolute, (source, parser, config or os.environ.get("CHALLENGE_CONFIG_FILE"))
        )
        previous_directory, previous_argv = os.getcwd(), sys.argv
        os.chdir(os.path.expanduser(folder))
        sys.path.insert(0, os.getcwd())
        sys.argv = [source, *shlex.split(argv)]
        try:
            self.agent = self._build_agent(_import_object(source), config, parser, arguments)
        finally:
            os.chdir(previous_directory)
            sys.argv = previous_argv

    def _build_agent(
        self, factory: Any, config: "str | None", parser: "str | None", arguments: "dict[str, Any]"
    ) -> Any:
        parameters = get_signature(factory).parameters
        if parser:
            arguments["args"] = _import_object(parser)()
        if config:
            task = importlib.import_module("habitat").get_config(config)
            self._actions = _get_action_names(task)
            arguments.update({name: task for name in ("task_config", "config") if name in parameters})
        for name, setting in (("task_config", "config"), ("config", "config"), ("args", "parser")):
            is_required = name in parameters and parameters[name].default is parameters[name].empty
            if is_required and name not in arguments and parameters[name].kind != parameters[name].VAR_POSITIONAL:
                raise ValueError(f"{factory.__name__} takes {name}, so set agent.{setting}.")
        return factory(**arguments)

    def reset(self, instruction: str, seed: int) -> None:
        """Stores `instruction` and resets the agent. `habitat.Agent` takes no seed."""
        self._instruction = instruction
        self.agent.reset()

    def act(self, observation: Any) -> str:
        """Returns the navstress name of the agent's action for `observation`.

        Raises:
            ValueError: If the agent returns neither a Habitat action name nor its index.
        """
        instruction_sensor = {"instruction": {"text": self._instruction}} if self._reads_instruction else {}
        reply = self.agent.act(dict(observation, **instruction_sensor))
        while isinstance(reply, dict) and "action" in reply:
            reply = reply["action"]
        reply = reply.item() if hasattr(reply, "item") else reply
        name = dict(enumerate(self._actions)).get(reply, reply) if isinstance(reply, int) else reply
        if not (isinstance(name, str) and name.lower() in _ACTIONS):
            raise ValueError(f"The agent returned {name!r}. The actions are {', '.join(_ACTIONS)}, or their numbers.")
        return _ACTIONS[name.lower()]
