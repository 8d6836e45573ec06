"""DeCoWA: a thin-plate-spline warp, made milder by one gradient step on the surrogate."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dpo_lightning.core.component import BindContext, Range
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.base import BatchTransform, CopyLoss
from dpo_lightning.exceptions import InputError


def _create_lattice(rows: int, columns: int) -> Tensor:
    """Create evenly spaced (x, y) points on [-1, 1]², row by row."""
    y, x = (torch.linspace(-1, 1, count, dtype=torch.float64) for count in (rows, columns))
    return torch.cartesian_prod(y, x).flip(1)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # A later call may need to save the cached tensors for a backward pass.
def _solve_spline(mesh: int, capacity: int, size: tuple[int, int], device: torch.device) -> dict[str, Tensor]:
    """Solve the spline once for all draws, which is possible because it is linear in the control points' offsets."""
    controls, pixels = _create_lattice(mesh, mesh), _create_lattice(*size)

    def compute_basis(points: Tensor) -> Tensor:
        squared = (points[:, None] - controls).square().sum(2)
        return torch.cat([squared * (squared + 1e-9).log(), torch.ones_like(points[:, :1]), points], 1)

    basis = compute_basis(controls)
    system = torch.cat([basis, F.pad(basis[:, -3:].T, (0, 3))])
    weights = (compute_basis(pixels) @ torch.linalg.inv(system))[:, :-3].view(-1, mesh, mesh)[:, 1:-1, 1:-1]
    weights = F.pad(weights.flatten(1), (0, (capacity - 2) ** 2 - (mesh - 2) ** 2))
    return {"identity_grid": pixels.float().to(device), "spline_weights": weights.float().contiguous().to(device)}


@dataclass(frozen=True)
class DeCoWA(BatchTransform):
    """Warp by a random thin-plate spline, after one gradient step that makes the warp milder.

    Source: Deformation-Constrained Warping Attack, Lin et al. 2024, arXiv:2402.03951. A copy costs two gradients.

    Args:
        spread: c. On a 3×3 mesh over [-1, 1]², the center moves by up to ±spread/2 on each axis. On a finer mesh the
            offsets shrink with the spacing.
        mesh: The number of control points along each axis.
        step: The size of the gradient step that makes the warp milder. TransferAttack's is 0.01 on the mean loss of 32
            images, so the default is 0.01/32. A step of 0.01 on one image's loss moves the points out of the image.
    """

    spread: float = 2.0
    mesh: int = 3
    step: float = 0.01 / 32
    ranges = {"spread": Range(0.4, 3.2, 0.4), "mesh": Range(3, 5, 1, limits=(3, 16), tensor="scalar")}
    passes = 2

    identity_grid: ClassVar[Tensor]
    """Within a step: each pixel's (x, y), (H·W, 2)."""
    spline_weights: ClassVar[Tensor]
    """Within a step: each pixel's offset per unit offset of each interior control point, (H·W, points)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.step <= 1:
            raise InputError(f"DeCoWA's step must be from 0 to 1, not {self.step}.")

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        spline = _solve_spline(self.mesh, self.get_capacity("mesh", context), context.size, context.device)
        return super().get_bindings(context) | spline

    def draw_batch(self, copies: CopyBatch) -> Tensor:
        return (2 * copies.rng.uniform(self.spline_weights.shape[1], 2) - 1) * (self.spread / (self.mesh - 1))

    def apply_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        grid = self.identity_grid + self.spline_weights.expand(len(draws), -1, -1).bmm(draws)
        return F.grid_sample(images, grid.unflatten(1, images.shape[2:]).to(images.dtype), align_corners=False)

    def refine(self, images: Tensor, draws: Tensor, loss: CopyLoss) -> Tensor:
        offsets = draws.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(self.apply_batch(images, offsets)), offsets)
        return draws - self.step * gradient.nan_to_num(0, 0, 0)
