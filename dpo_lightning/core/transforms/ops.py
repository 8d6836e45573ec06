"""OPS: random chains of simple operators, on noisy images."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Range, broadcast_rows
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.transforms.base import BatchTransform
from dpo_lightning.core.transforms.functional import Window, draw_resize_pad, gather_pixels, resize_and_pad
from dpo_lightning.core.transforms.routing import Routing, create_routing, merge_rows, split_rows

RADIUS_COUNT, NOISES_PER_RADIUS = 6, 30


class PixelOperator(NamedTuple):
    """An operator that reads one source pixel for each output pixel: rotate, flip, roll, then scale."""

    radians: Any = 0.0
    row_sign: Any = 1.0
    column_sign: Any = 1.0
    rolls_rows: Any = 0.0
    rolls_columns: Any = 0.0
    scale: Any = 1.0


PIXEL_OPERATORS = (
    PixelOperator(),
    PixelOperator(row_sign=-1),
    PixelOperator(column_sign=-1),
    PixelOperator(rolls_rows=1),
    PixelOperator(rolls_columns=1),
    *(PixelOperator(math.radians(degrees)) for degrees in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
    *(PixelOperator(scale=1 / divisor) for divisor in range(2, 9)),
)
OPERATOR_COUNT = len(PIXEL_OPERATORS) + 10
"""The last ten are DIM's resize-and-pad, at the rates 1.1, 1.3, ..., 2.9. All 31 are equally likely."""


class Stage(NamedTuple):
    """One operator for each copy. A chain that has ended gets operator 0, the identity.

    Attributes:
        operators: The operator's index, (B,).
        shifts: The distance of a roll along each axis, (B, 2).
        window: The draw of a resize-and-pad.
        routing: Branch 0 has the `PIXEL_OPERATORS`, and branch 1 the resize-and-pads.
    """

    operators: Tensor
    shifts: Tensor
    window: Window
    routing: Routing


class NoisyChains(NamedTuple):
    """OPS's draws: the index of each copy's noise, (B,), that noise, (B, 3, H, W), and the chains."""

    noise_indices: Tensor
    noise: Tensor
    stages: list[Stage]


def _apply_pixel_operators(images: Tensor, operator: PixelOperator, shifts: Tensor) -> Tensor:
    """Apply an operator, whose fields are (B, 1, 1), to each image. A rotation takes the nearest pixel."""
    height, width = images.shape[2:]
    y = (torch.arange(height, device=images.device)[:, None] - operator.rolls_rows * shifts[:, :1, None]) % height
    x = (torch.arange(width, device=images.device) - operator.rolls_columns * shifts[:, 1:, None]) % width
    y, x = (y - (height - 1) / 2) * operator.row_sign, (x - (width - 1) / 2) * operator.column_sign
    cos, sin = operator.radians.cos(), operator.radians.sin()
    rows, columns = (cos * y + (sin * x + (height - 1) / 2)).round(), (cos * x + (width - 1) / 2 - sin * y).round()
    valid_rows, valid_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    weight = ((rows == valid_rows) & (columns == valid_columns)) * operator.scale
    return gather_pixels(images, valid_rows.long(), valid_columns.long()) * weight[:, None]


@dataclass(frozen=True)
class OPS(BatchTransform):
    """Add noise, then apply a random chain of flips, cyclic shifts, rotations, dimmings and resizes.

    Source: Operator-Perturbation-based Stochastic optimization, Guo et al., CVPR 2025. The first copy is the unchanged
    image. The other N-1 pair about √N noises with √N chains each: 30 by 30 at the official N of 901, and 4 by 5 at N =
    21. Each chain is drawn anew, not from a pool.

    Args:
        beta: β. The noises' radii run from 0.25 to 1.5 times βε.
        length: The maximum number of operators in a chain. The minimum is two.
    """

    beta: float = 2.0
    length: int = 4
    ranges = {"beta": Range(0.5, 4.0, 0.5), "length": Range(1, 6, 1, limits=(1, 32), tensor="scalar")}
    copies = 901

    stage_count: ClassVar[int]
    operator_table: ClassVar[Tensor]

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        table = context.to_tensor([list(map(float, operator)) for operator in PIXEL_OPERATORS])
        return super().get_bindings(context) | {
            "stage_count": self.get_capacity("length", context),
            "operator_table": table,
        }

    def draw_batch(self, copies: CopyBatch) -> NoisyChains:
        is_transformed = (copies.index > 0) | (copies.count == 1)
        chain_count = ((copies.count - 1).clamp(min=1) - 0.5).sqrt().ceil().long()
        order = copies.create_shared_rng("order", copies.step).uniform(RADIUS_COUNT * NOISES_PER_RADIUS)
        slots = (copies.index - 1).clamp(min=0) // chain_count % order.shape[1]
        noise_indices = order.argsort(dim=1, stable=True).gather(1, slots[:, None])[:, 0]
        radius = is_transformed * self.beta * copies.epsilon * (noise_indices // NOISES_PER_RADIUS + 1) / 4
        noise = broadcast_rows(radius, 4) * copies.create_shared_rng("noise", noise_indices).uniform_noise(
            3, *copies.size
        )
        minimum = torch.as_tensor(self.length).clamp(max=2)
        lengths = is_transformed * (minimum + copies.rng.integers(self.length - minimum + 1))
        stages = [self._draw_stage(copies, stage < lengths) for stage in range(self.stage_count)]
        return NoisyChains(noise_indices, noise, stages)

    def _draw_stage(self, copies: CopyBatch, is_active: Tensor) -> Stage:
        operators = copies.rng.integers(OPERATOR_COUNT) * is_active
        shifts = torch.stack([copies.rng.integers(side) for side in copies.size], 1)
        rates = 1.1 + 0.2 * (operators - len(PIXEL_OPERATORS)).clamp(min=0)
        branches = (operators >= len(PIXEL_OPERATORS)).long()
        routing = create_routing(branches, [1, 10 / OPERATOR_COUNT], copies.has_static_shapes)
        return Stage(operators, shifts, draw_resize_pad(copies.rng, copies.size, rates), routing)

    def apply_batch(self, images: Tensor, draws: NoisyChains) -> Tensor:
        images = images + draws.noise
        for operators, shifts, window, routing in draws.stages:
            (pixel_rows, resize_rows), (pixel_images, resize_images) = routing.rows, split_rows(images, routing)
            fields = self.operator_table[operators[pixel_rows].clamp(max=len(PIXEL_OPERATORS) - 1)]
            outputs = [
                _apply_pixel_operators(pixel_images, PixelOperator(*fields.T[..., None, None]), shifts[pixel_rows]),
                resize_and_pad(resize_images, Window(*(field[resize_rows] for field in window))),
            ]
            images = merge_rows(outputs, routing)
        return images
