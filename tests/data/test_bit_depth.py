import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dpo_lightning.data.class_map import ClassMap
from dpo_lightning.data.dataset import load_image_files
from dpo_lightning.data.sources import list_source
from dpo_lightning.data.torch_dataset import load_dataset
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.image_io import read_image


def write_png16(path, samples, has_alpha=False):
    """Encode (H, W, C) samples by the PNG specification, since Pillow cannot write 16-bit color."""
    if has_alpha:
        samples = np.dstack([samples, np.full(samples.shape[:2], 2**16 - 1)])
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    encoded = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


def write_tiff16(path, samples, compress=False):
    height, width, channel_count = samples.shape
    data = samples.astype("<u2").tobytes()
    data = zlib.compress(data) if compress else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2 if channel_count == 3 else 1}
    tags |= {273: 8 + 2 + 12 * 9 + 4, 277: channel_count, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data)


def write_pnm16(path, samples):
    height, width, channel_count = samples.shape
    header = f"P{6 if channel_count == 3 else 5} {width} {height} 65535\n"
    path.write_bytes(header.encode() + samples.astype(">u2").tobytes())


WRITERS = {
    "PNG": write_png16,
    "PNG with alpha": lambda path, samples: write_png16(path, samples, has_alpha=True),
    "TIFF": write_tiff16,
    "compressed TIFF": lambda path, samples: write_tiff16(path, samples, compress=True),
    "PNM": write_pnm16,
}


def create_samples(bit_depth, channel_count):
    return np.random.default_rng(0).integers(0, 2**bit_depth, (8, 8, channel_count), dtype=np.uint16)


def compute_expected_pixels(samples, bit_depth):
    return np.broadcast_to(np.rint(samples / (2**bit_depth - 1) * 255), (8, 8, 3))


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_read_image_scales_by_stated_bit_depth_and_rejects_unstated(tmp_path, write, channel_count, bit_depth):
    samples, path = create_samples(bit_depth, channel_count), tmp_path / "image"
    write(path, samples)
    expected = compute_expected_pixels(samples, bit_depth)
    assert np.array_equal(read_image(path, bit_depth=bit_depth), expected)
    if bit_depth == 16:
        assert np.array_equal(read_image(path), expected)
    else:
        with pytest.raises(InputError, match=f"{bit_depth}-bit data.*--data.bit_depth={bit_depth}"):
            read_image(path)


def test_load_image_files_applies_bit_depth_only_to_16_bit_files(tmp_path):
    write_png16(tmp_path / "a.png", np.full((8, 8, 3), 4095))
    Image.new("L", (8, 8), 90).save(tmp_path / "b.png")
    entries = list_source(str(tmp_path), ClassMap()).entries
    assert load_image_files(entries, 8, bit_depth=12).get_images([0, 1]).unique().tolist() == [90, 255]
    with pytest.raises(InputError, match="4095, which exceeds bit_depth=10"):
        load_image_files(entries, 8, bit_depth=10)


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray])
def test_load_dataset_applies_bit_depth(convert):
    samples = create_samples(12, 1)
    dataset = [convert(samples[..., 0])]
    pixels = load_dataset(dataset, 8, None, bit_depth=12).get_images([0])[0]
    assert np.array_equal(pixels.permute(1, 2, 0), compute_expected_pixels(samples, 12))
    with pytest.raises(InputError, match="12-bit data"):
        load_dataset(dataset, 8, None)
