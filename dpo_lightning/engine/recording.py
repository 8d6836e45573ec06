"""The callbacks of a command: `ImageWriter` and `ZooScorer`, with their results stored in the run's journal."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor

from dpo_lightning.core.pixels import hash_image
from dpo_lightning.data.dataset import map_in_threads
from dpo_lightning.engine.batches import ImageBatch, Prediction
from dpo_lightning.engine.context import RunContext
from dpo_lightning.engine.scorer import ZooScorer
from dpo_lightning.engine.victims import ImageBlock
from dpo_lightning.engine.writer import ImageWriter
from dpo_lightning.models.zoo import ZooMember
from dpo_lightning.runs.schema import AttackRecord

MAX_UNSCORED_SECONDS = 30
"""How long an accelerator collects a candidate's images before scoring them, which may move the zoo to the device."""


def _store_records(context: RunContext, batch: ImageBatch, prediction: Prediction) -> None:
    """Hash the adversarial images, measure their distance from the clean ones, and store that under `batch.keys`."""

    def create_record(row: int) -> AttackRecord:
        # NumPy starts no thread team in a worker thread, and an integer sum is independent of the hardware.
        pixels: Tensor = prediction.images[row]
        difference = (pixels.numpy().astype(np.int16) - batch.pixels[row].numpy()).ravel()
        rms = float(np.sqrt(np.einsum("i,i->", difference, difference, dtype=np.int64) / len(difference)))
        counts = int(prediction.gradients[row]), int(prediction.bad_steps[row])
        return AttackRecord(hash_image(pixels), *counts, int(np.abs(difference).max()), rms)

    records: dict[str, dict[str, AttackRecord]] = defaultdict(dict)
    for row, record in enumerate(map_in_threads(create_record, range(len(batch.ids)))):
        records[batch.keys[row]][batch.ids[row]] = record
    for key, records_by_id in records.items():
        context.store.add_attacks(key, list(records_by_id), list(records_by_id.values()))


class RunWriter(ImageWriter):
    """Writes each batch's files, with its clean images, and then its journal line."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context.directory.images, overwrite=True)
        self._context = context

    def write_batch(self, batch: ImageBatch, prediction: Prediction) -> None:
        """Write and record one batch."""
        super().write_batch(batch, prediction)
        self._context.write_clean_images([self._context.images.indices[image_id] for image_id in batch.ids])
        _store_records(self._context, batch, prediction)


class RunScorer(ZooScorer):
    """Scores adversarial images on `members`. The run has loaded them, and derives its rates from the journal."""

    def __init__(self, context: RunContext, members: Sequence[ZooMember]) -> None:
        super().__init__()
        self._context, self._specs = context, [member.spec for member in members]

    def _load_zoo(self, trainer: pl.Trainer, module: Any, batch: ImageBatch) -> None:
        pass

    def _score_block(self, module: Any, batch: ImageBatch, prediction: Prediction) -> None:
        goal = self._context.goal[torch.tensor([self._context.images.indices[image_id] for image_id in batch.ids])]
        self._context.victims.score_block(self._specs, ImageBlock.create(batch.ids, prediction.images, goal))

    def _compute_rates(self, trainer: pl.Trainer) -> None:
        pass


class CandidateScorer(RunScorer):
    """Also stores the records of images that no writer saves."""

    def __init__(self, context: RunContext, members: Sequence[ZooMember]) -> None:
        super().__init__(context, members)
        self._start_time = time.monotonic()
        self._timeout = 0 if context.distributed.device.type == "cpu" else MAX_UNSCORED_SECONDS

    def _is_buffer_due(self) -> bool:
        return super()._is_buffer_due() or time.monotonic() - self._start_time >= self._timeout

    def _score_block(self, module: Any, batch: ImageBatch, prediction: Prediction) -> None:
        super()._score_block(module, batch, prediction)
        _store_records(self._context, batch, prediction)
        self._start_time = time.monotonic()
