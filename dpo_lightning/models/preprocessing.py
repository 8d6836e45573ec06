"""A model's preprocessing: the user's values, and the measurement of a library's own transform."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dpo_lightning.exceptions import InputError
from dpo_lightning.models.classifier import CHANNEL_ORDERS, Classifier

NetworkWithMetadata = tuple[nn.Module, dict[str, Any]]
"""A network, and the known entries of its `size`, `mean`, `std`, `channels` and `channel_order`."""
QUADRANT_COLORS = np.array([[[200, 120, 40], [30, 90, 220]], [[90, 240, 160], [250, 10, 70]]], np.uint8)
"""The RGB color of each quadrant of the test image. A central crop preserves the colors of the corners."""


def parse_channel_values(name: str, value: Any) -> float | list[float]:
    """Validate a `mean` or `std` of one value or three. Each is a number, or a fraction such as `1/255`."""
    items = np.ravel(np.array(value, object)).tolist()
    try:
        values = [x if isinstance(x, int) else reduce(operator.truediv, map(float, str(x).split("/"))) for x in items]
    except (ValueError, ZeroDivisionError):
        values = []
    if len(values) not in (1, 3):
        raise InputError(f"A model's {name} must be one number or three, not {value!r}.")
    if not all(0 <= channel_value <= 1 for channel_value in values):
        raise InputError(
            f"A model's {name} is {value}, but it applies to images in [0, 1]. Divide values in levels by 255, "
            "as in 127.5/255."
        )
    if name == "std" and not all(values):
        raise InputError("A model's std cannot be 0. Use 1 for no scaling.")
    return values if isinstance(value, list | tuple) else values[0]


def _select_values(declared: Any, measured: Tensor) -> Sequence[float]:
    """Return the `declared` values if the measurement confirms them, since they are exact, and else the measured."""
    if np.shape(declared) == measured.shape and np.allclose(declared, measured.numpy(), atol=1e-6):
        return declared
    return [float(f"{round(value, 7):.6g}") + 0.0 for value in measured.tolist()]


def measure_preprocessing(transform: Callable[[Image.Image], Tensor], mean: Any, std: Any) -> dict[str, Any]:
    """Find the metadata with which `Classifier` reproduces a library's preprocessing, apart from its central crop.

    A black and a white image give the size and the normalization. An image of four colors then verifies them.

    Args:
        transform: The library's preprocessing, from an RGB image to (C, H, W).
        mean: The mean that the library declares, or None.
        std: The standard deviation that it declares, or None.

    Returns:
        `size`, `mean`, `std` and `channel_order`. `size` is None if the transform keeps each image's own size.

    Raises:
        ValueError: If no such metadata exists. The message names the difference.
    """
    black, white = (transform(Image.new("RGB", (side, side), color)) for side, color in ((448, 0), (512, "white")))
    offset, top = (image[:, image.shape[1] // 2, image.shape[2] // 2].double() for image in (black, white))
    mean, std = _select_values(mean, offset / (offset - top)), _select_values(std, 1 / (top - offset))
    test_image = Image.fromarray(QUADRANT_COLORS).resize((448, 448), Image.Resampling.NEAREST)
    expected, colors = transform(test_image)[:, [0, -1]][:, :, [0, -1]], torch.tensor(QUADRANT_COLORS).permute(2, 0, 1)
    classifiers = {order: Classifier(nn.Identity(), 2, mean, std, order) for order in CHANNEL_ORDERS}
    corners = {order: model.preprocess_images(colors[None] / 255)[0] for order, model in classifiers.items()}
    for order, model in classifiers.items():
        if ((corners[order] - expected) * model.std).abs().max() <= 1 / 255:
            size = list(black.shape[1:]) if black.shape == white.shape else None
            return {"size": size, "mean": mean, "std": std, "channel_order": order}
    row, column = divmod(int((corners["rgb"] - expected).abs().sum(0).argmax()), 2)
    actual_values, expected_values = (pixels[:, row, column].numpy().round(3) for pixels in (corners["rgb"], expected))
    raise ValueError(
        f"its own preprocessing does more than resize, crop and normalize: it turns a corner of the color "
        f"{QUADRANT_COLORS[row, column]} into {expected_values}, not {actual_values}. Wrap the model in an nn.Module "
        "that does this preprocessing, and set mean 0 and std 1. To omit it, set size, mean, std and channel_order."
    )
