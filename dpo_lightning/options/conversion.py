"""From parsed YAML to a function's arguments: scalars are read as their annotations require, and components are built.

jsonargparse validates the result. It would itself reject `010` as a number and `12` as a name, and cannot resolve
`cross_entropy` to a class.
"""

import inspect
import math
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from enum import EnumType
from functools import cache, reduce
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch.loggers import Logger

from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.options.config_file import PlainScalar, is_null
from dpo_lightning.options.registry import REGISTRY, resolve_class, split_component_config

MAX_COMPONENT_COUNT = 1000
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
COLLECTION_TYPES = {list, tuple, Sequence, dict, Mapping}
KNOWN_TYPES = {NoneType, bool, int, float, str, Path, *COLLECTION_TYPES, *REGISTRY}
TYPE_DESCRIPTIONS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


@cache
def get_parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotation of each named parameter of a function or a constructor, or `Any` where it has none."""
    parameters = inspect.signature(function).parameters.values()
    annotations = {item.name: item.annotation for item in parameters if item.annotation is not item.empty}
    with suppress(NameError):  # A string annotation may name a type that is imported for type checking only.
        is_plain_class = isinstance(function, type) and not is_dataclass(function)
        annotations |= get_type_hints(function.__init__ if is_plain_class else function)
    return {item.name: annotations.get(item.name, Any) for item in parameters if item.kind is not item.VAR_KEYWORD}


def expand_union(annotation: Any) -> dict[Any, tuple[Any, ...]]:
    """Return the members of a union with their arguments, such as `{list: (int,), NoneType: ()}`."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return expand_union(annotation.__value__)
    if origin in (Union, UnionType):
        return {base: items for member in arguments for base, items in expand_union(member).items()}
    if origin is Literal or isinstance(origin, EnumType):
        return dict.fromkeys(map(type, arguments) if arguments else [str], ())
    return {origin: arguments or (Any,) if origin in COLLECTION_TYPES else ()}


def get_item_types(annotation: Any) -> list[Any]:
    """Return the arguments of the collections in a union, such as `[int]` for `list[int] | None`."""
    return [item for arguments in expand_union(annotation).values() for item in arguments if item is not ...]


def is_typed(annotation: Any) -> bool:
    """Return whether jsonargparse validates a value. Any other goes to its constructor, which validates it."""
    return expand_union(annotation).keys() <= KNOWN_TYPES and all(map(is_typed, get_item_types(annotation)))


def _parse_number(text: str) -> int | float | None:
    """Parse a number. Leading zeros are decimal, and `1:30` is not a number."""
    for base in (10, 0):
        with suppress(ValueError):
            return int(text, base)
    if re.fullmatch(r"[-+]?\.(inf|nan)", text, re.IGNORECASE):
        return float(text.replace(".", ""))
    with suppress(ValueError):
        return float(text) if re.search(r"\d", text) else None
    return None


def _convert_scalar(value: str, types: set[Any]) -> Any:
    """Read a scalar as a boolean or a number if `types` accepts that, and otherwise return it as typed."""
    text, is_inferred = str(value), str not in types and not types <= KNOWN_TYPES
    if not isinstance(value, PlainScalar) and (is_inferred or str in types):
        return text
    if is_null(value) and (is_inferred or NoneType in types):
        return None
    if text.lower() in BOOLEANS and (is_inferred or bool in types):
        return BOOLEANS[text.lower()]
    number, number_types = _parse_number(text), {int, float} if is_inferred else types & {int, float}
    if number is None or not number_types:
        return text
    return int(number) if number_types == {int} and number.is_integer() else number


@contextmanager
def translate_errors(prefix: str = "") -> Iterator[None]:
    """Raise jsonargparse's errors as an `InputError` of one line. `prefix` precedes the name of the option."""
    try:
        yield
    except ArgumentError as error:
        match = re.match(r'Parser key "(.*?)":\s+Expected type: (.*?)\. Got value: (.*)', str(error))
        if not match:
            raise InputError(format_error(error).replace('Parser key "', f'"{prefix}')) from error
        names = re.sub(r"Literal\[(.*?)]", lambda item: item[1].replace("'", "").replace(",", " |"), match[2])
        *others, last = (TYPE_DESCRIPTIONS.get(name, name) for name in names.split(" | "))
        expected, actual = f"{', '.join(others)} or {last}" if others else last, match[3][:60]
        hint = f" Write a list in brackets: [{actual}]." if "[" in names and not actual.startswith("[") else ""
        raise InputError(f"{prefix}{match[1]} must be {expected}, not {actual}.{hint}") from error


