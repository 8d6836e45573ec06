"""Opens a run that attacks: its config, its identity and its directory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.goal import Goal
from dpo_lightning.data.labels import validate_class_range
from dpo_lightning.data.sources import validate_output_directory
from dpo_lightning.engine.batches import get_probe_images
from dpo_lightning.engine.context import (
    RunSpec,
    get_unique_specs,
    open_run,
)
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.distributed import DistributedContext
from dpo_lightning.engine.identity import identify_attack_run, locate_run
from dpo_lightning.engine.label_space import plan_zoo
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.run_cache import RunCache
from dpo_lightning.engine.runner import AttackRunner
from dpo_lightning.exceptions import InputError
from dpo_lightning.models.zoo import Zoo
from dpo_lightning.runs.config import (
    hash_config,
    to_serializable,
)
from dpo_lightning.runs.identity import (
    get_class_path,
    get_exact_identity,
)

UNLABELLED_NOTE = (
    "The images have no labels, so each takes the surrogate's clean prediction. "
    "Clean accuracy then means agreement with the surrogate."
)


def get_run_config(model: TransferAttack, data: ImageData, zoo: Zoo, attack: Attack | None = None) -> dict[str, Any]:
    """Return the config sections that every attacking command has, with `attack` in place of the model's if set."""
    sections = {"model": model.get_config(attack), "data": data.get_config(), "zoo": zoo.get_config()}
    if class_path := get_class_path(attack or model.attack):
        # No option has this name, so the config cannot be mistaken for that of the built-in attack.
        sections["model"]["attack_class"] = class_path
    return to_serializable({"seed_everything": model.attack.seed, **sections})


def get_search_config(model: TransferAttack, data: ImageData, zoo: Zoo, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of a command that varies the transform. An unset `copies` stays unset, as it depends on it."""
    config = get_run_config(model, data, zoo) | to_serializable(options)
    config["model"]["copies"] = model.attack.copies
    return config


@contextmanager
def open_attack_run(
    distributed: DistributedContext,
    command: str,
    model: TransferAttack,
    data: ImageData,
    zoo: Zoo,
    output: str | Path | None,
    *,
    config: Mapping[str, Any],
    attacks: Sequence[Attack] = (),
    non_identity_keys: Sequence[str] = (),
    cache: RunCache | None = None,
    overwrite: bool | Literal["changed"] = False,
) -> Iterator[AttackRunner]:
    """Load the data and the surrogate, then `open_run`. Collective.

    Args:
        distributed: The launched ranks.
        command: The name to store.
        model: The surrogate and the attack.
        data: The clean images.
        zoo: The models to score on.
        output: The run directory. None means a directory under `runs/`, named after the identity.
        config: The content of `config.yaml`.
        attacks: The attacks whose code is fingerprinted. Empty means the model's.
        non_identity_keys: The keys of `config` that may change when the run resumes.
        cache: The images and models shared with other runs.
        overwrite: Whether to replace an earlier run in `output`. `changed` replaces only one that cannot resume.
    """
    attacks, cache = attacks or [model.attack], cache or RunCache(distributed.device)
    model_cache = cache.models
    with distributed.propagate_errors():
        if output and isinstance(data.source, str | Path):
            validate_output_directory(data.source, output)
        images = cache.load_images(data).images
        for attack in attacks:
            attack.transform.prepare(images)
        probe_images = get_probe_images(images)
        cached_surrogate = cache.load_surrogate(model, images)
        surrogate = cached_surrogate.surrogate
        cached_surrogate.validate_components(model.attack)
        plan = plan_zoo(
            model,
            zoo,
            surrogate.class_count,
            surrogate.metadata[0].get("outputs", surrogate.class_count),
            lambda spec: model_cache.load_model(spec, probe_images).metadata["classes"],
            is_search=command == "optimize",
        )
        class_count, is_separate = plan.class_count, plan.label_space == "separate"
        if data.classes.count not in (None, class_count):
            raise InputError(
                f"The labels name {data.classes.count} classes, but the {'victim' if is_separate else 'surrogate'} "
                f"has {class_count} outputs. Set --data.classes to the victim's classes, in its order."
            )
        if images.labels:
            validate_class_range("label", images.labels, images.ids, class_count)
        victim_specs = get_unique_specs([*plan.members, *plan.proxies])
        victims = {spec.label: model_cache.load_model(spec, probe_images).metadata for spec in victim_specs}
        identity_config = {key: value for key, value in config.items() if key not in non_identity_keys}
        manifest = identify_attack_run(command, identity_config, model, attacks, surrogate, victims, images)
    data_fingerprints = distributed.all_gather(images.fingerprint)
    with distributed.propagate_errors():
        if len(set(data_fingerprints)) > 1:
            raise InputError("The ranks read different images. Give every node the same data.")

    exact_identities = distributed.all_gather(hash_config(get_exact_identity(manifest.identity)))
    with distributed.propagate_errors():
        if len(set(exact_identities)) > 1:
            raise InputError("The ranks have different settings, models or code. Run the same command on every rank.")

    def create_goal(predictions: Tensor | None) -> Goal:
        labels = predictions if images.labels is None else torch.tensor(images.labels)
        assert labels is not None
        targets = None if images.targets is None else torch.tensor(images.targets)
        return model.create_goal(images.ids, labels, targets, class_count)

    path, manifest, overwrite = distributed.run_on_rank_zero(
        lambda: locate_run(output, manifest, model, attacks[0], overwrite)
    )
    spec = RunSpec(
        path=path,
        manifest=manifest,
        images=images,
        class_count=class_count,
        members=plan.members,
        seed=model.attack.seed,
        create_goal=create_goal,
        strict_labels=images.labels is not None and data.labels == "check",
        surrogates=surrogate.metadata,
        overwrite=overwrite,
        predict_classes=surrogate.predict_classes,
        notes=[*plan.notes, *([UNLABELLED_NOTE] if images.labels is None and not is_separate else [])],
        label_space=plan.label_space,
        proxies=plan.proxies,
        reader=cache.load_images(data).reader,
        surrogate_predictions=cached_surrogate.predictions,
    )
    with open_run(distributed, spec, model_cache) as context:
        yield AttackRunner(context, command, config, model, data, surrogate)
