import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from dpo_lightning.data.class_map import ClassMap
from dpo_lightning.data.dataset import create_image_ids, infer_image_size, load_image_files
from dpo_lightning.data.sources import list_source
from dpo_lightning.data.torch_dataset import load_dataset
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.image_io import crop_and_resize, read_image, to_pil_image, to_tensor, write_png

PILLOW_DEFAULT_LIMIT = 1024**3 // 4 // 3
ORANGE, WHITE = (200, 100, 50), (255, 255, 255)
PIXELS, LABELS = tiny.create_images(4)


def load_source(source, size=tiny.SIZE):
    return load_image_files(list_source(str(source), ClassMap()).entries, size)


def create_solid_image(mode="RGB", color=ORANGE):
    return Image.new(mode, (24, 20), color)


IMAGE_VARIANTS = {
    "photo.JPEG": (create_solid_image(), {}, ORANGE),
    "progressive.jpg": (create_solid_image(), {"progressive": True}, ORANGE),
    "two frames.jpg": (
        create_solid_image(),
        {"format": "MPO", "save_all": True, "append_images": [create_solid_image(color=0)]},
        ORANGE,
    ),
    "été v1.2.PNG": (create_solid_image(), {}, ORANGE),
    "photo.webp": (create_solid_image(), {"lossless": True}, ORANGE),
    "photo.bmp": (create_solid_image(), {}, ORANGE),
    "misnamed.jpg": (create_solid_image(), {"format": "PNG"}, ORANGE),
    "gray.jpg": (create_solid_image("L", 90), {}, (90, 90, 90)),
    "bilevel.png": (create_solid_image("1", 1), {}, WHITE),
    "palette.png": (create_solid_image().quantize(), {}, ORANGE),
    "clear palette.png": (create_solid_image().quantize(), {"transparency": 0}, WHITE),
    "cmyk.jpg": (create_solid_image().convert("CMYK"), {}, ORANGE),
    "alpha.png": (create_solid_image("RGBA", (0, 100, 200, 128)), {}, (127, 177, 227)),
    "gray alpha.png": (create_solid_image("LA", (0, 0)), {}, WHITE),
    "16 bit.png": (create_solid_image("I;16", 90 * 257), {}, (90, 90, 90)),
    "clear 16 bit.png": (create_solid_image("I;16", 900), {"transparency": 900}, WHITE),
    "16 bit.tif": (create_solid_image("I;16B", 90 * 257), {}, (90, 90, 90)),
    "16 bit.pgm": (create_solid_image("I", 90 * 257), {}, (90, 90, 90)),
}


@pytest.mark.parametrize("name", IMAGE_VARIANTS)
def test_load_image_files_preserves_color_in_every_format(tmp_path, name):
    image, options, color = IMAGE_VARIANTS[name]
    image.save(tmp_path / name, **options)
    images = load_source(tmp_path, 8)
    assert (images.ids, images.labels) == ([name.rpartition(".")[0]], None)
    pixels = images.get_images([0])
    assert (pixels.shape, pixels.dtype) == ((1, 3, 8, 8), torch.uint8)
    assert (pixels - torch.tensor(color).view(3, 1, 1)).abs().max() <= (2 if ".jp" in name.lower() else 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation, rotation_count):
    upright = torch.zeros(3, 32, 48, dtype=torch.uint8)
    upright[:, :16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    to_pil_image(upright.rot90(rotation_count, (1, 2))).save(tmp_path / f"a.{suffix}", exif=exif)
    assert torch.equal(to_tensor(read_image(tmp_path / f"a.{suffix}")) > 127, upright > 127)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 20))
