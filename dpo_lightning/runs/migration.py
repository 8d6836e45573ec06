"""Conversion of what earlier releases stored to the current form. It happens on reading, and changes no file."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dpo_lightning.data.sources import MANIFEST_FILENAME
from dpo_lightning.runs.config import relocate_paths, select_deciding_settings
from dpo_lightning.runs.journal import Records
from dpo_lightning.runs.schema import PROBES_KEY, SAMPLER_KEY, Manifest, Tag
from dpo_lightning.runs.summary import Scores, summarize_models, summarize_zoos


def migrate_summary(
    summary: dict[str, Any], collect_scores: Callable[[Mapping[str, Any]], Sequence[Scores]]
) -> dict[str, Any]:
    """Add the keys that release 0.1.0 omits. `collect_scores` reads a summary's scores from the journal."""
    summary = {"label_space": "shared", **summary}
    if "search" in summary:
        validation_models = [model for model in summary["models"] if model["split"] == "validation"]
        summary.setdefault("tuning_models", validation_models)
        summary.setdefault("holdout", {"fraction": 0})
        summary["search"] = {"baseline": "official", **summary["search"]}
    if "key" in summary:
        summary.setdefault("tuning_models", [])
        if not all("effect" in model for model in summary["models"]):
            table = collect_scores(summary)
            summary |= {"models": summarize_models(table), "zoos": summarize_zoos(table)}
    return summary


def _iterate_members(transform: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the positional prefix and the class name of a stored transform, and then of those within it."""
    if isinstance(transform, Mapping) and "class_path" in transform:
        yield prefix, str(transform["class_path"]).rpartition(".")[2]
        arguments = transform.get("init_args")
        members = arguments.get("members") if isinstance(arguments, Mapping) else None
        for index, member in enumerate(members if isinstance(members, list) else []):
            yield from _iterate_members(member, f"{prefix}{index}_")


def _rename_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replace positional names in `tune` and `space`: `1_0_blocks` becomes `BSR.blocks`, or `BSR#2.blocks`."""
    model, labels = config.get("model"), dict[str, list[str]]()
    transforms = config.get("transforms")
    if not isinstance(transforms, list):
        transforms = [model.get("transform")] if isinstance(model, Mapping) else []
    for transform in transforms:
        members = dict(_iterate_members(transform))
        totals, seen = Counter(members.values()), Counter[str]()
        for prefix, name in members.items():
            seen[name] += 1
            labels.setdefault(prefix, []).append(f"{name}#{seen[name]}" if totals[name] > 1 else name)

    def list_names(name: str) -> list[str]:
        match = re.fullmatch(r"((?:\d+_)+)(.+)", str(name))
        return [f"{label}.{match[2]}" for label in labels[match[1]]] if match and match[1] in labels else [name]

    config = dict(config)
    if isinstance(config.get("tune"), list):
        config["tune"] = list(dict.fromkeys(new_name for name in config["tune"] for new_name in list_names(name)))
    if isinstance(config.get("space"), Mapping):
        config["space"] = {key: values for name, values in config["space"].items() for key in list_names(name)}
    return config


def _migrate_model(metadata: Mapping[str, Any], probe_images: list[str] | None) -> dict[str, Any]:
    """Drop the hashes of whole source files, which cannot be computed any more. Weights and probes remain."""
    outdated_keys = [key for key in ("source", "defence_source") if "values" in metadata.get(key, {})]
    migrated = {key: value for key, value in metadata.items() if key not in outdated_keys}
    source_hash = hashlib.sha256(repr(metadata.get("source")).encode()).hexdigest()[:16]
    if "source" in outdated_keys and metadata["weights"] == source_hash:  # A callable had its source as its weights.
        migrated["unverifiable_weights"] = True
    if outdated_keys and probe_images is not None:
        migrated["probe_images"] = probe_images
    return migrated


def _list_probe_digests(images: Sequence[Sequence[str]]) -> list[str]:
    return [digest for _, _, digest in sorted(map(tuple, images))[:2]]


def migrate_records(records: Records, manifest: Manifest) -> Records:
    """Return the journal records of the run of `manifest`, with the current keys in each model's metadata."""
    digests = [] if manifest.tuning_ids else _list_probe_digests(manifest.images)
    return records | {key: _migrate_model(value, digests) for key, value in records.items() if key[0] == Tag.MODEL}


def migrate_manifest(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of `run.json` with the current keys."""
    content = {"tuning_ids": [], "saves_images": content["command"] != "sweep", **content}
    identity = _rename_parameters(content["identity"])
    if "model" in identity:
        identity.setdefault(SAMPLER_KEY, 1)
    if "zoo" in identity:
        identity, probes = select_deciding_settings(identity), identity.get(PROBES_KEY, {})
        digests = None if content["tuning_ids"] else _list_probe_digests(content["images"])
        for section in identity.keys() & {"surrogate", "victim"}:
            for name, metadata in identity[section].items():
                keys = {kind: f"{section}.{name}.{kind}" for kind in ("logits", "gradient", "labels")}
                model_probes = {kind: probes[key] for kind, key in keys.items() if key in probes}
                identity[section][name] = _migrate_model({**metadata, PROBES_KEY: model_probes}, digests)
    return content | {"identity": identity}


def migrate_config(config: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the content of the config file at `path` with current parameter names.

    In the config of a run directory that has moved with its project, the absolute paths follow the project.
    """
    config = _rename_parameters(config)
    return relocate_paths(config, path.parent) if path.with_name(MANIFEST_FILENAME).is_file() else config
