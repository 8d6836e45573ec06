"""Frozen GPU convolutions: cuDNN applies the bias, the residual sum and the ReLU inside each kernel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.acceleration.compiler import is_tracing
from dpo_lightning.acceleration.joined import CHANNELS_LAST, FrozenConv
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
        is_dense = isinstance(module, nn.Conv2d) and module.groups == 1 and module.dilation == (1, 1)
        return is_dense and FrozenConv.is_supported(module)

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
        rows, weight = _to_rows(gradient), self.weight.flatten(1)
        if accumulator is None:
            return _from_rows(rows @ weight, shape)
        # The compiler fuses a separate sum with the next mask. Eagerly, the product's kernel adds it.
        total = _to_rows(accumulator)
        return _from_rows(total + rows @ weight if is_tracing() else total.addmm_(rows, weight), shape)
