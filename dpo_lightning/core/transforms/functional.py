"""Batched resampling with parameters for each image. By default it is bilinear, with `align_corners=False`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpo_lightning.core.rng import BatchRng


def get_centered_coordinates(size: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's row, (H, 1), and column, (W,), measured from the image's center."""
    rows, columns = (torch.arange(side, device=like.device, dtype=like.dtype) - (side - 1) / 2 for side in size)
    return rows[:, None], columns


def sample_bilinear(images: Tensor, rows: Tensor, columns: Tensor, padding: str = "zeros") -> Tensor:
    """Read `images` at coordinates, (B, H, W) each, that are measured from the center. `padding` fills the outside."""
    height, width = images.shape[2:]
    grid = torch.stack([columns * (2 / width), rows * (2 / height)], -1)
    return F.grid_sample(images, grid.to(images.dtype), padding_mode=padding, align_corners=False)


def gather_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Read `images` at valid integer coordinates, which broadcast to (B, H, W)."""
    indices = (rows * images.shape[3] + columns).flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, indices).view(images.shape)


def multiply_axes(images: Tensor, row_matrix: Tensor, column_matrix: Tensor) -> Tensor:
    """Compute `row_matrix @ image @ column_matrix.T` for each channel. The matrices are (B, side, side) or shared."""
    _, channels, height, _ = images.shape
    # In this order both products are plain batched ones, with no copy in between.
    transposed = column_matrix.to(images.dtype) @ images.flatten(1, 2).mT
    channels_last = row_matrix.to(images.dtype) @ transposed.unflatten(2, (channels, height)).flatten(1, 2).mT
    return channels_last.unflatten(2, (-1, channels)).permute(0, 3, 1, 2).contiguous()


class Window(NamedTuple):
    """A rectangle within a canvas, in whole pixels. Each field is a float tensor, (B, 2): vertical, then horizontal."""

    canvas: Tensor
    size: Tensor
    corner: Tensor


def _expand_sides(size: tuple[int, int], like: Tensor) -> Tensor:
    return torch.stack([torch.full((len(like),), float(side), device=like.device) for side in size], 1)


def draw_window(rng: BatchRng, size: tuple[int, int], scale: Tensor) -> Window:
    """Draw a window of `scale`, (B,), times the image's `size`, anywhere within the image."""
    canvas = _expand_sides(size, scale)
    sides = (canvas * scale[:, None]).round().clamp(min=1)
    return Window(canvas, sides, rng.integers((canvas - sides).long() + 1, 2).float())


def draw_resize_pad(rng: BatchRng, size: tuple[int, int], rate: Tensor, is_applied: Tensor | None = None) -> Window:
    """Draw DIM's canvas of `rate`, (B,), times the image's `size`, and a window between the two sizes.

    Rows for which `is_applied` is false get the window that leaves an image unchanged.
    """
    sides = _expand_sides(size, rate)
    # The tolerance keeps a product such as 10 × 1.3 from rounding down to 12.
    margin = ((sides * rate[:, None] + 1e-3).floor() - sides).clamp(min=1)
    if is_applied is not None:
        margin = margin * is_applied[:, None]
    growth = (rng.uniform(1) * margin).floor()
    return Window(sides + margin, sides + growth, rng.integers((margin - growth).long(), 2).float())


def _get_taps(
    positions: Tensor, input_size: Tensor | int, output_size: Tensor | int, is_nearest: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the two input indices, and their weights, from which a resize computes each of `positions`."""
    if is_nearest:  # In this order, the rounding is that of `F.interpolate`.
        sources = (positions * (torch.ones_like(positions) * input_size / output_size)).floor()
    else:
        sources = (positions + 0.5) * (input_size / output_size) - 0.5
    sources = sources.clamp(min=0).clamp(max=input_size - 1)
    fraction = sources - sources.floor()
    return torch.stack([sources.floor(), sources.ceil()], -1), torch.stack([1 - fraction, fraction], -1)


def _to_matrix(indices: Tensor, weights: Tensor, side: int) -> Tensor:
    """Scatter each output position's taps, (B, side, ...), into a dense (B, side, side) matrix."""
    matrix = weights.new_zeros(len(weights), side, side)
    return matrix.scatter_add(2, indices.flatten(2).long(), weights.flatten(2))


def resize_and_pad(images: Tensor, window: Window, is_nearest: bool = False) -> Tensor:
    """Resize each image into its window, fill the rest of the canvas with black, and resize the canvas back.

    Both resizes are linear and act on each axis separately, so they are one matrix for each axis, whatever the canvas.
    """
    matrices = []
    for axis, side in enumerate(images.shape[2:]):
        canvas, size, corner = (field[:, axis, None, None] for field in window)
        outputs = torch.arange(side, device=images.device)
        canvas_indices, canvas_weights = _get_taps(outputs, canvas[..., 0], side, is_nearest)
        positions = canvas_indices - corner
        indices, weights = _get_taps(positions, side, size, is_nearest)
        is_inside = (positions >= 0) & (positions < size)
        matrices.append(_to_matrix(indices, weights * (canvas_weights * is_inside)[..., None], side))
    return multiply_axes(images, *matrices)


def crop_and_resize(images: Tensor, window: Window) -> Tensor:
    """Cut each image's window out, and resize it to the image's size."""
    matrices = []
    for axis, side in enumerate(images.shape[2:]):
        indices, weights = _get_taps(torch.arange(side, device=images.device), window.size[:, axis, None], side)
        matrices.append(_to_matrix(indices + window.corner[:, axis, None, None], weights, side))
    return multiply_axes(images, *matrices)
