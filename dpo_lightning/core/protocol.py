"""What the engine needs of an attack: its call, its cost, its config and its description."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.ensemble import list_members
from dpo_lightning.core.forward import Model, evaluation_mode
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.gradient import Compiler
from dpo_lightning.core.norms import Linf, Norm
from dpo_lightning.core.pixels import add_perturbation, hash_image, to_levels, to_uint8, to_unit_range
from dpo_lightning.core.pool import ImagePool, MemoryPool
from dpo_lightning.core.rng import create_key
from dpo_lightning.exceptions import InputError


class AttackOutput(NamedTuple):
    """The result of attacking a batch.

    Attributes:
        images: The adversarial images: uint8, (B, 3, H, W), on the device of the input.
        gradients: The forward-and-backward passes that each image cost, over all members of the model, (B,).
        bad_steps: How many of each image's steps had a zero or non-finite gradient, (B,).
    """

    images: Tensor
    gradients: Tensor
    bad_steps: Tensor


class Execution(NamedTuple):
    """The keyword arguments of an attack's call, with their defaults resolved."""

    pool: ImagePool
    chunker: Chunker
    progress: Callable[[int], None] | None
    compiler: Compiler | None
    is_refined: bool


class BaseAttack(ABC):
    """An attack that the commands can run. `Attack` is the built-in one; subclass this for any other algorithm.

    A subclass implements `perturb` and `count_gradients`, and stores each constructor argument in an attribute of the
    same name, as a dataclass does. Its output is projected onto the budget and rounded to 8 bits.

    Attributes:
        epsilon: ε, as the user wrote it. `TransferAttack` sets it, like `norm` and `seed`. Read it as `budget`.
        norm: The norm of the budget.
        seed: With the IDs of a batch, it seeds torch's generator for `perturb`.

    Examples:
        >>> class RandomSigns(dpo.BaseAttack):
        ...     def perturb(self, model, images, goal):
        ...         return images + self.budget * torch.randn_like(images).sign()
        ...
        ...     def count_gradients(self, member_count):
        ...         return 0
        >>> RandomSigns()(model, images, dpo.Goal(labels)).gradients.tolist()
        [0, 0]
    """

    epsilon: float | str = "16/255"
    norm: Norm = Linf()
    seed: int = 0
    _has_float_output = False

    def perturb(self, model: Model, images: Tensor, goal: Goal) -> Tensor:
        """Return the adversarial versions of `images`, floats in [0, 1] of shape (B, 3, H, W).

        Args:
            model: The surrogate, in eval mode: images in [0, 1] to logits. Gradients are enabled.
            images: The clean images, on the surrogate's device.
            goal: Their labels and targets, on that device.
        """
        raise InputError(f"{type(self).__name__} must implement perturb(self, model, images, goal).")

    @abstractmethod
    def count_gradients(self, member_count: int) -> int:
        """Return the forward-and-backward passes for one image, over all `member_count` members of the surrogate."""

    @property
    def budget(self) -> float:
        """ε on the [0, 1] scale. Under the L∞ norm it is rounded down to whole 8-bit levels, for 8-bit output."""
        if self._has_float_output:
            return self.norm.parse_distance("epsilon", self.epsilon)
        return self.norm.parse_epsilon(self.epsilon)

    @property
    def epsilon_levels(self) -> int:
        """The maximum change of an element in 8-bit levels. Under the L∞ norm it is ε."""
        return min(255, math.floor(self.budget * 255 + 1e-6))

    def _get_init_args(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters.keys() - {"epsilon", "norm", "seed"}
        if missing := sorted(name for name in names if not hasattr(self, name)):
            raise InputError(f"{type(self).__name__} must store its argument {missing[0]} as self.{missing[0]}.")
        return {name: getattr(self, name) for name in sorted(names)}

    def get_config(self) -> dict[str, Any]:
        """Return the options of `TransferAttack` that rebuild this attack, except for the seed."""
        class_path = f"{type(self).__module__}.{type(self).__qualname__}"
        attack = {"class_path": class_path, "init_args": self._get_init_args()}
        return {"attack": attack, "epsilon": self.norm.format_distance(self.budget), "norm": self.norm}

    def describe(self) -> str:
        """Format the attack as a single line, for tables and messages."""
        scalars = {name: value for name, value in self._get_init_args().items() if isinstance(value, str | int | float)}
        arguments = ", ".join(f"{name}={value}" for name, value in scalars.items())
        norm = "" if self.norm == Linf() else f"{type(self.norm).__name__} "
        return f"{type(self).__name__}({arguments}), {norm}ε={self.norm.format_distance(self.budget)}"

    def with_options(self, **options: Any) -> Self:
        """Return a copy with other values of `epsilon`, `norm`, `seed` or the fields of a dataclass.

        Raises:
            InputError: If the attack has no such option, or a value is invalid.
        """
        attack = copy.copy(self)
        names = {"epsilon", "norm", "seed", *getattr(self, "__dataclass_fields__", ())}
        for name, value in options.items():
            if name not in names:
                raise InputError(f"The attack {type(self).__name__} has no option {name}. Omit model.{name}.")
            object.__setattr__(attack, name, value)
        if validate := getattr(attack, "__post_init__", None):
            validate()
        return attack

    def with_float_output(self) -> Self:
        """Return a copy that rounds neither ε nor its result, which has the floating-point dtype of the input."""
        attack = copy.copy(self)
        object.__setattr__(attack, "_has_float_output", True)
        return attack

    @property
    def copy_count(self) -> int:
        """The number of copies of an image that pass through the model together, which sizes a batch."""
        return 1

    @property
    def structure_key(self) -> tuple[Hashable, ...]:
        """Attacks with equal keys can share the result of `refine_member`. It is empty if that changes nothing."""
        return ()

    def refine_member[Module: Model](self, member: Module, examples: Tensor, member_index: int) -> Module:
        """Return the member of the surrogate at `member_index`, as the attack needs it. It is not modified."""
        return member

    def prepare(self, pool: ImagePool, device: torch.device) -> None:  # noqa: B027
        """Load what the attack needs, or raise `InputError` if it cannot run on the images of `pool`."""

    def __call__(
        self,
        model: Model,
        images: Tensor,
        goal: Goal,
        ids: Sequence[str] | None = None,
        *,
        pool: ImagePool | None = None,
        chunker: Chunker | None = None,
        progress: Callable[[int], None] | None = None,
        compiler: Compiler | None = None,
        is_refined: bool = False,
    ) -> AttackOutput:
        """Attack a batch on the device of `images`. It also works under `no_grad`, `inference_mode` and autocast.

        Args:
            model: The surrogate: images in [0, 1] to logits. A module runs in eval mode, and is left as it was.
            images: (B, 3, H, W), uint8 or floats in [0, 1]. The result is within ε of these values, unrounded.
            goal: The labels, and the targets if there are any.
            ids: An ID for each image. Unset means a hash of its pixels.
            pool: The clean images of the data set, which include this batch under `ids`. Unset means this batch.
            chunker: How many copies pass through the model at once. Unset means a number that suits the device.
            progress: Called with each finished part of `count_gradients`, summed over the batch.
            compiler: Compiles the step of an `Attack`. Unset means that it runs eagerly.
            is_refined: Whether `model` comes from `refine_member` already, and is in eval mode.

        Raises:
            InputError: If the arguments' shapes or ranges are invalid, or one copy does not fit in memory.
        """
        _validate_batch(images, goal, ids, pool)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(images.device.type, enabled=False),
            nullcontext() if is_refined else evaluation_mode(model),
        ):
            rounded, pixels = to_uint8(images), to_levels(images)
            if not self._has_float_output and images.is_floating_point():
                self._validate_rounding(to_unit_range(rounded), to_unit_range(pixels))
            ids = [hash_image(image) for image in rounded.cpu()] if ids is None else ids
            pool = MemoryPool(ids, rounded) if pool is None else pool
            chunker = chunker or Chunker.for_device(images.device)
            output = self._run_batch(model, pixels, goal, ids, Execution(pool, chunker, progress, compiler, is_refined))
            if self._has_float_output:
                result = add_perturbation(images, output.images - to_unit_range(pixels), self.budget)
                return output._replace(images=result)
            return output._replace(images=self.norm.quantize(output.images, pixels, self.budget))

    def _project_images(self, images: Tensor, clean: Tensor) -> Tensor:
        element_epsilon = clean.new_tensor(self.norm.get_element_size(self.budget, clean[0].numel()))
        return self.norm.project(images, clean, element_epsilon)

    def _validate_rounding(self, rounded: Tensor, clean: Tensor) -> None:
        if not torch.allclose(self._project_images(rounded, clean), rounded, rtol=0, atol=1e-6):
            raise InputError(
                f"No 8-bit image is within epsilon={self.epsilon} of these floats. Round them to multiples of 1/255, "
                "or call TransferAttack(model, ...)(images, labels), which returns floats."
            )

    def _run_batch(
        self, model: Model, pixels: Tensor, goal: Goal, ids: Sequence[str], execution: Execution
    ) -> AttackOutput:
        """Attack `pixels` in [0, 255]. The output's images are float32 in [0, 1], within the budget."""
        clean, accelerators = to_unit_range(pixels), [] if pixels.is_cpu else [pixels.device]
        with torch.enable_grad(), torch.random.fork_rng(accelerators):
            (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(create_key(self.seed, *ids))
            result = self.perturb(model, clean.clone(), goal.to(clean.device))
        is_valid = isinstance(result, Tensor) and result.shape == clean.shape and result.is_floating_point()
        if not (is_valid and result.isfinite().all()):
            raise InputError(f"{type(self).__name__}.perturb must return finite floats of shape {tuple(clean.shape)}.")
        gradients = torch.full([len(pixels)], self.count_gradients(len(list_members(model))))
        if execution.progress:
            execution.progress(int(gradients.sum()))
        projected = self._project_images(result.detach().to(clean).clamp(0, 1), clean)
        return AttackOutput(projected, gradients, torch.zeros_like(gradients))


def _validate_batch(images: Tensor, goal: Goal, ids: Sequence[str] | None, pool: ImagePool | None) -> None:
    if images.ndim != 4 or goal.labels.ndim != 1 or not len(images) == len(goal.labels) > 0:
        raise InputError(
            f"Expected images of shape (B, 3, H, W) and B labels, not {tuple(images.shape)} "
            f"and {goal.labels.numel()} labels of shape {tuple(goal.labels.shape)}."
        )
    for name, values in (("targets", goal.targets), ("ids", ids)):
        if values is not None and len(values) != len(images):
            raise InputError(f"There are {len(images)} images, but {len(values)} {name}.")
    if pool is not None:
        known_ids = pool.sorted_ids
        if ids is None or any(known_ids[bisect_right(known_ids, image_id) - 1] != image_id for image_id in ids):
            raise InputError("pool must hold each attacked image under its entry of ids. Pass both, or neither.")
