"""Previews of a run's saved images, and statistics of their perturbations, for the report."""

import base64
import math
from collections import defaultdict
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from dpo_lightning.data.class_map import get_imagenet_names
from dpo_lightning.data.image_io import read_image, to_pil_image
from dpo_lightning.reporting.results import Results
from dpo_lightning.reporting.tables import Table
from dpo_lightning.runs.reader import read_saved_image

THUMBNAIL_SIZE = 224
"""Maximum side length of a preview, which bounds the size of the page."""
SSIM_RADIUS = 5
"""Radius of the structural similarity window."""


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
        self._results, data = results, results.summary["data"]
        # Only the class count suggests ImageNet, so the index is always shown beside the name.
        self._class_names = data["class_names"] or (get_imagenet_names() if data["classes"] == 1000 else [])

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
        return f"{self._class_names[index]} ({index})" if self._class_names else f"class {index}"

    def create_perturbation_table(self) -> Table:
        """Tabulate L∞, RMS, PSNR and structural similarity over all images."""
        columns: dict[str, list[float]] = defaultdict(list)
        for image_id, (*_, record) in self._results.images.items():
            clean, adversarial = (pixels[None].float() for pixels in self._read_pair(image_id))
            columns["L∞, in 8-bit levels"].append(record.linf)
            columns["RMS, in 8-bit levels"].append(record.rms)
            columns["PSNR, in dB"].append(float(peak_signal_noise_ratio(adversarial, clean, data_range=255.0)))
            if clean.shape[2] > 2 * SSIM_RADIUS:
                _, similarity = structural_similarity_index_measure(
                    adversarial / 255, clean / 255, data_range=1.0, return_full_image=True
                )
                interior = slice(SSIM_RADIUS, -SSIM_RADIUS)  # Windows that lie entirely inside the image.
                columns["structural similarity"].append(float(similarity[..., interior, interior].mean()))
        rows = [
            [name, *("∞" if math.isinf(v) else f"{v:.3g}" for v in (np.mean(values), min(values), max(values)))]
            for name, values in columns.items()
        ]
        # The headers are the stored column names of the exported table.
        return Table("Perturbation size", ["measure", "mean", "least", "most"], rows)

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
