"""Maps goal categories to a detector's class labels."""

from collections.abc import Mapping

from navstress.core.errors import InputError
from navstress.core.robot import GOAL_CATEGORIES

_SYNONYMS = {"couch": "sofa", "potted plant": "plant", "pottedplant": "plant", "tvmonitor": "tv", "tv_monitor": "tv"}


def map_goal_labels(class_names: Mapping[int, str], detector_name: str) -> dict[str, int]:
    """Returns the class label of each goal category that a detector supports.

    Args:
        class_names: Maps labels to COCO or Pascal VOC class names.
        detector_name: Identifies the detector in an error message.

    Raises:
        InputError: If no class is a goal category.
    """
    labels = {_SYNONYMS.get(name, name): label for label, name in class_names.items()}
    supported_labels = {category: labels[category] for category in GOAL_CATEGORIES if category in labels}
    if not supported_labels:
        raise InputError(f"{detector_name} has no class for any goal category: {', '.join(GOAL_CATEGORIES)}.")
    return supported_labels
