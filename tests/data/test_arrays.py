import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dpo_lightning.data.torch_dataset import load_dataset
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.image_io import crop_and_resize, to_tensor
from dpo_lightning.images.size import parse_size

PIXELS, LABELS = tiny.create_images(4)


@pytest.mark.parametrize(
    "labels", [LABELS.float(), LABELS.numpy().astype(np.uint8)[:, None], [0.0, 1.0, 2.0, 3.0], np.eye(4)]
)
@pytest.mark.parametrize("images", [PIXELS / 255, PIXELS.permute(0, 2, 3, 1).numpy()])
def test_load_dataset_reads_arrays_with_any_label_type(images, labels):
    loaded = load_dataset((images, labels), None, None)
    assert loaded.labels == [0, 1, 2, 3]
    assert torch.equal(loaded.get_images(range(4)), PIXELS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((PIXELS, [0, 1]), "equally long"),
        ((PIXELS, [0, 1, 2, 0.5]), "not a class index"),
        ((PIXELS, [0, 1, 2, np.nan]), "not a class index"),
        (PIXELS[0].permute(1, 2, 0).numpy(), "An array of images must be"),
    ],
)
def test_load_dataset_rejects_invalid_arrays(source, message):
    with pytest.raises(InputError, match=message):
        load_dataset(source, None, None)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 5), st.booleans())
def test_crop_and_resize_keeps_center_of_any_aspect_ratio(height, width, border, is_vertical):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))
    padded = ImageOps.expand(image, (0, border) if is_vertical else (border, 0))
    assert torch.equal(crop_and_resize(padded, [height, width]), to_tensor(image))


@pytest.mark.parametrize("size", [[96], [96, 128, 3], [96, 0], [96, 1.5], "96x128"])
def test_parse_size_rejects_invalid_size(size):
    with pytest.raises(InputError, match="size must be"):
        parse_size("size", size)
