"""A registry of built-in names and of those that other packages add through entry points."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping

from navstress.core.errors import UnknownNameError


class Registry[T](Mapping[str, T]):
    """The built-in names of one kind, followed by those of the entry point group `navstress.<kind>s`.

    A plug-in is imported only when it is requested, so a broken one affects no other command. It cannot replace a
    built-in name.

    Args:
        kind: "agent", "attack", "detector", "task" or "world".
        built_in: The built-in values by name.
        load_plugin: Converts an entry point's `package.module:Name` to a value.
    """

    def __init__(self, kind: str, built_in: Mapping[str, T], load_plugin: Callable[[str], T]) -> None:
        self.kind = kind
        self.built_in = built_in
        self._load_plugin = functools.cache(load_plugin)

    @functools.cached_property
    def plugins(self) -> dict[str, str]:
        """The `package.module:Name` of each plug-in, by name."""
        entry_points = importlib.metadata.entry_points(group=f"navstress.{self.kind}s")
        return {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points if entry.name not in self.built_in}

    def __getitem__(self, name: str) -> T:
        return self.built_in[name] if name in self.built_in else self._load_plugin(self.plugins[name])

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self.plugins

    def __iter__(self) -> Iterator[str]:
        return iter([*self.built_in, *self.plugins])

    def __len__(self) -> int:
        return len(self.built_in) + len(self.plugins)

    def require(self, name: str, *other_forms: str) -> T:
        """Returns the value of `name`.

        Args:
            name: A registered name.
            *other_forms: Further choices to list in the error, such as "FILE.py:Class".

        Raises:
            UnknownNameError: If `name` is not registered.
        """
        if name not in self:
            raise UnknownNameError(self.kind, name, [*self, *other_forms])
        return self[name]
