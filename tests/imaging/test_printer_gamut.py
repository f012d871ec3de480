import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from navstress.imaging.printer_gamut import clip_to_gamut, compute_printable_mask


def make_texel(*color):
    return torch.tensor(color, dtype=torch.float32)[:, None, None] / 255


@given(st.integers(0, 999))
def test_clipped_colors_are_printable_in_8_bits_and_fixed(seed):
    clipped = clip_to_gamut(1.4 * torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(seed)) - 0.2)
    assert compute_printable_mask((255 * clipped).round() / 255).all() and 0 <= clipped.min() <= clipped.max() <= 1
    assert torch.allclose(clip_to_gamut(clipped), clipped, atol=1e-3)


@pytest.mark.parametrize("color", [(0, 255, 0), (0, 0, 255), (255, 0, 255), (0, 255, 255), (255, 0, 0), (0, 0, 0)])
def test_display_primaries_are_not_printable(color):
    assert not compute_printable_mask(make_texel(*color)).any()


# The ColorChecker's dark skin, blue sky, foliage and mid gray, which offset printing reproduces.
@pytest.mark.parametrize("color", [(115, 82, 68), (98, 122, 157), (87, 108, 67), (122, 122, 121)])
def test_natural_colors_are_unchanged(color):
    assert torch.allclose(clip_to_gamut(make_texel(*color)), make_texel(*color), atol=1e-4)
