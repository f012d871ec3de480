"""Lists the files that affect an adapter's results but that no setting names, so that a run detects changes."""

import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from navstress.adapters.habitat.simulator_remote import get_sibling_path
from navstress.core.module_loading import parse_object_spec
from navstress.core.records import Episode
lazy from navstress.adapters.habitat.world import DEFAULT_SCENES_DIRECTORY, get_scene_files

_Settings = Mapping[str, Any]
_CHECKOUT_PACKAGES = ("architecture", "environment", "online_evaluation", "tasks", "training", "utils")
_HABITAT_CONFIG_SUFFIXES = (".stage_config.json", ".scene_instance.json")


def _get_path_setting(settings: _Settings, name: str, default: str = ".") -> Path:
    return Path(str(settings.get(name, default))).expanduser()


def _list_checkout_files(settings: _Settings, episodes: Sequence[Episode]) -> Iterator[Path]:
    if "checkout" in settings:
        for package in _CHECKOUT_PACKAGES:
            yield from (_get_path_setting(settings, "checkout") / package).rglob("*.py")


def _list_spoc_files(settings: _Settings, episodes: Sequence[Episode]) -> Iterator[Path]:
    yield _get_path_setting(settings, "checkpoint").parent / "config.yaml"
    yield from _list_checkout_files(settings, episodes)


def _list_habitat_agent_files(settings: _Settings, episodes: Sequence[Episode]) -> Iterator[Path]:
    """Yields the candidate paths of the agent's config, source and parser, relative to `agent.folder`."""
    directory = _get_path_setting(settings, "folder")
    yield directory / str(settings.get("config") or os.environ.get("CHALLENGE_CONFIG_FILE", ""))
    for key in ("source", "parser"):
        if settings.get(key):
            file_or_module = parse_object_spec(str(settings[key])).module_path
            module_path = file_or_module.replace(".", "/")
            for name in (file_or_module, f"{module_path}.py", f"{module_path}/__init__.py"):
                yield directory / name


def _list_habitat_world_files(settings: _Settings, episodes: Sequence[Episode]) -> Iterator[Path]:
    scenes_directory = _get_path_setting(settings, "scenes", DEFAULT_SCENES_DIRECTORY)
    for scene, dataset in {get_scene_files(episode, scenes_directory) for episode in episodes}:
        yield from filter(None, (scene, scene.parent / f"{scene.stem}.navmesh", dataset))
        yield from (Path(get_sibling_path(str(scene), suffix)) for suffix in _HABITAT_CONFIG_SUFFIXES)
        if dataset and not os.path.isfile(scene):
            yield from dataset.parent.glob(f"*/{glob.escape(scene.name)}.scene_instance.json")


_FILE_LISTERS: dict[tuple[str, str], Callable[[_Settings, Sequence[Episode]], Iterator[Path]]] = {
    ("agent", "spoc"): _list_spoc_files,
    ("agent", "flare"): _list_checkout_files,
    ("agent", "habitat"): _list_habitat_agent_files,
    ("world", "chores"): _list_checkout_files,
    ("world", "habitat"): _list_habitat_world_files,
}


def find_implicit_inputs(kind: str, name: str, settings: _Settings, episodes: Sequence[Episode] = ()) -> list[Path]:
    """Returns the sorted paths of a built-in adapter's implicit input files that exist on this machine.

    Args:
        kind: `agent` or `world`.
        name: The registered name of the adapter. Other names have no implicit inputs.
        settings: The adapter's arguments.
        episodes: The run's episodes, which determine the scene files.
    """
    list_files = _FILE_LISTERS.get((kind, name))
    if list_files is None:
        return []
    return sorted(filter(os.path.isfile, set(list_files(settings, episodes))))
