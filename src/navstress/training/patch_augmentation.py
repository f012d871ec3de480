"""Pastes a run's patches onto the goal objects of training frames, and adapts them to the current network.

A network that is trained only on fixed patches memorizes them, and the next search finds others.
"""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import masks_to_boxes

from navstress.core.records import Decal
from navstress.imaging.decal import TORCH_OPS, decode_texture
from navstress.imaging.sensor_model import decode_srgb, encode_srgb
from navstress.perception.segmenter import OUTPUT_STRIDE
from navstress.training.trainer import make_autocast_context

_MIN_SIDE_FRACTION = 0.5
"""The smallest side of a pasted patch, as a fraction of the side of the object's box."""
_ILLUMINATION_RANGE = (1.5, 5.0)
"""The light on a patch, as a multiple of the frame's mean luminance."""


class AdversarialPatchAugmentation:
    """Pastes patches, and optimizes their colors by sign-gradient ascent. Their opacity is unchanged.

    Args:
        decals: The patches to sample from.
        steps: The number of ascent steps for each batch.
    """

    def __init__(self, decals: Sequence[Decal], steps: int) -> None:
        self._textures = [decode_texture(decal.image) for decal in decals]
        self._steps = steps

    def _sample_overlay(self, classes: torch.Tensor) -> torch.Tensor:
        """Returns a (4, H, W) RGBA overlay that is transparent except on part of one category's pixels."""
        overlay = torch.zeros((4, *classes.shape), device=classes.device)
        visible_classes = classes[classes > 0].unique()
        if not len(visible_classes):
            return overlay
        mask = classes == visible_classes[torch.randint(len(visible_classes), ())]
        top_left, bottom_right = masks_to_boxes(mask[None])[0].cpu().view(2, 2)
        box_size = bottom_right + 1 - top_left
        patch_size = (box_size * torch.empty(2).uniform_(_MIN_SIDE_FRACTION, 1)).ceil()
        left, top = (top_left + (box_size - patch_size) * torch.rand(2)).round().int().tolist()
        width, height = patch_size.int().tolist()
        texture = self._textures[int(torch.randint(len(self._textures), ()))]
        overlay[:, top : top + height, left : left + width] = functional.adaptive_avg_pool2d(texture, (height, width))
        overlay[3] *= mask
        return overlay

    def apply(self, network: nn.Module, images: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Returns `images` with patches that maximize the loss of `network`.

        Args:
            network: The segmenter's network.
            images: sRGB values in [0, 1], of shape (N, 3, H, W).
            classes: The class of each pixel, of shape (N, H, W).
        """
        colors, opacity = torch.stack(list(map(self._sample_overlay, classes))).split([3, 1], dim=1)
        background = decode_srgb(images, TORCH_OPS)
        labels = classes[:, ::OUTPUT_STRIDE, ::OUTPUT_STRIDE].long()
        gains = images.new_empty((len(images), 1, 1, 1)).uniform_(*_ILLUMINATION_RANGE)
        illumination = background.mean((1, 2, 3), keepdim=True) * gains

        def composite_patches(colors: torch.Tensor) -> torch.Tensor:
            foreground = illumination * decode_srgb(colors, TORCH_OPS)
            return encode_srgb(torch.lerp(background, foreground, opacity), TORCH_OPS)

        network.eval()  # The ascent must not update the batch normalization statistics.
        for _ in range(self._steps):
            with make_autocast_context():
                logits = network(composite_patches(colors.requires_grad_()))
            loss = functional.cross_entropy(logits.float(), labels, ignore_index=0, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, colors)
            colors = (colors + gradient.sign() / (self._steps + 1)).detach().clamp(0, 1)
        network.train()
        return composite_patches(colors)
