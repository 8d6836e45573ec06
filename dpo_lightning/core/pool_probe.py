"""Whether an attack's result for one image depends on the other images of the data set."""

import inspect
import re
from contextlib import suppress

import torch
from torch import Tensor

from dpo_lightning.core.attack import UPDATE_RULES, Attack
from dpo_lightning.core.forward import Model
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.pixels import to_unit_range
from dpo_lightning.core.pool import MemoryPool
from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.core.refinements import CFM
from dpo_lightning.core.transforms import Admix
from dpo_lightning.core.transforms.combine import list_nested

PROBE_COPIES = 16
TOLERANCE = 1e-3
"""The fraction of an image's elements that may differ between two equal steps, since a GPU's sums have no order."""
_POOL_ACCESS = re.compile(r"(?<!self)\.pool\b|\.get_image\(|\b(Admix|CFM)\(")


def reads_other_images(attack: BaseAttack, model: Model, pixels: Tensor, is_targeted: bool = False) -> bool:
    """Return whether `attack` reads other images of the data set or of the batch. Built-in attacks take no pass.

    A user's code counts if its classes' source reads the pool, or if one image's result differs between two data sets.

    Args:
        attack: Any attack.
        model: The surrogate, without refinements.
        pixels: One or more images, uint8, (B, 3, H, W), on its device.
        is_targeted: Whether the run has targets.
    """
    parts = [attack, *(list_nested(*attack.components) if isinstance(attack, Attack) else ())]
    if any(isinstance(part, Admix | CFM) for part in parts):
        return True
    libraries = ("dpo_lightning", "abc", "builtins")
    classes = {cls for part in parts for cls in type(part).__mro__ if cls.__module__.split(".")[0] not in libraries}
    for cls in classes:
        with suppress(OSError, TypeError):  # The class has no source file.
            if _POOL_ACCESS.search(inspect.getsource(cls)):  # It may read too rarely for the probe to see.
                return True
    return bool(classes) and _differs_between_data_sets(attack, model, pixels[0], is_targeted)


def _differs_between_data_sets(attack: BaseAttack, model: Model, image: Tensor, is_targeted: bool) -> bool:
    if isinstance(attack, Attack):
        rule = "momentum" if type(attack.update_rule) in UPDATE_RULES else attack.update_rule
        attack = attack.with_options(steps=1, copies=PROBE_COPIES * attack.transform.group, update_rule=rule)
    results = []
    for label, others in enumerate([[255 - image], [image.flip(1), image // 2]]):
        ids, pixels = ["image", *(f"{label}.{index}" for index in range(len(others)))], torch.stack([image, *others])
        labels = torch.tensor([0, label])
        goal, pool = Goal(labels, 1 - labels if is_targeted else None), MemoryPool(ids, pixels)
        results.append(attack.with_float_output()(model, to_unit_range(pixels[:2]), goal, ids[:2], pool=pool).images[0])
    return bool(((results[0] - results[1]).abs() > 1e-6).float().mean() > TOLERANCE)
