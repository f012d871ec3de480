"""Trains the policy's instruction encoder on the instructions of generated episodes."""

from pathlib import Path

import torch
from torch.nn import functional

from navstress.agents.policy.agent import PolicyAgent
from navstress.agents.policy.instruction_encoder import INSTRUCTION_GOALS, InstructionEncoder
from navstress.core.robot import STRETCH
from navstress.core.seeding import create_rng
from navstress.sim.world import SimWorld
from navstress.tasks.registry import get_task_spec
from navstress.training.trainer import fit_network

_SCENE_COUNT = 16
_EPISODES_PER_GOAL = 4


def _generate_examples(scene_indices: range, seed: int) -> list[tuple[str, int, int]]:
    """Returns (instruction, goal index, room count) examples. The room count is 0 except in RoomVisit."""
    world = SimWorld(STRETCH, max_cached_scenes=1)
    rng = create_rng(seed, "instructions")
    examples = []
    for index in scene_indices:
        scene = world.stage(f"train-{index}")
        for task_name in PolicyAgent.tasks:
            task = get_task_spec(task_name, STRETCH)
            for goal in task.goals * _EPISODES_PER_GOAL:
                episode = task.sample_episode("", scene, goal, False, rng)
                if episode:
                    room_count = 0 if episode.goal else len(scene.scene.rooms)
                    examples.append((episode.instruction, INSTRUCTION_GOALS.index(episode.goal), room_count))
    return examples


def train_instruction_encoder(
    encoder: InstructionEncoder, scene_indices: range, seed: int, output_directory: Path
) -> None:
    """Trains `encoder` in place to predict an instruction's goal and room count.

    Args:
        encoder: The instruction encoder.
        scene_indices: The training scenes, of which the first 16 are used.
        seed: The seed of the episodes.
        output_directory: The directory of the checkpoint.
    """
    scene_indices = scene_indices[:_SCENE_COUNT]
    instructions, goal_indices, room_counts = zip(*_generate_examples(scene_indices, seed), strict=True)
    goal_labels = torch.tensor(goal_indices, device=encoder.words.weight.device)
    room_labels = torch.tensor(room_counts, device=encoder.words.weight.device)

    def compute_batch_losses() -> dict[str, torch.Tensor]:
        goal_logits, room_logits = encoder(instructions)
        return {
            "aim": functional.cross_entropy(goal_logits, goal_labels),
            "rooms": functional.cross_entropy(room_logits, room_labels),
        }

    settings = {"seed": seed, "steps": 300, "learning_rate": 0.2, "homes": list(scene_indices)}
    fit_network(encoder, compute_batch_losses, settings, output_directory, "reader")
