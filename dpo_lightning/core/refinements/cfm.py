"""Clean Feature Mixup."""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dpo_lightning.core.component import BindContext, Range, broadcast_rows
from dpo_lightning.core.forward import ForwardPass, get_current_pass, get_hooks
from dpo_lightning.core.pixels import to_unit_range
from dpo_lightning.core.refinements.base import Refinement, RefinementLayer
from dpo_lightning.core.refinements.scaling import Scaling, ScalingLayer
from dpo_lightning.core.refinements.trial import Trial, append_layers, run_trial
from dpo_lightning.exceptions import InputError

SIDE_DIVISOR = 4
"""A convolution takes part if its output's side is at most the network input's side divided by this."""

_Features = dict[int, Tensor]
"""One model's clean outputs by layer index, each as (pool size, ..., channels)."""
_ModelKey = tuple[Sequence[int] | None, object]
"""The `members` of the CFM that refined a model, and a token that identifies that model."""
_LayerDraws = tuple[Tensor, Tensor, Tensor, Tensor]
"""A layer's clean features. Then for each row: whether it is mixed, its partner's index in them, and its ratios."""

_recorded_features: ContextVar[dict[_ModelKey, _Features] | None] = ContextVar("recorded_features", default=None)


@dataclass(frozen=True)
class CFM(Refinement):
    """Mix clean images' features into random layers (Clean Feature Mixup; Byun et al. 2023, arXiv:2305.14846).

    It applies to each linear layer, and to each convolution at a quarter of the input's side or less, that runs once
    per pass with the batch as its first dimension. torchvision's ViT thus mixes only in its MLPs and head. The layers
    are drawn for each copy, and the ratios for each channel, also of tokens. The clean features come from `pool_size`
    images of the data set, not from the batch, unless the attack is called without a data set. They take one forward
    pass for each batch, which counts as no gradient.

    Args:
        probability: The probability that a layer mixes, for each copy.
        max_ratio: The clean features' weight is drawn from U(0, `max_ratio`), for each copy and channel.
        pool_size: The number of clean images, at most 256. Their IDs alone select them from the data set.
    """

    probability: float = 0.1
    max_ratio: float = 0.75
    pool_size: int = 8
    ranges = {
        "probability": Range(0.0, 0.3, 0.05, limits=(0, 1), tensor="row"),
        "max_ratio": Range(0.25, 1.0, 0.25, limits=(0, 1), tensor="row"),
    }
    _integer_limits = {"pool_size": (1, 256)}

    def refine_model(self, model: nn.Module, examples: Tensor) -> int:
        model_key, layers = (self.members, object()), _list_mixed_layers(run_trial(model, examples), examples)
        return append_layers(
            model, {name: _Mixup(self, model_key, index, dim) for index, (name, dim) in enumerate(layers)}
        )

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        """Return the `tensor_fields`, and the `clean_features` of each member of the surrogate."""
        assert context.model is not None
        pixels = torch.stack([context.pool.get_image(name) for name in list(context.pool.indices)[: self.pool_size]])
        token = _recorded_features.set(features := dict[_ModelKey, _Features]())
        try:
            with torch.no_grad():
                context.model(to_unit_range(pixels.to(context.device)))
        finally:
            _recorded_features.reset(token)
        # Acceleration may change the order in which layers run, which must not change their draws.
        models = [dict(sorted(layers.items())) for (members, _), layers in features.items() if members == self.members]
        return super().get_bindings(context) | {"clean_features": models}


def _list_mixed_layers(trial: Trial, examples: Tensor) -> Iterator[tuple[str, int]]:
    """Yield the name of each module after which to mix, and its output's channel dimension."""
    # Mixing commutes with a batch norm. After it, the norm can still be folded into the convolution.
    norms = {
        call.node: call.name
        for call in trial.calls
        if type(call.module) is nn.BatchNorm2d and call.module.running_mean is not None
        if not any(get_hooks(call.module))
    }
    input_side = examples.shape[-1]
    for call in trial.calls:
        if call.shape[:1] != examples.shape[:1]:
            continue
        if isinstance(call.module, nn.Linear):
            yield call.name, -1
        elif isinstance(call.module, nn.Conv2d):
            if call.input_shape[1:2] == examples.shape[1:2]:  # The stem, whose input the classifier may have resized.
                input_side = call.input_shape[-1]
            if call.shape[-1] <= input_side // SIDE_DIVISOR:
                consumers = trial.consumers[call.node]
                yield (norms.get(consumers[0], call.name) if len(consumers) == 1 else call.name), 1


@dataclass(frozen=True)
class _Recording(Scaling):
    """The identity. It stores its input in `features`."""

    features: _Features = field(default_factory=dict)
    index: int = 0
    channel_dim: int = 1

    def compute_output(self, values: Tensor, in_place: bool) -> Tensor:
        self.features[self.index] = values.movedim(self.channel_dim, -1).clone(memory_format=torch.contiguous_format)
        return values if in_place else values.clone()


class _Mixing(Scaling):
    def compute_output(self, values: Tensor, in_place: bool) -> Tensor:
        if self.offsets is not None and self.offsets.shape[1:] != values.shape[1:]:
            raise InputError(
                f"CFM has clean features of shape {tuple(self.offsets.shape[1:])}, but a transformed copy's have "
                f"{tuple(values.shape[1:])}. Use a transform that keeps the size, or resize in the surrogate."
            )
        return super().compute_output(values, in_place)


def _draw_layers(current: ForwardPass, bound: CFM) -> dict[int, _LayerDraws]:
    """Draw for all layers of the next member at once. Separate draws would cost more than the mixing."""
    features: _Features = next(current.compute_once((CFM, bound.members), lambda: iter(vars(bound)["clean_features"])))
    rng, widths = current.create_rng("CFM"), [tensor.shape[-1] for tensor in features.values()]
    is_mixed = (rng.uniform(len(widths)) < broadcast_rows(bound.probability, 2)).unbind(1)
    partners = rng.integers(len(next(iter(features.values()))), len(widths)).unbind(1)
    ratios = (rng.uniform(sum(widths)) * broadcast_rows(bound.max_ratio, 2)).split(widths, 1)
    return dict(zip(features, zip(features.values(), is_mixed, partners, ratios, strict=True), strict=True))


class _Mixup(RefinementLayer[CFM], ScalingLayer):
    """Layer number `index` of the model whose layers share `model_key`."""

    def __init__(self, refinement: CFM, model_key: _ModelKey, index: int, channel_dim: int) -> None:
        super().__init__(refinement)
        self.model_key, self.index, self.channel_dim = model_key, index, channel_dim

    def create_scaling(self) -> Scaling | None:
        if (recorded := _recorded_features.get()) is not None:
            features = recorded.setdefault(self.model_key, {})
            return _Recording(1.0, features=features, index=self.index, channel_dim=self.channel_dim)
        if (current := get_current_pass()) is None:
            return None
        draws = current.compute_once(self.model_key, lambda: _draw_layers(current, self.get_bound()))
        clean, is_mixed, partner, ratios = draws[self.index]
        if current.copies.has_static_shapes:
            rows, ratios = None, ratios * is_mixed[:, None]
        elif len(rows := is_mixed.nonzero()[:, 0]):
            partner, ratios = partner[rows], ratios[rows]
        else:
            return None
        ratios = ratios.unflatten(1, (*[1] * (clean.ndim - 2), -1))
        offsets = clean[partner].mul_(ratios.to(clean.dtype))
        return _Mixing((1 - ratios).movedim(-1, self.channel_dim), offsets.movedim(-1, self.channel_dim), rows)
