"""The interface of a transform: hold parameters z, draw θ, apply θ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Component
from dpo_lightning.core.copies import Copy, CopyBatch
from dpo_lightning.core.pool import ImagePool, ResidentPool


class CopyLoss(Protocol):
    """The attack's loss, summed over transformed copies. Each call counts as one pass for each copy."""

    def __call__(self, transformed: Tensor, rows: Tensor | Sequence[int] | None = None) -> Tensor:
        """Compute the loss. `rows` gives each copy's row in the chunk, or -1 for padding. Unset means all rows."""


class Transform(Component, ABC):
    """A random input transform, 𝒯(z) in the paper, that draws for one copy at a time.

    Write a subclass as a frozen dataclass with `draw` and `apply`. Its fields are the parameters, their defaults are
    the official values, and `ranges` lists those that `optimize` and `sweep` may vary. `ImageTransform` is simpler,
    and `BatchTransform` is faster on a GPU.
    """

    @abstractmethod
    def draw(self, copy: Copy) -> Any:
        """Draw θ for one copy, from `copy.rng` and from no other source of randomness."""

    @abstractmethod
    def apply(self, images: Tensor, draws: Sequence[Any]) -> Tensor:
        """Transform each of `images`, (B, 3, H, W) on the [0, 1] scale, by its draw. The result is not clipped."""

    def draw_batch(self, copies: CopyBatch) -> Any:
        """Draw θ for a chunk of copies. The attack calls this, and passes the result to `refine` and `apply_batch`."""
        return [self.draw(copy) for copy in copies.unbind()]

    def apply_batch(self, images: Tensor, draws: Any) -> Tensor:
        """Transform `images`, (B, 3, H, W), by the result of `draw_batch`."""
        return self.apply(images, draws)

    @property
    def is_batched(self) -> bool:
        """Whether the transform runs no Python for each copy, so that a step can be compiled."""
        return False

    @property
    def copies(self) -> int:
        """The default N: the official number of copies in a step."""
        return 20

    @property
    def group(self) -> int:
        """How many consecutive copies have their logits averaged before one loss."""
        return 1

    @property
    def passes(self) -> int:
        """The maximum number of passes through the surrogate for one copy, including those in `refine`."""
        return 1

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        """Return no tensors: per-copy code reads the fields as numbers."""
        return {}

    def prepare(self, pool: ImagePool) -> None:
        """Load or validate what the transform needs. It is called before each batch."""

    def refine(self, images: Tensor, draws: Any, loss: CopyLoss) -> Any:
        """Return the draws, improved with the surrogate's `loss`, before they are applied to `images`."""
        return draws

    def smooth(self, gradient: Tensor) -> Tensor:
        """Filter the gradient, (B, 3, H, W), after it is summed over each image's copies."""
        return gradient


class ImageTransform(Transform):
    """A transform that is written for one image at a time: define `draw` and `apply_one`."""

    @abstractmethod
    def apply_one(self, image: Tensor, draw: Any) -> Tensor:
        """Transform one image, (3, H, W) on the [0, 1] scale, by its draw. It must be differentiable."""

    def apply(self, images: Tensor, draws: Sequence[Any]) -> Tensor:
        """Call `apply_one` on each of `images`, (B, 3, H, W)."""
        return torch.stack([self.apply_one(*pair) for pair in zip(images.unbind(), draws, strict=True)])


class BatchTransform(Transform):
    """A transform that handles a whole chunk with tensor operations: define `draw_batch` and `apply_batch`.

    Within those methods, a tunable float field is a scalar tensor, so a search changes it without compiling again. They
    must not read a tensor's value on the host, or give a tensor a shape that depends on a draw.

    Examples:
        >>> class Darken(dpo.BatchTransform):
        ...     def draw_batch(self, copies):
        ...         return copies.rng.uniform(1, 1, 1)
        ...
        ...     def apply_batch(self, images, draws):
        ...         return images * draws
        >>> adversarial = dpo.TransferAttack(model, Darken(), steps=2)(images, labels)
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if ignored := sorted({"draw", "apply", "apply_one"} & set(vars(cls))):
            raise TypeError(
                f"{cls.__name__} extends a BatchTransform, so the attack would not call its {' or '.join(ignored)}. "
                "Override draw_batch and apply_batch, or extend ImageTransform."
            )

    @abstractmethod
    def draw_batch(self, copies: CopyBatch) -> Any:
        """Draw θ for each of `copies` from `copies.rng`, as tensors with a row for each copy."""

    @abstractmethod
    def apply_batch(self, images: Tensor, draws: Any) -> Tensor:
        """Transform `images`, (B, 3, H, W) on the [0, 1] scale, by the result of `draw_batch`."""

    def draw(self, copy: Copy) -> Copy:
        """Defer the draw to `apply`. These two let a per-copy transform call a batched one."""
        return copy

    def apply(self, images: Tensor, draws: Sequence[Copy]) -> Tensor:
        """Draw for the copies that `draw` returned, and transform `images`, (B, 3, H, W)."""
        pool = draws[0].pool
        if not (isinstance(pool, ResidentPool) and pool.device == images.device):
            pool = ResidentPool(pool, images.device)
        bound = self.bind(BindContext(draws[0].size, pool))
        return bound.apply_batch(images, bound.draw_batch(CopyBatch.stack(draws, pool)))

    @property
    def is_batched(self) -> bool:
        """True: a step with this transform can be compiled."""
        return True

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        """Return the tunable floats and the `tensor_fields` as scalar tensors."""
        return Component.get_bindings(self, context)


@dataclass(frozen=True)
class Identity(BatchTransform):
    """No transform: plain MI-FGSM (Dong et al. 2018, arXiv:1710.06081)."""

    copies = 1

    def draw_batch(self, copies: CopyBatch) -> None:
        return None

    def apply_batch(self, images: Tensor, draws: None) -> Tensor:
        return images


def straight_through(images: Tensor, transformed: Tensor) -> Tensor:
    """Return `transformed`, with a backward pass that passes its gradient to `images` unchanged."""
    return transformed.detach() + (images - images.detach())
