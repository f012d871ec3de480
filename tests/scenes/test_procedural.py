"""Tests mesh primitives and procedural scene generation."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.scenes import mesh
from navstress.scenes.procedural.floor_plan import sample_floor_plan
from navstress.scenes.procedural.generator import generate_scene
from navstress.scenes.procedural.style_sampler import StyleSampler

sizes = st.floats(0.05, 2)


def compute_volume(shape):
    """Returns the volume by the divergence theorem, which holds only for a closed, outward-facing surface."""
    return (shape.vertices[shape.faces[:, 0]] * shape.compute_face_normals()).sum() / 3


@given(sizes, sizes, sizes, st.floats(-4, 4))
def test_primitives_are_closed_and_face_outward(width, height, depth, angle):
    box_volume = width * height * depth
    assert compute_volume(
        mesh.make_box(width, height, depth).rotate_y(angle).rotate_x(angle).translate(1, 2, 3)
    ) == pytest.approx(box_volume)
    assert 0.5 * box_volume < compute_volume(mesh.make_rounded_box(width, height, depth, 0.02)) < box_volume
    assert compute_volume(mesh.make_cylinder(width, height, 64)) == pytest.approx(np.pi * width**2 * height, rel=0.01)
    assert compute_volume(mesh.make_sphere(width, 64)) == pytest.approx(4 / 3 * np.pi * width**3, rel=0.01)


@given(st.tuples(sizes, st.floats(-2, 2), st.floats(-2, 2)))
def test_tube_reaches_its_endpoint(end):
    tube = mesh.make_tube((0, 0, 0), end, 0.001)
    assert np.linalg.norm(tube.vertices - end, axis=1).min() < 0.002


@given(st.integers(0, 10**6))
def test_floor_plan_is_connected_without_overlap(seed):
    plan = sample_floor_plan(StyleSampler(np.random.default_rng(seed), "train"))
    assert 2 <= len(plan.rooms) <= 6
    assert not any(
        a.floor.expand(0.05).has_overlap(b.floor.expand(0.05)) for a, b in itertools.combinations(plan.rooms, 2)
    )
    assert {room for door in plan.doorways for room in door.rooms} == set(plan.rooms)
    assert all(door.gap.expand(0.01).has_overlap(room.floor) for door in plan.doorways for room in door.rooms)


def test_generation_is_deterministic_with_disjoint_splits():
    train_scene, repeated, test_scene = map(generate_scene, ("train-3", "train-3", "test-3"))
    assert np.array_equal(train_scene.mesh.vertices, repeated.mesh.vertices)
    assert train_scene.rooms != test_scene.rooms
    train_textures, test_textures = (
        {part.material.texture.tobytes() for part in scene.submeshes if part.material.texture is not None}
        for scene in (train_scene, test_scene)
    )
    assert not train_textures & test_textures
    with pytest.raises(InputError, match="train-0"):
        generate_scene("test-03")


@pytest.mark.parametrize("number", range(4))
def test_rooms_are_lit_and_reachable(world, number):
    stage = world.stage(f"test-{number}")
    x, z = stage.navigation_grid.get_cell_positions(stage.navigation_grid.walkable).T
    for name, _, (x0, z0, x1, z1) in stage.scene.rooms:
        assert f"{name} ceiling" in stage.scene.lamps
        assert ((x0 < x) & (x < x1) & (z0 < z) & (z < z1)).mean() > 0.01
    normal_alignment = np.einsum(
        "fx,fx->f",
        stage.scene.mesh.compute_face_normals(),
        stage.scene.mesh.normals[stage.scene.mesh.faces].sum(axis=1),
    )
    assert (normal_alignment > 0).mean() > 0.99
