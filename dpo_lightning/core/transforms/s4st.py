"""S4ST: a color adjustment or a flip, then a separate scale for each block."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dpo_lightning.core.component import Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.rng import BatchRng
from dpo_lightning.core.transforms.base import BatchTransform
from dpo_lightning.core.transforms.color import adjust_colors

MIN_BLOCK_FRACTION = 30 / 224
"""A block's minimum side as a fraction of the image's: the authors' 30 pixels at 224."""


class S4STDraws(NamedTuple):
    """The parameters of each copy. The grid is always 3×3, and the last band of one axis is empty.

    Attributes:
        operation: 0 to 3 for the operations of `adjust_colors`, 4 for a flip, and -1 for none, (B,).
        amount: The operation's strength on (-1, 1), (B,). A flip is vertical if it is negative.
        edges: The bands' boundaries in pixels, (B, axis, 4).
        scales: Each block's scale factor, (B, 3, 3).
        offsets: The position of each block's crop or shrunken copy within its range, on (0, 1), (B, axis, 3, 3).
    """

    operation: Tensor
    amount: Tensor
    edges: Tensor
    scales: Tensor
    offsets: Tensor


def _draw_edges(rng: BatchRng, side: int, has_three_bands: Tensor) -> Tensor:
    """Draw the boundaries along one axis, (B, 4), uniformly over those whose bands have the minimum size."""
    minimum, (first, second) = MIN_BLOCK_FRACTION * side, rng.uniform(2).unbind(1)
    free_length = side - minimum * (2 + has_three_bands.float())
    low = minimum + free_length * torch.where(has_three_bands, first.minimum(second), first)
    high = torch.where(has_three_bands, 2 * minimum + free_length * first.maximum(second), side)
    return torch.stack([torch.zeros_like(low), low, high, torch.full_like(low, side)], 1).floor()


def _get_band_indices(edges: Tensor, side: int) -> Tensor:
    """Return the band of each position along an axis, (B, side), given its `edges`, (B, 4)."""
    return (torch.arange(side, device=edges.device)[:, None] >= edges[:, None, 1:3]).sum(2)


def _create_matrices(edges: Tensor, scales: Tensor, offsets: Tensor, side: int) -> Tensor:
    """Create the block-diagonal matrix that resamples one axis, for each band of the other: (B, 3, side, side).

    `scales` and `offsets` are (B, band of the other axis, band of this axis).
    """
    starts, lengths, is_crop = edges[:, None, :3], edges.diff()[:, None], scales >= 1
    input_sizes = torch.where(is_crop, (lengths / scales).round(), lengths).clamp(min=1)
    output_sizes = torch.where(is_crop, lengths, (lengths * scales).floor()).clamp(min=1)
    shifts = (offsets * ((input_sizes - output_sizes).abs() + is_crop)).floor()
    bands = _get_band_indices(edges, side)[:, None].expand(-1, 3, -1)
    input_start, input_size, output_start, output_size = (
        field.gather(2, bands)[..., None]
        for field in (starts + shifts * is_crop, input_sizes, starts + shifts * ~is_crop, output_sizes)
    )
    centers = torch.arange(side, device=edges.device) + 0.5
    inputs, outputs, ratio = centers - input_start, centers[:, None] - output_start, input_size / output_size
    # The antialiasing filter of `F.interpolate`: a triangle, widened by the reduction and normalized within the crop.
    weights = (1 - (inputs - outputs * ratio).abs() / ratio.clamp(min=1)).clamp(min=0)
    weights = weights * ((inputs > 0) & (inputs < input_size))
    return weights * (((outputs > 0) & (outputs < output_size)) / weights.sum(3, keepdim=True).clamp(min=1e-6))


def _resample_rows(images: Tensor, matrices: Tensor, row_bands: Tensor) -> Tensor:
    """Multiply each row of `images` by its band's matrix. `matrices` is (B, 3, W, W), and `row_bands` (B, H)."""
    products = images.flatten(1, 2) @ matrices.flatten(1, 2).mT.to(images.dtype)
    is_in_band = row_bands[:, None, :, None, None] == torch.arange(3, device=images.device)[:, None]
    return (products.view(*images.shape[:3], 3, -1) * is_in_band).sum(3)


@dataclass(frozen=True)
class S4ST(BatchTransform):
    """Apply one color adjustment or flip, then rescale each block of a 2×3 or 3×2 grid in place, with antialiasing.

    Source: Liu et al. 2024, arXiv:2410.13891. A block's minimum side, the authors' 30 pixels at 224, scales with the
    image.

    Args:
        rate: r. A block's scale factor is uniform on (1/r, r).
        probability: The probability that a block is rescaled.
        augmentation: The probability of the color adjustment or flip.
    """

    rate: float = 1.9
    probability: float = 0.9
    augmentation: float = 1.0
    ranges = {
        "rate": Range(1.1, 2.9, 0.2, limits=(1, 8), tensor="row"),
        "probability": Range(0.5, 1.0, 0.1, limits=(0, 1), tensor="row"),
        "augmentation": Range(0.0, 1.0, 0.25, limits=(0, 1), tensor="row"),
    }
    copies = 1

    def draw_batch(self, copies: CopyBatch) -> S4STDraws:
        rng, (height, width) = copies.rng, copies.size
        operation = torch.where(rng.uniform() < self.augmentation, rng.integers(5), -1)
        has_three_rows = rng.uniform() < 0.5
        edges = torch.stack([_draw_edges(rng, height, has_three_rows), _draw_edges(rng, width, ~has_three_rows)], 1)
        rate = broadcast_rows(self.rate, 3)
        scales = 1 / rate + (rate - 1 / rate) * rng.uniform(3, 3)
        scales = torch.where(rng.uniform(3, 3) < broadcast_rows(self.probability, 3), scales, 1)
        return S4STDraws(operation, 2 * rng.uniform() - 1, edges, scales, rng.uniform(2, 3, 3))

    def apply_batch(self, images: Tensor, draws: S4STDraws) -> Tensor:
        operation, amount, edges, scales, offsets = draws
        is_selected = operation[:, None] == torch.arange(4, device=images.device)
        changes = is_selected * torch.where(operation == 3, amount / 2, amount)[:, None]
        images = torch.where(broadcast_rows(is_selected.any(1), 4), adjust_colors(images, changes), images)
        flipped = torch.where(broadcast_rows(amount < 0, 4), images.flip(2), images.flip(3))
        images = torch.where(broadcast_rows(operation == 4, 4), flipped, images)

        (height, width), (row_edges, column_edges) = images.shape[2:], edges.unbind(1)
        horizontal = _create_matrices(column_edges, scales, offsets[:, 1], width)
        vertical = _create_matrices(row_edges, scales.mT, offsets[:, 0].mT, height)
        images = _resample_rows(images, horizontal, _get_band_indices(row_edges, height))
        return _resample_rows(images.mT, vertical, _get_band_indices(column_edges, width)).mT.contiguous()
