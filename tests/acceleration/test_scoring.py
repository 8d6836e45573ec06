"""Scoring in float16 gives the predictions of float32."""

import math

import pytest
import torch
from core_utils import create_generator
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dpo_lightning.engine.model_cache import MixedPrecisionClassifier


class LinearClassifier(nn.Module):
    """Records the number of images that it classifies in float32. `change` edits its logits under autocast."""

    def __init__(self, class_count, change=lambda logits: logits):
        super().__init__()
        self.weight = torch.randn(48, class_count, generator=create_generator(0))
        self.change, self.float32_count = change, 0

    def forward(self, images):
        logits = images.flatten(1) @ self.weight
        if logits.dtype == torch.float16:
            return self.change(logits.float())
        self.float32_count += len(images)
        return logits

    def move_to_boundary(self, images, gaps):
        """Return the nearest images whose two largest logits differ by `gaps`."""
        values, classes = (images.flatten(1) @ self.weight).topk(2)
        normals = self.weight.T[classes[:, 0]] - self.weight.T[classes[:, 1]]
        distances = (values[:, 0] - values[:, 1] - gaps) / normals.square().sum(1)
        return images - (distances[:, None] * normals).view_as(images)


@given(seed=st.integers(0, 1000), class_count=st.sampled_from([2, 10]), near_count=st.integers(40, 300))
def test_predictions_are_those_of_float32_where_float16_changes_them(seed, class_count, near_count):
    generator, model = create_generator(seed), LinearClassifier(class_count)
    images = torch.randn(400, 3, 4, 4, generator=generator)
    images[:near_count] = model.move_to_boundary(images[:near_count], 1e-4 * 10 ** torch.linspace(0, 2, near_count))
    actual = MixedPrecisionClassifier(model)(images)
    assert model.float32_count <= near_count + 64
    expected = images.flatten(1).double() @ model.weight.double()
    with torch.autocast("cpu", torch.float16):
        assert not torch.equal(model(images).argmax(1), expected.argmax(1))
    assert torch.equal(actual.argmax(1), expected.argmax(1))
    torch.testing.assert_close(actual.double(), expected, atol=0.05, rtol=0)


def raise_error(logits):
    raise RuntimeError("not implemented for 'Half'")


@pytest.mark.parametrize(
    "change",
    [raise_error, torch.neg, lambda logits: logits.index_fill(0, torch.tensor(7), math.inf)],
    ids=["exception", "wrong", "overflow"],
)
def test_model_that_fails_in_float16_gets_the_logits_of_float32(change):
    images, model = torch.randn(100, 3, 4, 4, generator=create_generator(1)), LinearClassifier(10, change)
    classifier = MixedPrecisionClassifier(model)
    for _ in range(2):
        torch.testing.assert_close(classifier(images), model(images))
