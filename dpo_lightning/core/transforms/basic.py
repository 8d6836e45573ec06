"""Single-parameter transforms: those of the DPO paper's section 3.2, and Zoom.

The paper gives them no official values. Each default is a moderate value on the paper's grid.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpo_lightning.core.component import Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.base import BatchTransform
from dpo_lightning.core.transforms.functional import (
    Window,
    crop_and_resize,
    draw_window,
    gather_pixels,
    get_centered_coordinates,
    resize_and_pad,
    sample_bilinear,
)


@dataclass(frozen=True)
class Translation(BatchTransform):
    """Shift the image down and right (the DPO paper, section 3.2). The wraparound and the default are ours.

    Args:
        pixels: Each of the two shifts is uniform on the integers from 0 to `pixels`.
    """

    pixels: int = 60
    ranges = {"pixels": Range(20, 220, 40, limits=(0, 100_000), tensor="row")}

    def draw_batch(self, copies: CopyBatch) -> Tensor:
        return copies.rng.integers(broadcast_rows(self.pixels, 2) + 1, 2)

    def apply_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        rows, columns = (
            (torch.arange(side, device=images.device) - draws[:, axis, None]) % side
            for axis, side in enumerate(images.shape[2:])
        )
        return gather_pixels(images, rows[:, :, None], columns[:, None])


@dataclass(frozen=True)
class Rotation(BatchTransform):
    """Rotate the image in one direction (the DPO paper, section 3.2): here counter-clockwise, with black corners.

    Args:
        degrees: The angle is uniform on (0, degrees).
    """

    degrees: float = 40.0
    ranges = {"degrees": Range(10.0, 160.0, 30.0, limits=(0, 360), tensor="row")}

    def draw_batch(self, copies: CopyBatch) -> Tensor:
        return self.degrees * copies.rng.uniform()

    def apply_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        angles = draws.deg2rad()[:, None, None]
        y, x = get_centered_coordinates(images.shape[2:], images)
        return sample_bilinear(images, angles.cos() * y + angles.sin() * x, angles.cos() * x - angles.sin() * y)


@dataclass(frozen=True)
class Noise(BatchTransform):
    """Add uniform noise to each element, without clipping (the DPO paper, section 3.2). The default is ours.

    Args:
        amplitude: The noise is uniform on ±amplitude, on the [0, 1] scale.
    """

    amplitude: float = 0.1
    ranges = {"amplitude": Range(0.02, 0.5, 0.02, limits=(0, 1), tensor="row")}

    def draw_batch(self, copies: CopyBatch) -> Tensor:
        return broadcast_rows(self.amplitude, 4) * copies.rng.uniform_noise(3, *copies.size)

    def apply_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        return images + draws


@dataclass(frozen=True)
class Resize(BatchTransform):
    """Shrink the image (the DPO paper, section 3.2). We restore its size by padding with black, at a random offset.

    Args:
        scale: The factor is uniform on (scale, 1).
    """

    scale: float = 0.7
    ranges = {"scale": Range(0.1, 0.9, 0.1, limits=(0.01, 1), stronger="lower", tensor="row")}

    def draw_batch(self, copies: CopyBatch) -> Window:
        return draw_window(copies.rng, copies.size, self.scale + (1 - self.scale) * copies.rng.uniform())

    def apply_batch(self, images: Tensor, draws: Window) -> Tensor:
        return resize_and_pad(images, draws)


@dataclass(frozen=True)
class Zoom(Resize):
    """Enlarge a random crop to the image's size. It is our addition, the reverse of `Resize`.

    Args:
        scale: The crop's side, as a fraction of the image's, is uniform on (scale, 1).
    """

    ranges = {"scale": replace(Resize.ranges["scale"])}  # An inherited range loses its `tensor="row"`.

    def apply_batch(self, images: Tensor, draws: Window) -> Tensor:
        return crop_and_resize(images, draws)
