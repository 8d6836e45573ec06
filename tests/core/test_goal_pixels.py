"""The goal, and the conversions of pixels and budgets."""

import pytest
import torch
import torch.nn.functional as F
from core_utils import create_generator, create_random_pixels
from hypothesis import given
from hypothesis import strategies as st

from dpo_lightning.core.forward import ModelOutput
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.losses import Logit
from dpo_lightning.core.norms import Linf
from dpo_lightning.core.pixels import (
    hash_image,
    parse_epsilon_levels,
    parse_fraction,
    to_uint8,
    to_unit_range,
)
from dpo_lightning.exceptions import InputError

LABELS = torch.randint(1, 999, (48,), generator=create_generator(0))


@given(st.integers(0, 1000), st.floats(0.1, 5), st.booleans())
def test_compute_loss_matches_cross_entropy_and_its_gradient(seed, scale, targeted):
    logits = (scale * torch.randn(6, 10, generator=create_generator(seed))).requires_grad_()
    labels, targets = torch.arange(6), torch.arange(6).flip(0)
    goal, sign, classes = (Goal(labels, targets), -1, targets) if targeted else (Goal(labels), 1, labels)
    actual, expected = (
        goal.compute_cross_entropy(logits),
        sign * F.cross_entropy(logits.double(), classes, reduction="none"),
    )
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (actual, expected)))
    assert torch.equal(Logit().compute_loss(ModelOutput(logits, []), goal, None), -sign * logits[range(6), classes])
    assert torch.equal(goal.compute_margin(logits) > 0, goal.is_success(logits.argmax(1)))
    assert goal.compute_cross_entropy(logits.bfloat16()).dtype == torch.float32


def test_is_success_agrees_with_the_margins_sign():
    logits, labels = torch.tensor([[3.0, 1, 0]] * 4), torch.tensor([0, 1, 1, 0])
    untargeted, targeted = Goal(labels), Goal(labels, torch.tensor([1, 0, 2, 0]))
    assert untargeted.is_success(logits.argmax(1)).tolist() == [False, True, True, False]
    assert targeted.is_success(logits.argmax(1)).tolist() == [False, True, False, False]
    assert untargeted.compute_margin(logits).tolist() == [-2, 2, 2, -2]
    assert targeted[:3].compute_margin(logits[:3]).tolist() == [-2, 2, -3]


@given(st.floats(-0.49, 0.49))
def test_to_uint8_rounds_to_the_nearest_level(offset):
    pixels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_uint8((to_unit_range(pixels) + offset / 255).clamp(0, 1)), pixels)


def test_to_uint8_with_wider_integers_raises():
    with pytest.raises(InputError, match="must be uint8"):
        to_uint8(torch.tensor([0, 1]))


def test_hash_image_depends_on_values_and_not_on_layout():
    first, second = create_random_pixels(2)
    assert hash_image(first) == hash_image(first.permute(1, 2, 0).contiguous().permute(2, 0, 1)) != hash_image(second)


def test_parse_epsilon_levels_reads_every_notation():
    for levels in range(255):
        spellings = (levels / 255, f"{levels}/255", f" {levels} / 255 ", Linf().format_distance(levels / 255))
        assert {parse_epsilon_levels(value) for value in (*spellings, round(levels / 255, 4))} == {levels}
    assert [parse_epsilon_levels(value) for value in (0.031, 0.05, "4.5/255")] == [8, 12, 4]


@pytest.mark.parametrize("text", ["1.6/255", "16/255/10", "8/1275"])
def test_parse_fraction_divides_from_the_left(text):
    assert parse_fraction("step_size", text) == pytest.approx(1.6 / 255)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (16, "Did you mean 16/255"),
        (1, "Did you mean 1/255"),
        ("-1/255", "negative"),
        (0.001, "less than one 8-bit level"),
        *((value, "not a number") for value in ("big", "", "1/0", "16/", float("nan"), float("inf"), "1e999")),
    ],
)
def test_parse_epsilon_levels_with_an_invalid_value_raises(value, message):
    with pytest.raises(InputError, match=message):
        parse_epsilon_levels(value)
