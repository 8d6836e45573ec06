"""Color adjustments with a factor for each image, as torchvision defines them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpo_lightning.core.component import Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.base import BatchTransform, Identity


def _to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add `turns`, (B, 1, 1, 1), to the HSV hue, which has a period of 1."""
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    scaled_hue = torch.where(
        red == value, green - blue, torch.where(green == value, 2 * chroma + blue - red, 4 * chroma + red - green)
    )
    sextants = scaled_hue / chroma.clamp(min=1e-12) + 6 * turns
    phases = (sextants + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    # The conversion has no derivative at a gray pixel, so a zero shift bypasses it.
    return torch.where(turns == 0, images, value - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1))


def adjust_colors(images: Tensor, changes: Tensor) -> Tensor:
    """Adjust brightness, contrast, saturation and hue in that order, and clip to [0, 1] after each.

    Args:
        images: (B, 3, H, W).
        changes: Each of the three factors minus 1, and the hue's shift in turns, (B, 4).
    """
    brightness, contrast, saturation, hue = (broadcast_rows(change, 4) for change in changes.unbind(1))
    images = (images * (1 + brightness)).clamp(0, 1)
    images = (images + contrast * (images - _to_grayscale(images).mean((2, 3), keepdim=True))).clamp(0, 1)
    images = (images + saturation * (images - _to_grayscale(images))).clamp(0, 1)
    return _shift_hue(images, hue)


@dataclass(frozen=True)
class ColorJitter(BatchTransform):
    """Adjust brightness, contrast, saturation and hue at random, and clip to [0, 1] after each.

    The adjustments are torchvision's, but always in that order. It is our addition.

    Args:
        brightness: Its factor is uniform on 1 ± brightness.
        contrast: Its factor is uniform on 1 ± contrast.
        saturation: Its factor is uniform on 1 ± saturation.
        hue: Its shift is uniform on ±hue, as a fraction of the color circle.
    """

    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1
    ranges = {
        "brightness": Range(0.0, 1.0, 0.2, limits=(0, 1), tensor="row"),
        "contrast": Range(0.0, 1.0, 0.2, limits=(0, 1), tensor="row"),
        "saturation": Range(0.0, 1.0, 0.2, limits=(0, 1), tensor="row"),
        "hue": Range(0.0, 0.5, 0.1, limits=(0, 0.5), tensor="row"),
    }

    def draw_batch(self, copies: CopyBatch) -> Tensor:
        bounds = (self.brightness, self.contrast, self.saturation, self.hue)
        return torch.stack([bound * (2 * copies.rng.uniform() - 1) for bound in bounds], 1)

    def apply_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        return adjust_colors(images, draws)


@dataclass(frozen=True)
class LumaGradient(Identity):
    """Leave the input unchanged, and reduce the gradient's color: its difference from the mean over the channels.

    The perturbation then changes brightness more than color. It is our addition.

    Args:
        chroma: The factor on that difference. With 0, the three channels get the same gradient.
    """

    chroma: float = 0.5
    ranges = {"chroma": Range(0.0, 1.0, 0.25, limits=(0, 1), stronger="lower", tensor="row")}

    def smooth(self, gradient: Tensor) -> Tensor:
        mean = gradient.mean(1, keepdim=True)
        return mean + broadcast_rows(self.chroma, 4) * (gradient - mean)
