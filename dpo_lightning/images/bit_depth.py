"""Conversion of images with 16-bit samples to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from dpo_lightning.exceptions import InputError

NARROW_BIT_DEPTHS = (8, 10, 12, 14)
"""Sensor bit depths that are commonly stored, unscaled, in 16-bit files."""
TIFF_PLANAR_CONFIGURATION = 284


def scale_to_uint8(samples: NDArray[Any], bit_depth: int | None) -> NDArray[np.uint8]:
    """Scale integer samples from [0, 2**bit_depth - 1] to [0, 255], rounding to the nearest level.

    Args:
        samples: Array of any shape.
        bit_depth: Significant bits per sample. None means 16, provided that a sample needs more than 14 bits.

    Raises:
        InputError: If a sample exceeds `bit_depth`, or `bit_depth` is None and the samples suggest fewer than 16 bits.
    """
    maximum = int(samples.max())
    if samples.min() < 0 or maximum >= 2**16:
        raise InputError("it has signed or 32-bit pixels; save it with 8 or 16 bits")
    if bit_depth is None and 0 < maximum < 2 ** NARROW_BIT_DEPTHS[-1]:
        apparent_depth = next(depth for depth in NARROW_BIT_DEPTHS if maximum < 2**depth)
        raise InputError(
            f"it has 16-bit samples with a maximum of {maximum}, which suggests {apparent_depth}-bit data; "
            f"set --data.bit_depth={apparent_depth} or the sensor's bit depth, or 16 if the image is just dark"
        )
    full_scale = 2 ** (bit_depth or 16) - 1
    if maximum > full_scale:
        raise InputError(
            f"it has the sample value {maximum}, which exceeds bit_depth={bit_depth}; "
            f"set --data.bit_depth={maximum.bit_length()} or more"
        )
    return ((samples.astype(np.uint32) * 255 + full_scale // 2) // full_scale).astype(np.uint8)


def _get_rawmode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else str(tile.args[0]) if tile.args else ""


def _decode_with_rawmodes(path: str | bytes, rawmodes: list[str]) -> NDArray[np.uint16]:
    """Decode a file again, upright, with another Pillow raw mode for each tile."""
    with Image.open(path) as image:
        image.tile = [
            tile._replace(args=rawmode if isinstance(tile.args, str) else (rawmode, *tile.args[1:]))  # type: ignore[index]
            for tile, rawmode in zip(image.tile, rawmodes, strict=True)
        ]
        return np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)


def _read_color_samples(image: Image.Image) -> NDArray[np.uint16] | None:
    """Return the upright samples, (H, W, C), of a 16-bit color file that is not yet decoded, or else None.

    Pillow keeps only the high byte of these samples. Decoding with the opposite byte order yields the low byte.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.filename:
        return None
    tile = image.tile[0]
    if tile.codec_name == "ppm" and tile.args == ("RGB", 2**16 - 1):
        samples = np.fromfile(image.filename, ">u2", 3 * image.width * image.height, offset=tile.offset)
        return samples.reshape(image.height, image.width, 3).astype(np.uint16)
    rawmodes = [_get_rawmode(tile) for tile in image.tile]
    if rawmodes == ["LA;16B"]:
        sample_bytes = _decode_with_rawmodes(image.filename, ["RGBA"])
        return (sample_bytes[..., 0::2] * 256 + sample_bytes[..., 1::2]).astype(np.uint16)
    if image.mode not in ("RGB", "RGBA") or not all(mode.endswith((";16B", ";16L", ";16N")) for mode in rawmodes):
        return None
    if tile.codec_name == "libtiff" and image.getexif().get(TIFF_PLANAR_CONFIGURATION) == 2:
        raise InputError("it is a compressed 16-bit TIFF with separate color planes; save it interleaved, or as PNG")
    is_big_endian = rawmodes[0].endswith("B") or (rawmodes[0].endswith("N") and not np.little_endian)
    swapped_rawmodes = [mode[:-1] + ("L" if is_big_endian else "B") for mode in rawmodes]
    high_bytes, low_bytes = (_decode_with_rawmodes(image.filename, modes) for modes in (rawmodes, swapped_rawmodes))
    return (high_bytes * 256 + low_bytes).astype(np.uint16)


def reduce_bit_depth(image: Image.Image, bit_depth: int | None) -> Image.Image | None:
    """Convert an image with 16-bit samples to an upright 8-bit image. Return None for any other image.

    Args:
        image: A Pillow image. 16-bit color is recognized only in a file that has not been decoded yet.
        bit_depth: See `scale_to_uint8`. An alpha channel always has 16 bits.
    """
    is_gray = image.mode.startswith("I")
    samples = np.asarray(ImageOps.exif_transpose(image))[..., None] if is_gray else _read_color_samples(image)
    if samples is None:
        return None
    channel_count = 1 if samples.shape[2] < 3 else 3
    color, alpha = samples[..., :channel_count], samples[..., channel_count:]
    if "transparency" in image.info:
        alpha = np.where((color == image.info["transparency"]).all(2, keepdims=True), 0, 2**16 - 1)
    if not alpha.size:
        pixels = scale_to_uint8(color, bit_depth)
        return Image.fromarray(pixels[..., 0] if channel_count == 1 else pixels)
    visible_color = np.where(alpha > 0, color, 0)
    return Image.fromarray(np.dstack([scale_to_uint8(visible_color, bit_depth), scale_to_uint8(alpha, 16)]))
