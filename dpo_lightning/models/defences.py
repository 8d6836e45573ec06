"""Input transformations that defend a zoo model."""

import inspect
import math
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dctn, idctn
from torch import Tensor, nn

from dpo_lightning.core.pixels import to_unit_range
from dpo_lightning.core.rng import create_rng
from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.images.image_io import to_pil_image, to_tensor
from dpo_lightning.models.probes import sketch_tensor
from dpo_lightning.models.seeding import seed_global_generators
from dpo_lightning.models.source import fingerprint_source


class _Parameter(NamedTuple):
    name: str
    default: float
    minimum: float
    maximum: float


PARAMETERS = {
    "jpeg": [_Parameter("strength", 75, 1, 100)],
    "bits": [_Parameter("strength", 4, 1, 8)],
    "resize_pad": [_Parameter("strength", 1.1, 1.01, 4.0)],
    "distillation": [],
    "smoothing": [_Parameter("standard deviation", 0.25, 0.001, 4.0), _Parameter("draw count", 100, 1, 100_000)],
}
"""The parameters of each built-in defence, in the order of `name:value:value`."""
DISTILLATION_STEPS = np.pad(np.full((4, 4), 25.0), (0, 4), constant_values=30.0)
"""Quantization step of each frequency of an 8×8 block, on the 0 to 255 scale."""


def _compress_jpeg(pixels: Tensor, quality: float) -> Tensor:
    buffer = BytesIO()
    to_pil_image(pixels).save(buffer, "JPEG", quality=quality)
    return to_tensor(Image.open(buffer))


