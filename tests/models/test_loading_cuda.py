import pytest
import timm
import tiny
import torch

from dpo_lightning.acceleration import full_float32
from dpo_lightning.exceptions import InputError
from dpo_lightning.models.fingerprint import get_exact_metadata, has_same_behavior
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.zoo import load_with_fingerprint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
IMAGES = tiny.create_images(2)[0] / 255


class OffsetNet(tiny.Net):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, images):
        return super().forward(images - (self.offset(images) if callable(self.offset) else self.offset))


def load_on_device(network, device, gradient, size=16):
    with full_float32(torch.device(device)):
        return load_with_fingerprint(ModelSpec(network, size=size, mean=0.5, std=0.25), IMAGES.to(device), gradient)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("attribute_device", ["cpu", "cuda"])
def test_tensor_attribute_may_be_on_either_device(attribute_device, device, gradient):
    loaded = load_on_device(OffsetNet(torch.ones(3, 1, 1, device=attribute_device)), device, gradient)
    expected = tiny.Net()((IMAGES - 0.5) / 0.25 - 1)
    torch.testing.assert_close(loaded.classifier(IMAGES.to(device)).cpu(), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("gradient", [False, True])
def test_model_is_validated_on_its_device(gradient):
    assert load_on_device(OffsetNet(lambda _: torch.ones(3, 1, 1).cuda()), "cuda", gradient).metadata["classes"] == 4
    with pytest.raises(InputError, match="on the device of its input, which is cuda"):
        load_on_device(OffsetNet(lambda _: torch.ones(3, 1, 1)), "cuda", gradient)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "randomized"])
def test_identity_does_not_depend_on_the_device(name):
    network, size = (OffsetNet(torch.randn_like), 16) if name == "randomized" else (timm.create_model(name), 160)
    on_cpu, on_cuda = (load_on_device(network, device, False, size).metadata for device in ("cpu", "cuda"))
    assert has_same_behavior(on_cpu, on_cuda)
    assert get_exact_metadata(on_cpu) == get_exact_metadata(on_cuda)
    assert [on_cpu.get(key) for key in ("used_weights", "randomized")] == [
        on_cuda.get(key) for key in ("used_weights", "randomized")
    ]
