from collections import Counter

import pytest
import torch
from core_utils import create_generator, create_ids

from dpo_lightning.data.labels import create_targets, is_near_chance, validate_accuracy, validate_class_range
from dpo_lightning.exceptions import InputError

LABELS = torch.randint(1, 999, (48,), generator=create_generator(0))


@pytest.mark.parametrize(
    ("values", "message"), [([1, 10], "start at 1: subtract 1"), ([0, 10], "p1 has the label 10"), ([-1, 3], "0 to 9")]
)
def test_validate_class_range_with_an_invalid_label_raises(values, message):
    with pytest.raises(InputError, match=message):
        validate_class_range("label", values, create_ids(2), 10)


@pytest.mark.parametrize(
    ("labels", "message"), [(LABELS + 1, "1 too high"), (LABELS - 1, "1 too low"), (LABELS.flip(0), "near chance")]
)
@pytest.mark.parametrize("count", [5, 48])
def test_validate_accuracy_with_wrong_labels_raises(labels, message, count):
    with pytest.raises(InputError, match=f"net gets 0 of {count} .*{message}.*--data.labels=trust"):
        validate_accuracy("net", LABELS[:count], labels[:count], 1000)


@pytest.mark.parametrize("order", [[1, 0], [1, 0, 2]])
def test_validate_accuracy_with_permuted_classes_names_class_order(order):
    predictions = torch.tensor([0, 1] * 20)
    with pytest.raises(InputError, match="0 of 40 .*not in the model's order"):
        validate_accuracy("net", predictions, torch.tensor(order)[predictions], len(order))


@pytest.mark.parametrize(
    ("right", "count", "classes", "expected"),
    [
        (0, 0, 10, False),
        (0, 1, 1000, False),
        (0, 4, 1000, False),
        (0, 5, 1000, True),
        (4, 48, 1000, True),
        (15, 48, 1000, False),
        (26, 50, 2, True),
        (2, 4, 2, False),
        (35, 50, 2, False),
    ],
)
def test_is_near_chance_needs_enough_images(right, count, classes, expected):
    labels = torch.zeros(count, dtype=torch.long)
    assert is_near_chance((torch.arange(count) >= right).long(), labels, classes) is expected


def test_validate_accuracy_accepts_a_weak_model():
    assert validate_accuracy("net", torch.where(torch.arange(48) < 16, LABELS, 0), LABELS, 1000) is None


def test_create_targets_returns_fixed_and_data_targets():
    assert create_targets(None, [1, 2], [3, 0], create_ids(2), 4, 0) is None
    assert create_targets(0, [1, 2], [3, 0], create_ids(2), 4, 0).tolist() == [0, 0]
    assert create_targets("data", [1, 2], [3, 0], create_ids(2), 4, 0).tolist() == [3, 0]


def test_create_targets_random_is_uniform_and_depends_on_the_id():
    targets = create_targets("random", [2] * 600, None, create_ids(600), 4, 0)
    counts = Counter(targets.tolist())
    assert set(counts) == {0, 1, 3}
    assert min(counts.values()) > 160
    assert torch.equal(create_targets("random", [2] * 50, None, create_ids(50)[::-1], 4, 0), targets[:50].flip(0))
    assert not torch.equal(create_targets("random", [2] * 600, None, create_ids(600), 4, 1), targets)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("data", "the data has none"),
        (4, "0 to 3"),
        (-1, "0 to 3"),
        *((t, "a class number") for t in ("cat", True, 1.5)),
    ],
)
def test_create_targets_with_an_invalid_target_raises(target, message):
    with pytest.raises(InputError, match=message):
        create_targets(target, [1, 2], None, create_ids(2), 4, 0)


@pytest.mark.parametrize(
    ("correct_counts", "class_sizes", "class_count", "expected"),
    [
        pytest.param([6, 5], [10, 10], 2, True, id="55% of 20"),
        pytest.param([56, 55], [100, 100], 2, True, id="55.5% of 200"),
        pytest.param([275, 275], [500, 500], 2, True, id="55% of 1000"),
        pytest.param([70, 70], [100, 100], 2, False, id="70% of 200"),
        pytest.param([90, 0], [90, 10], 2, True, id="always the majority class"),
        pytest.param([9, 0], [9, 3], 2, True, id="always the majority class of 12"),
        pytest.param([75, 5], [90, 10], 2, True, id="below the majority class"),
        pytest.param([88, 5], [95, 5], 2, False, id="accurate on each of two imbalanced classes"),
        pytest.param([40, 8], [50, 10], 1000, False, id="the first images of a sorted data set"),
        pytest.param([40, 0], [50, 1], 1000, False, id="one missed image of a sorted data set's second class"),
        pytest.param([16, 0, 0], [20, 1, 1], 1000, False, id="two missed images of other classes"),
        pytest.param([55, 0], [60, 40], 1000, True, id="one of two classes mislabelled"),
        pytest.param([18, 0], [18, 2], 2, True, id="always the majority class of 20"),
        pytest.param([40], [50], 1000, False, id="one class"),
        pytest.param([0], [50], 1000, True, id="one class, always missed"),
        pytest.param([1] * 6, [1] * 6, 1000, False, id="six unlabelled photos"),
        pytest.param([2, 0], [3, 2], 2, False, id="too few images"),
    ],
)
def test_is_near_chance_compares_with_the_majority_class(correct_counts, class_sizes, class_count, expected):
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    is_correct = torch.cat(
        [torch.arange(size) < count for count, size in zip(correct_counts, class_sizes, strict=True)]
    )
    assert is_near_chance(labels.where(is_correct, (labels + 1) % class_count), labels, class_count) is expected
