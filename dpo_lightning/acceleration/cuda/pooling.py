"""A ResNet's max pooling, whose backward pass in torch takes six times as long as its memory traffic."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from dpo_lightning.acceleration.compiler import is_tracing
from dpo_lightning.acceleration.fusion import ReplacementLayer


class StemPool(ReplacementLayer):
    """Max pooling over 3×3 windows, with a stride of 2 and a padding of 1."""

    @staticmethod
    def is_supported(module: nn.Module) -> bool:
        """Return whether `module` is such an `nn.MaxPool2d`."""
        if type(module) is not nn.MaxPool2d or module.ceil_mode or module.return_indices:
            return False
        geometry = map(_pair, (module.kernel_size, module.stride, module.padding, module.dilation))
        return list(geometry) == [(3, 3), (2, 2), (1, 1), (1, 1)]

    def forward(self, values: Tensor) -> Tensor:
        """Pool `values`, (B, C, H, W)."""
        return (_ElementwisePool if is_tracing() else _ScatterPool).apply(values)


class _ScatterPool(torch.autograd.Function):
    """The fastest eager form: each window adds its gradient at the index of its maximum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        maxima, indices = F.max_pool2d(values, 3, 2, 1, return_indices=True)
        ctx.save_for_backward(indices)
        ctx.shape = values.shape
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        count, channels, height, width = ctx.shape
        indices, terms = (part.permute(0, 2, 3, 1).flatten(1, 2) for part in (*ctx.saved_tensors, gradient))
        result = gradient.new_zeros(count, height * width, channels).scatter_add_(1, indices, terms)
        return result.unflatten(1, (height, width)).permute(0, 3, 1, 2)


class _ElementwisePool(torch.autograd.Function):
    """The form that compiles to one kernel in each direction. It saves each maximum's offset in its window, 0 to 8."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        (height, width), padded = values.shape[2:], F.pad(values, [1] * 4, value=-torch.inf)
        maxima, *taps = (padded[..., y : y + height : 2, x : x + width : 2] for y, x in product(range(3), repeat=2))
        offsets = torch.zeros_like(maxima, dtype=torch.int8)
        for offset, tap in enumerate(taps, 1):
            offsets, maxima = torch.where(tap > maxima, offset, offsets), maxima.maximum(tap)
        ctx.save_for_backward(offsets)
        ctx.size = height, width
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # A 2×2 block of the input lies in the window with its index, and partly in the next one along each axis.
        (height, width), phases = gradient.shape[2:], torch.arange(2, device=gradient.device)
        offsets, terms = (
            F.pad(part.permute(0, 2, 3, 1), (0, 0, 0, 1, 0, 1)) for part in (*ctx.saved_tensors, gradient)
        )
        blocks = gradient.new_zeros(())
        for y, x in product(range(2), repeat=2):
            rows, columns = phases.view(2, 1, 1, 1) + 1 - 2 * y, phases.view(2, 1) + 1 - 2 * x
            expected = torch.where((rows >= 0) & (columns >= 0), 3 * rows + columns, -1).to(torch.int8)
            windows = (slice(None), slice(y, y + height), None, slice(x, x + width), None)
            blocks = blocks + torch.where(offsets[windows] == expected, terms[windows], 0)
        return blocks.flatten(3, 4).flatten(1, 2)[:, : ctx.size[0], : ctx.size[1]].permute(0, 3, 1, 2)
