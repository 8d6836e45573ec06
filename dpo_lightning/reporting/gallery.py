"""Previews of a run's saved images, and statistics of their perturbations, for the report."""

import base64
from io import BytesIO
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dpo_lightning.exceptions import format_count
from dpo_lightning.images.image_io import read_image, to_pil_image
from dpo_lightning.reporting.results import Results, format_class
from dpo_lightning.reporting.tables import Table
from dpo_lightning.runs.reader import read_saved_image
from dpo_lightning.runs.schema import AttackRecord

THUMBNAIL_SIZE = 224
"""Maximum side length of a preview, which bounds the size of the page."""
COST_NOTE = "The attack took {seconds_per_image:.3g} seconds for each image, on {hardware}."
MEASURE_BATCH_SIZE = 64
MEASURES = {
    "linf": "L∞, in 8-bit levels",
    "rms": "RMS, in 8-bit levels",
    "psnr": "PSNR, in dB",
    "ssim": "structural similarity",
    "lpips": "LPIPS",
}


def _encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _encode_preview(image: Image.Image, size: int, **jpeg_options: int) -> str:
    image.thumbnail((size, size))
    image.save(file := BytesIO(), "JPEG", **jpeg_options)
    return _encode_data_url(file.getvalue(), "jpeg")


def _encode_thumbnail(pixels: Tensor) -> str:
    return _encode_preview(to_pil_image(pixels), THUMBNAIL_SIZE, quality=90, subsampling=0)


def encode_figure(path: Path) -> str:
    """Encode a figure as a data URL. An example figure is noisy and megabytes as a PNG, so it becomes a JPEG."""
    if path.stem.startswith("example"):
        return _encode_preview(read_image(path), 1100, quality=75)
    return _encode_data_url(path.read_bytes(), "png")


class Gallery:
    """The clean and adversarial images of `results`. Reading a modified image raises `InputError`."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def _read_pair(self, image_id: str) -> tuple[Tensor, Tensor]:
        image = self._results.images[image_id]
        return (
            read_saved_image(image.directory.clean, image_id, image.clean_digest),
            read_saved_image(image.directory.images, image_id, image.record.digest),
        )

    def encode_pair(self, image_id: str) -> list[str]:
        """Return previews of the clean and the adversarial image, as data URLs."""
        return list(map(_encode_thumbnail, self._read_pair(image_id)))

    def format_class(self, index: int) -> str:
        """Format a class index with its name, if that is known."""
        return format_class(self._results.summary, index)

    def _list_records(self) -> list[AttackRecord]:
        """Return each image's record. If a run did not store the visibility, it is measured from the files."""
        records = {image_id: image.record for image_id, image in self._results.images.items()}
        pending = [image_id for image_id, record in records.items() if record.psnr is None and record.ssim is None]
        for ids in batched(pending, MEASURE_BATCH_SIZE):
            from dpo_lightning.metrics.visibility import measure_visibility  # torchmetrics takes seconds to import.

            clean, adversarial = map(torch.stack, zip(*map(self._read_pair, ids), strict=True))
            for image_id, row in zip(ids, measure_visibility(clean, adversarial, clean.device), strict=True):
                records[image_id] = records[image_id]._replace(**row)
        return list(records.values())

    def create_perturbation_table(self) -> Table:
        """Tabulate the size and the visibility of the perturbations, over the images that have each value."""
        records, rows = self._list_records(), []
        for field, name in MEASURES.items():
            if values := [value for record in records if (value := getattr(record, field)) is not None]:
                name += f" ({format_count(len(values), 'image')})" * (len(values) < len(records))
                rows.append([name, *(f"{value:.3g}" for value in (np.mean(values), min(values), max(values)))])
        cost = self._results.summary["cost"]
        notes = [COST_NOTE.format_map(cost)] if cost["timed_images"] else []
        notes += ["PSNR omits the unchanged images, where it is infinite."] * any(not item.linf for item in records)
        # The headers are the stored column names of the exported table.
        return Table("Perturbation size", ["measure", "mean", "least", "most"], rows, notes=notes)

    def create_cards(self, count: int) -> list[dict[str, Any]]:
        """Return template data for the first `count` images by ID, so that results do not affect the selection."""
        table, cards = self._results.scores, []
        gain = max(1, 127 // max(1, self._results.summary["perturbation"]["linf"]))
        for index, image_id in enumerate(islice(self._results.images, count)):
            clean, adversarial = self._read_pair(image_id)
            difference = (128 + gain * (adversarial.int() - clean.int())).clamp(0, 255).to(torch.uint8)
            images = {"clean": clean, "adversarial": adversarial, f"difference × {gain}": difference}
            columns = (column for item in table[:1] for column in (item.goal.labels, item.goal.targets))
            classes = [self.format_class(int(column[index])) for column in columns if column is not None]
            predictions = [(item, self.format_class(int(item.adversarial_predictions[index]))) for item in table]
            previews = {caption: _encode_thumbnail(pixels) for caption, pixels in images.items()}
            cards.append({"id": image_id, "classes": classes, "previews": previews, "predictions": predictions})
        return cards
