"""Generates a procedural scene from a name such as `test-7`."""

from navstress.core.seeding import create_rng
from navstress.scenes.procedural.floor_plan import FloorPlan, sample_floor_plan
from navstress.scenes.procedural.names import get_split
from navstress.scenes.procedural.rooms import generate_furniture
from navstress.scenes.procedural.structure import build_structure
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Scene
from navstress.scenes.windows import find_pane_windows


def _create_sampler(name: str, purpose: str) -> StyleSampler:
    return StyleSampler(create_rng("home", name, purpose), split=get_split(name))


def generate_floor_plan(name: str) -> FloorPlan:
    """Generates the floor plan of `generate_scene(name)`, without any mesh."""
    return sample_floor_plan(_create_sampler(name, "plan"))


def generate_scene(name: str) -> Scene:
    """Generates a furnished scene.

    Args:
        name: `train-N` or `test-N`. The name is the seed, so the splits cannot overlap.

    Raises:
        InputError: If `name` has neither form.
    """
    floor_plan = generate_floor_plan(name)
    objects = list(build_structure(_create_sampler(name, "shell"), floor_plan))
    for room in floor_plan.rooms:
        objects += generate_furniture(_create_sampler(name, room.name), room, floor_plan)
    windows = find_pane_windows(objects, floor_plan.rooms)
    return Scene(name, tuple(objects), floor_plan.rooms, windows=windows).share_vertex_arrays()
