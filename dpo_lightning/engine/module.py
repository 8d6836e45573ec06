"""The attack, as a LightningModule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor

from dpo_lightning.acceleration.cpu.allocator import retain_freed_memory
from dpo_lightning.core.attack import Attack
from dpo_lightning.core.ensemble import EnsembleMode
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.losses import CrossEntropy, Loss
from dpo_lightning.core.norms import Linf, Norm
from dpo_lightning.core.pixels import hash_image, to_uint8, to_unit_range
from dpo_lightning.core.refinements import Refinement
from dpo_lightning.core.transforms import BSR, Identity, Transform
from dpo_lightning.core.update_rules import Momentum, UpdateRule
from dpo_lightning.data.labels import Target, create_targets, validate_class_range
from dpo_lightning.engine.batches import AttackBatch, ImageBatch
from dpo_lightning.engine.direct_call import DirectCall
from dpo_lightning.engine.surrogate import PlannedWork, Surrogate
from dpo_lightning.engine.trainer import validate_precision
from dpo_lightning.exceptions import InputError
from dpo_lightning.models.spec import parse_models
from dpo_lightning.runs.config import get_attack_config

DEFAULT_LOSS = CrossEntropy()
"""Recognized by identity, since an explicit `CrossEntropy()` also holds for victims with other classes."""


class Prediction(NamedTuple):
    """The output of `predict_step`, on the CPU. `AttackOutput` describes the last three fields."""

    ids: list[str]
    images: Tensor
    gradients: Tensor
    bad_steps: Tensor


def _convert_loader_batch(batch: Any) -> ImageBatch:
    """Convert images, (images, labels) or (images, labels, targets). An image's ID is its hash."""
    parts: list[Any] = list(batch) if isinstance(batch, tuple | list) else [batch]
    labels, targets = [*parts[1:], None, None][:2]
    pixels = to_uint8(parts[0])
    return ImageBatch([hash_image(image) for image in pixels], pixels, labels, targets, pool=None)


