"""Frozen GPU convolutions: cuDNN applies the bias, the residual sum and the ReLU inside each kernel."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.acceleration.fusion import ConvStep, join_convolutions, list_traced_modules, replace_layers
from dpo_lightning.acceleration.joined import CHANNELS_LAST, FrozenConv, JoinedConvs, accumulate_gradient
from dpo_lightning.core.chunking import is_out_of_memory


def _get_output_shape(inputs: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> tuple[int, ...]:
    sides = ((inputs.shape[i + 2] + 2 * padding[i] - weight.shape[i + 2]) // stride[i] + 1 for i in range(2))
    return len(inputs), len(weight), *sides


@torch.library.custom_op("dpo_lightning::convolve_relu", mutates_args=(), tags=(torch.Tag.needs_fixed_stride_order,))
def convolve_relu(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
) -> Tensor:
    """Compute `relu(conv(inputs) + residual)` in one cuDNN kernel, or in three plain ones if cuDNN refuses."""
    geometry = (stride, padding, (1, 1), 1)
    try:
        if inputs.is_cuda and residual is None:
            return torch.cudnn_convolution_relu(inputs, weight, bias, *geometry)
        if (
            inputs.is_cuda
            and residual is not None
            and residual.shape == _get_output_shape(inputs, weight, stride, padding)
        ):
            residual = residual.contiguous(memory_format=CHANNELS_LAST)
            return torch.cudnn_convolution_add_relu(inputs, weight, residual, 1, bias, *geometry)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
    output = F.conv2d(inputs, weight, bias, *geometry).contiguous(memory_format=CHANNELS_LAST)
    return (output if residual is None else output.add_(residual)).relu_()


@convolve_relu.register_fake
def _allocate_output(
    inputs: Tensor, weight: Tensor, bias: object, residual: object, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    shape = _get_output_shape(inputs, weight, stride, padding)
    return torch.empty(shape, dtype=inputs.dtype, device=inputs.device, memory_format=CHANNELS_LAST)


def _to_rows(values: Tensor) -> Tensor:
    """View a channels-last tensor, (B, C, H, W), as a matrix, (B·H·W, C)."""
    return values.permute(0, 2, 3, 1).flatten(0, 2)


def _from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.unflatten(0, (shape[0], *shape[2:])).permute(0, 3, 1, 2)


class CudnnConv(FrozenConv):
    """A frozen, dense convolution on a GPU. A ReLU's output serves as its mask, which costs no kernel."""

    is_in_place = False

    @staticmethod
    def is_supported(module: nn.Module) -> bool:
        """Return whether `module` is an `nn.Conv2d` with numeric zero padding, and without groups or dilation."""
        return FrozenConv.is_supported(module) and (module.groups, module.dilation) == (1, (1, 1))

    def convolve(self, inputs: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        if relu:
            return convolve_relu(inputs, self.weight, self.bias, residual, self.stride, self.padding)
        return F.conv2d(inputs, self.weight, self.bias, self.stride, self.padding)

    def create_mask(self, output: Tensor) -> Tensor:
        return output

    def apply_mask(self, gradient: Tensor, mask: Tensor, in_place: bool) -> Tensor:
        return _from_rows(torch.ops.aten.threshold_backward(_to_rows(gradient), _to_rows(mask), 0), mask.shape)

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size, accumulator: Tensor | None) -> Tensor:
        if (*self.weight.shape[2:], *self.stride, *self.padding) != (1, 1, 1, 1, 0, 0):
            return super().compute_input_gradient(gradient, shape, accumulator)
        # A matrix product adds the shortcut's gradient in the same kernel.
        factors = _to_rows(gradient), self.weight.flatten(1)
        return _from_rows(torch.mm(*factors) if accumulator is None else _to_rows(accumulator).addmm_(*factors), shape)


