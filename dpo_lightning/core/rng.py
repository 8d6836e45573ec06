"""Random number generators that are pure functions of a key, such as (seed, image ID, step, copy)."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

SAMPLER_VERSION = 2
"""Part of a run's identity. Increment it when a seed's draws change, so that no run resumes with other draws."""

_MASK = 0xFFFFFFFF
_STRIDES = (0x1E3779B9, 0x3243F6A9, 0x2B7E1517, 0x16A09E67)
"""Odd multipliers that spread a counter over 32 bits, one for each dimension of a draw."""


def _hash_key(*key: int | str) -> int:
    text = "\0".join(map(str, key)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:16], "little")


def create_rng(*key: int | str) -> np.random.Generator:
    """Create a NumPy generator that depends on `key` alone."""
    return np.random.default_rng(_hash_key(*key))


def create_key(*key: int | str) -> int:
    """Hash `key` to the 32-bit integer that `BatchRng` takes for one row."""
    return _hash_key(*key) & _MASK


def _mix_bits(values: Tensor) -> Tensor:
    """A bijective 32-bit hash (Wellons's xorshift-multiply). In int64 no product overflows, so all devices agree."""
    values = (values ^ (values >> 16)) * 0x21F0AAAD & _MASK
    values = (values ^ (values >> 15)) * 0x735A2D97 & _MASK
    return values ^ (values >> 15)


def _spread_counter(counter: Tensor, stride: int, keys: Tensor) -> Tensor:
    """Compute `counter * stride` modulo 2³².

    The compiler would fold a counter that comes from `arange` into its index arithmetic, which has 32 bits on CUDA.
    Adding a zero that it cannot infer, the high bits of a key, keeps the product in int64.
    """
    return (counter + (keys[:1].sum() >> 40)) * stride & _MASK


def fold_in(keys: Tensor, value: Tensor | int | str) -> Tensor:
    """Derive independent keys from `keys`, (B,), and a label, or a non-negative integer for each row or for all."""
    if isinstance(value, Tensor):
        return _mix_bits(keys ^ _spread_counter(value + 1, _STRIDES[0], keys))
    salt = create_key(value) if isinstance(value, str) else (value + 1) * _STRIDES[0] & _MASK
    return _mix_bits(keys ^ salt)


class BatchRng:
    """A counter-based generator for a batch. Row i of every draw depends on `keys[i]` alone.

    Each call gives new values, so make the calls in a fixed order. A draw uses only tensor operations on the device of
    `keys`, and its bits are the same on every device.

    Args:
        keys: 32-bit integers in an int64 tensor, (B,).
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self._call_count = 0

    def _draw_bits(self, shape: tuple[int, ...]) -> Tensor:
        self._call_count += 1
        values = self.keys ^ create_key("draw", self._call_count)
        for size, stride in zip(shape, _STRIDES[: len(shape)], strict=True):
            values = values[..., None] ^ _spread_counter(torch.arange(size, device=values.device), stride, self.keys)
        return _mix_bits(values)

    def uniform(self, *shape: int) -> Tensor:
        """Draw float32 values from U(0, 1), without the endpoints, as (B, *shape) with up to four dimensions.

        An element's value depends on its index and not on `shape`, so a larger draw contains the smaller one.
        """
        return ((self._draw_bits(shape) >> 9).float() + 0.5) / 2**23

    def integers(self, high: Tensor | int, *shape: int) -> Tensor:
        """Draw int64 values from 0 to `high - 1`, as (B, *shape). A tensor `high` broadcasts against the result."""
        return self._draw_bits(shape) * high >> 32

    def normal(self, *shape: int) -> Tensor:
        """Draw float32 values from N(0, 1), as (B, *shape)."""
        return (2 * self.uniform(*shape) - 1).erfinv() * math.sqrt(2)

    def uniform_noise(self, *shape: int) -> Tensor:
        """Draw per-pixel noise from U(-1, 1), as (B, *shape). Each value has 16 bits, which halves the hashing."""
        count = math.prod(shape)
        bits = self._draw_bits(((count + 1) // 2,))
        levels = torch.cat([(bits & 0xFFFF).float(), (bits >> 16).float()], 1)[:, :count]
        return ((levels - (2**15 - 0.5)) / 2**15).unflatten(1, shape)

    def normal_noise(self, *shape: int) -> Tensor:
        """Draw per-pixel noise from N(0, 1), as (B, *shape). With 16 bits, it ends at 4.3 standard deviations."""
        return self.uniform_noise(*shape).erfinv() * math.sqrt(2)
