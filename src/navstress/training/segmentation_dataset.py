"""Labeled frames from the training scenes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from navstress.core.records import Point, Pose
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022
from navstress.core.seeding import create_rng
from navstress.perception.segmenter import INPUT_SIZE
from navstress.sim.scene_instance import SceneInstance
from navstress.training.condition_sampler import NOMINAL_SAMPLER, ConditionSampler
from navstress.utils.filesystem import write_atomically

FRAMES_PER_SCENE = 256
_LOOK_DOWN_PROBABILITY = 0.05


def sample_pose_near(
    positions: np.ndarray, target: Point, candidate_count: int, max_heading_error: float, rng: np.random.Generator
) -> Pose:
    """Samples a pose that roughly faces a target, which a wall may occlude.

    Args:
        positions: Navigable (x, z) positions in meters, of shape (N, 2).
        target: The (x, z) to face.
        candidate_count: The number of sampled positions, of which the nearest to `target` is used.
        max_heading_error: The largest angle between the heading and the target, in radians.
        rng: The random generator.
    """
    candidates = rng.choice(positions, candidate_count)
    x, z = candidates[np.linalg.norm(candidates - target, axis=1).argmin()].tolist()
    return Pose(x, z, Pose(x, z, 0).bearing_of(target) + rng.uniform(-max_heading_error, max_heading_error))


def sample_training_poses(scene: SceneInstance, rng: np.random.Generator) -> list[Pose]:
    """Samples `FRAMES_PER_SCENE` poses in `scene`. Half are uniform, and half face a nearby goal object."""
    positions = scene.navigation_grid.get_cell_positions(scene.navigation_grid.walkable)
    categories = [category for category in GOAL_CATEGORIES if scene.scene.find_instances(category)]
    poses = []
    for index in range(FRAMES_PER_SCENE):
        x, z = rng.choice(positions)
        pose = Pose(x, z, rng.uniform(-np.pi, np.pi))
        if index % 2:
            goal = scene.scene.objects[rng.choice(scene.scene.find_instances(rng.choice(categories)))]
            pose = sample_pose_near(positions, goal.bounds.mean(axis=0)[::2].tolist(), 6, 0.7, rng)
        looks_down = rng.random() < _LOOK_DOWN_PROBABILITY
        poses.append(pose._replace(pitch=-scene.robot.tilt * looks_down))
    return poses


def render_labeled_frames(scene_name: str, sampler: ConditionSampler = NOMINAL_SAMPLER) -> np.ndarray:
    """Renders the training frames of one scene.

    Args:
        scene_name: A procedural scene.
        sampler: Samples each frame's conditions.

    Returns:
        RGB and the class of each pixel, uint8, of shape (FRAMES_PER_SCENE, H, W, 4).
    """
    scene = sampler.build_scene_instance(scene_name, HABITAT_2022)
    rng = create_rng("frames", scene_name)
    _, frames = sampler.render_frames(scene, sample_training_poses(scene, rng), INPUT_SIZE, rng)
    return np.concatenate([frames.rgb, scene.instance_classes[frames.instance][..., None]], axis=-1)


def load_or_render(
    scene_indices: Sequence[int], render: Callable[[str], np.ndarray], cache_directory: Path, suffix: str
) -> np.ndarray:
    """Concatenates the samples of several training scenes, and renders those that are not cached.

    Args:
        scene_indices: Indices in the training split.
        render: Maps a scene name to its samples.
        cache_directory: Holds one file for each scene.
        suffix: Distinguishes the files from those of another `render`.
    """
    cache_directory.mkdir(parents=True, exist_ok=True)
    paths = {f"train-{index}": cache_directory / f"train-{index}{suffix}.npy" for index in scene_indices}
    for scene_name, path in tqdm(paths.items(), desc="rendering", unit="scene"):
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, render(scene_name))
    sample_counts = []
    for path in paths.values():  # A memory map holds a file descriptor, so only one is open at a time.
        mapped_samples = np.load(path, mmap_mode="r")
        sample_counts.append(len(mapped_samples))
    end_offsets = np.cumsum(sample_counts)
    samples = np.empty((end_offsets[-1], *mapped_samples.shape[1:]), mapped_samples.dtype)
    for path, scene_samples in zip(paths.values(), np.split(samples, end_offsets[:-1]), strict=True):
        scene_samples[:] = np.load(path)
    return samples


def load_frames(
    scene_indices: Sequence[int], cache_directory: Path, sampler: ConditionSampler = NOMINAL_SAMPLER
) -> np.ndarray:
    """Returns `render_labeled_frames` of the training scenes at `scene_indices`, cached in `cache_directory`."""
    return load_or_render(
        scene_indices, lambda name: render_labeled_frames(name, sampler), cache_directory, sampler.cache_suffix
    )
