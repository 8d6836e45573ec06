"""Finds a plain vision transformer's blocks, and exposes the attention probabilities that fused kernels hide."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.core.forward import list_layers, unwrap_layer
from dpo_lightning.exceptions import InputError

_BLOCK_CHILDREN = {
    "timm.layers.attention.Attention": ("attn", "attn"),
    "torch.nn.modules.activation.MultiheadAttention": ("self_attention", "dropout"),
}
"""For each class of attention layer: its name in the block, and the child whose output is the attention branch's."""


class _ExplicitAttention(nn.MultiheadAttention):
    """A converted self-attention layer of torchvision. Its `qkv` and `attn_drop` see the same tensors as timm's."""

    qkv: nn.Module
    attn_drop: nn.Module

    def forward(self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool) -> tuple[Tensor, None]:  # type: ignore[override]
        qkv = self.qkv(F.linear(query, self.in_proj_weight, self.in_proj_bias))
        queries, keys, values = qkv.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        weights = self.attn_drop(((queries * self.head_dim**-0.5) @ keys.mT).softmax(-1))
        return F.linear((weights @ values).transpose(1, 2).flatten(2), self.out_proj.weight, self.out_proj.bias), None


class _ProbabilityLayers(nn.Sequential):
    """What is applied to the attention probabilities: the original dropout, and refinements' layers."""


class TransformerBlock(NamedTuple):
    """A block of a plain ViT.

    Attributes:
        module: The block. It has a child `mlp`.
        attention: Its attention layer. After `expose_probabilities`, its child `qkv` returns (B, tokens, 3 × width).
        output_name: The child whose output is the attention branch's.
    """

    module: nn.Module
    attention: Any
    output_name: str

    def expose_probabilities(self) -> nn.Sequential:
        """Make the attention compute its probabilities, and return the editable sequence of layers that they pass."""
        attention = self.attention
        if type(attention) is nn.MultiheadAttention:
            attention.__class__ = _ExplicitAttention
            attention.qkv, attention.attn_drop = nn.Identity(), nn.Identity()
        attention.fused_attn = False
        if not isinstance(attention.attn_drop, _ProbabilityLayers):
            attention.attn_drop = _ProbabilityLayers(attention.attn_drop)
        layers: nn.Sequential = attention.attn_drop
        return layers


def _match_block(module: Any) -> TransformerBlock | None:
    children = dict(module.named_children())
    for class_path, (name, output_name) in _BLOCK_CHILDREN.items():
        if {name, output_name, "mlp"} <= children.keys():
            _, attention = unwrap_layer(name, children[name])
            cls = nn.MultiheadAttention if type(attention) is _ExplicitAttention else type(attention)
            if f"{cls.__module__}.{cls.__name__}" == class_path and getattr(attention, "batch_first", True):
                return TransformerBlock(module, attention, output_name)
    return None


def list_encoders(model: nn.Module, method: str) -> list[list[TransformerBlock]]:
    """Return the blocks of each ViT in `model`, in order.

    Raises:
        InputError: If there is none. The message names `method`.
    """
    encoders: dict[str, list[TransformerBlock]] = {}
    for name, current_name, module in list_layers(model):
        if block := _match_block(unwrap_layer(current_name, module)[1]):
            encoders.setdefault(name.rpartition(".")[0], []).append(block)
    if not encoders:
        raise InputError(
            f"{method} needs a plain vision transformer of timm or torchvision, but the surrogate has none of their "
            f"attention blocks. Remove {method}, or use a surrogate such as vit_base_patch16_224."
        )
    return list(encoders.values())
