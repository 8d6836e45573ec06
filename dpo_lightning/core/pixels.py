"""Conversions between 8-bit pixels, floats in [0, 1], and budgets in 8-bit levels."""

import hashlib
import math
import operator
from fractions import Fraction
from functools import reduce

import torch
from torch import Tensor

from dpo_lightning.exceptions import InputError


def to_unit_range(pixels: Tensor) -> Tensor:
    """Convert pixels in [0, 255] to float32 in [0, 1]."""
    return pixels.float() / 255


def to_uint8(images: Tensor) -> Tensor:
    """Convert floats in [0, 1] to uint8, by rounding, since truncation can exceed the budget. uint8 is returned as is.

    Raises:
        InputError: If `images` has another dtype or range.
    """
    if images.dtype == torch.uint8:
        return images
    minimum, maximum = images.min().item(), images.max().item()
    if not (images.is_floating_point() and minimum >= -1e-4 and maximum <= 1 + 1e-4):
        raise InputError(
            f"Images must be uint8, or floats in [0, 1], but these are {images.dtype} from {minimum:.3g} "
            f"to {maximum:.3g}. Do not normalise them: each model applies its own mean and std."
        )
    return (images.float() * 255).round().to(torch.uint8)


def to_levels(images: Tensor) -> Tensor:
    """Scale floats in [0, 1] to [0, 255]. Only float32's own error is rounded away. uint8 is returned as is."""
    if images.dtype == torch.uint8:
        return images
    levels = images.float().clamp(0, 1) * 255
    return torch.where((levels - levels.round()).abs() < 5e-5, levels.round(), levels)


def add_perturbation(images: Tensor, perturbation: Tensor, max_change: float) -> Tensor:
    """Return the sum in the dtype of `images`, within [0, 1]. Rounding never enlarges an element's change."""
    clean = images.to(torch.promote_types(images.dtype, torch.float32))
    perturbation = perturbation.to(clean).clamp(-max_change, max_change)
    result = (clean + perturbation).clamp(0, 1).to(images.dtype)
    return torch.where((result - clean).abs() > perturbation.abs(), result.nextafter(images.clamp(0, 1)), result)


def hash_image(pixels: Tensor) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of one uint8 image, (3, H, W)."""
    return hashlib.sha256(pixels.cpu().contiguous().numpy().data).hexdigest()[:16]


def parse_fraction(name: str, value: float | str, maximum: float = 1) -> float:
    """Parse a pixel distance in [0, maximum) from a number, or from text such as `16/255`.

    Raises:
        InputError: If `value` is not such a distance. The message names the parameter `name`.
    """
    try:
        number = float(reduce(operator.truediv, map(Fraction, str(value).split("/"))))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{name}={value} is not a number. Write 16/255 or 0.0627.") from None
    if number < 0:
        raise InputError(f"{name}={value} is negative. Write 16/255 or 0.0627.")
    if number >= maximum:
        raise InputError(f"{name}={value} is too large: pixels run from 0 to 1. Did you mean {number:g}/255?")
    return number


def parse_epsilon_levels(epsilon: float | str) -> int:
    """Return the number of whole 8-bit levels within an L∞ budget.

    Raises:
        InputError: If `epsilon` is not a pixel distance, or is positive but below one level.
    """
    number = parse_fraction("epsilon", epsilon)
    # The tolerance of 0.1 levels accepts shortened decimals: 0.0627 means 16/255, and 0.031 means 8/255.
    levels = math.floor(number * 255 + 0.1)
    if levels == 0 and number > 0:
        raise InputError(
            f"epsilon={epsilon} is less than one 8-bit level, so no pixel could change. Use 1/255 or more."
        )
    return levels
