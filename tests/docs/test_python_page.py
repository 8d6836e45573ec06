"""The fragments of the Python guide work with the variables that they assume."""

import pytest
import tiny
import torch
from docs_utils import DOCS, find_code_blocks

import dpo_lightning as dpo


def execute_fragment(text, **variables):
    """Execute the fragment that contains `text`, and return its namespace."""
    (block,) = (block for block in find_code_blocks(DOCS / "python.md", "py") if text in block)
    namespace = {"dpo": dpo, "torch": torch, **variables}
    exec(block, namespace)
    return namespace


def test_direct_call_stays_within_budget_and_increases_loss():
    (pixels, labels), model = tiny.create_images(4), tiny.Net()
    images = pixels / 255
    adversarial = execute_fragment("adversarial =", model=model, images=images, labels=labels)["adversarial"]
    assert float((adversarial - images).abs().max()) == pytest.approx(8 / 255, abs=1e-6)
    clean_loss, adversarial_loss = (torch.nn.functional.cross_entropy(model(x), labels) for x in (images, adversarial))
    assert adversarial_loss > clean_loss


def test_adversarial_training_decreases_loss():
    (pixels, labels), model = tiny.create_images(8), tiny.Net()
    variables = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.005)}
    first, last = (
        execute_fragment("optimizer.step", loader=[(pixels / 255, labels)] * count, **variables)["loss"]
        for count in (1, 5)
    )
    assert last < first
    assert model.training