class TransferAttack(pl.LightningModule):
    """Crafts adversarial images on a surrogate. The default is MI-FGSM (arXiv:1710.06081) with BSR."""

    def __init__(
        self,
        surrogate: Any = "resnet50.a1_in1k",
        transform: Transform | None = BSR(),
        epsilon: float | str = "16/255",
        steps: int = 10,
        copies: int | None = None,
        step_size: float | str | None = None,
        decay: float = 1.0,
        loss: Loss = DEFAULT_LOSS,
        target: Target = None,
        precision: Literal["float32", "float16", "bfloat16", "auto"] = "float32",
        seed: int = 0,
        *,
        update_rule: UpdateRule = Momentum(),
        refinements: Sequence[Refinement] = (),
        norm: Norm = Linf(),
        compile: Literal["auto"] | bool = "auto",
        class_map: Any = None,
        ensemble: EnsembleMode = "mean",
        random_start: bool = False,
    ) -> None:
        """Configure the attack.

        Args:
            surrogate: A model, a list for an ensemble, or r50, vit_s16, ens_cnns or ens_vits.
            transform: A class by short name or import path. Set its fields as in
                --model.transform.blocks=3. null is plain MI-FGSM.
            epsilon: ε, the budget, as 16/255 or 0.0627. With norm=l2 it is a length on the [0, 1] scale.
            steps: T, the number of iterations.
            copies: N, the number of transformed copies in each step. Unset means the transform's official number.
            step_size: α, as 2/255 or 0.5eps. Unset means ε/T.
            decay: λ, the decay factor of the momentum.
            loss: The objective maximized with respect to the input: cross_entropy, logit, margin, logit_margin,
                LogitDistance, FIA, NAA, BFA, ILPD, or an import path. Fields are set as in
                --model.loss.temperature=4.
            target: A class, data for the targets in the data, or random. Unset means untargeted.
            precision: The surrogate's floating-point type. auto is 16 bits where the hardware has them.
            seed: With an image's ID, determines every random draw for that image.
            update_rule: Momentum, Nesterov, VarianceTuning, PGN, GRA, MEF, GI, or an import path.
            refinements: A list of changes to the surrogate, such as [SGM,CFM].
            norm: The norm of the budget: linf or l2.
            compile: Whether to use torch.compile. auto compiles on a GPU when the planned work amortizes it.
            class_map: The surrogate's classes for each class of the victims, as in [281..285,207], or separate.
            ensemble: alternate runs one surrogate in each step.
            random_start: Start from uniform noise within the budget, as PGD does.

        Raises:
            InputError: If an argument is invalid.
        """
        super().__init__()
        transform = Identity() if transform is None else transform
        self.attack = Attack(
            transform,
            epsilon,
            steps,
            copies,
            step_size,
            decay,
            loss,
            seed,
            update_rule=update_rule,
            refinements=refinements,
            norm=norm,
            ensemble=ensemble,
            random_start=random_start,
        )
        self.specs = parse_models(surrogate)
        self.has_default_loss = loss is DEFAULT_LOSS
        self.is_separate = isinstance(class_map, str) and class_map == "separate"
        if class_map is not None and not self.is_separate:
            self.specs = [replace(spec, class_map=class_map) for spec in self.specs]
        if not self.specs:
            raise InputError("The attack needs a surrogate. Give a model.")
        if any(spec.defence for spec in self.specs):
            raise InputError("A surrogate cannot have a defence, which has no gradient. Use it on a zoo member.")
        if target not in (None, "data", "random") and type(target) is not int:
            raise InputError(f"target must be a class, data or random, not {target!r}.")
        if precision not in ("float32", "float16", "bfloat16", "auto"):
            raise InputError(f"precision must be float32, float16, bfloat16 or auto, not {precision!r}.")
        if compile != "auto" and not isinstance(compile, bool):
            raise InputError(f"compile must be auto, true or false, not {compile!r}.")
        self.target, self.precision = target, precision
        self.compile_option = compile  # `compile` is a method of nn.Module.
        self._standalone_surrogate: Surrogate | None = None
        self._direct_call = DirectCall()

    def forward(self, images: Tensor, labels: Tensor | None = None, targets: Tensor | None = None) -> Tensor:
        """Attack one batch, as in `adversarial = attack(images, labels)`.

        Each call has new draws, and `seed` reproduces the sequence of calls. An `nn.Module` runs as it is, with its
        current weights, device and dtype, so `precision` and `compile` do not apply to it. Its mode, buffers and
        gradients stay unchanged. It gets the images in [0, 1], unless a `ModelSpec` or timm's `pretrained_cfg` gives
        a size, mean and std.

        Args:
            images: Floats in [0, 1], or uint8, (B, 3, H, W).
            labels: Class indices, (B,). Unset means the surrogate's predictions.
            targets: Class indices, (B,), for `target="data"`.

        Returns:
            Images within ε of `images`, with their dtype and device. For floats, neither ε nor the result is rounded.

        Examples:
            ```python
            attack = dpo.TransferAttack(model, None, "8/255", steps=7, step_size="2/255", decay=0, random_start=True)
            loss = torch.nn.functional.cross_entropy(model(attack(images, labels)), labels)
            ```
        """
        return self._direct_call(self, images, labels, targets)

    def get_config(self, attack: Attack | None = None) -> dict[str, Any]:
        """Return the `model` section of a config, with `attack` in place of `self.attack` if it is set."""
        specs, attack = [spec.get_config() for spec in self.specs], attack or self.attack
        return {
            "surrogate": specs[0] if len(specs) == 1 else specs,
            **get_attack_config(attack),
            **({"step_size": attack.step_size} if attack.has_relative_step else {}),
            "target": self.target,
            "precision": self.precision,
            "compile": self.compile_option,
        } | ({"class_map": "separate"} if self.is_separate else {})

    def load_surrogate(self, probe_images: Tensor) -> Surrogate:
        """Load the surrogate onto the device of `probe_images`, a few images in [0, 1]."""
        return Surrogate(self.specs, probe_images, self.precision, self.compile_option)

    def create_goal(self, ids: Sequence[str], labels: Tensor, data_targets: Tensor | None, class_count: int) -> Goal:
        """Create the goal of a batch from `self.target`. `data_targets` is used for `target="data"`."""
        validate_class_range("label", labels.tolist(), ids, class_count)
        targets = None if data_targets is None else data_targets.tolist()
        return Goal(labels, create_targets(self.target, labels.tolist(), targets, ids, class_count, self.attack.seed))

    def setup(self, stage: str) -> None:
        """Reject a trainer whose precision is not 32."""
        validate_precision(self.trainer)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Leave the batch on the CPU, where the writer reads it. `predict_step` moves the pixels."""
        return batch

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Prediction:
        """Attack a batch.

        Args:
            batch: A command's `AttackBatch`, a batch of `ImageData`, or a loader's images, (images, labels) or
                (images, labels, targets). Images are (B, 3, H, W), uint8 or floats in [0, 1].
            batch_idx: Unused.
        """
        if isinstance(batch, AttackBatch):
            return self._attack_batch(batch)
        with retain_freed_memory():
            batch = batch if isinstance(batch, ImageBatch) else _convert_loader_batch(batch)
            return self._attack_batch(self._create_attack_batch(batch))

    def _create_attack_batch(self, batch: ImageBatch) -> AttackBatch:
        """Complete a batch from a plain `Trainer.predict`. The first batch provides the probe images."""
        surrogate = self._standalone_surrogate
        if surrogate is None or surrogate.device != self.device:
            surrogate = self.load_surrogate(to_unit_range(batch.pixels[:2].to(self.device)))
            self._standalone_surrogate = surrogate
        labels = surrogate.predict_classes(batch.pixels) if batch.labels is None else batch.labels
        goal = self.create_goal(batch.ids, labels, batch.targets, surrogate.class_count)
        prepared = surrogate.prepare(PlannedWork([self.attack], batch_size=len(batch.ids)), self.attack)
        return AttackBatch(batch.ids, batch.pixels, batch.pool, self.attack, goal, prepared)

    def _attack_batch(self, batch: AttackBatch) -> Prediction:
        pixels = batch.pixels.to(self.device)
        output = batch.surrogate.run_attack(batch.attack, pixels, batch.goal, batch.ids, batch.pool, batch.on_step)
        return Prediction(batch.ids, output.images.cpu(), output.gradients, output.bad_steps)
