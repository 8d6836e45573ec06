"""A command's jsonargparse parser, whose schema is the signatures of its function and of its sections' constructors."""

import argparse
import inspect
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from jsonargparse import DefaultHelpFormatter, Namespace
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import Logger

import dpo_lightning
from dpo_lightning.core.transforms import Transform
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.trainer import Trainer
from dpo_lightning.exceptions import InputError, validate_integer
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.zoo import Zoo
from dpo_lightning.options.commands import COMMANDS
from dpo_lightning.options.config_file import PlainScalar, parse_yaml, read_configs
from dpo_lightning.options.config_merge import TRANSFORM_OPTION, MergedOptions, split_name
from dpo_lightning.options.conversion import (
    COLLECTION_TYPES,
    ValueConverter,
    expand_union,
    get_item_types,
    get_parameter_types,
    is_typed,
    translate_errors,
)
from dpo_lightning.options.presets import apply_preset
from dpo_lightning.options.registry import REGISTRY
from dpo_lightning.reporting.gate import LIMIT_NAMES, select_limits, validate_limits

SECTIONS: dict[str, type] = {"model": TransferAttack, "data": ImageData, "zoo": Zoo, "trainer": Trainer}
COMMON_PARAMETERS = {*SECTIONS, "seed", "run", "output", "overwrite", "config", *LIMIT_NAMES}
SWITCHES = {
    "overwrite": "Replace an earlier run in --output. In a benchmark, only the runs that cannot resume.",
    "json": "Print only the result on stdout, as JSON.",
    "print_config": "Print the merged settings and exit.",
}
PRESET_HELP = (
    "The transform's values: official, paper for those of Table 2 for this surrogate, task and step count, or a cell "
    "of that table such as paper/r50/U10."
)
LIMIT_HELP = (
    "The highest clean-correct success rate of a test model. Exit with status 3 if one exceeds it, or 4 if in doubt.",
    "The lowest clean accuracy of a test model, with the same exit statuses.",
)

type ModelConfig = str | ModelSpec | list[ModelConfig] | None
CONFIG_TYPES = {
    "trainer.callbacks": Callback | list[Callback] | None | object,
    "trainer.logger": Logger | list[Logger] | bool | None | object,
    "data.source": str | object,
    "data.classes": list[str] | str | None,
    **dict.fromkeys(["model.surrogate", "zoo.validation", "zoo.test", "zoo.extra", "surrogate"], ModelConfig),
}
"""How to read the options whose annotations accept more than a config can hold."""


class _HelpFormatter(DefaultHelpFormatter):
    """Prints each description as it is. jsonargparse would append the annotation and every imported subclass."""

    def _expand_help(self, action: argparse.Action) -> str:
        return action.help or ""


