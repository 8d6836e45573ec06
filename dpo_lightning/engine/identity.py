"""What identifies a run, and the directory in which it starts or resumes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.rng import SAMPLER_VERSION
from dpo_lightning.data.dataset import ImageSet
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.surrogate import Surrogate
from dpo_lightning.runs.config import drop_default_options
from dpo_lightning.runs.directory import RunDirectory, get_default_directory
from dpo_lightning.runs.identity import PROBES_KEY, identify_attacks, identify_models, probe_refined_surrogate
from dpo_lightning.runs.schema import SAMPLER_KEY, DataIdentity, Manifest, ManifestImage


def get_data_identity(images: ImageSet) -> DataIdentity:
    """Return the `data` section of a run identity."""
    return DataIdentity(images=len(images), size=images.size, fingerprint=images.fingerprint)


def create_manifest(command: str, identity: dict[str, Any], images: ImageSet) -> Manifest:
    """Create the content of `run.json`, which lists the images that the results cover."""
    entries = map(ManifestImage, images.ids, images.files, images.digests)
    reported = [entry for entry in entries if entry.id not in images.tuning_ids]
    return Manifest(command, identity, reported, tuple(sorted(images.tuning_ids)))


def identify_attack_run(
    command: str,
    config: Mapping[str, Any],
    model: TransferAttack,
    attacks: Sequence[Attack],
    surrogate: Surrogate,
    victims: Mapping[str, Mapping[str, Any]],
    images: ImageSet,
) -> Manifest:
    """Return the manifest of a run of `attacks`. `victims` has each zoo model's metadata, by label."""
    device, is_targeted = surrogate.device, model.target is not None
    code, probes = identify_attacks(attacks, images, device, surrogate.class_count, is_targeted)
    probes |= probe_refined_surrogate(attacks, surrogate.plain_network, images, device, is_targeted)
    model_identity = drop_default_options(config["model"], model.attack)
    del model_identity["compile"]
    surrogates, surrogate_probes = identify_models("surrogate", {str(i): m for i, m in enumerate(surrogate.metadata)})
    victims, victim_probes = identify_models("victim", victims)
    identity = dict(config) | {
        "model": model_identity | {"precision": surrogate.requested_precision, **code},
        "surrogate": surrogates,
        "victim": victims,
        PROBES_KEY: probes | surrogate_probes | victim_probes,
        "data": get_data_identity(images),
        SAMPLER_KEY: SAMPLER_VERSION,
    }
    return replace(create_manifest(command, identity, images), saves_images="transforms" not in config)


def locate_run(
    output: str | Path | None,
    manifest: Manifest,
    model: TransferAttack,
    attack: Attack,
    overwrite: bool | Literal["changed"],
) -> tuple[str | Path, Manifest, bool]:
    """Return the run's directory, the manifest to open it with, and whether to replace a stored run.

    Without `output`, the directory is under `runs/`. `changed` replaces only a run that cannot resume.
    """
    surrogate_names = [spec.label.split(".")[0] for spec in model.specs[:3]]
    name_parts = [manifest.command, type(attack.transform).__name__, *surrogate_names, f"T{attack.steps}"]
    path = output or get_default_directory(name_parts, manifest.identity)
    if overwrite == "changed":
        stored = RunDirectory(path)
        overwrite = stored.has_manifest and bool(stored.describe_conflict(manifest))
    return path, manifest, overwrite