class SpaceToDepthConv(CudnnConv):
    """A strided convolution on an image's few channels, as a stride-1 convolution on blocks of stride × stride pixels.

    Tensor cores need a multiple of 8 channels. A ResNet's 7×7 stem becomes 4×4 on 16, and a ViT's patches 1×1 on 768.
    """

    def __init__(self, conv: nn.Module) -> None:
        super().__init__(conv)
        self.block_side, self.channel_count = self.stride[0], self.weight.shape[1]
        self.channel_count += -self.channel_count % (8 // math.gcd(8, self.block_side**2))
        self.blocked = CudnnConv(conv)
        self.blocked.stride, self.blocked.padding = (1, 1), (0, 0)
        block_count = -(-self.weight.shape[2] // self.block_side)
        self.blocked.weight = nn.Parameter(self._to_blocks(self.weight, 0, [block_count] * 2), requires_grad=False)

    @staticmethod
    def is_supported(module: nn.Module) -> bool:
        """Return whether `module` is a plain, square, strided convolution on at most four channels."""
        if not (isinstance(module, nn.Conv2d) and CudnnConv.is_supported(module)):
            return False
        is_square = all(len(set(pair)) == 1 for pair in (module.kernel_size, module.stride, module.padding))
        return is_square and module.in_channels <= 4 and module.stride[0] > 1

    def _count_blocks(self, shape: Sequence[int]) -> list[int]:
        margin, block_count = 2 * self.padding[0] - self.weight.shape[2], self.blocked.weight.shape[2]
        return [(side + margin) // self.block_side + block_count for side in shape[2:]]

    def _get_padding(self, shape: Sequence[int], offset: int, block_counts: Sequence[int]) -> list[int]:
        """Return the `F.pad` argument that extends (B, H, W, C) to whole blocks, for a `shape` of (B, C, H, W)."""
        below, right = (block_counts[i] * self.block_side - shape[i + 2] - offset for i in range(2))
        return [0, self.channel_count - shape[1], offset, right, offset, below]

    def _to_blocks(self, values: Tensor, offset: int, block_counts: Sequence[int]) -> Tensor:
        padded = F.pad(values.permute(0, 2, 3, 1), self._get_padding(values.shape, offset, block_counts))
        blocks = padded.unflatten(2, (-1, self.block_side)).unflatten(1, (-1, self.block_side)).transpose(2, 3)
        return blocks.contiguous().flatten(3).permute(0, 3, 1, 2)

    def convolve(self, inputs: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        blocks = self._to_blocks(inputs, self.padding[0], self._count_blocks(inputs.shape))
        return self.blocked.convolve(blocks, relu, residual)

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size, accumulator: Tensor | None) -> Tensor:
        block_counts = self._count_blocks(shape)
        blocked_shape = torch.Size([shape[0], self.blocked.weight.shape[1], *block_counts])
        blocks = self.blocked.compute_input_gradient(gradient, blocked_shape, None).permute(0, 2, 3, 1)
        padded = blocks.unflatten(3, (self.block_side, self.block_side, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        result = F.pad(padded, [-size for size in self._get_padding(shape, self.padding[0], block_counts)])
        return accumulate_gradient(accumulator, result.permute(0, 3, 1, 2))


def join_for_cuda(steps: Sequence[ConvStep]) -> JoinedConvs:
    """Create the layer of a sequence. A shortcut's bias moves into the sum's convolution, which saves a kernel."""
    layers = [(SpaceToDepthConv if SpaceToDepthConv.is_supported(s.conv) else CudnnConv)(s.conv) for s in steps]
    read_counts = Counter(index for step in steps for index in (step.source, step.residual) if index is not None)
    input_count = len(read_counts) - len(steps) + 1  # Every value is read, except the last.
    for step, layer in zip(steps, layers, strict=True):
        if step.residual is None or step.residual < input_count or read_counts[step.residual] > 1:
            continue
        shortcut_step, shortcut = steps[step.residual - input_count], layers[step.residual - input_count]
        scalings = (*step.scalings, *step.residual_scalings, *shortcut_step.scalings)
        is_linear = not shortcut_step.relu and all(scaling.is_gradient_only for scaling in scalings)
        if (
            is_linear
            and type(layer) is type(shortcut) is CudnnConv
            and layer.bias is not None
            and shortcut.bias is not None
        ):
            layer.bias, shortcut.bias = nn.Parameter(layer.bias + shortcut.bias, requires_grad=False), None
    return JoinedConvs(steps, layers)


def pack_for_cuda(network: nn.Module) -> nn.Module:
    """Join a traced network's convolutions, and reshape the first convolution for tensor cores, in place."""
    for traced in list_traced_modules(network):
        join_convolutions(traced, CudnnConv.is_supported, join_for_cuda)
    return replace_layers(
        network, lambda layer: SpaceToDepthConv(layer) if SpaceToDepthConv.is_supported(layer) else None
    )
