"""The part of a run identity that covers code: exact fingerprints, and probes that are compared with a tolerance."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpo_lightning.acceleration import full_float32
from dpo_lightning.core.attack import Attack
from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.component import Component
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.gradient import compute_gradient
from dpo_lightning.core.pool import ImagePool
from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.models.probes import Probes, sketch_tensor
from dpo_lightning.models.seeding import seed_global_generators
from dpo_lightning.models.source import fingerprint_source
from dpo_lightning.runs.config import is_builtin

PROBE_STEPS = 4
PROBE_FEATURES = 8


def get_class_path(attack: BaseAttack) -> str | None:
    """Return the import path of a user-defined subclass of `Attack`, which its config does not name, or else None."""
    is_subclass = isinstance(attack, Attack) and not is_builtin(attack)
    return f"{type(attack).__module__}.{type(attack).__qualname__}" if is_subclass else None


def _iterate_components(value: Any) -> Iterator[Component]:
    if isinstance(value, Component):
        yield value
        value = value.get_init_args()
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_components(item)


def _list_user_objects(attack: BaseAttack) -> list[Any]:
    return [item for item in (attack, *_iterate_components(attack.get_config())) if not is_builtin(item)]


def _compute_probe_logits(images: Tensor, class_count: int) -> Tensor:
    """A fixed, smooth and nonlinear classifier of images of any size."""
    rng, length = np.random.RandomState(0), images[0].numel()
    output_weights = images.new_tensor(rng.standard_normal((PROBE_FEATURES, class_count)) / PROBE_FEATURES)
    input_weights = images.new_tensor(rng.standard_normal((length, PROBE_FEATURES)) / math.sqrt(length))
    return (5 * images).sin().flatten(1) @ input_weights @ output_weights


def _shorten_attack(attack: Attack, overrides: Mapping[str, Any]) -> Attack:
    """Copy `attack` with few steps and copies. Unlike `replace`, this suits a subclass with its own constructor."""
    short_attack = copy.copy(attack)
    counts = {"steps": min(attack.steps, PROBE_STEPS), "copies": min(attack.copy_count, 4 * attack.transform.group)}
    for name, value in {**counts, **overrides}.items():
        object.__setattr__(short_attack, name, value)
    return short_attack


def _get_probe_batch(pool: ImagePool, device: torch.device, is_targeted: bool) -> tuple[Tensor, Goal, Sequence[str]]:
    """Return the pixels, the goal and the IDs of a batch with the first image."""
    ids = pool.sorted_ids[:1]
    goal = Goal(torch.tensor([0]), torch.tensor([1]) if is_targeted else None)
    return pool.get_image(ids[0])[None].to(device), goal, ids


def _probe_attack(
    attack: BaseAttack, pool: ImagePool, device: torch.device, class_count: int, is_targeted: bool
) -> list[float]:
    """Sketch the perturbation that `attack` makes on one image, against a fixed classifier."""
    pixels, goal, ids = _get_probe_batch(pool, device, is_targeted)
    with seed_global_generators("probe", device=device):
        output = attack(lambda images: _compute_probe_logits(images, class_count), pixels, goal, ids, pool=pool)
    return sketch_tensor(output.images.float() - pixels)


def _probe_gradients(
    attack: Attack, surrogate: nn.Module, pool: ImagePool, device: torch.device, is_targeted: bool
) -> list[float]:
    """Sketch the gradients of the attack's loss through the refined surrogate, at several steps on one image.

    Each step has a fixed noisy input. Real steps would amplify a deep network's rounding beyond any tolerance.
    """
    attack = Attack(loss=attack.loss, refinements=attack.refinements, copies=1, seed=attack.seed)
    rng, chunker, gradients, model_state = np.random.RandomState(0), Chunker(1), [], list[Tensor]()
    seeded_generators = seed_global_generators("probe", device=device)
    with torch.inference_mode(False), torch.no_grad(), full_float32(device), seeded_generators:
        pixels, goal, ids = _get_probe_batch(pool, device, is_targeted)
        model = attack.refine_model(surrogate, pixels / 255)
        inputs, _ = attack.create_step(model, pixels, goal, ids, pool)
        copies, clean = inputs.objective.copies, inputs.clean
        for step in range(PROBE_STEPS):
            objective = inputs.objective._replace(copies=replace(copies, step=copies.step + step))
            images = (clean + attack.budget * clean.new_tensor(rng.uniform(-1, 1, clean.shape))).clamp(0, 1)
            values, _, _, model_state = compute_gradient(objective, images, model_state, 1, chunker)
            gradients.append(values)
    return sketch_tensor(torch.cat(gradients))


def probe_refined_surrogate(
    attacks: Sequence[BaseAttack], surrogate: nn.Module, pool: ImagePool, device: torch.device, is_targeted: bool
) -> Probes:
    """Probe the user-defined losses and refinements of `attacks` that need the layers of the unrefined `surrogate`."""
    probes, probed_keys = {}, set()
    for index, attack in enumerate(attacks):
        if not isinstance(attack, Attack):
            continue
        components = [attack.loss, *attack.refinements]
        key = (attack.structure_key, type(attack.loss), repr([item.get_init_args() for item in components]))
        if attack.structure_key and key not in probed_keys and not all(map(is_builtin, components)):
            probed_keys.add(key)
            with suppress(Exception):  # The run itself reports any error in the user's code.
                probes[f"attack.{index}.gradient"] = _probe_gradients(attack, surrogate, pool, device, is_targeted)
    return probes


def identify_attack_code(attacks: Sequence[BaseAttack]) -> dict[str, Any]:
    """Return the identity's entries for the code and weights of `attacks`. Their transforms must be prepared."""
    components = [component for attack in attacks for component in _iterate_components(attack.get_config())]
    checksums = [checksum for component in components if (checksum := getattr(component, "checksum", None))]
    sources = {str(index): fingerprint_source(*_list_user_objects(attack)) for index, attack in enumerate(attacks)}
    return {"transform_code": checksums, "source": {index: source for index, source in sources.items() if source}}


def probe_attacks(
    attacks: Sequence[BaseAttack], pool: ImagePool, device: torch.device, class_count: int, is_targeted: bool
) -> Probes:
    """Probe each attack that runs user-defined code, which detects changes outside its source, such as in a file."""
    probes = {}
    for index, attack in enumerate(attacks):
        variants = [attack]
        if isinstance(attack, Attack):
            # A feature loss or a refinement may need the surrogate's layers, which the fixed classifier lacks.
            # `probe_refined_surrogate` covers those.
            variants = [_shorten_attack(attack, item) for item in ({}, {"loss": Attack().loss, "refinements": ()})]
        for variant in variants if _list_user_objects(attack) else []:
            with suppress(Exception):  # The run itself reports any error in the user's code.
                probes[f"attack.{index}.perturbation"] = _probe_attack(variant, pool, device, class_count, is_targeted)
                break
    return probes
