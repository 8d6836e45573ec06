"""Merging of configs and flags into one value for each option.

jsonargparse's merge would keep the arguments of an earlier list's items, and split a key such as `space.SGM.gamma`.
"""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from dpo_lightning.core.component import Component
from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.exceptions import InputError
from dpo_lightning.options.config_file import is_null
from dpo_lightning.options.conversion import BOOLEANS, expand_union
from dpo_lightning.options.registry import REGISTRY, resolve_class, split_component_config

TRANSFORM_OPTION = "model.transform"


def split_name(name: str, options: Iterable[str]) -> tuple[str, str]:
    """Split a dotted name into one of `options` and a key within that option's value, which may be empty.

    Raises:
        InputError: If the name starts with none of `options`.
    """
    for option in options:
        if name == option or name.startswith(f"{option}."):
            return option, name[len(option) + 1 :]
    matches = difflib.get_close_matches(name[:100], options, 1)
    hint = f"Did you mean {matches[0]}?" if matches else "--help lists the options."
    raise InputError(f"Unknown option {name[:100]!r}. {hint}")


def flatten_sections(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of one config by their dotted names.

    Raises:
        InputError: If a section is not a mapping, or an option is set twice.
    """
    entries = {str(name): value for name, value in source.items()}
    for section in ("model", "data", "zoo", "trainer"):
        options = entries.pop(section, None)
        if not (is_null(options) or isinstance(options, Mapping)):
            hint = "" if isinstance(options, str | list) else f" Pass it as the keyword {section}."
            raise InputError(f"{section} must be a mapping of options, not {str(options)[:60]!r}.{hint}")
        for key, value in {}.items() if is_null(options) else options.items():
            if f"{section}.{key}" in entries:
                raise InputError(f"{section}.{key} is set twice in one config. Remove one of the values.")
            entries[f"{section}.{key}"] = value
    return entries


class MergedOptions:
    """The result of several configs, of which a later one wins.

    Args:
        sources: The configs, as nested or dotted mappings.
        annotations: The type of each option, by its dotted name.
        defaults: The options' defaults, of which only the components' classes are used.

    Attributes:
        values: The unconverted value of each option that was set. A component is an object, or a mapping of its
            `class_path` and of only those fields that were set.
        preset_overrides: The transform's fields that were set with the preset or after it, and so override it.
    """

    def __init__(
        self, sources: Iterable[Mapping[str, Any]], annotations: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        self.annotations, self.defaults = annotations, defaults
        self.values: dict[str, Any] = {}
        self.preset_overrides: set[str] = set()
        for entries in map(flatten_sections, sources):
            if "preset" in entries:
                self.preset_overrides = set()
            # A whole option precedes its dotted keys, and the preset follows the transform that would discard it.
            for name in sorted(entries, key=lambda name: (name == "preset", name.count("."), "class_path" not in name)):
                self._update_option(*split_name(name, annotations), entries[name])

    def _update_option(self, option: str, key: str, value: Any) -> None:
        types, previous = expand_union(self.annotations[option]), self.values.get(option)
        is_plain = isinstance(value, list | tuple | Callback | Logger | BaseAttack) or (
            bool in types and str(value).lower() in BOOLEANS
        )
        if key and not (is_null(previous) or isinstance(previous, Mapping | Component)):
            raise InputError(f"{option}.{key} cannot be set, since {option} is not a mapping. Set {option} as a whole.")
        if (bases := REGISTRY.keys() & types) and (key or not is_plain):
            self._update_component(option, bases.pop(), {key: value} if key else value)
        else:
            self.values[option] = {**(previous if isinstance(previous, Mapping) else {}), key: value} if key else value

    def _update_component(self, option: str, base: type, config: Any) -> None:
        """Apply a component's config. Another class discards the fields and the preset of earlier sources."""
        default = self.defaults.get(option)
        previous = self.values.get(option, type(default) if isinstance(default, base) else {})
        previous, fields = split_component_config(previous, option), split_component_config(config, option)
        if option == TRANSFORM_OPTION:
            self.preset_overrides.update(fields)
        if "class_path" in fields:
            fields["class_path"] = None if is_null(fields["class_path"]) else resolve_class(base, fields["class_path"])
            if fields["class_path"] is not previous.get("class_path"):
                previous = {}
                if option == TRANSFORM_OPTION:
                    self.values.pop("preset", None)
        merged = previous | fields
        if merged.get("class_path", base) is not None:
            self.values[option] = config if isinstance(config, base) else merged
        elif names := merged.keys() - {"class_path"}:
            raise InputError(f"{option} is null, so it has no field {', '.join(names)} to set.")
        else:
            self.values[option] = None
