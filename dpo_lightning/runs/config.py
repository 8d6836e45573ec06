"""Serialization of settings, and the keys and fingerprints derived from them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.component import Component, get_short_name
from dpo_lightning.core.losses import CrossEntropy, Logit
from dpo_lightning.core.norms import Linf, Norm
from dpo_lightning.core.transforms import Identity
from dpo_lightning.core.update_rules import Momentum
from dpo_lightning.runs.schema import FORMAT1_ATTACK_OPTIONS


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
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    # An address would differ in each process. The run identity covers such a value by its source and behavior.
    return value if isinstance(value, str | int | float | None) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def get_attack_config(attack: Attack) -> dict[str, Any]:
    """Return the attack's part of a config's `model` section."""
    added_names = [field.name for field in fields(attack) if field.name not in FORMAT1_ATTACK_OPTIONS]
    return {
        "transform": None if type(attack.transform) is Identity else to_serializable(attack.transform),
        "epsilon": attack.norm.format_distance(attack.budget),
        "steps": attack.steps,
        "copies": attack.copy_count,
        "step_size": None if attack.step_size is None else attack.norm.format_distance(attack.alpha),
        "decay": attack.decay,
        "loss": to_serializable(attack.loss),
        **{name: to_serializable(getattr(attack, name)) for name in added_names},
    }


def drop_default_options(config: Mapping[str, Any], attack: Attack) -> dict[str, Any]:
    """Remove from `config` the `Attack` fields that were added after format 1 and have their default value.

    Attack keys and run identities hash the result, so a new option does not invalidate stored work. A relative
    `step_size` becomes absolute, since both spellings are the same attack.
    """
    config = dict(config)
    if attack.has_relative_step:
        config["step_size"] = attack.norm.format_distance(attack.alpha)
    for field in fields(attack):
        if field.name not in FORMAT1_ATTACK_OPTIONS:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if getattr(attack, field.name) == default:
                config.pop(field.name, None)
    return config


def describe_attack(attack: Attack) -> str:
    """Format the attack as a single line."""
    is_plain = attack.components == Attack(loss=attack.loss, norm=attack.norm, epsilon=0).components
    name = (
        str(attack.transform)
        if type(attack.transform) is not Identity
        else "plain MI-FGSM"
        if is_plain
        else "no transform"
    )
    norm = "" if attack.norm == Linf() else f"{attack.norm} ".replace("()", "")
    parts = [
        name,
        f"T={attack.steps}",
        f"N={attack.copy_count}",
        f"{norm}ε={attack.norm.format_distance(attack.budget)}",
    ]
    if attack.step_size is not None:
        parts.append(f"α={attack.alpha:.3g}" if norm else f"α={attack.alpha * 255:.3g}/255")
    if attack.decay != 1:
        parts.append(f"λ={attack.decay:g}")
    for component in (attack.update_rule, *attack.refinements, attack.loss):
        if component not in (Momentum(), CrossEntropy()):
            parts.append("logit loss" if component == Logit() else str(component).removesuffix("()"))
    if attack.ensemble == "alternate":
        parts.append("one member per step")
    return ", ".join(parts)


def hash_config(config: Any) -> str:
    """Hash JSON-serializable settings. Key order is ignored, and 40 equals 40.0."""
    canonical = json.loads(json.dumps(config), parse_int=float)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:12]


def get_attack_key(attack: Attack) -> str:
    """Return the key under which a run stores the attack's records and candidate images."""
    config = drop_default_options(get_attack_config(attack), attack)
    return hash_config(config | {"step_size": attack.norm.format_distance(attack.alpha), "seed": attack.seed})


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
