"""PatchOut: apply the perturbation to random patches only."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Range
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.pixels import to_unit_range
from dpo_lightning.core.transforms.base import BatchTransform
from dpo_lightning.exceptions import InputError

GRID_SIDE = 14
"""The number of patches along each axis: those of a ViT with 16-pixel patches at 224 pixels."""


@dataclass(frozen=True)
class PatchOut(BatchTransform):
    """PatchOut (Wei et al. 2022, arXiv:2109.04176): restore the clean image outside random patches of a 14×14 grid.

    It must come first in a `Chain`. The clean images stay on the device, so a data set above 1 GiB is refused. As in
    torchattack, the paper's L2 term is omitted from the loss.

    Args:
        patches: The number of the 196 patches that keep the perturbation.
    """

    patches: int = 130
    ranges = {"patches": Range(40, 190, 30, limits=(1, GRID_SIDE**2), stronger="lower", tensor="scalar")}
    copies = 1

    clean_pixels: ClassVar[Tensor]
    """Within a step: the data set's clean images, uint8, (P, 3, H, W)."""

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        if (limit := len(context.pool.indices)) < (count := len(context.pool.sorted_ids)):
            raise InputError(
                f"PatchOut keeps all clean images on the device, at most {limit:,} at this size, but the data set has "
                f"{count:,}. Attack it in parts, with --data.skip and --data.limit."
            )
        return super().get_bindings(context) | {"clean_pixels": context.pool.images}

    def draw_batch(self, copies: CopyBatch) -> tuple[Tensor, Tensor]:
        permutation = copies.rng.uniform(GRID_SIDE**2).argsort(dim=1, stable=True)
        return copies.pool_indices, (permutation < self.patches).unflatten(1, (GRID_SIDE, GRID_SIDE))

    def apply_batch(self, images: Tensor, draws: tuple[Tensor, Tensor]) -> Tensor:
        pool_indices, is_kept = draws
        rows, columns = (torch.arange(side, device=images.device) * GRID_SIDE // side for side in images.shape[2:])
        # The padding rows of a batch have no clean image.
        is_kept = is_kept[:, None, rows[:, None], columns] | (pool_indices < 0)[:, None, None, None]
        return torch.where(is_kept, images, to_unit_range(self.clean_pixels[pool_indices]))
