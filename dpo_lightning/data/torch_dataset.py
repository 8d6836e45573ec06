"""Reads a torch `Dataset`, or arrays, into an `ImageSet`."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dpo_lightning.core.pixels import to_uint8
from dpo_lightning.data.dataset import ImageSet, get_complete_column, infer_size
from dpo_lightning.data.label_file import COLUMN_NAMES, normalize_name
from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.images.bit_depth import scale_to_uint8
from dpo_lightning.images.image_io import crop_and_resize, to_pil_image, to_upright_rgb
from dpo_lightning.images.size import Size

LABEL_KEY = re.compile(r"label|class|categor|target|truth|^(y|gt|cls)$")
NON_LABEL_KEY = re.compile(r".*(id|idx|index|width|height|size)")
"""An integer under any other key of a dataset's dict is probably a label."""


def _convert_item_image(image: Any, bit_depth: int | None) -> Image.Image:
    """Convert a dataset's Pillow image, tensor or array to an RGB image."""
    if isinstance(image, Image.Image):
        return to_upright_rgb(image, bit_depth=bit_depth)
    if not isinstance(image, Tensor | np.ndarray):
        raise InputError(f"A dataset's images must be Pillow images, tensors or arrays, not {type(image).__name__}.")
    pixels = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    if pixels.dtype == torch.uint16:
        pixels = torch.from_numpy(scale_to_uint8(pixels.cpu().numpy(), bit_depth))
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.ndim == 3 and len(pixels) not in (1, 3) and pixels.shape[2] in (1, 3):
        pixels = pixels.permute(2, 0, 1)
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise InputError(f"A dataset's images must be (3, H, W), (H, W, 3) or grayscale, not {tuple(pixels.shape)}.")
    return to_pil_image(to_uint8(pixels).expand(3, -1, -1))


def _unpack_item(item: Any, labelled: bool) -> Sequence[Any]:
    """Return an item's image, followed by its label and target if it has them."""
    if not isinstance(item, Mapping):
        return item if isinstance(item, tuple | list) else [item]
    if "image" not in item:
        raise InputError(f"A dataset's dicts need the key image, and may have label and target. Found {list(item)}.")
    names = {key: normalize_name(str(key)) for key in item}
    label_keys = ["label"] if "label" in item else [key for key in item if names[key] in COLUMN_NAMES["label"]]
    if len(label_keys) == 1:
        return [item["image"], item[label_keys[0]], item.get("target")]
    values = {key: value.tolist() if getattr(value, "ndim", None) == 0 else value for key, value in item.items()}
    integer_keys = [key for key, value in values.items() if isinstance(value, int)]
    keys = [key for key in item if LABEL_KEY.search(names[key])]
    if labelled and (keys := keys or [key for key in integer_keys if not NON_LABEL_KEY.fullmatch(names[key])]):
        raise InputError(
            f"A dataset's dict has no key label, but {' or '.join(map(str, keys))} seems to hold its class. Rename "
            'that key to label, or pass labels="ignore".'
        )
    return [item["image"]]


def _to_class_index(value: Any) -> int | None:
    """Convert a whole number of any numeric type, or a one-hot vector."""
    if value is None:
        return None
    values = np.ravel(value.tolist() if isinstance(value, Tensor) else value)
    if values.dtype.kind in "biuf":
        if len(values) == 1 and float(values[0]).is_integer():
            return int(values[0])
        if np.count_nonzero(values) == 1 and values.sum() == 1:
            return int(values.argmax())
    raise InputError(f"The label or target {value!r} is not a class index or a one-hot vector.")


def _to_dataset(source: Any, limit: int | None) -> Any:
    """Return `source` as a sequence of items."""
    if isinstance(source, torch.utils.data.IterableDataset):
        return list(islice(source, limit))
    is_array_first = isinstance(source, tuple) and len(source) in (2, 3) and getattr(source[0], "ndim", 0) >= 3
    if is_array_first and all(np.ndim(column) in (1, 2) for column in source[1:]):
        if len(set(map(len, source))) > 1:
            raise InputError(f"The images and their labels must be equally long, not {list(map(len, source))}.")
        return list(zip(*source, strict=True))
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise InputError(f"A {type(source).__name__} is not a dataset. Pass a path, or a torch Dataset with a length.")
    if isinstance(source, Tensor | np.ndarray) and (source.ndim < 3 or source.shape[2:] == (3,)):
        raise InputError(f"An array of images must be (N, H, W), (N, H, W, 3) or (N, 3, H, W), not {source.shape}.")
    return source


def load_dataset(
    dataset: Any,
    size: Size | None,
    limit: int | None,
    *,
    bit_depth: int | None = None,
    labelled: bool = True,
    victim_size: Size | None = None,
) -> ImageSet:
    """Create a validated `ImageSet` from a torch `Dataset`.

    Args:
        dataset: Its items are images, `(image, label)`, `(image, label, target)`, or dicts with those keys. It may
            also be an array of images, or a tuple of that array, the labels and optionally the targets.
        size: Size of the clean images, in pixels. None means that of `infer_image_size`.
        limit: Maximum number of items to use.
        bit_depth: Significant bits per sample in 16-bit images.
        labelled: If False, do not read the labels.
        victim_size: The input size of the victims, if they have a common one.

    Raises:
        InputError: If the dataset is empty or partly labelled, or any item cannot be read.
    """
    dataset = _to_dataset(dataset, limit)
    count = min(len(dataset), limit or len(dataset))
    if not count:
        raise InputError("The dataset is empty.")
    labels: dict[int, int | None] = {}
    targets: dict[int, int | None] = {}

    def read_item(index: int) -> Image.Image:
        try:
            image, label, target, *_ = *_unpack_item(dataset[index], labelled), None, None
            labels[index], targets[index] = _to_class_index(label if labelled else None), _to_class_index(target)
            return _convert_item_image(image, bit_depth)
        except Exception as error:  # User code can raise any exception.
            raise InputError(f"Item {index}: {format_error(error)}") from error

    read_item(0)  # Reports an error that is common to all items only once.
    size = size or infer_size(lambda index: min(read_item(index).size), len(dataset), victim_size)
    ids = [f"item{index:06d}" for index in range(count)]
    images = ImageSet(ids, ids, None, None, size, lambda index: crop_and_resize(read_item(index), size))
    images.validate_images(use_threads=False)
    unlabelled_indices = [index for index in range(count) if labels[index] is None]
    if 0 < len(unlabelled_indices) < count:
        raise InputError(f"Items {unlabelled_indices[:10]} have no label, and others do. Label all items or none.")
    images.labels = get_complete_column([labels[index] for index in range(count)])
    images.targets = get_complete_column([targets[index] for index in range(count)])
    return images
