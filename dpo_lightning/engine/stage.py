"""One stage of an audit: a resumable prediction loop that saves its images in a subdirectory of `images/`."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any, Self

import lightning.pytorch as pl
import torch

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.pool import ResidentPool
from dpo_lightning.core.pool_probe import reads_other_images
from dpo_lightning.engine.batches import BatchLoader, ImageBatch, Prediction, read_batch
from dpo_lightning.engine.context import RunContext
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.label_space import create_head_notes, plan_zoo
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.recording import AttackMeter, RunWriter
from dpo_lightning.engine.run_cache import RunCache
from dpo_lightning.engine.runner import PendingBatches
from dpo_lightning.engine.surrogate import PlannedWork, Surrogate
from dpo_lightning.engine.trainer import run_prediction_loop
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.size import format_size, get_shape
from dpo_lightning.models.fingerprint import get_exact_metadata
from dpo_lightning.models.zoo import Zoo
from dpo_lightning.runs.config import get_attack_key, hash_config
from dpo_lightning.runs.identity import identify_attack_code

IMAGENET_SIZE = 224
MAX_UPSCALING = 3.5
"""How many times larger than the images a surrogate's input may be."""
REMEDY_STEP_FACTOR = 5
"""How many times more steps a transfer attack gets after it has broken an image that the white-box attack did not."""


class StageModule(pl.LightningModule):
    """Calls `attack_batch` on each batch, which stays on the CPU."""

    def __init__(self, attack_batch: Callable[[ImageBatch], Prediction]) -> None:
        super().__init__()
        self._attack_batch = attack_batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Leave the batch on the CPU, where the writer reads it."""
        return batch

    def predict_step(self, batch: ImageBatch, *_: Any) -> Prediction:
        """Attack a batch."""
        return self._attack_batch(batch)


def run_stage(
    context: RunContext,
    title: str,
    key: str,
    indices: Sequence[int],
    batch_size: int,
    attack_batch: Callable[[ImageBatch], Prediction],
) -> None:
    """Attack and save those images at `indices` that have no file or record under the attack key `key`. Collective.

    Raises:
        InputError: If a saved image was modified.
    """
    distributed, pending = context.distributed, context.list_unsaved_images(key, indices)
    context.verify_saved_images(key, sorted(set(indices) - set(pending)))
    if not pending:
        return

    def load_batch(rows: Sequence[int]) -> ImageBatch:
        return replace(read_batch(context.images, rows), keys=[key] * len(rows))

    def attack_and_count(batch: ImageBatch) -> Prediction:
        prediction = attack_batch(batch)
        bar.update(min(len(batch.ids) * distributed.trainer.world_size, bar.total - bar.n))
        return prediction

    loader = BatchLoader(load_batch, batched(distributed.get_shard(pending), batch_size), distributed.device)
    writer = RunWriter(context)
    writer.directory = context.directory.get_image_directory(key)
    distributed.all_gather(None)  # Lightning's own barriers would wait forever for a rank that has failed.
    with distributed.progress.create_bar(title, len(pending), "images") as bar:
        module = StageModule(attack_and_count)
        run_prediction_loop(distributed.trainer, module, PendingBatches(loader), AttackMeter(None), writer)
    distributed.synchronize_store(context.store)


@dataclass(frozen=True)
class TransferStage:
    """The attack of `model` against the victims in `zoo`. Its first run loads the surrogate, and fills `notes`."""

    model: TransferAttack
    data: ImageData
    zoo: Zoo
    cache: RunCache
    notes: list[str] = field(default_factory=list)

    def describe(self) -> str:
        """Name the surrogate and the cost."""
        return f"{' + '.join(spec.label for spec in self.model.specs)} with {self.model.count_gradients()} gradients"

    def extend_steps(self) -> Self | None:
        """Return the same stage with more steps, or None if its attack has no steps."""
        if not isinstance(attack := self.model.attack, Attack):
            return None
        model = copy(self.model)
        model.attack = attack.with_options(steps=REMEDY_STEP_FACTOR * attack.steps)
        return replace(self, model=model)

    def _load_surrogate(self, context: RunContext) -> tuple[Surrogate, bool]:
        """Return the surrogate, and whether it has the victims' classes. Raise `InputError` if it is unusable."""
        images, model = context.images, self.model
        for spec in model.specs:
            if min(get_shape(size := spec.size or IMAGENET_SIZE)) > MAX_UPSCALING * max(images.shape):
                raise InputError(
                    f"{spec.label} takes {format_size(size)} pixels, and the images have {format_size(images.size)}."
                )
        model.attack.prepare(images, torch.device("cpu"))
        surrogate = self.cache.load_surrogate(model, images)
        plan, surrogate = plan_zoo(model, surrogate, self.zoo, self.cache.models, images, self.data)
        surrogate.validate_components(model.attack)
        self.notes[:] = [*plan.notes, *create_head_notes(surrogate.metadata, {})]
        return surrogate, plan.label_space != "separate"

    def attack_images(
        self, context: RunContext, indices: Sequence[int], batch_size: int | None
    ) -> tuple[str, str | None]:
        """Attack and save the images at `indices`. Return their attack key, or why the stage is skipped. Collective."""
        distributed, images, attack, reason = context.distributed, context.images, self.model.attack, None
        try:
            surrogate, has_classes = self._load_surrogate(context)
        except InputError as error:
            reason = str(error)
        if reason := next(filter(None, distributed.all_gather(reason)), None):
            return "", reason
        attack.prepare(pool := ResidentPool(images, distributed.device), pool.device)
        reads_pool = reads_other_images(attack, surrogate.plain_network, images.get_images([0]).to(pool.device))
        metadata = [{**get_exact_metadata(item), "model": None} for item in surrogate.metadata]
        identity = [get_attack_key(attack), identify_attack_code([attack]), metadata, reads_pool and images.fingerprint]
        key = distributed.all_gather(f"transfer-{hash_config([*identity, has_classes])}")[0]
        gradient_count = len(indices) * self.model.count_gradients() // distributed.trainer.world_size
        work = PlannedWork([attack], gradient_count, batch_size)

        def attack_batch(batch: ImageBatch) -> Prediction:
            goal = context.get_goal(batch.ids) if has_classes else Goal(surrogate.predict_classes(batch.pixels))
            output = surrogate.prepare(work, attack).run_attack(
                attack, batch.pixels.to(pool.device), goal, batch.ids, pool
            )
            return Prediction(batch.ids, output.images.cpu(), output.gradients, output.bad_steps)

        size = batch_size or max(1, surrogate.chunker.size // attack.copy_count)
        run_stage(context, f"Transfer from {self.describe()}", key, indices, size, attack_batch)
        return key, None
