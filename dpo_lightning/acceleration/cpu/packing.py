"""Replaces a network's layers with ones that are packed for oneDNN."""

import torch
from torch import nn

from dpo_lightning.acceleration.attention import SavedWeightsAttention, list_plain_attention
from dpo_lightning.acceleration.cpu.convolutions import PackedConv, join_for_cpu
from dpo_lightning.acceleration.cpu.linear import PackedLinear
from dpo_lightning.acceleration.fusion import join_convolutions, list_traced_modules, replace_layers


def pack_for_cpu(network: nn.Module) -> nn.Module:
    """Pack the convolutions, attention layers and, with AVX-512, linear layers, in place."""
    for traced in list_traced_modules(network):
        join_convolutions(traced, PackedConv.is_supported, join_for_cpu)
    # Without AVX-512, MKL's plain matrix product is faster than the packed one.
    pack_linear = torch.backends.cpu.get_cpu_capability() == "AVX512"
    attention_layers = list_plain_attention(network)

    def pack_layer(layer: nn.Module) -> nn.Module | None:
        if PackedConv.is_supported(layer):
            return PackedConv(layer)
        if pack_linear and type(layer) is nn.Linear:
            return PackedLinear(layer)
        return SavedWeightsAttention(layer) if layer in attention_layers else None

    return replace_layers(network, pack_layer)


def use_unfused_attention(network: nn.Module) -> nn.Module:
    """Turn timm's fused attention off, in place. On a CPU in bfloat16 it is slower than two matrix products."""
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]
    return network
