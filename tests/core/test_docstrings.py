"""The examples in the docstrings of `core`."""

import doctest

import pytest
import torch
from core_utils import create_random_images, create_resnet

import dpo_lightning as dpo

EXPORTS = [getattr(dpo, name) for name in dpo.__all__]
CLASSES = [cls for cls in EXPORTS if cls.__module__.startswith("dpo_lightning.core.") and ">>>" in cls.__doc__]


def test_main_classes_have_an_example():
    assert {dpo.Attack, dpo.BaseAttack, dpo.BSR, dpo.Loss} <= set(CLASSES)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_example_gives_its_output(cls):
    batch = {"model": create_resnet(), "images": create_random_images(2), "labels": torch.arange(2)}
    test = doctest.DocTestParser().get_doctest(cls.__doc__, {"dpo": dpo, "torch": torch, **batch}, "", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, len(test.examples))
