"""Validated sets of clean images, with their ids and labels."""

import hashlib
import json
import math
import os
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from typing import Any, Self

import torch
from torch import Tensor

from dpo_lightning.core.pixels import hash_image
from dpo_lightning.data.holdout import TuningRecord
from dpo_lightning.data.sources import ImageEntry
from dpo_lightning.exceptions import InputError, format_bullet_list
from dpo_lightning.files import FORMULA_STARTS
from dpo_lightning.images.image_io import crop_and_resize, open_image, read_image
from dpo_lightning.images.size import Size, get_shape

BUFFER_BYTES = 192 << 20
"""Limit of each in-memory image buffer: 1,337 images of 224 pixels."""
MAX_DEFAULT_SIZE = 224
SIZE_SAMPLE_COUNT = 31
"""Number of images whose dimensions determine the default size."""
WINDOWS_DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\..*)?")


def get_buffer_capacity(shape: Sequence[int]) -> int:
    """Return how many images of this height and width fit in `BUFFER_BYTES`."""
    return max(1, BUFFER_BYTES // (3 * math.prod(shape)))


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to `items` in a thread pool, preserving order. Pillow's codecs release the GIL."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
        # Batches bound the number of pending futures.
        return [result for batch in batched(items, 64) for result in executor.map(function, batch)]


def _sanitize_id(text: str) -> str:
    text = re.sub(r'[\x00-\x1f\\:*?"<>|]', "_", unicodedata.normalize("NFC", text).replace("/", "__"))
    text = text.encode()[:180].decode(errors="ignore")
    is_unsafe = not text or text.startswith((*FORMULA_STARTS, ".", " ", "'")) or WINDOWS_DEVICE_NAME.fullmatch(text)
    return f"_{text}" if is_unsafe else text


def create_image_ids(filenames: Sequence[str]) -> list[str]:
    """Derive a unique id from each file name. An id is safe as a file name on any platform and as a spreadsheet cell.

    Raises:
        InputError: If a file name is repeated.
    """
    if duplicates := [name for name, count in Counter(filenames).items() if count > 1]:
        raise InputError(f"These image names are not unique. Rename the duplicates:{format_bullet_list(duplicates)}")
    ids = [_sanitize_id(os.path.splitext(name)[0]) for name in filenames]
    while collisions := {key for key, count in Counter(map(str.casefold, ids)).items() if count > 1}:
        ids = [
            f"{image_id}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
            if image_id.casefold() in collisions
            else image_id
            for image_id, name in zip(ids, filenames, strict=True)
        ]
    return ids


@dataclass
class ImageSet:
    """Images that are read on demand, and verified against their digests.

    The first `BUFFER_BYTES` of them are cached. A run makes sequential passes, on which an LRU cache would never hit.

    Attributes:
        ids: Unique id of each image.
        files: File name of each image, relative to the image directory.
        labels: Class index of each image, or None.
        targets: Target class index of each image, or None.
        size: Side length, or height and width, in pixels.
        read: Reads the image at an index as uint8, (3, height, width).
        digests: Hash of each image's pixels, set by `validate_images`.
        notes: Messages for the run's summary.
        tuning_ids: The images that are reserved for a search, and are in no result.
        tuned_on: What an earlier search used. Its images are not in this set.
        class_names: The names of the classes, if they are known.
    """

    ids: list[str]
    files: list[str]
    labels: list[int] | None
    targets: list[int] | None
    size: Size
    read: Callable[[int], Tensor]
    digests: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tuning_ids: frozenset[str] = frozenset()
    tuned_on: TuningRecord = field(default_factory=TuningRecord)
    class_names: Sequence[str] = ()
    _cache: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of each image."""
        return get_shape(self.size)

    def _read_cached(self, index: int) -> Tensor:
        if index in self._cache:
            return self._cache[index]
        with torch.inference_mode(False):
            pixels = self.read(index)
        if self.digests and hash_image(pixels) != self.digests[index]:
            raise InputError(
                f"The clean image {self.ids[index]} changed after it was first read. Restore it, and remove any "
                "random augmentation from the dataset."
            )
        if len(self._cache) < get_buffer_capacity(self.shape):
            self._cache[index] = pixels
        return pixels

    def validate_images(self, use_threads: bool = True) -> Self:
        """Read every image, record its digest, and return `self`.

        Raises:
            InputError: If any image cannot be read. The message lists all such images.
        """

        def try_hash_image(index: int) -> str | InputError:
            try:
                return hash_image(self._read_cached(index))
            except InputError as error:
                return error.with_traceback(None)

        indices = range(len(self))
        results = map_in_threads(try_hash_image, indices) if use_threads else list(map(try_hash_image, indices))
        if errors := [result for result in results if isinstance(result, InputError)]:
            raise InputError(f"{len(errors)} of {len(self)} images cannot be used:{format_bullet_list(errors)}")
        self.digests = list(map(str, results))
        return self

    def select_images(self, indices: Sequence[int]) -> Self:
        """Return the subset at `indices`."""

        def select(column: list[Any]) -> list[Any]:
            return [column[index] for index in indices]

        return replace(
            self,
            ids=select(self.ids),
            files=select(self.files),
            labels=self.labels and select(self.labels),
            targets=self.targets and select(self.targets),
            digests=self.digests and select(self.digests),
            notes=list(self.notes),
            read=lambda index: self._read_cached(indices[index]),
        )

    def get_images(self, indices: Sequence[int]) -> Tensor:
        """Return the images at `indices` as uint8, (B, 3, height, width). Uncached ones are decoded in threads."""
        use_threads = sum(index not in self._cache for index in indices) > 1
        return torch.stack(list((map_in_threads if use_threads else map)(self._read_cached, indices)))

    def get_image(self, image_id: str) -> Tensor:
        """Return the image with this id as uint8, (3, height, width)."""
        return self._read_cached(self.indices[image_id])

    @cached_property
    def indices(self) -> dict[str, int]:
        """Index by image id."""
        return {image_id: index for index, image_id in enumerate(self.ids)}

    @cached_property
    def sorted_ids(self) -> list[str]:
        """The ids in sorted order."""
        return sorted(self.ids)

    @property
    def fingerprint(self) -> str:
        """Order-independent hash of the ids, pixels, labels and targets."""
        missing = [None] * len(self)
        rows = sorted(zip(self.ids, self.digests, self.labels or missing, self.targets or missing, strict=True))
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def get_complete_column(values: Sequence[int | None]) -> list[int] | None:
    """Return `values` if none is missing, or else None."""
    present_values = [value for value in values if value is not None]
    return present_values if len(present_values) == len(values) else None


def infer_size(read_shorter_side: Callable[[int], int], count: int, victim_size: Size | None) -> Size:
    """Return the result of `infer_image_size` for `count` images of any source."""
    sides = []
    for index in {number * count // SIZE_SAMPLE_COUNT for number in range(SIZE_SAMPLE_COUNT)}:
        with suppress(InputError):  # `validate_images` reports the unreadable images that are used.
            sides.append(read_shorter_side(index))
    # The median ignores a few thumbnails or a few large images.
    side, size = statistics.median_high(sides or [MAX_DEFAULT_SIZE]), victim_size or MAX_DEFAULT_SIZE
    return side if side < min(MAX_DEFAULT_SIZE, *get_shape(size)) else size


def infer_image_size(entries: Sequence[ImageEntry], victim_size: Size | None = None) -> Size:
    """Return the default `size` for image files: `victim_size`, or else 224.

    Images whose median shorter side is below both keep that side. Only the headers of a sample are read. Pass all
    entries of the source, so that the size does not depend on `skip` and `limit`.
    """

    def read_shorter_side(index: int) -> int:
        with open_image(entries[index].path) as image:
            return min(image.size)

    return infer_size(read_shorter_side, len(entries), victim_size)


def load_image_files(entries: Sequence[ImageEntry], size: Size, *, bit_depth: int | None = None) -> ImageSet:
    """Create a validated `ImageSet` from image files.

    Args:
        entries: The files, with their labels and targets.
        size: Size of the clean images, in pixels.
        bit_depth: Significant bits per sample in 16-bit files.

    Raises:
        InputError: If any file cannot be read.
    """
    filenames = [entry.name for entry in entries]
    return ImageSet(
        ids=create_image_ids(filenames),
        files=filenames,
        labels=get_complete_column([entry.label for entry in entries]),
        targets=get_complete_column([entry.target for entry in entries]),
        size=size,
        read=lambda index: crop_and_resize(read_image(entries[index].path, bit_depth=bit_depth), size),
    ).validate_images()
