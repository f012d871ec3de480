"""The stages of `navstress train policy` and `navstress train policy-rl`."""

from pathlib import Path

import torch
from pydantic import Field

from navstress.agents.policy.agent import PolicyAgent, RlPolicyAgent, get_default_weights_path
from navstress.agents.policy.model import PolicyModel
from navstress.core.seeding import compute_hash, derive_seed
from navstress.perception.layers import freeze_for_inference
from navstress.training.policy.dagger import DaggerSettings, train_dagger
from navstress.training.policy.encoder import EncoderSettings, train_encoder
from navstress.training.policy.instruction_encoder import train_instruction_encoder
from navstress.training.policy.ppo import PpoSettings, train_ppo
from navstress.training.trainer import MAX_TRAINING_SCENES, DataSplitSettings


class PolicyDataSplitSettings(DataSplitSettings):
    """The data split of a policy's training.

    Attributes:
        validation_episodes: The number of episodes of each task in the validation scenes.
    """

    homes: int = Field(120, ge=1, le=MAX_TRAINING_SCENES)
    validation_episodes: int = Field(60, ge=1)

    @property
    def identity(self) -> dict[str, object]:
        """The settings that a checkpoint depends on."""
        return self.model_dump(exclude={"validation_episodes", "start"})


class PolicyTrainingSettings(PolicyDataSplitSettings):
    """Settings of `navstress train policy`, with a table for each stage.

    Attributes:
        encoder: The settings of the image encoder's stage.
        imitation: The settings of the imitation stage.
    """

    encoder: EncoderSettings = EncoderSettings()
    imitation: DaggerSettings = DaggerSettings()


class RlTrainingSettings(PolicyDataSplitSettings):
    """Settings of `navstress train policy-rl`.

    Attributes:
        start: The weights to fine-tune. The default is those of `policy`.
        reinforcement: The settings of PPO.
    """

    start: str | None = None
    reinforcement: PpoSettings = PpoSettings()


def _save_weights(model: PolicyModel, agent_name: str, output_directory: Path) -> Path:
    weights_path = output_directory / get_default_weights_path(agent_name).name
    model.save(weights_path)
    return weights_path


def train_policy(settings: PolicyTrainingSettings, output_directory: Path) -> Path:
    """Trains both encoders, and then the actor by imitation.

    Args:
        settings: The training settings.
        output_directory: Receives the weights. Each stage resumes from its checkpoint in it.

    Returns:
        The path of the weights.
    """
    scene_indices = settings.training_scene_indices
    torch.manual_seed(derive_seed(settings.seed))
    model = PolicyModel()
    train_instruction_encoder(model.reader, scene_indices, settings.seed, output_directory)
    model.encoder = train_encoder(settings.encoder, scene_indices, settings.seed, output_directory)
    freeze_for_inference(model.encoder)
    train_dagger(model, settings.imitation, scene_indices, settings.identity, output_directory)
    return _save_weights(model, PolicyAgent.name, output_directory)


def train_rl_policy(settings: RlTrainingSettings, output_directory: Path) -> Path:
    """Fine-tunes a policy's actor with PPO. The arguments and the result are those of `train_policy`."""
    initial_weights = Path(settings.start or get_default_weights_path(PolicyAgent.name))
    model = PolicyModel.load(initial_weights)
    torch.manual_seed(derive_seed(settings.seed))
    identity = settings.identity | {"start": compute_hash(initial_weights.read_bytes().hex())}
    train_ppo(model, settings.reinforcement, settings.training_scene_indices, identity, output_directory)
    return _save_weights(model, RlPolicyAgent.name, output_directory)
