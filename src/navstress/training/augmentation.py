"""SPOC's color augmentation. Its random crop is omitted, because the networks also estimate distance.

It varies brightness and contrast by 0.4, saturation by 0.2 and hue by 0.05, as a rotation about the gray axis, and
applies blur, posterization and sharpening.
"""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torchvision.transforms import v2

from navstress.perception.layers import to_input_tensor

_GAUSSIAN_BLUR = v2.GaussianBlur(3, sigma=(0.1 / 3, 2 / 3))
"""SPOC's blur, scaled from frames 384 pixels wide to about 128."""


def _shift_hue(images: torch.Tensor) -> torch.Tensor:
    """Rotates colors about the gray axis by up to 0.05 of a turn, which is far faster than converting to HSV."""
    angle = math.tau * 0.05 * (2 * torch.rand(1).item() - 1)
    rotation = Rotation.from_rotvec(np.full(3, angle / math.sqrt(3)))
    return (images.new_tensor(rotation.as_matrix()) @ images.flatten(2)).view_as(images).clamp_(0, 1)


def _blur_images(images: torch.Tensor) -> torch.Tensor:
    """Blurs the batch as the channels of one image, which is 20 times as fast. Sharpening prefers channels last."""
    return _GAUSSIAN_BLUR(images.flatten(0, 1)).reshape(images.shape).contiguous(memory_format=torch.channels_last)


_AUGMENTATION = v2.Compose(
    [
        v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2),
        _shift_hue,
        _blur_images,
        *(v2.RandomPosterize(bits, p=0.2) for bits in (7, 6, 5, 4)),
        v2.RandomAdjustSharpness(2, p=0.5),
    ]
)


def augment_frames(frames: torch.Tensor, group_size: int) -> torch.Tensor:
    """Applies random color augmentation, sampled from PyTorch's global generator.

    Args:
        frames: sRGB frames, uint8, of shape (N, H, W, 3).
        group_size: The number of consecutive frames that share one sample of the parameters.

    Returns:
        Network inputs in [0, 1], of shape (N, 3, H, W).
    """
    groups = to_input_tensor(frames).contiguous().split(group_size)
    return torch.cat([_AUGMENTATION(group) for group in groups]).contiguous(memory_format=torch.channels_last)
