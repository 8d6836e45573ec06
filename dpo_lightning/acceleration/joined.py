"""Sequences of frozen convolutions, sums and ReLUs, with one backward pass for the inputs alone."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dpo_lightning.acceleration.fusion import ConvStep, ReplacementLayer
from dpo_lightning.core.refinements.scaling import ScalingChain

CHANNELS_LAST = torch.channels_last


class FrozenConv(ReplacementLayer):
    """The base of a device's convolution kernels. All activations and gradients are channels-last."""

    is_in_place: ClassVar[bool]
    """Whether `convolve` overwrites its residual. Otherwise no output is overwritten, so `create_mask` may keep it."""

    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    @staticmethod
    def is_supported(module: nn.Module) -> bool:
        """Return whether `module` is an `nn.Conv2d` with numeric zero padding."""
        return type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str)

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute the original convolution."""
        return _StepsFunction.apply([(self, ConvStep(self, relu=False, source=0))], inputs)

    def convolve(self, inputs: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        """Compute `relu(conv(inputs) + residual)`, where the sum and the ReLU are optional."""
        raise NotImplementedError

    def create_mask(self, output: Tensor) -> Tensor:
        """Return what `apply_mask` needs of a ReLU's `output`."""
        raise NotImplementedError

    def apply_mask(self, gradient: Tensor, mask: Tensor, in_place: bool) -> Tensor:
        """Compute a ReLU's backward pass. With `in_place`, it may overwrite `gradient`."""
        raise NotImplementedError

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size, accumulator: Tensor | None) -> Tensor:
        """Compute the gradient of an input of `shape`, plus `accumulator` if it is set, which it may overwrite."""
        placeholder = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=CHANNELS_LAST)
        options = (self.stride, self.padding, self.dilation, False, [0, 0], self.groups, [True, False, False])
        result = torch.ops.aten.convolution_backward(gradient, placeholder, self.weight, None, *options)[0]
        return accumulate_gradient(accumulator, result)


def accumulate_gradient(accumulator: Tensor | None, term: Tensor) -> Tensor:
    """Add `term` in place to `accumulator`, where None means 0."""
    return term.contiguous(memory_format=CHANNELS_LAST) if accumulator is None else accumulator.add_(term)


class JoinedConvs(nn.Module):
    """A sequence of convolutions of which only the last one's output is used elsewhere.

    Args:
        steps: The sequence.
        layers: The kernels of each step's convolution.
    """

    def __init__(self, steps: Sequence[ConvStep], layers: Sequence[FrozenConv]) -> None:
        super().__init__()
        self.steps, self.layers = list(zip(layers, steps, strict=True)), nn.ModuleList(layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the last step's output."""
        return _StepsFunction.apply(self.steps, *inputs)


class _StepsFunction(torch.autograd.Function):
    """No other code sees the intermediate values, so sums work in place, and a ReLU saves only its mask."""

    @staticmethod
    def forward(ctx: Any, steps: Sequence[tuple[FrozenConv, ConvStep]], *inputs: Tensor) -> Tensor:
        values = {index: x.contiguous(memory_format=CHANNELS_LAST) for index, x in enumerate(inputs)}
        indexed_steps = list(enumerate(steps, len(inputs)))
        last_reader = {read: index for index, (_, step) in indexed_steps for read in (step.source, step.residual)}
        masks, ctx.records = [], []
        for index, (layer, step) in indexed_steps:
            chain, residual_chain, residual = ScalingChain(step.scalings), ScalingChain(step.residual_scalings), None
            if step.residual is not None:
                is_shared = step.residual in (*range(len(inputs)), step.source) or last_reader[step.residual] > index
                residual = residual_chain.compute_output(values[step.residual], layer.is_in_place and not is_shared)
                if layer.is_in_place and is_shared and not residual_chain.changes_values:
                    residual = residual.clone()
            if chain.changes_values:
                result = chain.compute_output(layer.convolve(values[step.source]), in_place=True)
                result = result if residual is None else result.add_(residual)
                result = result.relu_() if step.relu else result
            else:
                result = layer.convolve(values[step.source], step.relu, residual)
            masks.append(layer.create_mask(result) if step.relu and any(ctx.needs_input_grad) else None)
            ctx.records.append((index, layer, step, values[step.source].shape, chain, residual_chain))
            values = {read: x for read, x in values.items() if last_reader[read] > index} | {index: result}
        ctx.save_for_backward(*masks)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        last_index = ctx.records[-1][0]
        gradients = {last_index: gradient.contiguous(memory_format=CHANNELS_LAST)}
        for record, mask in zip(reversed(ctx.records), reversed(ctx.saved_tensors), strict=True):
            index, layer, step, shape, chain, residual_chain = record
            gradient, is_private = gradients.pop(index), index != last_index  # Autograd may share the last one.
            if mask is not None:
                gradient, is_private = layer.apply_mask(gradient, mask, is_private), True
            scaled = chain.compute_input_gradient(gradient, in_place=is_private and step.residual is None)
            gradients[step.source] = layer.compute_input_gradient(scaled, shape, gradients.get(step.source))
            if step.residual is not None:
                gradient = residual_chain.compute_input_gradient(gradient, in_place=is_private)
                gradients[step.residual] = accumulate_gradient(gradients.get(step.residual), gradient)
        return None, *(gradients[index] for index in range(len(gradients)))
