"""Frozen CPU convolutions, with a backward pass for the input alone."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.acceleration.cpu.kernel import Kernel
from dpo_lightning.acceleration.fusion import ConvStep
from dpo_lightning.acceleration.joined import CHANNELS_LAST, FrozenConv, JoinedConvs, accumulate_gradient


class PackedConv(FrozenConv):
    """A frozen convolution that is packed for oneDNN in both directions. A ReLU saves a boolean mask."""

    is_in_place = True

    def __init__(self, conv: nn.Module) -> None:
        super().__init__(conv)
        bias = None if self.bias is None else self.bias.detach()
        self.kernel = Kernel(self.weight.detach(), bias, self.padding, self.stride, self.dilation, self.groups)
        self.backward_kernel: Kernel | None = None

    def convolve(self, inputs: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        return self.kernel(inputs, relu, residual)

    def create_mask(self, output: Tensor) -> Tensor:
        return output.bool()

    def apply_mask(self, gradient: Tensor, mask: Tensor, in_place: bool) -> Tensor:
        # torch converts the mask to floats, which is faster from int8 and in cache-sized slices.
        size, result = 2**18 * torch.get_num_threads(), gradient if in_place else torch.empty_like(gradient)
        slices = (part.permute(0, 2, 3, 1).view(-1).split(size) for part in (gradient, mask.view(torch.int8), result))
        for values, factors, products in zip(*slices, strict=True):
            torch.mul(values, factors, out=products)
        return result

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size, accumulator: Tensor | None) -> Tensor:
        weight = self.kernel.weight
        (stride, other_stride), (kernel, other_kernel) = self.stride, weight.shape[2:]
        padding, other_padding = self.padding
        is_regular = (stride, kernel, padding) == (other_stride, other_kernel, other_padding) and padding < kernel
        is_faster = 1 in (stride, kernel) or shape[1] <= 4
        if not (is_regular and is_faster and self.groups == 1 and self.dilation == (1, 1)):
            return super().compute_input_gradient(gradient, shape, accumulator)
        # The gradient is itself a convolution, so it can be packed too. A strided stem has too few
        # input channels to fill a vector register: each of its stride² phases becomes a channel,
        # and zero channels make up 16.
        taps, extra_channels = -(-kernel // stride), 4 - shape[1] if stride == 2 else 0
        if self.backward_kernel is None:
            if kernel > 1:
                weight = F.pad(weight, (0, taps * stride - kernel) * 2 + (0, extra_channels))
                weight = F.pixel_unshuffle(weight, stride).flip(2, 3)
            margin = taps - 1 - (padding if stride == 1 else 0)
            self.backward_kernel = Kernel(weight.transpose(0, 1), None, [margin] * 2, [1, 1], [1, 1], 1)
        if stride == 1:
            return self.backward_kernel(gradient, accumulator=accumulator)
        result = self.backward_kernel(gradient)
        if kernel == 1:  # It reads only the first phase.
            accumulator = (
                torch.empty(shape, dtype=gradient.dtype, memory_format=CHANNELS_LAST).zero_()
                if accumulator is None
                else accumulator
            )
            accumulator[:, :, ::stride, ::stride].add_(result)
            return accumulator
        result = F.pixel_shuffle(result, stride)
        below, right = (shape[axis] + padding - result.shape[axis] for axis in (2, 3))
        return accumulate_gradient(accumulator, F.pad(result, (-padding, right, -padding, below, 0, -extra_channels)))


def join_for_cpu(steps: Sequence[ConvStep]) -> JoinedConvs:
    """Create the layer of a sequence."""
    return JoinedConvs(steps, [PackedConv(step.conv) for step in steps])
