"""The norm in which a perturbation's budget is measured."""

import math
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from dpo_lightning.core.component import Component
from dpo_lightning.core.pixels import parse_epsilon_levels, parse_fraction
from dpo_lightning.exceptions import InputError

IMAGE_DIMS = (1, 2, 3)
_RELATIVE_SIZE = re.compile(r"(?P<factor>[-+\d./e]*?)\*?(?:epsilon|eps|ε)(?P<divisor>/[\d.]+)?", re.IGNORECASE)


def parse_epsilon_factor(name: str, value: object) -> float | None:
    """Return the factor of a multiple of ε, such as `0.5eps`, `1/8eps` or `eps/8`, or None for any other value.

    Raises:
        InputError: If `value` names ε, but is no non-negative multiple of it. The message names the parameter `name`.
    """
    if not isinstance(value, str) or not re.search("eps|ε", value, re.IGNORECASE):
        return None
    if match := _RELATIVE_SIZE.fullmatch("".join(value.split())):
        with suppress(InputError):
            return parse_fraction(name, (match["factor"] or "1") + (match["divisor"] or ""), maximum=math.inf)
    raise InputError(f"{name}={value} is not a positive multiple of epsilon. Write 0.5eps or eps/8.")


class Norm(Component, ABC):
    """A threat model: the step's direction, the projection onto the budget, and the rounding to 8 bits.

    Within a step, ε and α are sizes per element, which `get_element_size` derives from the user's values. Transforms
    and update rules scale their noise by those, so they work the same under every norm.
    """

    def parse_distance(self, name: str, value: float | str) -> float:
        """Parse the step size or another distance on the [0, 1] scale. `name` is for the error message."""
        return parse_fraction(name, value, maximum=math.inf)

    def parse_epsilon(self, value: float | str) -> float:
        """Parse the budget."""
        return self.parse_distance("epsilon", value)

    def parse_step_size(self, value: float | str, budget: float) -> float:
        """Parse a step size, which is a distance or a multiple of `budget`, such as `0.5eps`."""
        factor = parse_epsilon_factor("step_size", value)
        if factor is None:
            return self.parse_distance("step_size", value)
        try:
            return self.parse_distance("step_size", factor * budget)
        except InputError:
            raise InputError(
                f"step_size={value} is {factor * budget:.3g} at epsilon={self.format_distance(budget)}, which is too "
                "large: pixels run from 0 to 1. Use a smaller multiple, such as 0.5eps."
            ) from None

    def format_distance(self, value: float) -> str:
        """Format a distance so that `parse_distance` reads it back."""
        return f"{value:.7g}"

    @abstractmethod
    def get_element_size(self, distance: float, element_count: int) -> float:
        """Return the size of each element in a perturbation of norm `distance` whose elements are equally large."""

    @abstractmethod
    def compute_step(self, momentum: Tensor) -> Tensor:
        """Return the direction of steepest ascent for `momentum`, (B, 3, H, W), with an element size of 1."""

    @abstractmethod
    def project(self, images: Tensor, clean: Tensor, element_epsilon: Tensor) -> Tensor:
        """Return the point within the budget around `clean` that is nearest to `images`."""

    @abstractmethod
    def quantize(self, images: Tensor, clean_pixels: Tensor, epsilon: float) -> Tensor:
        """Convert `images` in [0, 1] to uint8 pixels that are still within `epsilon` of `clean_pixels`.

        `clean_pixels` is in [0, 255]. For an input of floats, it can lie between two levels.
        """


@dataclass(frozen=True)
class Linf(Norm):
    """The L∞ norm: a step is α·sign(g), and no element changes by more than ε. In 8 bits, ε is rounded down."""

    def parse_distance(self, name: str, value: float | str) -> float:
        return parse_fraction(name, value)

    def parse_epsilon(self, value: float | str) -> float:
        return parse_epsilon_levels(value) / 255

    def format_distance(self, value: float) -> str:
        return f"{value * 255:.7g}/255"

    def get_element_size(self, distance: float, element_count: int) -> float:
        return distance

    def compute_step(self, momentum: Tensor) -> Tensor:
        return momentum.sign()

    def project(self, images: Tensor, clean: Tensor, element_epsilon: Tensor) -> Tensor:
        return images.clamp(clean - element_epsilon, clean + element_epsilon)

    def quantize(self, images: Tensor, clean_pixels: Tensor, epsilon: float) -> Tensor:
        low, high = (clean_pixels.float() + sign * round(epsilon * 255) for sign in (-1, 1))
        return (images * 255).round().clamp(low.ceil(), high.floor()).to(torch.uint8)


def _compute_rms(images: Tensor) -> Tensor:
    return images.square().mean(IMAGE_DIMS, keepdim=True).sqrt()


@dataclass(frozen=True)
class L2(Norm):
    """The L2 norm: a step is α·g/‖g‖₂, and ε is the perturbation's length on the [0, 1] scale, in 8 bits too.

    Source: Dong et al. 2018, section 3.3. It has no default ε. Noise that is a multiple of ε uses ε/√(3·H·W).
    """

    def parse_epsilon(self, value: float | str) -> float:
        if value == "16/255":
            raise InputError(
                "epsilon is 16/255, the default for norm=linf. With norm=l2 it is a length on the [0, 1] scale, so set "
                "it, as in --model.epsilon=3."
            )
        epsilon = super().parse_epsilon(value)
        if 0 < epsilon < 1 / 255:
            raise InputError(f"epsilon={value} is less than one 8-bit level, so no pixel could change.")
        return epsilon

    def get_element_size(self, distance: float, element_count: int) -> float:
        return distance / math.sqrt(element_count)

    def compute_step(self, momentum: Tensor) -> Tensor:
        return (momentum / _compute_rms(momentum)).nan_to_num(0, 0, 0)

    def project(self, images: Tensor, clean: Tensor, element_epsilon: Tensor) -> Tensor:
        return clean + (images - clean) * (element_epsilon / _compute_rms(images - clean)).nan_to_num(0).clamp(max=1)

    def quantize(self, images: Tensor, clean_pixels: Tensor, epsilon: float) -> Tensor:
        """Round toward the clean image, then round outward by descending remainder until the length is restored.

        Rounding to the nearest level can exceed the budget, and erases a perturbation that is under half a level.
        """
        nearest = clean_pixels.float().round()
        # By the triangle inequality, the distance to the nearest 8-bit image comes off the budget.
        spent_fraction = (clean_pixels - nearest).flatten(1).norm(dim=1, keepdim=True) / max(255 * epsilon, 1e-9)
        levels = (images * 255 - clean_pixels).flatten(1) * (1 - spent_fraction).clamp(min=0)
        # The factor keeps rounding errors from moving the inward rounding past the budget or the range.
        magnitudes = (levels.abs() - 1e-4).clamp(min=0) * (1 - 1e-6)
        inward = magnitudes.long()
        remainders, order = (magnitudes - inward).sort(dim=1, descending=True, stable=True)
        squared_lengths = inward.square().sum(1, keepdim=True) + (2 * inward + 1).gather(1, order).cumsum(1)
        target = (levels.square().sum(1, keepdim=True) * (1 + 1e-5)).round().long()
        limit = target.clamp(max=int((epsilon * 255) ** 2 + 1e-6))
        rounded = inward.scatter_add(1, order, ((squared_lengths <= limit) & (remainders > 0)).long())
        return (nearest + (rounded * levels.sign()).view(images.shape)).clamp(0, 255).to(torch.uint8)
