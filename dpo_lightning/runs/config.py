"""Serialization of settings, and the keys and fingerprints derived from them."""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.component import Component, get_short_name
from dpo_lightning.core.losses import CrossEntropy, Logit
from dpo_lightning.core.norms import Norm
from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.models.fingerprint import hash_tensors
from dpo_lightning.runs.schema import FORMAT1_ATTACK_OPTIONS

MAX_SERIALIZED_ELEMENTS = 10_000
"""Size above which a config has an array's hash in place of its values."""
MODEL_NAME_KEYS = ("model", "name", "checkpoint", "ema")
"""The keys of a model's config that say where its weights come from. Its metadata identifies the weights."""

logger = logging.getLogger(__name__)


def is_builtin(component: object) -> bool:
    """Return whether the class of `component` is part of this package."""
    return type(component).__module__.startswith("dpo_lightning.")


def to_serializable(value: Any) -> Any:
    """Convert `value` recursively to YAML and JSON types. An unknown type becomes its `repr`."""
    if isinstance(value, Component):
        if value in (CrossEntropy(), Logit()) or (isinstance(value, Norm) and is_builtin(value)):
            return get_short_name(type(value))  # Format 1 stores these two losses by name.
        cls = type(value)
        path = cls.__name__ if is_builtin(value) else f"{cls.__module__}.{cls.__qualname__}"
        return {"class_path": path, "init_args": to_serializable(value.get_init_args())}
    if isinstance(value, Mapping):
        return {str(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_serializable(item) for item in value]
    if isinstance(value, np.ndarray | Tensor) and math.prod(value.shape) > MAX_SERIALIZED_ELEMENTS:
        return f"<array {hash_tensors([torch.as_tensor(value).cpu()])} from Python>"
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    # An address would differ in each process. The run identity covers such a value by its source and behavior.
    return value if isinstance(value, str | int | float | None) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def get_attack_config(attack: BaseAttack) -> dict[str, Any]:
    """Return the attack's part of a config's `model` section."""
    return to_serializable(attack.get_config())


def drop_default_options(config: Mapping[str, Any], attack: BaseAttack) -> dict[str, Any]:
    """Remove from `config` the `Attack` fields that were added after format 1 and have their default value.

    Attack keys and run identities hash the result, so a new option does not invalidate stored work. A relative
    `step_size` becomes absolute, since both spellings are the same attack.
    """
    config = dict(config)
    if not isinstance(attack, Attack):
        return config
    if attack.has_relative_step:
        config["step_size"] = attack.norm.format_distance(attack.alpha)
    for field in fields(attack):
        if field.name not in FORMAT1_ATTACK_OPTIONS:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if getattr(attack, field.name) == default:
                config.pop(field.name, None)
    return config


def hash_config(config: Any) -> str:
    """Hash JSON-serializable settings. Key order is ignored, and 40 equals 40.0."""
    canonical = json.loads(json.dumps(config), parse_int=float)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:12]


def get_attack_key(attack: BaseAttack) -> str:
    """Return the key under which a run stores the attack's records and candidate images."""
    config = drop_default_options(get_attack_config(attack), attack) | {"seed": attack.seed}
    if isinstance(attack, Attack):
        config["step_size"] = attack.norm.format_distance(attack.alpha)
    return hash_config(config)


def _map_paths(value: Any, function: Callable[[Path], str]) -> Any:
    """Apply `function` to each absolute path in a serialized config, also behind a prefix such as `hf:`."""
    if isinstance(value, Mapping):
        return {key: _map_paths(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_paths(item, function) for item in value]
    match = re.fullmatch(r"(?s)([a-z-]{2,}:)?(.+)", value) if isinstance(value, str) else None
    return (match[1] or "") + function(Path(match[2])) if match and os.path.isabs(match[2]) else value


def select_deciding_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of an attacking command without the names, paths and options that decide no result."""
    model = {key: value for key, value in config["model"].items() if key != "compile"}
    specs = model["surrogate"] if isinstance(model["surrogate"], list) else [model["surrogate"]]
    model["surrogate"] = [
        {key: spec[key] for key in spec if key not in MODEL_NAME_KEYS} if isinstance(spec, Mapping) else {}
        for spec in specs
    ]
    settings = {key: value for key, value in config.items() if key != "zoo"} | {"model": model}
    return _map_paths(settings, lambda path: path.name)  # The last part stays when a project moves.


def relocate_paths(config: Any, run_path: Path) -> Any:
    """Replace each missing absolute path in a run's stored config, if it has moved together with the run.

    The replacement is the longest tail of the path that exists in a parent of `run_path`, and outside that run: a
    missing source named `images` must not become the run's adversarial images.
    """

    def relocate_path(path: Path) -> str:
        if os.path.exists(path):
            return str(path)
        run = run_path.resolve()
        for candidate in (root.joinpath(*path.parts[i:]) for i in range(1, len(path.parts)) for root in run.parents):
            if os.path.exists(candidate) and not candidate.is_relative_to(run):
                logger.warning("%s does not exist, so %s is used instead.", path, candidate)
                return str(candidate)
        return str(path)

    return _map_paths(config, relocate_path)


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return each setting by its dotted option name."""
    flattened: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flattened |= flatten_config(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flattened[prefix + key] = value
    return flattened


def find_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return (stored value, current value) for each setting that differs, by dotted option name."""
    old, new = (flatten_config(json.loads(json.dumps(config))) for config in (stored, current))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