def test_crop_and_resize_matches_bicubic_resize_of_central_square(height, width, size):
    array = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    side = min(height, width)
    square = array[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    expected = np.asarray(Image.fromarray(square).resize((size, size), Image.Resampling.BICUBIC))
    assert np.array_equal(crop_and_resize(Image.fromarray(array), size).permute(1, 2, 0), expected)


def test_write_png_round_trips_exactly(tmp_path):
    write_png(tmp_path / "a.png", PIXELS[0])
    assert torch.equal(load_source(tmp_path).get_image("a"), PIXELS[0])


def test_load_image_files_lists_every_unreadable_file(tmp_path):
    images = tiny.write_data(tmp_path, 7) / "images"
    (images / "p00000.png").unlink()
    (images / "p00001.png").write_text("<html>Not found</html>")
    (images / "p00002.png").write_bytes((images / "p00002.png").read_bytes()[:200])
    create_solid_image("F", 0.5).save(images / "p00003.png", "TIFF")
    create_solid_image("I", 2**20).save(images / "p00004.png", "TIFF")
    with pytest.raises(InputError, match="5 of 7 images") as error:
        load_source(tmp_path)
    causes = ["no such file", "not a readable", "truncated", "floating-point", "32-bit"]
    for number, (line, cause) in enumerate(zip(str(error.value).splitlines()[1:], causes, strict=True)):
        assert f"p0000{number}.png: " in line
        assert cause in line


def write_png_header(path, width, height):
    """Write a small PNG whose header states other dimensions."""
    create_solid_image().save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [20_001, 100_000])
def test_read_image_rejects_oversized_file_without_decoding(tmp_path, monkeypatch, side):
    path = write_png_header(tmp_path / "huge.png", side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(InputError, match="huge.png: it has over 400 million pixels"):
        read_image(path)


@pytest.mark.filterwarnings("error")
def test_read_image_accepts_200_megapixels_and_restores_pillow_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("dpo_lightning.images.image_io.to_upright_rgb", lambda image, bit_depth: image.size)
    assert read_image(write_png_header(tmp_path / "phone.png", 16320, 12240)) == (16320, 12240)
    assert Image.MAX_IMAGE_PIXELS == PILLOW_DEFAULT_LIMIT


def test_load_image_files_keeps_colliding_ids_distinct(tmp_path):
    for gray, name in enumerate(["a.png", "a.bmp", "A.tif", "b.png"]):
        create_solid_image("L", gray).save(tmp_path / name)
    images = load_source(tmp_path)
    gray_levels = {
        file: int(images.get_image(image).max()) for file, image in zip(images.files, images.ids, strict=True)
    }
    assert gray_levels == {"a.png": 0, "a.bmp": 1, "A.tif": 2, "b.png": 3}
    assert len({image.lower() for image in images.ids}) == 4
    assert "b" in images.ids


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("3/cat.png", "3__cat"),
        ("../../up.png", "_..__..__up"),
        ("/root.png", "__root"),
        ("C:\\a.png", "C__a"),
        ("=1+1.png", "_=1+1"),
        ("nul.png", "_nul"),
    ],
)
def test_create_image_ids_sanitizes_unsafe_names(name, expected):
    assert create_image_ids([name]) == [expected]


PIECES = st.sampled_from(["a", "A", "é", "e\u0301", "..", "/", "\\", "__", ".png", "=", "@", "-", "\n", "長" * 90])


@given(st.lists(st.lists(PIECES, max_size=5).map("".join), min_size=1, max_size=30, unique=True))
def test_create_image_ids_returns_unique_safe_ids_in_any_order(names):
    ids = create_image_ids(names)
    assert len({image.casefold() for image in ids}) == len(names)
    assert create_image_ids(names[::-1]) == ids[::-1]
    for image in ids:
        assert Path(image).name == PureWindowsPath(image).name == image
        assert image[0] not in ".=+-@"
        assert len(f"{image}.png".encode()) <= 255


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode in file names")
def test_load_image_files_keeps_non_utf8_names_distinct(tmp_path):
    paths = [tmp_path / os.fsdecode(name) for name in (b"caf\xe8.png", b"caf\xe9.png")]
    for path in paths:
        create_solid_image().save(path)
    assert (
        load_source(tmp_path).ids
        == [*load_source(paths[0]).ids, *load_source(paths[1]).ids]
        == ["caf_udce8", "caf_udce9"]
    )


