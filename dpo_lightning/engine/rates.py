"""The metric in which `ZooScorer` accumulates its predictions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from dpo_lightning.core.goal import Goal
from dpo_lightning.engine.label_space import check_clean_accuracy
from dpo_lightning.models.fingerprint import is_same_model
from dpo_lightning.models.zoo import ModelKey
from dpo_lightning.runs.summary import create_scores, summarize_models, summarize_zoos

NO_TARGET = -1


class ZooDescription(NamedTuple):
    """What turns predictions into rates.

    Attributes:
        models: The metadata of each member of the zoo.
        surrogates: The metadata of each surrogate.
        tuning_models: The metadata of the models on which the attack was tuned.
        class_count: The number of the victims' classes.
        is_labelled: Whether the labels are the data's.
        is_strict: Whether a clean accuracy that indicates wrong labels is an error. Otherwise it is a warning.
        shares_classes: Whether the surrogate has the victims' classes.
    """

    models: Mapping[ModelKey, dict[str, Any]]
    surrogates: Sequence[Mapping[str, Any]]
    tuning_models: Sequence[Mapping[str, Any]]
    class_count: int
    is_labelled: bool
    is_strict: bool
    shares_classes: bool


class ZooRates(Metric):
    """The rates of a zoo over all ranks. It keeps a row for each image, since an interval of a mean needs them.

    The rows are flattened, so that a rank without images needs no column count. Set `zoo` before `compute`.
    """

    full_state_update = False
    rows: list[Tensor]
    zoo: ZooDescription

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def update(self, keys: Tensor, goal: Goal, predictions: Sequence[Tensor]) -> None:
        """Add some images. Each tensor has the shape (B,).

        Args:
            keys: An integer that identifies each image. One that a sampler repeats counts once.
            goal: The labels and the targets.
            predictions: The surrogate's clean predictions, each member's clean ones, and then their adversarial ones.
        """
        targets = torch.full_like(keys, NO_TARGET) if goal.targets is None else goal.targets
        self.rows.append(torch.stack([keys, goal.labels, targets, *predictions], 1).flatten().to(self.device))

    def compute(self) -> dict[str, Any]:
        """Return the `models` and `zoos` sections of a summary.

        Raises:
            InputError: If a model's clean accuracy indicates wrong labels.
        """
        zoo, count = self.zoo, len(self.zoo.models)
        rows = dim_zero_cat(self.rows).cpu().view(-1, 4 + 2 * count)
        first_rows = np.unique(rows[:, 0].numpy(), return_index=True)[1].tolist()
        _, labels, targets, surrogate, *predictions = rows[first_rows].T
        goal = Goal(labels, None if (targets == NO_TARGET).all() else targets)
        table = [
            create_scores(
                key,
                metadata,
                goal,
                (predictions[index], predictions[count + index]),
                torch.full(labels.shape, torch.nan),
                white_box=any(is_same_model(metadata, item) for item in zoo.surrogates),
                labelled=zoo.is_labelled,
                tuning_models=zoo.tuning_models,
            )
            for index, (key, metadata) in enumerate(zoo.models.items())
        ]
        checks = [("The surrogate", surrogate, None)] if zoo.shares_classes else []
        checks += [(scores.model, scores.clean_predictions, scores.metadata["defence"]) for scores in table]
        for name, clean, defence in checks:
            for note in check_clean_accuracy(name, clean, goal, zoo.class_count, zoo.is_strict and not defence):
                warnings.warn(note, stacklevel=1)
        return {"models": summarize_models(table), "zoos": summarize_zoos(table)}
