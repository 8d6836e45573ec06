"""Replaces a network's layers with ones that are faster on a GPU."""

from collections import Counter
from collections.abc import Sequence

from torch import nn

from dpo_lightning.acceleration.attention import TokenMajorAttention, list_plain_attention
from dpo_lightning.acceleration.cuda.convolutions import CudnnConv
from dpo_lightning.acceleration.cuda.pooling import StemPool
from dpo_lightning.acceleration.cuda.stem import SpaceToDepthConv
from dpo_lightning.acceleration.fusion import ConvStep, join_convolutions, list_traced_modules, replace_layers
from dpo_lightning.acceleration.joined import JoinedConvs


def join_for_cuda(steps: Sequence[ConvStep]) -> JoinedConvs:
    """Create the layer of a sequence. A shortcut's bias moves into the sum's convolution, which saves a kernel."""
    layers = [
        (SpaceToDepthConv if step.residual is None and SpaceToDepthConv.is_supported(step.conv) else CudnnConv)(
            step.conv
        )
        for step in steps
    ]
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
    """Join the convolutions that were traced, and replace the stem and the attention layers, in place."""
    for traced in list_traced_modules(network):
        join_convolutions(traced, CudnnConv.is_supported, join_for_cuda)
    attention_layers = list_plain_attention(network)

    def pack_layer(layer: nn.Module) -> nn.Module | None:
        if layer in attention_layers:
            return TokenMajorAttention(layer)
        return next((cls(layer) for cls in (SpaceToDepthConv, StemPool) if cls.is_supported(layer)), None)

    return replace_layers(network, pack_layer)
