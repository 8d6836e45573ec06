"""Decoding, preprocessing and encoding of images."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.files import open_atomic_path
from dpo_lightning.images.bit_depth import reduce_bit_depth
from dpo_lightning.images.size import Size, get_shape

MAX_PIXELS = 400_000_000
"""Twice the resolution of a 200-megapixel phone camera, which exceeds Pillow's default limit."""
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
IMAGE_SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm"),  # Unsupported, and listed so that they raise an error.
}


class _PixelLimitScope:
    """Raises Pillow's global pixel limit to `MAX_PIXELS` while at least one thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._previous_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._previous_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._previous_limit and max(self._previous_limit, MAX_PIXELS)
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                Image.MAX_IMAGE_PIXELS = self._previous_limit


raised_pixel_limit = _PixelLimitScope()
"""Context manager for Pillow calls that check the pixel limit, such as `open`, `load` and `crop`."""


def to_tensor(image: Image.Image) -> Tensor:
    """Convert an RGB image to a uint8 tensor, (3, H, W)."""
    return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


def to_pil_image(pixels: Tensor) -> Image.Image:
    """Convert a uint8 tensor, (3, H, W), to an RGB image."""
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).numpy())


def to_upright_rgb(image: Image.Image, *, bit_depth: int | None = None) -> Image.Image:
    """Apply the EXIF orientation, convert to 8-bit RGB, and composite any transparency over white.

    Args:
        image: A Pillow image in any integer mode.
        bit_depth: Significant bits per sample if the image has 16-bit samples. It does not affect other images.

    Raises:
        InputError: If the samples are floating-point, or do not match `bit_depth`.
    """
    if image.mode == "F":
        raise InputError("it has floating-point pixels; save it with 8 or 16 bits")
    image = reduce_bit_depth(image, bit_depth) or ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def crop_center(image: Image.Image, size: Size) -> Image.Image:
    """Return the largest central region with the aspect ratio of `size`."""
    height, width = get_shape(size)
    scale = min(image.height / height, image.width / width)
    height, width = max(1, round(height * scale)), max(1, round(width * scale))
    left, top = (image.width - width) // 2, (image.height - height) // 2
    with raised_pixel_limit:
        return image.crop((left, top, left + width, top + height))


def crop_and_resize(image: Image.Image, size: Size) -> Tensor:
    """Apply `crop_center` to an RGB image, and resize it bicubically. Return uint8, (3, height, width)."""
    height, width = get_shape(size)
    return to_tensor(crop_center(image, size).resize((width, height), Image.Resampling.BICUBIC))


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image file without decoding it.

    Raises:
        InputError: If the file is missing, unsupported or larger than `MAX_PIXELS`, or the block raises an exception.
    """
    size_message = f"it has over {MAX_PIXELS // 10**6} million pixels; scale it down"
    try:
        with raised_pixel_limit, Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(size_message)
            yield image
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{path}: {size_message}") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not a readable {', '.join(FORMATS)} image") from error
    except Exception as error:  # The exception type depends on the decoder that fails.
        raise InputError(f"{path}: {format_error(error)}") from error


def read_image(path: Path, *, bit_depth: int | None = None) -> Image.Image:
    """Decode an image file to upright 8-bit RGB. See `to_upright_rgb` for `bit_depth`, and `open_image` for errors."""
    with open_image(path) as image:
        return to_upright_rgb(image, bit_depth=bit_depth)


def write_png(path: Path, pixels: Tensor) -> None:
    """Write a uint8 tensor, (3, H, W), atomically as a PNG file."""
    with open_atomic_path(path) as temporary_path:
        # Photos and perturbations have few repeated strings, so zlib's search for them only costs time.
        to_pil_image(pixels).save(temporary_path, "PNG", compress_type=zlib.Z_HUFFMAN_ONLY)
