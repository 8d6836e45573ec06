import json

import pytest
import tiny
import torch
import torchvision
from torch import nn

from dpo_lightning.models.fingerprint import has_same_behavior, is_same_model
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.zoo import load_with_fingerprint

IMAGES = tiny.create_images(2)[0] / 255


class Wrapper(nn.Module):
    """Holds its network outside `state_dict`, optionally before a registered layer."""

    def __init__(self, function, has_head=False):
        super().__init__()
        self.functions = [function]
        self.head = nn.PReLU(4) if has_head else nn.Identity()

    def forward(self, images):
        return self.head(self.functions[0](images))


def describe_model(model, is_format1=False, **fields):
    loaded = load_with_fingerprint(ModelSpec(model, **{"size": 16, "mean": 0.5, "std": 0.25} | fields), IMAGES)
    added_keys = ("behavior", "used_weights", "source", "probes") if is_format1 else ()
    return json.loads(json.dumps({key: value for key, value in loaded.metadata.items() if key not in added_keys}))


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("format1_flags", [(False, False), (True, False), (True, True)])
def test_is_same_model_distinguishes_networks_outside_state_dict(has_head, format1_flags):
    first = describe_model(Wrapper(tiny.Net(1), has_head), format1_flags[0])
    same, other = (describe_model(Wrapper(tiny.Net(seed), has_head), format1_flags[1]) for seed in (1, 2))
    assert first["weights"] == other["weights"]
    assert (is_same_model(first, same), is_same_model(first, other)) == (True, False)


def test_has_same_behavior_recognizes_network_in_any_wrapper():
    network = tiny.Net(1)
    expected = describe_model(network)
    assert has_same_behavior(expected, describe_model("tiny:Net", args={"seed": 1}, name="alias"))
    assert has_same_behavior(expected, describe_model(Wrapper(lambda x: network(4 * x - 2), False), mean=0, std=1))
    assert has_same_behavior(expected, describe_model(Wrapper(lambda x: network(x).log_softmax(1))))


def test_has_same_behavior_recognizes_weights_in_another_library(tmp_path):
    torch.save(torchvision.models.resnet18(num_classes=5).state_dict(), tmp_path / "w.pt")
    first, second = (
        describe_model(name, checkpoint=tmp_path / "w.pt", classes=5) for name in ("resnet18", "torchvision:resnet18")
    )
    assert has_same_behavior(first, second)
    assert first["used_weights"] == second["used_weights"]


@pytest.mark.parametrize("is_format1", [False, True])
def test_is_same_model_ignores_preprocessing_but_has_same_behavior_does_not(is_format1):
    first, second = describe_model(tiny.Net(1)), describe_model(tiny.Net(1), is_format1, mean=0.4)
    assert (is_same_model(first, second), has_same_behavior(first, second)) == (True, False)


def test_has_same_behavior_tolerates_rounding():
    network = tiny.Net(1)
    with torch.no_grad():
        network.patterns.mul_(1 + 1e-4 * torch.randn(4, 768, generator=torch.Generator().manual_seed(0)))
    assert has_same_behavior(describe_model(tiny.Net(1)), describe_model(network))
    stored = describe_model(network, is_format1=True)
    assert has_same_behavior(stored | {"response": "4.21/0.48"}, stored | {"response": "4.22/0.47"})
