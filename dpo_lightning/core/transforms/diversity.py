"""The classic baselines DIM, DEM and TIM."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dpo_lightning.core.component import Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.base import BatchTransform, Identity
from dpo_lightning.core.transforms.functional import Window, draw_resize_pad, multiply_axes, resize_and_pad
from dpo_lightning.exceptions import InputError

MAX_KERNEL = 255


@dataclass(frozen=True)
class DIM(BatchTransform):
    """Enlarge at random, pad with black, and resize back (Diverse Input Method; Xie et al. 2019, arXiv:1803.06978).

    Args:
        rate: R, the side of the padded canvas as a multiple of the image's.
        probability: p, the probability that a copy is transformed.
        interpolation: That of both resizes: `bilinear`, or `nearest` as in CFM's published attack.
    """

    rate: float = 1.1
    probability: float = 0.5
    interpolation: Literal["bilinear", "nearest"] = "bilinear"
    ranges = {
        "rate": Range(1.1, 2.9, 0.2, limits=(1.001, 8), tensor="row"),
        "probability": Range(0.5, 1.0, 0.1, limits=(0, 1), tensor="row"),
    }
    copies = 1

    def get_init_args(self) -> dict[str, Any]:
        """Return the constructor's arguments, without a default `interpolation`, which thus changes no attack key."""
        return {name: value for name, value in super().get_init_args().items() if value != "bilinear"}

    def draw_batch(self, copies: CopyBatch) -> Window:
        is_applied = copies.rng.uniform() < self.probability
        return draw_resize_pad(copies.rng, copies.size, self.rate * torch.ones_like(is_applied), is_applied)

    def apply_batch(self, images: Tensor, draws: Window) -> Tensor:
        return resize_and_pad(images, draws, self.interpolation == "nearest")


@dataclass(frozen=True)
class DEM(BatchTransform):
    """Apply `DIM` at five rates, with one loss on the mean logits (Diversity-Ensemble Method).

    Source: Zou et al. 2020, arXiv:2112.06011. N is a multiple of 5. The default rates are within 0.01 of the published
    ones. The authors' step of 16/255 is set in `dem.yaml`, not here.

    Args:
        rate: The largest of the five rates, which are evenly spaced above 1.
    """

    rate: float = 1.66
    ranges = {"rate": Range(1.2, 3.0, 0.2, limits=(1.001, 8), tensor="row")}
    copies = 5
    group = 5

    def draw_batch(self, copies: CopyBatch) -> Window:
        return draw_resize_pad(copies.rng, copies.size, 1 + (self.rate - 1) * (copies.index % 5 + 1) / 5)

    def apply_batch(self, images: Tensor, draws: Window) -> Tensor:
        return resize_and_pad(images, draws)


@dataclass(frozen=True)
class TIM(Identity):
    """Blur the gradient with a Gaussian (Translation-Invariant Method; Dong et al. 2019, arXiv:1904.02884).

    Args:
        kernel: k, the odd side of the kernel, which spans ±3σ. The authors of Admix, SSIM, STM and BSR use 7.
    """

    kernel: int = 15
    ranges = {"kernel": Range(1, 21, 2, limits=(1, MAX_KERNEL), tensor="row")}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel % 2 == 0:
            raise InputError(f"TIM's kernel must be odd, not {self.kernel}.")

    def smooth(self, gradient: Tensor) -> Tensor:
        """Convolve each channel, with zero padding. As a banded matrix, the kernel's size changes no shape."""
        radius = broadcast_rows((self.kernel - 1) / 2, 3)

        def compute_weights(offsets: Tensor) -> Tensor:
            return torch.where(offsets.abs() <= radius, (-4.5 * (offsets / (radius + 1e-9)) ** 2).exp(), 0)

        total = compute_weights(torch.arange(MAX_KERNEL, device=gradient.device) - MAX_KERNEL // 2).sum(-1, True)
        positions = (torch.arange(side, device=gradient.device) for side in gradient.shape[2:])
        return multiply_axes(gradient, *(compute_weights(axis[:, None] - axis) / total for axis in positions))
