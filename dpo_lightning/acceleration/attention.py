"""Cheaper ways to compute the self-attention of timm's vision transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.acceleration.hooks import contains_hooks

MAX_SAVED_TOKENS = 300
"""Up to this many tokens, the attention weights take no more memory than a block's other saved tensors."""


def is_plain_attention(layer: nn.Module) -> bool:
    """Return whether `layer` is timm's `Attention`, with no norm, gate or hook."""
    class_path = f"{type(layer).__module__}.{type(layer).__name__}"
    children = {name for name, child in layer.named_children() if type(child) not in (nn.Identity, nn.Dropout)}
    return class_path == "timm.layers.attention.Attention" and children == {"qkv", "proj"} and not contains_hooks(layer)


class _AttentionWrapper(nn.Module):
    """Replaces an attention layer. Calls with a mask still go to the original."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(self, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if attn_mask is None and not is_causal:
            return self.compute_attention(tokens)
        return self.original(tokens, attn_mask=attn_mask, is_causal=is_causal)

    def compute_attention(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError


class ClassTokenAttention(_AttentionWrapper):
    """Computes the first token's output alone. Projecting one query is cheaper than projecting every key and value."""

    def compute_attention(self, tokens: Tensor) -> Tensor:
        original = self.original
        _, key_weight, value_weight = original.qkv.weight.unflatten(0, (3, original.num_heads, -1))
        query = original.qkv(tokens[:, 0]).unflatten(1, (3, original.num_heads, -1))[:, 0] * original.scale
        # The key bias shifts all scores equally, and the value bias has a total weight of 1.
        weights = (torch.einsum("bhd,hdc->bhc", query, key_weight) @ tokens.mT).softmax(-1)
        result = torch.einsum("bhc,hdc->bhd", weights @ tokens, value_weight).flatten(1)
        return original.proj(result if original.qkv.bias is None else result + original.qkv.bias.chunk(3)[2])[:, None]


def list_plain_attention(network: nn.Module) -> list[nn.Module]:
    """List the layers of `network` for which `is_plain_attention` holds, and that nothing has replaced."""
    replaced = [layer.original for layer in network.modules() if isinstance(layer, _AttentionWrapper)]
    return [layer for layer in network.modules() if is_plain_attention(layer) and layer not in replaced]


class TokenMajorAttention(_AttentionWrapper):
    """Splits the projection before it moves the heads' axis, which saves the backward pass a copy of its gradient."""

    def compute_attention(self, tokens: Tensor) -> Tensor:
        original = self.original
        parts = original.qkv(tokens).unflatten(2, (3, original.num_heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        result = F.scaled_dot_product_attention(queries, keys, values, scale=original.scale)
        return original.proj(result.transpose(1, 2).flatten(2))


class SavedWeightsAttention(_AttentionWrapper):
    """Saves the attention weights for the backward pass. The fused CPU kernel would recompute them."""

    def compute_attention(self, tokens: Tensor) -> Tensor:
        original = self.original
        if tokens.shape[1] > MAX_SAVED_TOKENS or not tokens.requires_grad:
            return original(tokens)
        return original.proj(
            _AttentionFunction.apply(original.qkv(tokens).unflatten(2, (3, original.num_heads, -1)), original.scale)
        )


class _AttentionFunction(torch.autograd.Function):
    """Maps (batch, tokens, 3, heads, width) to (batch, tokens, heads × width), with one copy in each direction."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, scale: float) -> Tensor:
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).clone(memory_format=torch.contiguous_format).flatten(1, 2)
        weights = queries.mul_(scale) @ keys.mT
        torch.softmax(weights, -1, out=weights)
        ctx.save_for_backward(queries, keys, values, weights)
        ctx.scale = scale
        return (weights @ values).unflatten(0, (len(qkv), -1)).transpose(1, 2).flatten(2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        queries, keys, values, weights = ctx.saved_tensors
        by_head = gradient.unflatten(2, (-1, values.shape[2])).transpose(1, 2).flatten(0, 1)
        scores = by_head @ values.mT
        torch.ops.aten._softmax_backward_data.out(scores, weights, -1, weights.dtype, grad_input=scores)
        qkv_gradient = values.new_empty(3, *values.shape)
        torch.bmm(scores, keys, out=qkv_gradient[0]).mul_(ctx.scale)
        torch.bmm(scores.mT, queries, out=qkv_gradient[1])
        torch.bmm(weights.mT, by_head, out=qkv_gradient[2])
        return qkv_gradient.unflatten(1, (len(gradient), -1)).permute(1, 3, 0, 2, 4), None
