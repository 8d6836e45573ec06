"""Transforms that cut the image into blocks and shuffle them: BSR and Block Shuffle."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.rng import BatchRng
from dpo_lightning.core.transforms.base import BatchTransform
from dpo_lightning.core.transforms.functional import sample_bilinear
from dpo_lightning.exceptions import InputError


class BlockTransform(BatchTransform):
    """The base of transforms that cut each axis into `blocks` pieces."""

    blocks: int
    block_mask: ClassVar[Tensor]
    """Within a step: whether each of the slots for a piece is in use, (capacity,)."""

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        """Add `block_mask`, after checking that each block gets at least one pixel."""
        if self.blocks > (side := min(context.size)):
            raise InputError(f"An image side of {side} pixels cannot hold {self.blocks} blocks. Use fewer blocks.")
        block_mask = torch.arange(self.get_capacity("blocks", context), device=context.device) < self.blocks
        return super().get_bindings(context) | {"block_mask": block_mask}


class Cuts(NamedTuple):
    """An axis cut into pieces, which are put back by ascending `priorities`. Both are (..., capacity)."""

    lengths: Tensor
    priorities: Tensor


class AxisMap(NamedTuple):
    """For each output position along an axis, (..., side): its source piece and position, and that piece's extent."""

    piece: Tensor
    source: Tensor
    center: Tensor
    half_extent: Tensor


def _sum_preceding(values: Tensor, sort_keys: Tensor) -> Tensor:
    """Sum, for each element, the `values` that a stable sort by `sort_keys` puts before it. It compiles well."""
    indices = torch.arange(values.shape[-1], device=values.device)
    other, current = sort_keys[..., None, :], sort_keys[..., None]
    return (values[..., None, :] * ((other < current) | ((other == current) & (indices < indices[:, None])))).sum(-1)


def draw_cuts(rng: BatchRng, side: Tensor | int, block_mask: Tensor, min_weight: float, *shape: int) -> Cuts:
    """Draw lengths of at least 1 that sum to `side`, in proportion to weights from U(min_weight, min_weight + 1)."""
    weights = (min_weight + rng.uniform(*shape, len(block_mask))) * block_mask
    lengths = (side * weights / weights.sum(-1, keepdim=True)).round().clamp(min=1) * block_mask
    # The longest piece absorbs the rounding error. What it cannot give up falls to the next longest.
    excess, removable = lengths.sum(-1, keepdim=True) - side, (lengths - 1).clamp(min=0)
    removed = (excess - _sum_preceding(removable, -lengths)).clamp(min=0).minimum(removable)
    added = (-excess).clamp(min=0) * (_sum_preceding(torch.ones_like(lengths), -lengths) == 0)
    return Cuts(lengths - removed + added, rng.uniform(*shape, len(block_mask)))


def map_axis(cuts: Cuts, length: int) -> AxisMap:
    """Find the source of the first `length` output positions. Any past the axis's end get piece 0."""
    lengths = cuts.lengths
    output_starts, input_starts = _sum_preceding(lengths, cuts.priorities), lengths.cumsum(-1) - lengths
    positions = torch.arange(length, device=lengths.device)
    offsets = positions[:, None] - output_starts[..., None, :]
    is_inside = (offsets >= 0) & (offsets < lengths[..., None, :])
    piece = (is_inside * torch.arange(lengths.shape[-1], device=lengths.device)).sum(-1)
    source = positions + (input_starts - output_starts).gather(-1, piece)
    half_extents = (lengths - 1) / 2
    return AxisMap(piece, source, (input_starts + half_extents).gather(-1, piece), half_extents.gather(-1, piece))


class Strips(NamedTuple):
    """Strips along `axis`, (B,), each with its own angle in radians, (B, capacity), and its own cuts `across`."""

    axis: Tensor
    strips: Cuts
    across: Cuts
    angles: Tensor


class Grid(NamedTuple):
    """A grid of blocks, with an angle in radians for each, (B, capacity, capacity)."""

    rows: Cuts
    columns: Cuts
    angles: Tensor