def test_fingerprint_depends_on_pixels_and_labels_but_not_order(tmp_path):
    entries = list_source(str(tiny.write_data(tmp_path, 3)), ClassMap()).entries
    fingerprint = load_image_files(entries, 16).fingerprint
    assert load_image_files(entries[::-1], 16).fingerprint == fingerprint
    assert load_image_files([entries[0]._replace(label=3), *entries[1:]], 16).fingerprint != fingerprint
    create_solid_image().save(entries[0].path)
    assert load_image_files(entries, 16).fingerprint != fingerprint


def test_get_image_rejects_file_modified_after_validation(tmp_path, monkeypatch):
    monkeypatch.setattr("dpo_lightning.data.dataset.get_buffer_capacity", lambda shape: 0)
    images = load_source(tiny.write_data(tmp_path, 4))
    assert torch.equal(images.get_images(range(4)), PIXELS)
    assert (images.labels, images.targets) == ([0, 1, 2, 3], [1, 2, 3, 0])
    create_solid_image().save(tmp_path / "images/p00001.png")
    with pytest.raises(InputError, match="p00001 changed"):
        images.get_image("p00001")


def test_sample_source_loads_six_unlabelled_photos():
    images = load_source("sample", 224)
    assert images.ids == ["chelsea", "coffee", "rocket", "astronaut", "camera", "brick"]
    assert images.labels is None
    assert images.get_images(range(6)).float().std((1, 2, 3)).min() > 10


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return zip(PIXELS, LABELS, strict=True)


DATASETS = {
    "uint8": TensorDataset(PIXELS, LABELS),
    "floats": TensorDataset(PIXELS / 255, LABELS),
    "Pillow": [(to_pil_image(image), label) for label, image in enumerate(PIXELS)],
    "arrays": [(np.asarray(to_pil_image(image)), np.int64(label)) for label, image in enumerate(PIXELS)],
    "dicts": [{"image": image, "label": label} for label, image in enumerate(PIXELS)],
    "dicts with labels": [{"image": image, "labels": label} for label, image in enumerate(PIXELS)],
    "dicts with class_id": [{"image": image, "Class ID": label, "id": 7} for label, image in enumerate(PIXELS)],
    "iterable": StreamingDataset(),
}


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
@pytest.mark.parametrize(("limit", "count"), [(None, 4), (3, 3), (9, 4)])
def test_load_dataset_returns_pixels_and_labels(dataset, limit, count):
    images = load_dataset(dataset, 16, limit)
    assert (images.labels, images.targets) == (list(range(count)), None)
    assert torch.equal(images.get_images(range(len(images))), PIXELS[:count])


def test_load_dataset_accepts_targets_missing_labels_and_grayscale():
    assert load_dataset(TensorDataset(PIXELS, LABELS, LABELS.flip(0)), 16, None).targets == [3, 2, 1, 0]
    for gray in (PIXELS[:, :1], PIXELS[:, 0]):
        images = load_dataset(gray, 16, None)
        assert images.labels is None
        assert torch.equal(images.get_images(range(4)), PIXELS[:, :1].expand(-1, 3, -1, -1))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TensorDataset(PIXELS / 64 - 2, LABELS), "Do not normali[sz]e"),
        (TensorDataset(PIXELS, torch.eye(4) / 2), "not a class index"),
        ([(PIXELS[0], 0), (PIXELS[1], None)], r"Items \[1\] have no label"),
        ([PIXELS], r"not \(4, 3, 16, 16\)"),
        (["a.png"], "not str"),
        ([{"x": PIXELS[0]}], "need the key image"),
        ([], "empty"),
        (DataLoader(PIXELS), "DataLoader is not a dataset"),
    ],
)
def test_load_dataset_rejects_invalid_dataset(dataset, message):
    with pytest.raises(InputError, match=message):
        load_dataset(dataset, 16, None)


