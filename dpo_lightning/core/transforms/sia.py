"""SIA: a random operation on each block of a random grid."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpo_lightning.core.component import Range
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.blocks import BlockTransform, expand_block_table
from dpo_lightning.core.transforms.functional import gather_pixels

NOISE_AMPLITUDE = 16 / 255


class Operation(IntEnum):
    """TransferAttack's seven operations."""

    ROLL_ROWS = 0
    ROLL_COLUMNS = 1
    FLIP_ROWS = 2
    FLIP_COLUMNS = 3
    FLIP_BOTH = 4
    SCALE = 5
    ADD_NOISE = 6


class BlockOperations(NamedTuple):
    """SIA's draws.

    Attributes:
        row_pieces: The block row of each pixel row, (B, H).
        column_pieces: The block column of each pixel column, (B, W).
        operations: Each block's `Operation`, (B, capacity, capacity).
        fractions: Each block's shift as a fraction of its side, or its scale, (B, capacity, capacity).
        noise: (B, 3, H, W).
    """

    row_pieces: Tensor
    column_pieces: Tensor
    operations: Tensor
    fractions: Tensor
    noise: Tensor


def _find_sources(pieces: Tensor, shifts: Tensor, is_flipped: Tensor) -> Tensor:
    """Return the source of each position along one axis, for each block across it: (B, side, capacity)."""
    positions = torch.arange(pieces.shape[1], device=pieces.device)
    lengths = (pieces[..., None] == torch.arange(shifts.shape[1], device=pieces.device)).sum(1)
    start, length = (table.gather(1, pieces)[..., None] for table in (lengths.cumsum(1) - lengths, lengths))
    indices, offset = pieces[..., None].expand(-1, -1, shifts.shape[2]), positions[:, None] - start
    rolled = (offset - (shifts.gather(1, indices) * length).long()) % length
    return start + torch.where(is_flipped.gather(1, indices), length - 1 - offset, rolled)


@dataclass(frozen=True)
class SIA(BlockTransform):
    """Apply a random operation to each block of a random grid, in place (Structure Invariant Attack).

    Source: Wang et al. 2023, arXiv:2309.14700. The operations are TransferAttack's seven: two cyclic shifts, two flips,
    a half turn, dimming, and clipped noise.

    Args:
        blocks: The number of blocks along each axis.
    """

    blocks: int = 3
    ranges = {"blocks": Range(1, 8, 1, limits=(1, 64), tensor="scalar")}

    def draw_batch(self, copies: CopyBatch) -> BlockOperations:
        rng, capacity, pieces = copies.rng, len(self.block_mask), []
        for side in copies.size:
            # The first entries of a random permutation are a uniform sample without replacement.
            is_cut = rng.uniform(side - 1).argsort(dim=1, stable=True) < self.blocks - 1
            pieces.append(F.pad(is_cut.cumsum(1), (1, 0)))
        operations, fractions = rng.integers(len(Operation), capacity, capacity), rng.uniform(capacity, capacity)
        noise = NOISE_AMPLITUDE * rng.uniform_noise(3, *copies.size)
        return BlockOperations(pieces[0], pieces[1], operations, fractions, noise)

    def apply_batch(self, images: Tensor, draws: BlockOperations) -> Tensor:
        row_pieces, column_pieces, operations, fractions, noise = draws
        uses = {operation: operations == operation.value for operation in Operation}
        flips_rows = uses[Operation.FLIP_ROWS] | uses[Operation.FLIP_BOTH]
        flips_columns = uses[Operation.FLIP_COLUMNS] | uses[Operation.FLIP_BOTH]
        rows = _find_sources(row_pieces, fractions * uses[Operation.ROLL_ROWS], flips_rows)
        columns = _find_sources(column_pieces, (fractions * uses[Operation.ROLL_COLUMNS]).mT, flips_columns.mT).mT
        shape = (-1, *images.shape[2:])
        rows = rows.gather(2, column_pieces[:, None].expand(shape))
        moved = gather_pixels(images, rows, columns.gather(1, row_pieces[..., None].expand(shape)))
        scale, has_noise = (
            expand_block_table(table, row_pieces, column_pieces)[:, None]
            for table in (torch.where(uses[Operation.SCALE], fractions, 1), uses[Operation.ADD_NOISE])
        )
        return torch.where(has_noise, (images + noise).clamp(0, 1), moved * scale)