def _resize(image: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(image[None], size=tuple(size), mode="bilinear", align_corners=False)[0]


def _resize_and_pad(image: Tensor, rng: np.random.Generator, scale: float) -> Tensor:
    """Enlarge an image, (3, H, W), randomly, zero-pad it randomly to `scale` times its size, and resize it back.

    Stored scores depend on the order and arithmetic of the three draws.
    """
    size = image.shape[1:]
    padded_size = [max(side + 1, math.floor(side * scale)) for side in size]
    growth = rng.random()
    resized_size = [side + int(growth * (padded - side)) for side, padded in zip(size, padded_size, strict=True)]
    row_padding, column_padding = (padded - side for padded, side in zip(padded_size, resized_size, strict=True))
    top, left = int(rng.random() * row_padding), int(rng.random() * column_padding)
    return _resize(F.pad(_resize(image, resized_size), (left, column_padding - left, top, row_padding - top)), size)


def _distill_features(image: Tensor) -> Tensor:
    """Quantize the DCT of each channel's 8×8 blocks. The edge of the image, (3, H, W), is repeated to fill them."""
    height, width = image.shape[1:]
    levels = np.pad(image.double().numpy() * 255, ((0, 0), (0, -height % 8), (0, -width % 8)), mode="edge")
    blocks, steps = levels.reshape(3, levels.shape[1] // 8, 8, -1, 8), DISTILLATION_STEPS[:, None]
    coefficients = (dctn(blocks, axes=(2, 4), norm="ortho") / steps).round() * steps
    levels = idctn(coefficients, axes=(2, 4), norm="ortho").reshape(levels.shape)[:, :height, :width]
    return torch.from_numpy(levels / 255).float().clamp(0, 1)


def _import_defence(path: str) -> Any:
    message = f"There is no defence called {path}. Use {', '.join(PARAMETERS)}, or an import path module:function"
    if not re.fullmatch(r"[\w.]+:[^\W\d][\w.]*", path):
        raise InputError(f"{message}.")
    try:
        defence = pkgutil.resolve_name(path)
    except Exception as error:  # Importing runs user code, which can raise any exception.
        raise InputError(f"{message} ({format_error(error)}).") from error
    if not callable(defence):
        raise InputError(f"The defence {path} is a {type(defence).__name__}. Specify a function or a class.")
    return defence


@dataclass(frozen=True)
class DefenceStep:
    """A built-in defence with the values of its `PARAMETERS`, or the import path of a user's."""

    name: str
    values: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `name`, `name:value` or `module:function`, and raise `InputError` if it is invalid."""
        name, *texts = text.lower().split(":")
        if name not in PARAMETERS:
            _import_defence(text)
            return cls(text)
        if len(texts) > len(parameters := PARAMETERS[name]):
            example = cls(name, tuple(parameter.default for parameter in parameters))
            raise InputError(f"The defence {text} has too many values. Write it as in {example}.")
        values = []
        for (title, default, minimum, maximum), value in zip(parameters, [*texts, "", ""], strict=False):
            message = f"The {title} of {name} must be between {minimum} and {maximum}, such as {default}, not {value}."
            try:
                values.append(type(default)(value or default))
            except ValueError:
                raise InputError(message) from None
            if not minimum <= values[-1] <= maximum:
                raise InputError(message)
        return cls(name, tuple(values))

    def __str__(self) -> str:
        return ":".join(map(str, (self.name, *self.values)))

    @cached_property
    def function(self) -> Callable[[Tensor], Any]:
        """The user's function, or an instance of the user's class."""
        defence = _import_defence(self.name)
        if not inspect.isclass(defence):
            return defence
        with seed_global_generators("defence"):
            instance: Any = defence()
        return instance.eval() if isinstance(instance, nn.Module) else instance

    def _call_function(self, image: Tensor, key: Sequence[int | str]) -> Tensor:
        try:
            with torch.no_grad(), seed_global_generators(*key):
                output = torch.as_tensor(self.function(image[None].clone())).detach().cpu()
        except Exception as error:  # User code can raise any exception.
            raise InputError(f"The defence {self.name} failed: {format_error(error)}") from error
        # Noise or a purifier may overshoot [0, 1], but not by as much as values in levels do.
        if output.shape[:2] != (1, 3) or output.ndim != 4 or not output.is_floating_point() or output.mean() > 2:
            raise InputError(
                f"The defence {self.name} must return floats in [0, 1] of shape (1, 3, H, W), but returned "
                f"{output.dtype} of shape {tuple(output.shape)} with the mean {float(output.float().mean()):.3g}."
            )
        return output[0].float()

    def transform_image(self, image: Tensor, key: Sequence[int | str]) -> Tensor:
        """Transform an image in [0, 1], (3, H, W), with random draws that depend on `key` alone."""
        match self.name:
            case "jpeg":
                return to_unit_range(_compress_jpeg((image * 255).round().clamp(0, 255).byte(), self.values[0]))
            case "bits":
                maximum_level = 2 ** self.values[0] - 1
                return (image * maximum_level).round() / maximum_level
            case "resize_pad":
                return _resize_and_pad(image, create_rng(*key), self.values[0])
            case "distillation":
                return _distill_features(image)
            case "smoothing":  # `Defence.add_noise` gives the images that vote.
                return image
        return self._call_function(image, key)


@dataclass(frozen=True)
class Defence:
    """A chain of input transformations, applied in order before a model.

    JPEG compression and bit-depth reduction follow Guo et al., "Countering Adversarial Images using Input
    Transformations" (2018). Resizing and padding follows Xie et al., "Mitigating Adversarial Effects Through
    Randomization" (2018). Feature distillation follows Liu et al. (2019, arXiv:1803.05787), and randomized smoothing
    Cohen et al. (2019, arXiv:1902.02918).
    """

    steps: tuple[DefenceStep, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse steps that are joined by `+`, and raise `InputError` if one is invalid."""
        steps = tuple(DefenceStep.parse(part.strip()) for part in str(text).split("+"))
        if any(step.name == "smoothing" for step in steps[:-1]):
            raise InputError(f"smoothing votes on the model's predictions, so it must be the last defence in {text}.")
        return cls(steps)

    def __str__(self) -> str:
        return "+".join(map(str, self.steps))

    @property
    def vote_count(self) -> int:
        """The number of noisy copies whose majority vote is the prediction, or 0 without smoothing."""
        return int(self.steps[-1].values[1]) if self.steps[-1].name == "smoothing" else 0

    def add_noise(self, image: Tensor, image_id: str, seed: int, draws: range) -> Tensor:
        """Return smoothing's copies number `draws` of an image, (3, H, W). They are not clipped to [0, 1]."""
        rngs = (create_rng(seed, image_id, "smoothing", draw) for draw in draws)
        noise = np.stack([rng.standard_normal(image.shape, dtype=np.float32) for rng in rngs])
        return image + self.steps[-1].values[0] * torch.from_numpy(noise)

    def identify_code(self, examples: Tensor) -> dict[str, Any]:
        """Return the `defence_source` and `defence_probes` of the user-defined steps, if there are any.

        Args:
            examples: Images in [0, 1] on the CPU, (B, 3, H, W). The first is used.
        """
        steps, probes = [step for step in self.steps if step.name not in PARAMETERS], {}
        for step in steps:
            first, second = (step.transform_image(examples[0], ["probe"]) for _ in range(2))
            if torch.equal(first, second):
                probes[step.name] = sketch_tensor(first)
        source = fingerprint_source(*(step.function for step in steps), is_model=True)
        return {"defence_source": source, "defence_probes": probes} if steps else {}

    def __call__(self, pixels: Tensor, ids: Sequence[str], seed: int) -> Tensor:
        """Apply every step but smoothing.

        Args:
            pixels: uint8 images on the CPU, (B, 3, H, W).
            ids: Id of each image. Random parameters depend only on the id and `seed`, so a clean image and its
                adversarial image get the same ones.
            seed: The run's seed.

        Returns:
            Images in [0, 1], (B, 3, H, W).
        """
        images = list(to_unit_range(pixels))
        for index, step in enumerate(self.steps):
            keys = [(seed, image_id, f"defence{index or ''}") for image_id in ids]
            images = list(map(step.transform_image, images, keys))
        return torch.stack(images)
