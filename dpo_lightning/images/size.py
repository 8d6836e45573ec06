"""Image sizes. A size is a side length, or `[height, width]`."""

from collections.abc import Sequence
from typing import Any

from dpo_lightning.exceptions import InputError, validate_integer

Size = int | list[int]


def get_shape(size: int | Sequence[int]) -> tuple[int, int]:
    """Return the height and the width."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def parse_size(name: str, size: int | Sequence[int], maximum: int | None = None) -> Size:
    """Validate the parameter `name`, and return the stored form, in which a square is a single number."""
    sides: list[Any] = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2:
        raise InputError(f"{name} must be a side length or [height, width], not {size!r}.")
    for side in sides:
        validate_integer(name, side, maximum=maximum)
    return sides[0] if sides[0] == sides[1] else sides


def format_size(size: int | Sequence[int]) -> str:
    """Format a size as `224`, or as `96x128` with the height first."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"
