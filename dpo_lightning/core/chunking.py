"""Splits work into chunks that fit the device's memory."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from dpo_lightning.exceptions import InputError

_ALLOCATION_FAILURE = re.compile(r"can't allocate memory|out of memory|_ALLOC(ATION)?_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. Only torch's CUDA allocator raises a dedicated class for it."""
    return isinstance(error, torch.OutOfMemoryError) or _ALLOCATION_FAILURE.search(str(error)) is not None


@dataclass
class Chunker:
    """Calls a function on consecutive index ranges, and halves their length when the device runs out of memory.

    Args:
        size: The maximum number of images that pass through a model at once.
    """

    size: int = 4

    @classmethod
    def for_device(cls, device: torch.device) -> "Chunker":
        """Create a chunker for 224-pixel images, without measuring the model's memory."""
        if device.type != "cpu":
            # MPS shares the host's memory, and swaps long before it reports a failed allocation.
            return cls(160 if device.type == "cuda" else 16)
        # Small chunks stay in the cache. With AVX2, Winograd's larger weights need more images to amortize.
        minimum = 8 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 4
        return cls(max(minimum, torch.get_num_threads()))

    def get_length(self, multiple: int = 1) -> int:
        """Return the length of a full chunk: `size` rounded down to a positive multiple of `multiple`."""
        return max(1, self.size // multiple) * multiple

    def map[Result](self, function: Callable[[range], Result], count: int, multiple: int = 1) -> Iterator[Result]:
        """Yield `function(span)` for consecutive spans that cover `range(count)`.

        Args:
            function: It must have no side effects, since it is called again after a failed allocation.
            count: The number of items.
            multiple: Each span's length is a multiple of this.

        Raises:
            InputError: If the smallest span does not fit in memory.
        """
        start = 0
        while start < count:
            span = range(start, min(count, start + self.get_length(multiple)))
            try:
                result = function(span)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.size <= multiple:
                    raise InputError(
                        "The device ran out of memory on the smallest chunk. Free some memory, "
                        "or use a smaller model or image size."
                    ) from error
                self.size = len(span) // 2
            else:
                start = span.stop
                yield result
                continue
            torch.cuda.empty_cache()  # cuBLAS and cuDNN allocate outside torch's cache, which the failed call filled.
