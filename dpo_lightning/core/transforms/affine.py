"""A random affine transform in one resampling."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dpo_lightning.core.component import Range
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.base import BatchTransform
from dpo_lightning.core.transforms.functional import get_centered_coordinates, sample_bilinear


class AffineDraws(NamedTuple):
    """The parameters of each copy, (B,) each. The angle is in degrees, and the shifts are in pixels."""

    scale: Tensor
    angle: Tensor
    row_shift: Tensor
    column_shift: Tensor
    is_flipped: Tensor
    stretch: Tensor


@dataclass(frozen=True)
class Affine(BatchTransform):
    """Flip horizontally, scale and rotate about the center, and shift, in one bilinear resampling. Our addition.

    Args:
        shrink: The scale factor is log-uniform from 1/shrink to `enlarge`.
        enlarge: The largest scale factor.
        shift: Each of the two shifts is uniform on ±shift, as a fraction of the image's side.
        degrees: The angle is uniform on ±degrees.
        flip: The probability of the flip.
        padding: The values outside the image: zeros, border or reflection.
        stretch: The height grows, and the width shrinks, by a further log-uniform factor from 1/stretch to `stretch`.
    """

    shrink: float = 1.6
    enlarge: float = 1.2
    shift: float = 0.1
    degrees: float = 10.0
    flip: float = 0.5
    padding: Literal["zeros", "border", "reflection"] = "reflection"
    stretch: float = 1.0
    ranges = {
        "shrink": Range(1.0, 2.6, 0.2, limits=(1, 100), tensor="row"),
        "enlarge": Range(1.0, 2.6, 0.2, limits=(1, 100), tensor="row"),
        "shift": Range(0.0, 0.5, 0.1, limits=(0, 1), tensor="row"),
        "degrees": Range(0.0, 60.0, 10.0, limits=(0, 180), tensor="row"),
        "flip": Range(0.0, 0.5, 0.25, limits=(0, 1), tensor="row"),
        "stretch": Range(1.0, 1.8, 0.2, limits=(1, 100), tensor="row"),
    }

    def draw_batch(self, copies: CopyBatch) -> AffineDraws:
        rng = copies.rng
        scale = (self.shrink * self.enlarge) ** rng.uniform() / self.shrink
        row_shift, column_shift = (self.shift * side * (2 * rng.uniform() - 1) for side in copies.size)
        angle = self.degrees * (2 * rng.uniform() - 1)
        is_flipped, stretch = rng.uniform() < self.flip, self.stretch ** (2 * rng.uniform() - 1)
        return AffineDraws(scale, angle, row_shift, column_shift, is_flipped, stretch)

    def apply_batch(self, images: Tensor, draws: AffineDraws) -> Tensor:
        scale, angle, row_shift, column_shift, is_flipped, stretch = (field[:, None, None] for field in draws)
        cosine, sine = angle.deg2rad().cos() / scale, angle.deg2rad().sin() / scale
        y, x = get_centered_coordinates(images.shape[2:], images)
        y, x = (y - row_shift) / stretch, (x - column_shift) * stretch
        columns = cosine * x - sine * y
        return sample_bilinear(images, cosine * y + sine * x, torch.where(is_flipped, -columns, columns), self.padding)
