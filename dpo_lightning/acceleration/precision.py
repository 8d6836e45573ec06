"""Floating-point formats: the surrogate's, and exact float32 for scoring and checks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

Precision = Literal["float32", "float16", "bfloat16"]


def resolve_precision(option: Precision | Literal["auto"] | None, device: torch.device) -> Precision:
    """Return the format for a `precision` option.

    `auto` is float16 on a GPU with tensor cores, bfloat16 on a CPU that computes in it natively, and else float32.
    None is the same, except that a CPU keeps float32.
    """
    if option is not None and option != "auto":
        return option
    if device.type == "cuda":
        return "float16" if torch.cuda.get_device_capability(device)[0] >= 7 else "float32"
    has_bfloat16 = option == "auto" and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 else "float32"


@contextmanager
def _set_fp32_precision(backends: Sequence[Any], value: str) -> Iterator[None]:
    previous = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = value
        yield
    finally:
        for backend, previous_value in zip(backends, previous, strict=True):
            backend.fp32_precision = previous_value


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Compute in IEEE float32 within the block: no autocast, TF32 or bfloat16, whatever the caller has set."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with _set_fp32_precision(backends, "ieee"), torch.autocast(device.type, enabled=False):
        yield


def allow_tf32() -> AbstractContextManager[None]:
    """Let float32 convolutions and matrix products on a GPU use TF32 within the block. It has float16's mantissa."""
    cudnn: Any = torch.backends.cudnn
    return _set_fp32_precision([torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn], "tf32")


class CastNetwork(nn.Module):
    """Feeds a network channels-last images in its own precision."""

    def __init__(self, network: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.network, self.precision = network, precision

    def forward(self, images: Tensor) -> Any:
        """Return the network's output for normalized images, (B, 3, H, W)."""
        return self.network(images.to(getattr(torch, self.precision), memory_format=torch.channels_last))
