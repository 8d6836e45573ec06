"""Packed convolutions against `nn.Conv2d`."""

import copy
from unittest.mock import patch

import pytest
import torch
from core_utils import create_generator
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from dpo_lightning.acceleration.cpu.convolutions import PackedConv, join_for_cpu
from dpo_lightning.acceleration.fusion import ConvStep

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
needs_bfloat16 = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()),
    reason="needs oneDNN's bfloat16",
)


@settings(max_examples=120)
@given(
    channels=st.sampled_from([(3, 8, 1), (3, 6, 3), (8, 4, 1), (8, 8, 8)]),
    kernel=st.integers(1, 7) | st.just((1, 3)),
    stride=st.integers(1, 4) | st.just((2, 1)),
    padding=st.integers(0, 3),
    dilation=st.sampled_from([1, 1, 1, 2]),
    size=st.tuples(st.integers(13, 18), st.integers(13, 18)),
    fused=st.booleans(),
)
@example(channels=(8, 4, 1), kernel=1, stride=2, padding=0, dilation=1, size=(14, 13), fused=False)
@example(channels=(3, 8, 1), kernel=1, stride=3, padding=0, dilation=1, size=(15, 17), fused=True)
def test_packed_conv_matches_autograd(channels, kernel, stride, padding, dilation, size, fused):
    conv = nn.Conv2d(*channels[:2], kernel, stride, padding, dilation, channels[2], bias=fused)
    for weight in conv.parameters():
        nn.init.normal_(weight, std=0.1, generator=create_generator(0))
    x = torch.randn(2, channels[0], *size, generator=create_generator(1), requires_grad=True)
    residual, weights = torch.randn(2, *conv(x).shape, generator=create_generator(2))
    inputs = [x, residual.requires_grad_()] if fused else [x]
    layer = join_for_cpu([ConvStep(conv, True, 0, 1)]) if fused else PackedConv(conv)
    actual, expected = layer(*inputs), (conv(x) + residual).relu() if fused else conv(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, weights) for result in (actual, expected)))


@settings(max_examples=25)
@given(
    channels=st.sampled_from([(64, 64), (64, 72), (100, 64), (256, 260)]),
    size=st.tuples(st.integers(1, 15), st.sampled_from([14, 28, 56]) | st.integers(12, 64)),
    fused=st.booleans(),
)
@example(channels=(256, 260), size=(5, 4), fused=True)
@example(channels=(256, 256), size=(2, 9), fused=False)
@example(channels=(256, 256), size=(14, 14), fused=True)
@example(channels=(512, 512), size=(7, 7), fused=False)
def test_winograd_conv_matches_direct_conv_in_float64(channels, size, fused):
    conv = nn.Conv2d(*channels, 3, padding=1, bias=fused)
    for weight in conv.parameters():
        nn.init.normal_(weight, std=0.24 / channels[0] ** 0.5, generator=create_generator(0))
    x = torch.randn(2, channels[0], *size, generator=create_generator(1), requires_grad=True)
    residual, weights = torch.randn(2, 2, channels[1], *size, generator=create_generator(2))
    with patch("torch.backends.cpu.get_cpu_capability", return_value="AVX2"):
        joined = join_for_cpu([ConvStep(conv, fused, 0, 1 if fused else None)])
        layer = joined.layers[0]
        actual = joined(x, residual) if fused else layer(x).relu_()  # As a VGG writes into its convolutions' outputs.
        (gradient,) = torch.autograd.grad(actual, x, weights)
    assert all(groups > 1 for kernel in (layer.kernel, layer.backward_kernel) for *_, groups in kernel.packed.values())
    exact = copy.deepcopy(conv).double()(x.double()) + residual * fused
    torch.testing.assert_close(actual, exact.relu().float(), atol=2e-4, rtol=0)
    (expected_gradient,) = torch.autograd.grad(exact, x, weights * (actual > 0))
    torch.testing.assert_close(gradient, expected_gradient, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("capability", "channels", "dtype", "tiled"),
    [
        ("AVX512", 128, torch.float32, True),
        ("AVX512", 64, torch.float32, False),
        ("DEFAULT", 128, torch.float32, False),
        pytest.param("AVX512", 128, torch.bfloat16, False, marks=needs_bfloat16),
    ],
)
def test_packed_conv_uses_winograd_only_in_float32_where_it_is_faster(capability, channels, dtype, tiled):
    conv = nn.Conv2d(channels, channels, 3, padding=1, dtype=dtype)
    layer, x = PackedConv(conv), torch.randn(2, channels, 5, 28, generator=create_generator(0)).to(dtype)
    with patch("torch.backends.cpu.get_cpu_capability", return_value=capability):
        torch.testing.assert_close(layer(x), conv(x), atol=2e-4 if dtype == torch.float32 else 0.02, rtol=0)
    assert [groups > 1 for *_, groups in layer.kernel.packed.values()] == [tiled]


def test_packed_conv_supports_several_input_widths():
    conv = nn.Conv2d(64, 64, 3, padding=1)
    layer = PackedConv(conv)
    with patch("torch.backends.cpu.get_cpu_capability", return_value="AVX2"):
        for size in ((4, 14), (2, 28), (4, 7), (3, 16), (4, 13), (4, 14)):
            x = torch.randn(1, 64, *size, generator=create_generator(0))
            torch.testing.assert_close(layer(x), conv(x), atol=2e-4, rtol=0)


def test_packed_conv_drops_packed_weights_of_smaller_batches():
    conv = nn.Conv2d(8, 8, 3)
    layer = PackedConv(conv)
    for count in (2, 8, 3, 8):
        x = torch.randn(count, 8, 5, 5, generator=create_generator(0))
        torch.testing.assert_close(layer(x), conv(x))
    assert [shape[0] for shape in layer.kernel.packed] == [8, 3]
