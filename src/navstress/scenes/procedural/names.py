"""Names of the procedural scenes."""

import re

from navstress.core.errors import InputError

SCENE_NAME_PATTERN = re.compile(r"(train|test)-(0|[1-9]\d*)")


def get_split(scene_name: str) -> str:
    """Returns the split of a procedural scene: "train" or "test".

    Raises:
        InputError: If `scene_name` is not `train-N` or `test-N`.
    """
    match = SCENE_NAME_PATTERN.fullmatch(scene_name)
    if match is None:
        raise InputError(f"Unknown home {scene_name!r}. Homes are called train-0, train-1, ... and test-0, test-1, ...")
    return match[1]
