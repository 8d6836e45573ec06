"""Frozen CPU linear layers on oneDNN, with weights packed once and a backward pass for the input alone."""

from typing import Any

import torch
from torch import Tensor, nn

from dpo_lightning.acceleration.fusion import ReplacementLayer

_ops = torch.ops.mkldnn
PACKED_BATCH_SIZE = 4
"""The batch size that linear layers are packed for. Other sizes work too."""


class PackedLinear(ReplacementLayer):
    """A frozen linear layer."""

    weight: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.packed: dict[bool, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        return _LinearFunction.apply(x, self)

    def multiply_input(self, x: Tensor, backward: bool) -> Tensor:
        """Apply the layer, or with `backward` its transpose. Each weight is packed on first use."""
        if backward not in self.packed:
            weight = (self.weight.T if backward else self.weight).detach().contiguous()
            self.packed[backward] = _ops._reorder_linear_weight(weight, PACKED_BATCH_SIZE * x[0].numel() // x.shape[-1])
        return _ops._linear_pointwise(x, self.packed[backward], None if backward else self.bias, "none", [], "")


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply_input(x, backward=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply_input(gradient, backward=True), None