@cache
def _create_class_parser(cls: type) -> ArgumentParser:
    parser = ArgumentParser(add_help=False, exit_on_error=False, parser_mode="json")
    for name, annotation in get_parameter_types(cls).items():
        if is_typed(annotation):
            parser.add_argument(f"--{name}", type=annotation)
    return parser


class ValueConverter:
    """Converts the values of one command's options, and counts the components that it builds."""

    def __init__(self) -> None:
        self.component_count = 0

    def parse_values(
        self, parser: ArgumentParser, values: Mapping[str, Any], annotations: Mapping[str, Any], prefix: str = ""
    ) -> dict[str, Any]:
        """Convert `values` according to their `annotations`, and validate them with `parser`.

        Raises:
            InputError: If a value is invalid. The message has `prefix` before its name.
        """
        annotations = {name: annotations.get(name, Any) for name in values}
        values = {name: self.convert_value(value, annotations[name], prefix + name) for name, value in values.items()}
        typed = {name: value for name, value in values.items() if is_typed(annotations[name])}
        for name, value in values.items():
            # jsonargparse takes None to mean unset, and does not validate it.
            if value is None and not expand_union(annotations[name]).keys() & {NoneType, Any}:
                raise InputError(f"{prefix}{name} needs a value, and cannot be null.")
        with translate_errors(prefix):
            namespace = parser.parse_object(typed, defaults=False)
        return values | {name: namespace[name] for name in typed}

    def parse_fields(self, cls: type, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Call `parse_values` for some arguments of the constructor of `cls`."""
        return self.parse_values(_create_class_parser(cls), values, get_parameter_types(cls), prefix)

    def convert_value(self, value: Any, annotation: Any, name: str) -> Any:
        """Read the scalars and build the components in a parsed value. Any other Python object is returned as is."""
        types = expand_union(annotation)
        if isinstance(value, list) or (isinstance(value, tuple | range) and types.keys() & COLLECTION_TYPES):
            item_type = reduce(operator.or_, get_item_types(annotation) or [Any])
            return [self.convert_value(item, item_type, f"{name}[{index}]") for index, item in enumerate(value)]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = PlainScalar(value) if isinstance(value, Real) and math.isfinite(value) else value
        is_literal = is_null(value) or (bool in types and str(value).lower() in BOOLEANS)
        if (bases := REGISTRY.keys() & types) and not (is_literal or isinstance(value, tuple(bases))):
            return self._build_component(value, bases.pop(), name)
        if isinstance(value, Mapping):
            fields = next((get_parameter_types(cls) for cls in types if hasattr(cls, "__dataclass_fields__")), {})
            item_type = (types.get(dict) or types.get(Mapping) or [Any])[-1]
            return {
                str(key): self.convert_value(item, fields.get(key, item_type), f"{name}.{key}")
                for key, item in value.items()
            }
        return _convert_scalar(value, set(types)) if isinstance(value, str) else value

    def _build_component(self, config: Any, base: type, name: str) -> Any:
        self.component_count += 1
        if self.component_count > MAX_COMPONENT_COUNT:
            raise InputError(f"The config exceeds the limit of {MAX_COMPONENT_COUNT:,} components, at {name}.")
        arguments = split_component_config(config, name)
        if "class_path" not in arguments:
            raise InputError(f"{name} has arguments but no class. Name one, with --{name} or with `class_path`.")
        cls = resolve_class(base, arguments.pop("class_path"))
        annotations, signature = get_parameter_types(cls), inspect.signature(cls)
        if base is Logger and "save_dir" in annotations and signature.parameters["save_dir"].default is signature.empty:
            arguments = {"save_dir": "."} | arguments  # As in Lightning's default logger.
        if len(annotations) == len(signature.parameters) and (unknown := sorted(arguments.keys() - annotations)):
            known = ", ".join(annotations) or "none"
            raise InputError(f"{cls.__name__} has no field {', '.join(unknown[:5])}. It has: {known}.")
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"{cls.__name__} in {name} is {error}.") from error
        arguments = self.parse_fields(cls, arguments, f"{name}.")
        try:
            return cls(**arguments)
        except ImportError as error:
            raise InputError(f"{cls.__name__} in {name} needs a missing package: {format_error(error)}") from error
