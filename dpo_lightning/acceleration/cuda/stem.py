"""A network's first convolution, in a shape that suits tensor cores."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.acceleration.cuda.convolutions import CudnnConv
from dpo_lightning.acceleration.joined import CHANNELS_LAST, accumulate_gradient


def _pad_channels_last(values: Tensor, padding: Sequence[int]) -> Tensor:
    """Apply `F.pad` to the axes (C, W, H) of (B, H, W, C). Unlike it, return `values` if there is no padding."""
    return F.pad(values, list(padding)) if any(padding) else values


class SpaceToDepthConv(CudnnConv):
    """A strided convolution on an image's few channels, as a stride-1 convolution on blocks of pixels.

    A ViT's patches become 1×1 on 768 channels. With a stride of 2, a block is as wide as four outputs, which are
    adjacent in memory, so a ResNet's 7×7 stem becomes 4×2 from 64 channels to 256.
    """

    def __init__(self, conv: nn.Module) -> None:
        super().__init__(conv)
        stride, channels = self.stride[0], self.weight.shape[1]
        self.group_size = 4 if stride == 2 else 1
        self.block_size = stride, stride * self.group_size
        self.channel_count = channels + -channels % (8 // math.gcd(8, stride**2))
        shifts = range(0, self.block_size[1], stride)
        weight = torch.cat([F.pad(self.weight, (shift, shifts[-1] - shift)) for shift in shifts])
        self.tap_counts = [-(-side // block) for side, block in zip(weight.shape[2:], self.block_size, strict=True)]
        self.blocked = CudnnConv(conv)
        self.blocked.stride, self.blocked.padding = (1, 1), (0, 0)
        self.blocked.weight = nn.Parameter(self._to_blocks(weight, 0, self.tap_counts), requires_grad=False)
        if self.bias is not None:
            self.blocked.bias = nn.Parameter(self.bias.repeat(self.group_size), requires_grad=False)

    @staticmethod
    def is_supported(module: nn.Module) -> bool:
        """Return whether `module` is a plain, square, strided convolution on at most four channels."""
        if not (isinstance(module, nn.Conv2d) and CudnnConv.is_supported(module)):
            return False
        is_square = all(len(set(pair)) == 1 for pair in (module.kernel_size, module.stride, module.padding))
        return is_square and module.in_channels <= 4 and module.stride[0] > 1

    def _count_blocks(self, shape: Sequence[int]) -> tuple[list[int], int]:
        """Return the number of blocks along each axis for an input of `shape`, and the output's width."""
        height, width = (
            (side + 2 * self.padding[0] - self.weight.shape[2]) // self.stride[0] + 1 for side in shape[2:]
        )
        return [height + self.tap_counts[0] - 1, -(-width // self.group_size) + self.tap_counts[1] - 1], width

    def _get_padding(self, shape: Sequence[int], offset: int, block_counts: Sequence[int]) -> list[int]:
        below, right = (block_counts[i] * self.block_size[i] - shape[i + 2] - offset for i in range(2))
        return [0, self.channel_count - shape[1], offset, right, offset, below]

    def _to_blocks(self, values: Tensor, offset: int, block_counts: Sequence[int]) -> Tensor:
        padded = _pad_channels_last(values.permute(0, 2, 3, 1), self._get_padding(values.shape, offset, block_counts))
        blocks = padded.unflatten(2, (block_counts[1], -1)).unflatten(1, (block_counts[0], -1)).transpose(2, 3)
        return blocks.contiguous().flatten(3).permute(0, 3, 1, 2)

    def convolve(self, inputs: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        block_counts, width = self._count_blocks(inputs.shape)
        groups = self.blocked.convolve(self._to_blocks(inputs, self.padding[0], block_counts), relu)
        result = groups.permute(0, 2, 3, 1).unflatten(3, (self.group_size, -1)).flatten(2, 3)[:, :, :width]
        # Autograd would forbid the next layer to write to a view.
        return result.permute(0, 3, 1, 2).contiguous(memory_format=CHANNELS_LAST).detach()

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size, accumulator: Tensor | None) -> Tensor:
        block_counts, width = self._count_blocks(shape)
        padded = _pad_channels_last(gradient.permute(0, 2, 3, 1), (0, 0, 0, -width % self.group_size))
        groups = padded.unflatten(2, (-1, self.group_size)).flatten(3).permute(0, 3, 1, 2)
        blocked_shape = torch.Size([shape[0], self.blocked.weight.shape[1], *block_counts])
        blocks = self.blocked.compute_input_gradient(groups, blocked_shape, None).permute(0, 2, 3, 1)
        padded = blocks.unflatten(3, (*self.block_size, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        result = _pad_channels_last(padded, [-size for size in self._get_padding(shape, self.padding[0], block_counts)])
        return accumulate_gradient(accumulator, result.permute(0, 3, 1, 2))
