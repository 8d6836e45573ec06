"""One pass through the surrogate: what layers inside it can read and record, and loss scaling around it."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dpo_lightning.core.component import Component
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.rng import BatchRng

Model = Callable[[Tensor], Tensor]
"""Maps images in [0, 1], (B, 3, H, W), to logits, (B, classes)."""

LOSS_SCALE = 256.0
"""In float16, each copy's largest output gradient is scaled to this. Inner gradients from 2e-7 to 256 times that
largest one then have full precision."""


@dataclass
class ForwardPass:
    """The context of one call of the surrogate, which a `PassLayer` inside it reads.

    To keep a tensor until the next gradient, read `previous_state[len(state)]` if there is one, and append to `state`.

    Attributes:
        copies: The identity of each row of the input.
        components: The attack's bound refinements.
        previous_state: The `state` of each row's previous pass. It is empty in the first.
        edit_features: Replaces a tapped layer's output, given its index in `features`.
        feature_limit: The pass ends, without logits, once it has recorded this many features.
        clean_features: The features of the same copies of the clean images, if a refinement needs them.
        clean_limit: If set, this is the pass that fills `clean_features`, and it ends once it has this many.
        state: What layers keep for the next pass, in their order of execution. Each has a row for each input row.
        features: The outputs of the tapped layers, in their order of execution.
    """

    copies: CopyBatch
    components: Sequence[Component] = ()
    previous_state: Sequence[Tensor] = ()
    edit_features: Callable[[int, Tensor], Tensor] | None = None
    feature_limit: int | None = None
    clean_features: list[Tensor] = field(default_factory=list)
    clean_limit: int | None = None
    state: list[Tensor] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    _rng_counts: Counter[str] = field(default_factory=Counter)
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    def create_rng(self, label: str = "model") -> BatchRng:
        """Create a generator with a stream for each row, independent of all others that this pass creates.

        Its draws depend on `label`, and on the number of earlier calls with that label.
        """
        self._rng_counts[label] += 1
        return self.copies.create_shared_rng(label, self.copies.step, self.copies.index, self._rng_counts[label])

    def exchange_clean_features(self, features: Tensor) -> Tensor | None:
        """Record a layer's `features` in the clean pass, and return them in the gradient's pass. Otherwise None."""
        if self.clean_limit is None:
            return self.clean_features.pop(0) if self.clean_features else None
        self.clean_features.append(features)
        if len(self.clean_features) == self.clean_limit:
            raise _FeaturesCompleteError
        self.clean_features[-1] = features.clone()  # The next layer may work in place.
        return None

    def compute_once[Value](self, key: Hashable, function: Callable[[], Value]) -> Value:
        """Return the result of this pass's first call with `key`, so that many layers can share one large draw."""
        if key not in self._cache:
            self._cache[key] = function()
        value: Value = self._cache[key]
        return value

    def get_bound[Part: Component](self, component: Part) -> Part:
        """Return the attack's refinement of the same class and `members`, with this candidate's values."""
        members = getattr(component, "members", None)
        matches = (item for item in self.components if isinstance(item, type(component)))
        return next((item for item in matches if getattr(item, "members", None) == members), component)


_current_pass: ContextVar[ForwardPass | None] = ContextVar("current_pass", default=None)


def get_current_pass() -> ForwardPass | None:
    """Return the pass that is running, or None outside an attack, as when a model is being validated."""
    return _current_pass.get()


def get_current_values[Part: Component](component: Part) -> Part:
    """Return `component` as the current pass binds it, or as it is outside a pass."""
    current = get_current_pass()
    return component if current is None else current.get_bound(component)


class PassLayer(nn.Module):
    """The base of layers that read `get_current_pass()` or define their own backward pass.

    Acceleration never traces into such a layer, but still fuses the layers around it.
    """

    uses_clean_features: ClassVar[bool] = False
    """Whether it calls `exchange_clean_features` once in each pass."""