def _get_strip_sides(axis: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the image's side along the strips' axis, (B, 1), and across it, (B, 1, 1)."""
    along = torch.where(axis == 0, size[0], size[1])[:, None]
    return along, (size[0] + size[1] - along)[:, None]


def _draw_strips(copies: CopyBatch, block_mask: Tensor, degrees: Tensor | float) -> Strips:
    rng, capacity = copies.rng, len(block_mask)
    axis = rng.integers(2)
    along, across = _get_strip_sides(axis, copies.size)
    angles = (2 * rng.uniform(capacity) - 1) * (degrees * math.pi / 180)
    return Strips(axis, draw_cuts(rng, along, block_mask, 1), draw_cuts(rng, across, block_mask, 1, capacity), angles)


def _clamp_to_piece(offset: Tensor, center: Tensor, half_extent: Tensor) -> tuple[Tensor, Tensor]:
    """Return a coordinate clamped into its piece, and the weight that makes the piece's outside read as 0."""
    return offset.clamp(-half_extent, half_extent) + center, (half_extent + 1 - offset.abs()).clamp(0, 1)


def _apply_strips(images: Tensor, draws: Strips) -> Tensor:
    height, width = images.shape[2:]
    length = max(height, width)
    along_side, across_side = _get_strip_sides(draws.axis, (height, width))
    strips = map_axis(draws.strips, length)
    across = map_axis(draws.across, length).source - (across_side - 1) / 2
    # Transposing mirrors the image, which reverses the sense of an angle.
    angles = (draws.angles * (1 - 2 * draws.axis[:, None])).gather(1, strips.piece)[..., None]
    u, v = (strips.source - strips.center)[..., None], across.gather(1, strips.piece[..., None].expand(-1, -1, length))
    center, cos, sin = (strips.center - (along_side - 1) / 2)[..., None], angles.cos(), angles.sin()
    along, weight = _clamp_to_piece(sin * v + cos * u, center, strips.half_extent[..., None])
    other, is_vertical = cos * v - sin * u, draws.axis[:, None, None] == 1
    rows, columns, weight = (
        torch.where(is_vertical, vertical.mT[:, :height, :width], horizontal[:, :height, :width])
        for horizontal, vertical in ((along, other), (other, along), (weight, weight))
    )
    return sample_bilinear(images, rows, columns) * weight[:, None]


def expand_block_table(table: Tensor, row_pieces: Tensor, column_pieces: Tensor) -> Tensor:
    """Look up a value for each block, (B, capacity, capacity), at each pixel's row, (B, H), and column, (B, W)."""
    by_column = table.gather(2, column_pieces[:, None].expand(-1, table.shape[1], -1))
    return by_column.gather(1, row_pieces[..., None].expand(-1, -1, by_column.shape[2]))


def _apply_grid(images: Tensor, draws: Grid) -> Tensor:
    height, width = images.shape[2:]
    down, across = map_axis(draws.rows, height), map_axis(draws.columns, width)
    cos, sin = (expand_block_table(part, down.piece, across.piece) for part in (draws.angles.cos(), draws.angles.sin()))
    y, x = (down.source - down.center)[:, :, None], (across.source - across.center)[:, None]
    row_centers, column_centers = down.center[:, :, None] - (height - 1) / 2, across.center[:, None] - (width - 1) / 2
    rows, row_weight = _clamp_to_piece(cos * y + sin * x, row_centers, down.half_extent[:, :, None])
    columns, column_weight = _clamp_to_piece(cos * x - sin * y, column_centers, across.half_extent[:, None])
    return sample_bilinear(images, rows, columns) * (row_weight * column_weight)[:, None]


@dataclass(frozen=True)
class BSR(BlockTransform):
    """Cut the image into blocks, rotate them and shuffle them (Block Shuffle and Rotation).

    Source: Wang et al. 2024, arXiv:2308.10299. Every copy gets a new layout, with black in the gaps. The authors' code
    reuses 20 layouts, fills with grey, and has r = 22.9°. The same r is not equally strong in both geometries, or at
    another b.

    Args:
        blocks: b, the number of blocks along each axis, so 1 only rotates. If the DPO paper's split number counts
            cuts, add 1.
        degrees: r, the maximum angle.
        geometry: `strips`, as in the PyTorch ports, rotates b strips along a random axis by uniform angles, and cuts
            and shuffles each on its own. Sizes differ by at most a factor of 2. `blocks`, as in the authors' TensorFlow
            code, shuffles the rows and columns of one grid, and rotates each block by a normal angle with σ = r/2.

    Examples:
        >>> attack = dpo.TransferAttack(model, dpo.BSR(blocks=3, degrees=40), steps=2, copies=4)
        >>> attack(images, labels).shape == images.shape
        True
    """

    blocks: int = 2
    degrees: float = 24.0
    geometry: Literal["strips", "blocks"] = "strips"
    ranges = {
        "blocks": Range(1, 9, 1, limits=(1, 64), tensor="scalar"),
        "degrees": Range(20.0, 160.0, 20.0, limits=(0, 180), tensor="row"),
    }

    def draw_batch(self, copies: CopyBatch) -> Strips | Grid:
        if self.geometry == "strips":
            return _draw_strips(copies, self.block_mask, broadcast_rows(self.degrees, 2))
        rows, columns = (draw_cuts(copies.rng, side, self.block_mask, 0) for side in copies.size)
        # The inverse CDF of a normal distribution that is truncated at two standard deviations.
        quantiles = 2 * copies.rng.uniform(len(self.block_mask), len(self.block_mask)) - 1
        normal = (quantiles * math.erf(math.sqrt(2))).erfinv() * math.sqrt(2)
        return Grid(rows, columns, normal * (broadcast_rows(self.degrees, 3) * math.pi / 360))

    def apply_batch(self, images: Tensor, draws: Strips | Grid) -> Tensor:
        return _apply_strips(images, draws) if isinstance(draws, Strips) else _apply_grid(images, draws)


@dataclass(frozen=True)
class BlockShuffle(BlockTransform):
    """Shuffle blocks as `BSR`'s strips do, without the rotation (the DPO paper, section 3.2).

    Args:
        blocks: The number of blocks along each axis. It is our reading of the paper's z cuts, whose grid starts at 2.
    """

    blocks: int = 3
    ranges = {"blocks": Range(2, 10, 1, limits=(1, 64), tensor="scalar")}

    def draw_batch(self, copies: CopyBatch) -> Strips:
        return _draw_strips(copies, self.block_mask, 0)

    def apply_batch(self, images: Tensor, draws: Strips) -> Tensor:
        return _apply_strips(images, draws)
