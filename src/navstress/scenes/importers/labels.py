"""Assigns each node of a scene graph a label, from its names, its ancestors and a labels file.

- Case, numbers, room names and unknown words are ignored, and synonyms are recognized: `Couch.001` is a sofa.
- The last noun decides: `TV stand` is not a goal, and `Plant in pot` is.
- Descendants inherit a category, unless they are named as something else: `Bed/Pillow` is part of the bed.
- A plural is a group: each child of `Chairs` is a chair.
- Touching pieces, such as `Chair_Seat` and `Chair_Leg`, form one object, unless each is as large as a whole one.
- The shape decides an ambiguous name: `wall_bed_bath` is a wall, and a 1 m `Wall_TV` is a TV.
- A goal needs plausible dimensions: a 10 cm `toilet_icon` stays unlabeled, with a note.
- A label from a labels file applies to the node's descendants, and an exact name precedes a pattern.
"""

import difflib
import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import RootModel

from navstress.core.errors import InputError
from navstress.core.robot import GOAL_CATEGORIES
from navstress.scenes.importers.file_reader import parse_json, read_bytes, validate_schema
from navstress.scenes.importers.label_parser import SemanticLabel, is_part, parse_label
from navstress.scenes.importers.settings import MAX_JSON_BYTES
from navstress.utils.nesting import parse_toml
from navstress.utils.validation import flatten_dict

UNLABELED, IGNORE = "unlabelled", "ignore"
TYPICAL_SIZES = {"chair": 0.9, "bed": 2.1, "plant": 1.0, "toilet": 0.8, "tv": 1.1, "sofa": 2.2}
"""Typical longest side per goal category, in meters."""
_GENERIC_NAME_PATTERN = re.compile(
    r"(mesh|object|node|geo(metry)?|primitive|group|instance|default|material|[\W\d_])*", re.I
)


class NamedNode(Protocol):
    """The members of a scene graph node that labeling reads."""

    @property
    def names(self) -> tuple[str, ...]:
        """The node name, followed by the mesh name if the node has a mesh."""

    @property
    def parent(self) -> int | None:
        """The index of the parent node, or None for a root."""


def _read_label_table(path: Path) -> dict[str, str]:
    text = read_bytes(path, MAX_JSON_BYTES)
    try:
        if path.suffix.lower() == ".json":
            table = parse_json(text)
        else:  # TOML parses the bare key `Cube.004` as a nested table.
            table = flatten_dict(parse_toml(text.decode("utf-8-sig"), "it"), keep_empty=True)
    except ValueError as error:
        raise InputError(f'it is not TOML in UTF-8, with lines such as "Cube.004" = "chair" ({error}).') from None
    return validate_schema(RootModel[dict[str, str]], table, "a table of names and their categories").root


class LabelOverrides:
    """Categories from a labels file. Keys are names or patterns with `*` and `?`, and exact names take precedence.

    Args:
        path: TOML or JSON file, or None for no overrides.
        names: Node and mesh names in the scene.

    Raises:
        InputError: If the file is invalid or a key matches no name.
    """

    def __init__(self, path: str | Path | None, names: Sequence[str]) -> None:
        self._categories: dict[str, str] = {}
        if path is None:
            return
        try:
            table = _read_label_table(Path(path))
        except InputError as error:
            raise InputError(f"the labels file {str(path)!r} is invalid: {error}") from None
        scene_names = dict.fromkeys(names)
        for key in sorted(table, key=lambda key: key not in scene_names):
            matches = [key] if key in scene_names else fnmatch.filter(scene_names, key.strip().replace("[", "[[]"))
            if not matches:
                hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(key, scene_names, n=1))
                raise InputError(f"no node or mesh name matches the key {key!r} in {str(path)!r}.{hint}")
            category_text = " ".join(table[key].lower().split()) or UNLABELED
            label = parse_label(category_text)
            for name in matches:
                self._categories.setdefault(name, label.category if label and not label.part else category_text)

    def get_label(self, names: Sequence[str]) -> str | None:
        """Returns the category of the first of `names` that has an override, or None."""
        return next((self._categories[name] for name in names if name in self._categories), None)


class ObjectNode(NamedTuple):
    """Node that owns the meshes in its subtree.

    Attributes:
        node: Index in the flattened node list.
        name: Node or mesh name.
        label: Semantic label.
        is_user_labeled: Whether the label is from the labels file. Such a label is not validated.
        root_node: Index of the highest ancestor with the same category, or `node` if there is none.
    """

    node: int
    name: str
    label: SemanticLabel
    is_user_labeled: bool
    root_node: int


def _is_generic_name(name: str) -> bool:
    return bool(_GENERIC_NAME_PATTERN.fullmatch(name[-200:]))


def _is_material_split(node: NamedNode, parent_name: str) -> bool:
    """Returns whether `node` is a per-material child made by Sketchfab, named `<parent>_<material>_0` like its mesh."""
    name = node.names[0]
    return node.names == (name, name) and name.endswith("_0") and name.startswith(f"{parent_name[:200]}_")


def _resolve_object_node(
    index: int, node: NamedNode, parent: ObjectNode | None, overrides: LabelOverrides
) -> ObjectNode:
    user_category = overrides.get_label(node.names)
    if user_category:
        return ObjectNode(index, node.names[0], SemanticLabel(user_category), True, index)
    if parent and (
        parent.is_user_labeled or (parent.label.category != UNLABELED and _is_material_split(node, parent.name))
    ):
        return parent
    name = next(filter(parse_label, node.names), node.names[0])
    label = parse_label(name)
    # A group node named "floor" usually denotes a storey, so its children do not inherit the label.
    if parent is None or parent.label.category in (UNLABELED, "floor"):
        # Among unrecognized names, prefer the nearest one that is not an exporter default.
        if parent and not label and _is_generic_name(name) and not _is_generic_name(parent.name):
            return parent
        return ObjectNode(index, name, label or SemanticLabel(UNLABELED), False, index)
    category = parent.label.category
    if parent.label.is_plural:
        return ObjectNode(index, name, label or parent.label._replace(is_plural=False), False, index)
    if label and label.category == category:
        if label.part and not parent.label.part:
            return parent
        return ObjectNode(index, name, label, False, parent.root_node)
    if label is None or (category in GOAL_CATEGORIES and is_part(name, category)):
        return parent
    return ObjectNode(index, name, label, False, index)


def assign_object_nodes(nodes: Sequence[NamedNode], overrides: LabelOverrides) -> list[ObjectNode]:
    """Returns the object node that owns each node.

    Args:
        nodes: Flattened hierarchy, in which parents precede children.
        overrides: Categories from the labels file.
    """
    object_nodes: list[ObjectNode] = []
    for index, node in enumerate(nodes):
        object_nodes.append(
            _resolve_object_node(index, node, None if node.parent is None else object_nodes[node.parent], overrides)
        )
    return object_nodes
