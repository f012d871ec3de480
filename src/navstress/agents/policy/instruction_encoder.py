"""A bag-of-words instruction classifier."""

import re
import zlib
from collections.abc import Sequence
from itertools import chain

import torch
from torch import nn

from navstress.agents.policy.encoder import GOALS

INSTRUCTION_GOALS = (*GOALS, "")
"""The goals that an instruction can name. The empty string stands for RoomVisit."""
MAX_ROOMS = 7
_HASH_BUCKET_COUNT = 4096


def _tokenize_instruction(instruction: str) -> list[int]:
    return [zlib.crc32(word.encode()) % _HASH_BUCKET_COUNT for word in re.findall(r"\w+", instruction.lower())]


class InstructionEncoder(nn.Module):
    """A linear classifier over hashed words. The weights start at zero, so an unknown word has no effect."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(_HASH_BUCKET_COUNT, len(INSTRUCTION_GOALS) + MAX_ROOMS + 1, mode="sum")
        nn.init.zeros_(self.words.weight)

    def forward(self, instructions: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Classifies N instructions.

        Args:
            instructions: English text.

        Returns:
            The N x goals logits over `INSTRUCTION_GOALS`, and the N x (`MAX_ROOMS` + 1) logits of the room count,
            where 0 means that the instruction gives none.
        """
        device = self.words.weight.device
        token_lists = [_tokenize_instruction(instruction) for instruction in instructions]
        tokens = torch.tensor(list(chain.from_iterable(token_lists)), dtype=torch.long, device=device)
        lengths = torch.tensor(list(map(len, token_lists)), dtype=torch.long, device=device)
        logits = self.words(tokens, offsets=lengths.cumsum(0) - lengths)
        return logits[:, : len(INSTRUCTION_GOALS)], logits[:, len(INSTRUCTION_GOALS) :]