class OutputWrapper(nn.Module):
    """Applies `layer` to the output of the module `wrapped`. `list_layers` hides this wrapper from layer names."""

    def __init__(self, wrapped: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.wrapped, self.layer = wrapped, layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(self.wrapped(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        """Expose the public attributes of `wrapped`, since a network may read them, as in `self.fc.weight`."""
        is_own = name.startswith("_") or name in ("wrapped", "layer")
        return super().__getattr__(name) if is_own else getattr(self.wrapped, name)


def unwrap_layer(name: str, module: nn.Module) -> tuple[str, nn.Module]:
    """Return the current name and the module inside any `OutputWrapper` wrappers of `module`, whose name is `name`."""
    return unwrap_layer(f"{name}.wrapped", module.wrapped) if isinstance(module, OutputWrapper) else (name, module)


def list_layers(model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Yield each module's name in the user's model, its current name, and the module. Of wrappers, the outermost."""
    for name, module in model.named_modules():
        if name and not name.endswith(".wrapped"):
            yield name.replace(".wrapped", ""), name, module


def append_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Apply `layer` to the output of the module with the current name `name`, in place."""
    model.set_submodule(name, OutputWrapper(model.get_submodule(name), layer))


def get_hooks(module: nn.Module) -> Iterator[Any]:
    """Yield the forward and backward hooks of `module` itself."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks):
        yield from hooks.values()


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Copy a module's structure, frozen. The copy shares the hooks and the weights' storage, so do not write to it."""
    shared: dict[int, object] = {id(hook): hook for layer in module.modules() for hook in get_hooks(layer)}
    shared |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in module.parameters()}
    return copy.deepcopy(module, shared)


@contextmanager
def evaluation_mode(model: Model) -> Iterator[None]:
    """Run a module in eval mode within the block, and then restore each submodule's mode and buffers.

    The block sees copies of the buffers, since some layers, such as quantization observers, update them in eval mode.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    training = [module for module in modules if getattr(module, "training", False)]
    buffers = [
        (module._buffers, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    try:
        for module in training:
            module.training = False  # An override of `train()` can have side effects, such as merging weights.
        for table, name, _, substitute in buffers:
            table[name] = substitute
        yield
    finally:
        for module in training:
            module.training = True
        for table, name, buffer, substitute in buffers:
            if table[name] is substitute:  # A buffer that the module has replaced is a cache, whose key it keeps.
                table[name] = buffer


class _FeaturesCompleteError(Exception):
    """Ends a pass whose later layers are not needed."""


class FeatureTap(PassLayer):
    """Records its input in the current pass."""

    def forward(self, features: Tensor) -> Tensor:
        if (current := get_current_pass()) is None:
            return features
        if current.edit_features:
            features = current.edit_features(len(current.features), features)
        current.features.append(features)
        if len(current.features) == current.feature_limit:
            raise _FeaturesCompleteError
        return features.clone()  # The next layer may work in place.


class ModelOutput(NamedTuple):
    """The surrogate's float32 `logits`, (B, classes), and the outputs of the loss's `feature_layers`, (B, ...) each."""

    logits: Tensor
    features: list[Tensor]


class _EditGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, edit: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.edit = edit
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.edit(gradient), None


def edit_gradient(values: Tensor, edit: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a view of `values` whose gradient passes through `edit`. Autograd forbids writing to that view."""
    return _EditGradient.apply(values, edit)


class _ScaleGradients(torch.autograd.Function):
    """The identity. Its backward pass scales each row to `LOSS_SCALE`, and appends the factors, (B,), to `scales`."""

    @staticmethod
    def forward(ctx: Any, scales: list[Tensor], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.scales = scales
        return tuple(output.view_as(output) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        maxima = torch.stack([gradient.flatten(1).abs().amax(1) for gradient in gradients]).amax(0)
        ctx.scales.append(LOSS_SCALE / maxima.clamp(min=1e-30))
        return None, *(multiply_rows(gradient, ctx.scales[-1]) for gradient in gradients)


def multiply_rows(values: Tensor, factors: Tensor) -> Tensor:
    """Multiply each row of `values`, (B, ...), by its entry of `factors`, (B,)."""
    return values * factors.view(-1, *[1] * (values.ndim - 1))


def needs_loss_scale(model: Model) -> bool:
    """Return whether any part of `model` computes in float16, in which a confident image's gradient underflows."""
    return isinstance(model, nn.Module) and any(weight.dtype == torch.float16 for weight in model.parameters())


def run_model(
    model: Model, images: Tensor, forward_pass: ForwardPass, scale_loss: bool
) -> tuple[ModelOutput, list[Tensor]]:
    """Call `model` within `forward_pass`.

    With `scale_loss`, the backward pass is scaled for each row, and the scale is undone in float32 at `images`. An
    overflow gives a non-finite gradient, which the attack counts as a bad step.

    Returns:
        The output, and a list to which a scaled backward pass appends its factors.
    """
    inputs, scales = images.view_as(images), list[Tensor]()  # The hook below must not stay on the caller's tensor.
    logits = images.new_zeros(len(images), 1)
    token = _current_pass.set(forward_pass)
    try:
        with suppress(_FeaturesCompleteError):
            logits = model(inputs).float()
    finally:
        _current_pass.reset(token)
    features = [tensor.float() for tensor in forward_pass.features]
    if scale_loss and inputs.requires_grad:
        logits, *features = _ScaleGradients.apply(scales, logits, *features)
        inputs.register_hook(lambda gradient: multiply_rows(gradient, 1 / scales[-1]))
    return ModelOutput(logits, features), scales
