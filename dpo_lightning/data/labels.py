"""Label validation and target selection. An incorrect label would be counted as a successful attack."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

import torch
from scipy.special import bdtr, bdtrc
from torch import Tensor

from dpo_lightning.core.rng import create_rng
from dpo_lightning.exceptions import InputError

Target = int | Literal["data", "random"] | None
SIGNIFICANCE_LEVEL = 0.05
MIN_IMAGE_COUNT = 10
"""From this many images, an accuracy at or below the baseline is rejected without a significance test."""
CLASS_ORDER_HINT = "The classes are probably not in the model's order: check --data.classes or the labels."


def validate_class_range(column_name: str, values: Sequence[int], ids: Sequence[str], class_count: int) -> None:
    """Check that labels or targets lie in [0, class_count).

    Args:
        column_name: `label` or `target`, for the message.
        values: Class index of each image.
        ids: Id of each image.
        class_count: Number of model outputs.

    Raises:
        InputError: If a value is out of range.
    """
    invalid = [(image_id, value) for image_id, value in zip(ids, values, strict=True) if not 0 <= value < class_count]
    if not invalid:
        return
    if min(values) >= 1 and max(values) == class_count:
        hint = f"The {column_name}s seem to start at 1: subtract 1."
    else:
        hint = "Check that the models were trained on the data's classes."
    image_id, value = invalid[0]
    raise InputError(
        f"The models have {class_count} classes, 0 to {class_count - 1}, but image {image_id} has the {column_name} "
        f"{value} ({len(invalid)} of {len(ids)} are out of range). {hint}"
    )


def is_near_chance(predictions: Tensor, labels: Tensor, class_count: int) -> bool:
    """Return whether `predictions` are no more accurate on `labels`, both (B,), than always naming the majority class.

    The accuracy must exceed that baseline significantly, and by a tenth of its distance to 1. Two kinds of model pass
    anyway: one whose mean accuracy per class is halfway from chance to 1, which imbalanced data would reject, and one
    that may be halfway from the baseline to 1, given so few images. With a single class, the baseline is chance.
    """
    _, classes, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    is_correct, count = (predictions == labels).double(), len(labels)
    # A `limit` on sorted data can leave a few of many classes, and the last with too few images for an equal weight.
    weights = class_sizes.clamp(max=MIN_IMAGE_COUNT if class_count >= 10 * len(class_sizes) else 1)
    class_accuracies = classes.bincount(is_correct) / class_sizes
    if not count or (class_accuracies * weights).sum() / weights.sum() > (1 + 1 / class_count) / 2:
        return False
    correct_count = int(is_correct.sum())
    baseline_count = int(class_sizes.max()) if len(class_sizes) > 1 else count / class_count
    baseline = baseline_count / count
    is_low = 10 * (correct_count - baseline_count) <= count - baseline_count
    is_low |= bool(bdtrc(correct_count - 1, count, baseline) > SIGNIFICANCE_LEVEL)
    is_certain = count >= MIN_IMAGE_COUNT and correct_count <= baseline_count
    return is_low and (is_certain or bool(bdtr(correct_count, count, (1 + baseline) / 2) < SIGNIFICANCE_LEVEL))


def validate_accuracy(model_name: str, predictions: Tensor, labels: Tensor, class_count: int) -> None:
    """Check a model's clean `predictions` against `labels`, both (B,).

    Raises:
        InputError: If the labels appear to be off by one or in another order, or the accuracy is near chance.
    """
    correct_count = int((predictions == labels).sum())
    accuracy = f"{model_name} gets {correct_count} of {len(labels)} clean images right"
    override_hint = "If the labels are correct, pass --data.labels=trust."
    for shift, hint in ((-1, "1 too high: subtract 1 from each"), (1, "1 too low: add 1 to each")):
        shifted_count = int((predictions == labels + shift).sum())
        if shifted_count >= max(2, 3 * correct_count, len(labels) / 3):
            # An offset cannot be the cause if removing it would put a label out of range.
            is_offset = bool(((labels + shift >= 0) & (labels + shift < class_count)).all())
            cause = f"The labels are probably {hint}." if is_offset else CLASS_ORDER_HINT
            raise InputError(
                f"{accuracy}, but {shifted_count} with the labels shifted by {shift:+d}. {cause} {override_hint}"
            )
    if is_near_chance(predictions, labels, class_count):
        majority_count = int((labels == labels.mode().values).sum())
        raise InputError(
            f"{accuracy}, which is near chance: the majority class alone has {majority_count}. Any "
            "attack would appear successful. Check the labels, and the model's weights, class order, class_map, "
            f"mean and std. {override_hint}"
        )


def create_targets(
    target: Target,
    labels: Sequence[int],
    data_targets: Sequence[int] | None,
    ids: Sequence[str],
    class_count: int,
    seed: int,
) -> Tensor | None:
    """Select each image's target class.

    Args:
        target: A class index, `data` for `data_targets`, `random` for a uniformly sampled class other than the
            label, or None for an untargeted attack.
        labels: Label of each image.
        data_targets: The targets that the data source provides, if any.
        ids: Id of each image. A random target depends on the id and `seed`, not on the image's index.
        class_count: Number of model outputs.
        seed: Seed of the random targets.

    Returns:
        Class indices, (B,), or None if `target` is None.

    Raises:
        InputError: If `target` is invalid or out of range, or is `data` without `data_targets`.
    """
    if target is None:
        return None
    if target == "random":
        values = [
            (label + int(create_rng(seed, image_id, "target").integers(1, class_count))) % class_count
            for image_id, label in zip(ids, labels, strict=True)
        ]
    elif target == "data":
        if not data_targets:
            raise InputError(
                "target=data needs a target for each image, and the data has none. Use a class, or target=random."
            )
        values = list(data_targets)
    elif isinstance(target, Integral) and not isinstance(target, bool):
        values = [target] * len(ids)
    else:
        raise InputError(f"target must be a class number, data or random, not {target!r}.")
    validate_class_range("target", values, ids, class_count)
    return torch.tensor(values)