def test_load_dataset_lists_every_failing_item():
    class PartlyFailingDataset(TensorDataset):
        def __getitem__(self, index):
            if index % 2:
                raise OSError("cannot identify image file")
            return super().__getitem__(index)

    with pytest.raises(InputError, match="2 of 4.*\n.*Item 1: cannot identify.*\n.*Item 3"):
        load_dataset(PartlyFailingDataset(PIXELS), 16, None)


def test_crop_and_resize_accepts_image_above_pillow_limit_and_restores_it(tmp_path, monkeypatch):
    create_solid_image().save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert load_source(tmp_path).ids == ["a"]
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(
    ("dimensions", "expected"),
    [
        ([(32, 32)] * 3, 32),
        ([(96, 128)], 96),
        ([(299, 299)] * 2, 224),
        ([(640, 480), (300, 400), (40, 40)], 224),
        ([(32, 32), (640, 480), (32, 32)], 32),
        ([(30, 30), (48, 50), (64, 64)], 48),
    ],
)
def test_default_size_is_median_shorter_side_up_to_224(tmp_path, dimensions, expected):
    images = [Image.new("RGB", size) for size in dimensions]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    (tmp_path / "unreadable.png").touch()
    assert infer_image_size(list_source(str(tmp_path), ClassMap()).entries) == expected
    assert load_dataset(images, None, None).size == load_dataset(images, None, 1).size == expected


def test_infer_image_size_returns_224_for_sample_photos():
    assert infer_image_size(list_source("sample", ClassMap()).entries) == 224


def test_data_package_imports_neither_timm_nor_lightning():
    script = (
        "import sys, dpo_lightning.data.external_images, dpo_lightning.data.labels, dpo_lightning.models.fingerprint;"
        "from dpo_lightning.data.class_map import get_imagenet_names; get_imagenet_names();"
        "print(sorted({'timm', 'lightning'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    "entry",
    [
        {"fine_label": 1},
        {"target": torch.tensor(1)},
        {"y": "cat"},
        {"species": 1},
        {"species": torch.tensor(1)},
        {"digit": np.int64(1)},
    ],
)
def test_load_dataset_rejects_unread_label_unless_ignored(entry):
    (key,), dataset = entry, [{"image": PIXELS[0], "image_id": 3, **entry}]
    with pytest.raises(InputError, match=f"but {key} seems to hold its class"):
        load_dataset(dataset, None, None)
    assert load_dataset(dataset, None, None, labelled=False).labels is None
    assert load_dataset([{"image": PIXELS[0], "image_id": 3, "path": "a.png"}], None, None).labels is None


@pytest.mark.parametrize(
    ("side", "victim_size", "expected"),
    [(500, None, 224), (500, 384, 384), (300, 384, 384), (500, 96, 96), (64, [32, 96], [32, 96]), (32, 224, 32)],
)
def test_default_size_is_the_victims_unless_images_are_small(tmp_path, side, victim_size, expected):
    image = Image.new("RGB", (side, side + 10))
    image.save(tmp_path / "a.png")
    assert infer_image_size(list_source(str(tmp_path), ClassMap()).entries, victim_size) == expected
    assert load_dataset([image], None, None, victim_size=victim_size).size == expected


def test_repeated_passes_decode_only_the_images_beyond_the_buffer(monkeypatch):
    monkeypatch.setattr("dpo_lightning.data.dataset.BUFFER_BYTES", 2 * PIXELS[0].numel())
    images, read_indices = load_dataset(PIXELS, None, None), []
    images.read = lambda index: read_indices.append(index) or PIXELS[index]
    assert torch.equal(images.get_images(range(4)), PIXELS)
    assert torch.equal(images.select_images([1, 0]).get_images(range(2)), PIXELS[[1, 0]])
    assert sorted(read_indices) == [2, 3]


def test_image_data_ignores_labels_and_keeps_targets():
    for source in ([{"image": PIXELS[0], "fine_label": 1}], [(PIXELS[0], "cat", 2)]):
        images = ImageData(source, labels="ignore").load_images()
        assert (images.labels, images.targets) == (None, [2] if isinstance(source[0], tuple) else None)
