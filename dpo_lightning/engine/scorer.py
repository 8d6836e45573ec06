"""The callback that scores adversarial images on the zoos."""

from abc import ABC, abstractmethod
from typing import Any

import lightning.pytorch as pl
import torch

from dpo_lightning.core.goal import Goal
from dpo_lightning.data.dataset import ImageSet, get_buffer_capacity
from dpo_lightning.engine.batches import ImageBatch, Prediction, convert_batch, join_batches
from dpo_lightning.engine.label_space import list_chosen_victims, plan_zoo
from dpo_lightning.engine.model_cache import ModelCache
from dpo_lightning.engine.progress import create_progress
from dpo_lightning.engine.rates import ZooDescription, ZooRates
from dpo_lightning.engine.victims import ImageBlock, Victims
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.size import Size
from dpo_lightning.metrics.intervals import Rate
from dpo_lightning.models.zoo import Zoo
from dpo_lightning.runs.journal import Journal
from dpo_lightning.runs.metric_rows import get_rate_metrics
from dpo_lightning.runs.store import ResultStore
from dpo_lightning.runs.summary import get_rate


class BlockScorer(pl.Callback, ABC):
    """Collects the finished batches into blocks of up to 192 MiB, and passes each to `_score_block`."""

    def __init__(self) -> None:
        self._buffer: list[tuple[ImageBatch, Prediction]] = []

    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Buffer a batch, and score the buffer if it is full."""
        if self._buffer and self._buffer[0][1].images.shape[2:] != outputs.images.shape[2:]:
            self.on_predict_epoch_end(trainer, pl_module)
        self._buffer.append((convert_batch(batch, outputs.ids), outputs))
        if self._is_buffer_due():
            self.on_predict_epoch_end(trainer, pl_module)

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Score the buffered images."""
        if self._buffer:
            block, self._buffer = join_batches(self._buffer), []
            self._score_block(pl_module, *block)

    def _is_buffer_due(self) -> bool:
        capacity = get_buffer_capacity(self._buffer[0][0].pixels.shape[2:])
        return sum(len(batch.ids) for batch, _ in self._buffer) >= capacity

    @abstractmethod
    def _score_block(self, module: Any, batch: ImageBatch, prediction: Prediction) -> None: ...


class ZooScorer(BlockScorer):
    """Scores the clean and the adversarial images on a zoo, and sends the rates to the trainer's loggers.

    The rates cover all ranks, and are those of `predict`. Images are scored in blocks of up to 192 MiB.

    Args:
        zoo: The models to score on. Unset means the compact zoos.

    Attributes:
        summary: After `Trainer.predict`, the `models` and `zoos` of a run's `summary.json`.

    Examples:
        ```python
        scorer = dpo.ZooScorer(dpo.Zoo(test="compact_test"))
        trainer = lightning.Trainer(devices=2, strategy="ddp", callbacks=[scorer])
        trainer.predict(dpo.TransferAttack("resnet50.a1_in1k"), dpo.ImageData("sample"))
        print(scorer.rate("test"))
        ```
    """

    def __init__(self, zoo: Zoo | None = None) -> None:
        super().__init__()
        self.zoo, self.summary = zoo or Zoo(), dict[str, Any]()
        self._description: ZooDescription | None = None
        self._loop_count = 0

    def rate(self, name: str = "test", kind: str = "success") -> Rate:
        """Return a rate of the latest `Trainer.predict`, with its 95% interval. The arguments are those of `Run.rate`.

        Raises:
            InputError: If there is no such rate.
        """
        if not self.summary:
            raise InputError(
                "This ZooScorer has no results. Pass it in a Trainer's callbacks, and call predict. On several devices "
                "use strategy='ddp': a spawned or forked rank keeps its results to itself."
            )
        return get_rate(self.summary, name, kind)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Forget the models of an earlier loop, whose weights may have changed."""
        self._cache = ModelCache(trainer.strategy.root_device)

    def find_victim_size(self) -> Size | None:
        """Return the common input size of the victims that the user chose. `ImageData` takes it as its default."""
        return self._cache.networks.find_common_size(list_chosen_victims(self.zoo))

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Discard the results of an earlier loop."""
        self.summary, self._buffer, self._description = {}, [], None
        self._metric, empty = ZooRates().to(pl_module.device), torch.empty(0, dtype=torch.long)
        self._metric.update(empty, Goal(empty), [])

    def on_predict_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Load the zoo before the first attack, whose goal depends on whether the zoo has the surrogate's classes."""
        if self._description is None:
            self._load_zoo(trainer, pl_module, convert_batch(batch))

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Compute the rates over all ranks, and log them."""
        if description := trainer.strategy.broadcast(self._description):  # Another rank may have had no batch.
            self._metric.zoo = description
            self.summary = self._metric.compute()
            for logger in trainer.loggers:
                logger.log_metrics(get_rate_metrics(self.summary), self._loop_count)
            self._loop_count += 1

    def _load_zoo(self, trainer: pl.Trainer, module: Any, batch: ImageBatch) -> None:
        session, cache, data = module.start_session(batch), self._cache, getattr(trainer, "datamodule", None)
        plan, session.surrogate = plan_zoo(module, session.surrogate, self.zoo, cache, batch.pool, data)
        self._plan = plan
        store, progress = ResultStore(Journal(None, {})), create_progress(trainer)
        models = plan.load_models(store, cache, session.probe_images)
        image_count = len(batch.pool.sorted_ids)
        self._victims = Victims(store, models, module.device, module.attack.seed, progress, image_count)
        session.uses_labels = plan.label_space != "separate"
        self._description = ZooDescription(
            models={member.key: store.get_model_metadata(member.spec.label) for member in plan.members},
            surrogates=session.surrogate.metadata,
            tuning_models=batch.pool.tuned_on.models if isinstance(batch.pool, ImageSet) else (),
            class_count=plan.class_count,
            is_labelled=batch.labels is not None,
            is_strict=batch.labels is not None and getattr(data, "labels", None) == "check",
            shares_classes=session.uses_labels,
        )

    def _score_block(self, module: Any, batch: ImageBatch, prediction: Prediction) -> None:
        plan, session, specs = self._plan, module.start_session(batch), [member.spec for member in self._plan.members]
        columns = [session.predict_classes(batch)]
        for pixels in (batch.pixels, prediction.images):
            self._victims.score_block(specs, block := ImageBlock.create(batch.ids, pixels))
            columns += [self._victims.get_predictions(spec, block.ids, block.digests) for spec in specs]
        labels = batch.labels
        if labels is None:
            labels = columns[1 + plan.members.index(plan.label_source) if plan.label_source else 0]
        goal, pool = module.create_goal(batch.ids, labels, batch.targets, plan.class_count), batch.pool
        keys = [pool.indices[key] if isinstance(pool, ImageSet) else int(key[:15], 16) for key in batch.ids]
        self._metric.update(torch.tensor(keys), goal, columns)
