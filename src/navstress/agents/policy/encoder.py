"""The policy's image encoder. It is trained with supervision and then frozen, like SPOC's."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from navstress.agents.policy.cameras import INPUT_SIZE
from navstress.core.robot import GOAL_CATEGORIES, SMALL_OBJECTS
from navstress.perception.layers import ConvBnRelu, DownsampleBlock, normalize_images

CELL_PIXELS = 4
"""The stride of the output maps: the side of one cell, in input pixels."""
MAP_SHAPE = (INPUT_SIZE.height // CELL_PIXELS, INPUT_SIZE.width // CELL_PIXELS)

GOALS = (*GOAL_CATEGORIES, *SMALL_OBJECTS)
CLASSES = (*GOALS, "arm", "other room", "floor")
ROOM_KINDS = ("living room", "kitchen", "bedroom", "bathroom")
FREE_DISTANCE_BEARINGS = (90, 60, 30, 0, -30, -60, -90)
"""In degrees, positive to the left."""
EMBEDDING_SIZE = 128


class EncoderOutput(NamedTuple):
    """The encoder's float32 outputs for a batch of N frames. The maps' rows x columns are `MAP_SHAPE`.

    Attributes:
        class_logits: N x classes x rows x columns, the logit that any pixel of a cell belongs to each of `CLASSES`.
        points: N x 3 x rows x columns, a keypoint for each cell: its log depth, and its rightward and downward offsets
            from the cell's center, in cells. On a small object it is the grasp point, and on the arm it is the gripper.
        embedding: N x `EMBEDDING_SIZE`, from which `free_distances` and `room_logits` are predicted.
        free_distances: N x bearings, the drivable distance in meters at each of `FREE_DISTANCE_BEARINGS`.
        room_logits: N x room kinds, the logits of the current room's kind among `ROOM_KINDS`.
    """

    class_logits: torch.Tensor
    points: torch.Tensor
    embedding: torch.Tensor
    free_distances: torch.Tensor
    room_logits: torch.Tensor


class ImageEncoder(nn.Module):
    """A small U-Net with a global head. Its attribute names are the keys of the stored weights."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(ConvBnRelu(3, 16, stride=2), ConvBnRelu(16, 32, stride=2))
        # A positional embedding for each camera. The position in the frame is a strong cue for depth.
        self.places = nn.Parameter(0.1 * torch.randn(2, *MAP_SHAPE, 32))
        self.middle = DownsampleBlock(32, 64, 1)
        self.coarse = DownsampleBlock(64, 96, 1)
        # The global embedding, and the head that predicts the free distances and the room kind from it.
        self.gist = nn.Sequential(
            nn.Flatten(), nn.Linear(96 * 4 * 6, EMBEDDING_SIZE), nn.LayerNorm(EMBEDDING_SIZE), nn.ReLU()
        )
        self.whole = nn.Linear(EMBEDDING_SIZE, len(FREE_DISTANCE_BEARINGS) + len(ROOM_KINDS))
        # The decoder, which starts from the global embedding and the coarsest features.
        self.spread = nn.Linear(EMBEDDING_SIZE, 64)
        self.from_coarse = ConvBnRelu(96, 64, kernel=1)
        self.from_middle = nn.Sequential(ConvBnRelu(64, 96, kernel=1), ConvBnRelu(96, 32, kernel=1))
        self.maps = nn.Sequential(ConvBnRelu(32, 32), nn.Conv2d(32, len(CLASSES) + 3, 1))

    def forward(self, images: torch.Tensor, camera_indices: torch.Tensor) -> EncoderOutput:
        """Encodes N frames.

        Args:
            images: N x 3 x H x W sRGB, either uint8 or floats in [0, 1], at `INPUT_SIZE`.
            camera_indices: N integers, 0 for the navigation camera and 1 for the arm camera.
        """
        fine = self.fine(normalize_images(images).to(self.places.dtype))
        positions = functional.embedding(camera_indices, self.places.flatten(1)).unflatten(1, self.places.shape[1:])
        fine = positions.permute(0, 3, 1, 2).to(fine.dtype).add_(fine)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        embedding = self.gist(coarse)
        context = self.from_coarse(coarse) + self.spread(embedding)[..., None, None]
        middle = self.from_middle(functional.interpolate(context, middle.shape[2:]).add_(middle))
        maps = self.maps(functional.interpolate(middle, MAP_SHAPE).add_(fine)).float()
        global_outputs = self.whole(embedding).float()
        free_distances, room_logits = global_outputs.split([len(FREE_DISTANCE_BEARINGS), len(ROOM_KINDS)], dim=1)
        return EncoderOutput(maps[:, :-3], maps[:, -3:], embedding.float(), free_distances, room_logits)
