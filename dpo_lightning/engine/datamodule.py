"""The clean images, as a LightningDataModule."""

import copy
import threading
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, Literal, Self

import lightning.pytorch as pl
import torch
from torch import Tensor

from dpo_lightning.data.class_map import ClassMap
from dpo_lightning.data.dataset import ImageSet, infer_image_size, load_image_files
from dpo_lightning.data.holdout import TuningRecord, select_tuning_ids
from dpo_lightning.data.image_folder import resolve_directory_labels
from dpo_lightning.data.sources import list_source
from dpo_lightning.data.torch_dataset import load_dataset
from dpo_lightning.engine.batches import BatchLoader, read_batch
from dpo_lightning.exceptions import InputError, format_count, validate_integer
from dpo_lightning.images.size import Size, parse_size

MAX_SIZE = 4096
MAX_BIT_DEPTH = 16


def _serialize_calls(read: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
    """Wrap `read` in a lock, since a user's Dataset may not be thread-safe."""
    lock = threading.Lock()

    def read_with_lock(index: int) -> Tensor:
        with lock:
            return read(index)

    return read_with_lock


def _omit_tuning_images(images: ImageSet, record: TuningRecord) -> ImageSet:
    indices = [index for index in range(len(images)) if not record.has_image(images.ids[index], images.digests[index])]
    if not indices:
        raise InputError(
            f"The attack was tuned on every selected image ({len(images)}), so none is left to test it on. Select "
            "other images with --data.skip, --data.limit or --data.source. To include the tuning images, as the "
            "paper does, or for new images that only share their ids, pass --data.tuned_on=null."
        )
    subset = images.select_images(indices)
    subset.tuned_on = record
    if count := len(images) - len(subset):
        subset.notes.append(f"Omitted {format_count(count, 'image')} on which the attack was tuned.")
    return subset


class ImageData(pl.LightningDataModule):
    """The clean images and their labels."""

    def __init__(
        self,
        source: Any = "sample",
        limit: int | None = None,
        skip: int = 0,
        batch_size: int | None = None,
        size: int | list[int] | None = None,
        classes: list[str | int] | str | None = None,
        labels: Literal["check", "trust", "ignore"] = "check",
        *,
        bit_depth: int | None = None,
        tuned_on: str | None = None,
    ) -> None:
        """Select the clean images and their labels.

        Args:
            source: sample, nips17, a directory, a label file or an image file. From Python, also a Dataset or arrays.
            limit: Maximum number of images. Unset means all.
            skip: Number of leading images to skip.
            batch_size: Number of images attacked at a time. Unset means chosen for the device.
            size: The attacked images' side, or [height,width]. Unset means the victims' common size, or 224.
                Smaller images, such as CIFAR's, keep their size.
            classes: The class names in the models' order, or a file with a name on each line.
            labels: check rejects labels that appear wrong, trust accepts them, and ignore replaces them with
                the surrogate's predictions.
            bit_depth: Significant bits per sample in 16-bit images, such as 12.
            tuned_on: The images and models of a search, as `optimize` records them in best.yaml. Those images are
                omitted, and those models count as validation models.

        Raises:
            InputError: If an argument is out of range.

        Examples:
            ```python
            data = dpo.ImageData("photos", classes=["cat", "dog"], limit=100)
            ```
        """
        super().__init__()
        for name, value in (("limit", limit), ("batch_size", batch_size)):
            if value is not None:
                validate_integer(name, value)
        size = None if size is None else parse_size("size", size, MAX_SIZE)
        if bit_depth is not None:
            validate_integer("bit_depth", bit_depth, maximum=MAX_BIT_DEPTH)
        validate_integer("skip", skip, minimum=0)
        if labels not in ("check", "trust", "ignore"):
            raise InputError(f"labels must be check, trust or ignore, not {labels!r}.")
        if source is None or (isinstance(source, str) and not source):
            raise InputError("data.source is empty. Give sample, nips17 or a path.")
        if isinstance(source, Path | int) or (isinstance(source, str) and source not in ("sample", "nips17")):
            source = str(Path(str(source)).expanduser().absolute())
        self.source, self.limit, self.skip, self.batch_size = source, limit, skip, batch_size
        self.size, self.labels, self.classes, self.bit_depth = size, labels, ClassMap(classes), bit_depth
        self.tuned_on = None if tuned_on is None else TuningRecord.parse(tuned_on)
        self._holdout = 0.0

    def split_for_search(self, holdout: float) -> Self:
        """Return a copy whose `load_images` reserves all but the fraction `holdout` as tuning images."""
        data = copy.copy(self)
        data._holdout = holdout
        return data

    def load_images(self, victim_size: Size | None = None) -> ImageSet:
        """Read and validate every image.

        Args:
            victim_size: The victims' common input size, which an unset `size` defaults to in place of 224.

        Raises:
            InputError: If the source, a label or an image is invalid.
        """
        labelled = self.labels != "ignore"
        if isinstance(self.source, str):
            listing = list_source(self.source, self.classes, labelled)
            entries = listing.entries[self.skip : self.limit and self.skip + self.limit]
            if not entries:
                raise InputError(f"skip={self.skip} leaves none of the {len(listing.entries)} images.")
            size = self.size or infer_image_size(listing.entries, victim_size)
            images = load_image_files(entries, size, bit_depth=self.bit_depth)
            images.notes += listing.notes
        else:
            if self.skip:
                raise InputError("skip applies to files only. For a Dataset, use torch.utils.data.Subset.")
            images = load_dataset(
                self.source, self.size, self.limit, bit_depth=self.bit_depth, labelled=labelled, victim_size=victim_size
            )
            images.read = _serialize_calls(images.read)
            if images.labels:
                images.labels = resolve_directory_labels(self.source, images.labels, self.classes)
        images.class_names = self.classes.names
        if self.tuned_on:
            images = _omit_tuning_images(images, self.tuned_on)
        if self._holdout:
            images.tuning_ids = select_tuning_ids(images.ids, self._holdout)
        return images

    def predict_dataloader(self) -> BatchLoader[Any]:
        """Return a loader of `ImageBatch` over this rank's part of the images, for `Trainer.predict`."""
        trainer = self.trainer
        scorers = [item for item in getattr(trainer, "callbacks", []) if hasattr(item, "find_victim_size")]
        images = self.load_images(scorers[0].find_victim_size() if scorers and not self.size else None)
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        indices = range(trainer.global_rank, len(images), trainer.world_size) if trainer else range(len(images))
        batches = batched(indices, self.batch_size or (16 if device.type == "cpu" else 64))
        return BatchLoader(partial(read_batch, images), batches, device)

    def get_config(self) -> dict[str, Any]:
        """Return the `data` section of a config."""
        source = self.source if isinstance(self.source, str) else f"<{type(self.source).__name__} object from Python>"
        options = {name: getattr(self, name) for name in ("limit", "skip", "batch_size", "size", "labels", "bit_depth")}
        options |= {"tuned_on": self.tuned_on.serialize()} if self.tuned_on else {}
        return {"source": source, **options, "classes": self.classes.names or None}