class CommandParser:
    """Parses the command line and the configs of one command, and builds its arguments.

    Args:
        name: A key of `COMMANDS`.

    Attributes:
        parser: The jsonargparse parser.
        annotations: The type of each option that a config can set, by its dotted name.
        defaults: The default of each such option, where it has one.
        own_names: The options that are parameters of this command alone.
    """

    def __init__(self, name: str) -> None:
        self.command, self.function = COMMANDS[name], getattr(dpo_lightning, name)
        self.parameters = inspect.signature(self.function).parameters
        self.own_names = [name for name in self.parameters if name not in COMMON_PARAMETERS]
        self.annotations: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}
        self.parser = LightningArgumentParser(
            f"dpo-lightning {name}",
            usage=f"%(prog)s {'RUN ' * ('run' in self.parameters)}[options]",
            description=self.function.__doc__.partition("\n")[0],
            formatter_class=_HelpFormatter,
            exit_on_error=False,
            parser_mode="json",  # Scalars are already read, and YAML would reinterpret text such as `~` and `#1`.
        )
        self._add_common_arguments()
        self._add_signature(
            self.function, "", self.parser.add_function_arguments(self.function, skip={*COMMON_PARAMETERS})
        )
        for section in self.command.sections:
            names = self.parser.add_class_arguments(SECTIONS[section], section, skip={"seed"}, instantiate=False)
            self._add_signature(SECTIONS[section], f"{section}.", names)
        # A run has its own zoos, which the options extend.
        self.initial_values = dict.fromkeys(["run", "zoo.validation", "zoo.test"] if "run" in self.parameters else [])
        for action in self.parser._actions:
            self._configure_action(action)

    def _add_option(self, name: str, annotation: Any, description: str) -> None:
        self.parser.add_argument(f"--{name}", type=annotation, help=description)
        self.annotations[name] = annotation

    def _add_common_arguments(self) -> None:
        self.parser.add_argument("-c", "--config", action="append", help="A path, or a bundled name. Repeatable.")
        self._add_option("seed_everything", int, "The seed of every random draw. (default: 0)")
        self._add_option("output", str | None, "The output directory. By default, one under runs/.")
        for name, description in zip(LIMIT_NAMES, LIMIT_HELP, strict=True):
            self._add_option(name, float | None, description if self.command.has_gate else argparse.SUPPRESS)
        if "run" in self.parameters:
            description = "A run's or a benchmark's directory, or another tool's images."
            self.parser.add_argument("positional_run", nargs="?", metavar="RUN", help=description)
            self._add_option("run", str | None, "The same as RUN.")
        else:
            self._add_option("preset", str | None, PRESET_HELP)
        for name, description in SWITCHES.items():
            if name != "print_config" or "model" in self.parameters:
                self.parser.add_argument(f"--{name}", action="store_true", help=description)

    def _add_signature(self, function: Any, prefix: str, names: list[str]) -> None:
        for name in names:
            self.annotations[name] = CONFIG_TYPES.get(name, get_parameter_types(function)[name.removeprefix(prefix)])
            self.defaults[name] = inspect.signature(function).parameters[name.removeprefix(prefix)].default

    def _configure_action(self, action: argparse.Action) -> None:
        """Make a flag read its value as a config does, and complete its help."""
        if action.dest in SECTIONS:
            action.metavar, action.help = "MAPPING", "The options below, as one YAML mapping."
        if action.dest not in self.annotations:
            return
        action.type, action.metavar = partial(self._convert_flag, action.dest), action.metavar or "VALUE"
        action.option_strings = action.option_strings[:1]  # The others end in `+`, `:keep` or `:discard`.
        if action.dest == TRANSFORM_OPTION:
            action.help = f"{action.help} Built in: {', '.join(REGISTRY[Transform])}."
        if default := (self.defaults | self.initial_values).get(action.dest):
            action.help = f"{action.help} (default: {str(default).removesuffix('()')})"

    def _convert_flag(self, name: str, text: str) -> Any:
        annotation = self.annotations[name]
        try:
            return ValueConverter().convert_value(_read_flag(name, text, annotation), annotation, name)
        except InputError as error:
            raise argparse.ArgumentTypeError(error) from error

    def _is_deferred(self, name: str) -> bool:
        """Return whether a flag's value is a class, a model or a mapping, which is merged before it is validated."""
        if name in self.command.sections:
            return True
        if name in (*SWITCHES, "config", "help") or name.endswith(".help"):
            return False
        option, key = split_name(name, self.annotations)
        annotation = self.annotations[option]
        has_classes = REGISTRY.keys() & {*expand_union(annotation), *get_item_types(annotation)}
        return bool(key or has_classes) or not is_typed(annotation)

    def parse_arguments(self, arguments: Iterable[str]) -> tuple[Namespace, list[Mapping[str, Any]]]:
        """Parse a command line, or print the help and exit.

        Returns:
            The switches, and the sources of the options: each `--config` in order, and then the flags.

        Raises:
            InputError: If a flag or a config file is invalid.
        """
        remaining, others, flags = iter(arguments), [], {}
        for argument in remaining:
            name, separator, text = argument.removeprefix("--").partition("=")
            if argument.startswith("--") and name and self._is_deferred(name):
                if not separator and (text := next(remaining, "")).startswith("--"):
                    raise InputError(f"--{name} needs a value.")
                flags[name] = _read_flag(name, text, self.annotations.get(name, Any))
            else:
                others.append(argument)
        with translate_errors():
            namespace = self.parser.parse_args(others, defaults=False)
        flags |= {name: namespace[name] for name in self.annotations if name in namespace}
        flags |= {"run": namespace["positional_run"]} if namespace.get("positional_run") else {}
        configs = [config for name in namespace.get("config") or [] for config in read_configs(name)]
        return namespace, [*configs, flags]

    def merge_sources(self, sources: Iterable[Mapping[str, Any]]) -> MergedOptions:
        """Merge configs, of which a later one wins."""
        return MergedOptions(sources, self.annotations, self.defaults)

    def parse_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Convert and validate options by their dotted names, and build their components.

        Raises:
            InputError: If a value is invalid.
        """
        values = ValueConverter().parse_values(self.parser, values, self.annotations)
        validate_integer("seed_everything", values.get("seed_everything", 0), minimum=0)
        validate_limits(*map(values.get, LIMIT_NAMES))
        for name in [] if self.command.has_gate else select_limits(values):
            raise InputError(f"{name} applies to one run of an attack. Use `evaluate` on its directory.")
        return values

    def create_trainer(self, options: MergedOptions) -> Trainer:
        """Build the trainer alone."""
        values = {name: value for name, value in options.values.items() if name.startswith("trainer.")}
        return _create_section("trainer", self.parse_values(values))

    def create_arguments(self, options: MergedOptions, **objects: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the command's keyword arguments, and the parsed values of `options`. `objects` replace sections.

        Raises:
            InputError: If a value or the preset is invalid, or a constructor rejects its options.
        """
        parsed = self.parse_values(options.values)
        seeds = dict.fromkeys(["seed", "model.seed"], parsed.get("seed_everything", 0))
        values: dict[str, Any] = self.initial_values | parsed | seeds
        arguments = {name: values.get(name, parameter.default) for name, parameter in self.parameters.items()}
        del arguments["overwrite"]
        arguments |= {name: _create_section(name, values) for name in self.command.sections if name not in objects}
        if values.get("preset") is not None and "model" not in objects:
            apply_preset(arguments["model"], values["preset"], options.preset_overrides)
        return arguments | objects, parsed


def _create_section(section: str, values: Mapping[str, Any]) -> Any:
    names = {key: f"{section}.{key}" for key in get_parameter_types(SECTIONS[section])}
    return SECTIONS[section](**{key: values[name] for key, name in names.items() if name in values})


def _read_flag(name: str, text: str, annotation: Any) -> Any:
    """Parse a flag's value as YAML only if it is a list or a mapping, so that `#` and `:` stay in a name or a path."""
    if not text:
        raise InputError(f"--{name} needs a value.")
    accepts_collection = expand_union(annotation).keys() & {Any, *COLLECTION_TYPES, *REGISTRY}
    is_collection = accepts_collection and text.lstrip().startswith(("[", "{"))
    return parse_yaml(text, f"--{name}") if is_collection else PlainScalar(text)


get_command_parser = cache(CommandParser)
