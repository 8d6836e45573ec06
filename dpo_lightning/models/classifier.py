"""Modules that map images in [0, 1] to logits, including their preprocessing."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.images.size import Size, get_shape
from dpo_lightning.models.outputs import OutputKind, convert_to_logits, extract_values, find_output_name, list_outputs

ANY_BATCH_SIZE = (1, 2**31)
CHANNEL_ORDERS = ("rgb", "bgr")
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""ITU-R BT.601, as in Pillow's conversion to greyscale."""


class Classifier(nn.Module):
    """A network with its preprocessing: antialiased bilinear resizing, without cropping, and normalization.

    Args:
        network: Takes normalized images, (B, channels, height, width).
        size: The network's input size, in pixels.
        mean: Per-channel mean that is subtracted from images in [0, 1]. A single value means greyscale input.
        std: Per-channel standard deviation by which the result is divided.
        channel_order: The order of the channels of the network's input, of `mean` and of `std`.

    Attributes:
        head: Maps the output of a network that is an encoder to logits. No rewrite changes it.
        class_groups: Applies the model's class map to the logits, if it has one.
        output_name: The output that is read, if the network has several. If it is None, the first call sets it.
        preferred_names: The outputs to read, if one exists and `output_name` is None.
        output_count: The expected number of the network's outputs, which identifies them in a tuple.
    """

    mean: Tensor
    std: Tensor
    output_name: str | int | None = None
    preferred_names: Sequence[str] = ()
    output_count: int | None = None

    def __init__(
        self, network: nn.Module, size: Size, mean: Sequence[float], std: Sequence[float], channel_order: str = "rgb"
    ) -> None:
        super().__init__()
        self.network, self.size, self.shape, self.channel_order = network, size, get_shape(size), channel_order
        self.head: nn.Module | None = None
        self.class_groups: nn.Module | None = None
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to` also move the tensor attributes that the network did not register as buffers."""
        for attributes in map(vars, self.network.modules()):
            attributes.update({name: fn(value) for name, value in attributes.items() if isinstance(value, Tensor)})
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Map images in [0, 1], (B, 3, H, W), to the network's input, on its device."""
        images = images.to(self.mean.device)
        if images.shape[2:] != self.shape:
            images = F.interpolate(images, size=self.shape, mode="bilinear", antialias=True)
        if len(self.mean) == 1:
            red, green, blue = images.split(1, 1)
            images = LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue
        elif self.channel_order == "bgr":
            images = images.flip(1)
        return (images - self.mean) / self.std

    def run_network(self, inputs: Tensor) -> Any:
        """Return the network's output on preprocessed `inputs`, or the part of it that `output_name` selects."""
        output = self.network(inputs)
        if not (outputs := list_outputs(output, len(inputs))):
            return output
        if self.output_name is None:
            self.output_name = next((name for name in self.preferred_names if name in outputs), None)
        if self.output_name not in outputs:
            self.output_name = find_output_name(outputs, self.output_name, self.output_count)
        return outputs[self.output_name]

    def compute_values(self, images: Tensor) -> Tensor:
        """Return the network's numbers, (B, width)."""
        return self.run_network(self.preprocess_images(images)).float()

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits before any class map."""
        values = self.compute_values(images)
        return values if self.head is None else self.head(values.float()).float()

    def forward(self, images: Tensor) -> Tensor:
        """Map images in [0, 1], (B, 3, H, W), to float32 logits, (B, classes), on the device of `images`."""
        logits = self.compute_logits(images)
        return (logits if self.class_groups is None else self.class_groups(logits)).to(images.device)


class VictimClassifier(Classifier):
    """A `Classifier` whose network may return any output that `extract_values` accepts.

    Attributes:
        output_kind: What the network's numbers represent.
        label_count: The number of classes of a network that returns labels.
        batch_sizes: The smallest and the largest batch that the network gets. Others are padded or split.
    """

    output_kind: OutputKind = "logits"
    label_count: int | None = None
    batch_sizes = ANY_BATCH_SIZE

    def compute_values(self, images: Tensor) -> Tensor:
        """Return the network's numbers, (B, width)."""
        values, (minimum, maximum) = [], self.batch_sizes
        for batch in self.preprocess_images(images).split(maximum):
            padded = batch if len(batch) >= minimum else batch[torch.arange(minimum).clamp(max=len(batch) - 1)]
            values.append(extract_values(self.run_network(padded), len(padded))[: len(batch)])
        return torch.cat(values).to(self.mean.device)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the result of `convert_to_logits`."""
        return convert_to_logits(super().compute_logits(images), self.output_kind, self.label_count)
