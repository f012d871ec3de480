"""Writes episode files in Habitat's formats."""

import gzip
import json
import math

CATEGORIES = {name: index for index, name in enumerate(("chair", "bed", "plant", "toilet", "tv_monitor", "sofa"))}
CATEGORY_MAPS = {"category_to_task_category_id": CATEGORIES, "category_to_scene_annotation_category_id": CATEGORIES}


def write_dataset(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(document).encode()))
    return path


def make_start_record(scene_id, position, yaw):
    """Returns the start fields of an episode. A yaw of 0 faces -Z."""
    rotation = [0, math.sin(yaw / 2), 0, math.cos(yaw / 2)]
    return {"episode_id": "7", "scene_id": scene_id, "start_position": list(position), "start_rotation": rotation}


def make_objectnav_record(scene_id, position, yaw, category):
    return make_start_record(scene_id, position, yaw) | {
        "object_category": category,
        "goals": [],
        "shortest_paths": None,
    }


def make_goal_record(object_id, category, position, view_points):
    views = [{"agent_state": {"position": list(point), "rotation": [0, 0, 0, 1]}, "iou": 1.8} for point in view_points]
    return {"object_id": object_id, "object_category": category, "position": list(position), "view_points": views}


def make_vln_record(episode_id, scene_id, yaw, path, instruction="Walk ahead and stop. "):
    return make_start_record(scene_id, path[0], yaw) | {
        "episode_id": episode_id,
        "trajectory_id": 4,
        "instruction": {"instruction_text": instruction, "instruction_tokens": [3, 1]},
        "goals": [{"position": list(path[-1]), "radius": 3.0}],
        "reference_path": [list(point) for point in path],
    }
