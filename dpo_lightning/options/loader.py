"""`load_config`: the command line's configs and flags, from Python."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from dpo_lightning.exceptions import InputError
from dpo_lightning.options.commands import COMMANDS
from dpo_lightning.options.parser import SECTIONS, get_command_parser
from dpo_lightning.reporting.gate import select_limits


class Config(Mapping[str, Any]):
    """The keyword arguments of a command, as in `predict(**config)`. Each is also an attribute, as in `config.model`.

    Attributes:
        max_success_rate: The config's limit, if any, for `check_success_rate`. Only `audit` takes it as an argument.
        min_clean_accuracy: The config's limit on the clean accuracy, likewise.
    """

    def __init__(
        self,
        arguments: Mapping[str, Any],
        max_success_rate: float | None = None,
        min_clean_accuracy: float | None = None,
    ) -> None:
        vars(self).update(arguments)
        self._names, self.max_success_rate, self.min_clean_accuracy = (
            list(arguments),
            max_success_rate,
            min_clean_accuracy,
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The config has no {name}. It has {', '.join(vars(self).get('_names', []))}.")

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Config({dict(self)})"


def _to_flag(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Each source must be a config, a flag or a mapping, not a {type(source).__name__}.")
    if not (isinstance(source, str) and source.startswith("--")):
        return f"--config={os.fspath(source)}"
    if "=" not in source:
        raise InputError(f"The flag {source} needs its value in the same string, as in --model.steps=5.")
    return source


def load_config(
    *sources: str | os.PathLike[str] | Mapping[str, Any], command: str = "predict", **overrides: Any
) -> Config:
    """Build the objects that the command line builds from configs and flags. No model or image is loaded.

    Args:
        sources: Each is a config's path or bundled name, a flag such as `"--model.steps=5"`, or a mapping such as
            `{"model.steps": 5}` or `{"model": {"transform": BSR()}}`. Later configs win over earlier ones. Flags win
            over all configs, and mappings, in their order, over those.
        command: `audit`, `predict`, `optimize`, `sweep` or `evaluate`, whose options are accepted.
        overrides: One more mapping, as in `preset="paper"` or `data={"limit": 8}`. `overwrite`, and a complete
            `model`, `data`, `zoo` or `trainer` object, become the command's arguments as they are.

    Returns:
        New objects in each call.

    Raises:
        InputError: If a config, an option or a value is invalid.

    Example:
        `predict(**load_config("strong_r50.yaml", {"model.steps": 20}))`
    """
    names = [name for name, entry in COMMANDS.items() if entry.is_single_run]
    if command not in names:
        raise InputError(f"command must be one of {', '.join(names)}, not {command!r}.")
    if not isinstance(overrides.get("overwrite", False), bool):
        raise InputError(f"overwrite must be True or False, not {overrides['overwrite']!r}.")
    classes = {name: SECTIONS[name] for name in COMMANDS[command].sections} | {"overwrite": bool}
    objects = {name: overrides.pop(name) for name, cls in classes.items() if isinstance(overrides.get(name), cls)}
    parser, mappings = get_command_parser(command), [source for source in sources if isinstance(source, Mapping)]
    _, configs = parser.parse_arguments(_to_flag(source) for source in sources if not isinstance(source, Mapping))
    arguments, values = parser.create_arguments(parser.merge_sources([*configs, *mappings, overrides]), **objects)
    if "model" in objects and values.keys() & {"preset", "seed_everything"}:
        raise InputError("preset and seed_everything do not apply to a TransferAttack object. Pass model as a mapping.")
    return Config(arguments, **select_limits(values))
