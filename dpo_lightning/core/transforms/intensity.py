"""Transforms that move no pixel: SIM, Admix and SSIM."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.pool import ImagePool
from dpo_lightning.core.transforms.base import BatchTransform, straight_through
from dpo_lightning.exceptions import InputError


@dataclass(frozen=True)
class SIM(BatchTransform):
    """Divide copy i by 2^i (Scale-Invariant Method; Lin et al. 2020, arXiv:1908.06281).

    Nesterov's step is a separate update rule. When N differs from `scales`, the cycle continues in the next step.

    Args:
        scales: m, the number of scales. It is also the official N.
    """

    scales: int = 5
    ranges = {"scales": Range(1, 8, 1, limits=(1, 32), tensor="scalar")}

    @property
    def copies(self) -> int:
        return self.scales

    def draw_batch(self, copies: CopyBatch) -> Tensor:
        return (-((copies.step * copies.count + copies.index) % self.scales)).exp2()

    def apply_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        return images * broadcast_rows(draws, 4)


@dataclass(frozen=True)
class Admix(BatchTransform):
    """Admix (Wang et al. 2021, arXiv:2102.00436): add another clean image, then divide by 1, 2, 4, 8 or 16.

    Each partner serves five consecutive copies. It is any other clean image of the data set, which needs two images or
    more. Other code takes adversarial images from the batch. Of a data set above 1 GiB, the partners are a fixed random
    subset. The scales fade to black, whereas the authors' fade to grey.

    Args:
        strength: η, the weight of the other image.
    """

    strength: float = 0.2
    ranges = {"strength": Range(0.1, 0.5, 0.02, limits=(0, 1))}
    copies = 15

    partners: ClassVar[Tensor]
    """Within a step: the data set's clean images, uint8, (P, 3, H, W)."""

    def prepare(self, pool: ImagePool) -> None:
        if len(pool.sorted_ids) < 2:
            raise InputError(
                "Admix mixes each image with other images of the data set, and there is only one. "
                "Give it two images or more, or choose another transform."
            )

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        return super().get_bindings(context) | {"partners": context.pool.images}

    def draw_batch(self, copies: CopyBatch) -> tuple[Tensor, Tensor]:
        serial, is_resident = copies.step * copies.count + copies.index, copies.pool_indices >= 0
        partner = copies.create_shared_rng("partner", serial // 5).integers(len(self.partners) - is_resident.long())
        return partner + (is_resident & (partner >= copies.pool_indices)), (-(serial % 5)).exp2()

    def apply_batch(self, images: Tensor, draws: tuple[Tensor, Tensor]) -> Tensor:
        partner, scale = draws
        return (images + self.partners[partner] * (self.strength / 255)) * broadcast_rows(scale, 4)


def _create_dct_matrix(side: int, like: Tensor) -> Tensor:
    """Create the orthonormal type-II DCT. Reducing the angle in integers keeps float32 accurate."""
    n = torch.arange(side, device=like.device)
    angles = ((2 * n + 1) * n[:, None] % (4 * side)).to(like.dtype) * (math.pi / (2 * side))
    return angles.cos() * ((1 + n.clamp(max=1)[:, None].to(like.dtype)) / side).sqrt()


@dataclass(frozen=True)
class SSIM(BatchTransform):
    """Add Gaussian noise, then scale each DCT coefficient at random (spectrum simulation, also called SSA or SSM).

    Source: Long et al. 2022, arXiv:2207.05382. As in the authors' code, the gradient is taken at the transformed image.
    The noise has σ = ε and momentum is on, whereas that code has σ = 16/255 and no momentum.

    Args:
        rho: ρ. Each coefficient's factor is uniform on 1 ± rho.
    """

    rho: float = 0.5
    ranges = {"rho": Range(0.3, 0.9, 0.1, limits=(0, 1), tensor="row")}

    def draw_batch(self, copies: CopyBatch) -> tuple[Tensor, Tensor]:
        noise = copies.epsilon * copies.rng.normal_noise(3, *copies.size)
        return noise, 1 + broadcast_rows(self.rho, 4) * copies.rng.uniform_noise(3, *copies.size)

    def apply_batch(self, images: Tensor, draws: tuple[Tensor, Tensor]) -> Tensor:
        noise, factors = draws
        row_dct, column_dct = (_create_dct_matrix(side, images) for side in images.shape[2:])
        spectrum = row_dct @ ((images.detach() + noise) @ column_dct.T)
        return straight_through(images, row_dct.T @ ((spectrum * factors) @ column_dct))
