"""What the components of an attack share: parameters, their ranges, and their form as tensors."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin

import torch
from torch.utils._pytree import register_pytree_node

from dpo_lightning.core.pool import ResidentPool
from dpo_lightning.exceptions import InputError, validate_integer


def register_tree_node[Class: type](cls: Class) -> Class:
    """Let the compiler treat the tensors in an instance's attributes as inputs, and its other attributes as fixed."""

    def flatten(instance: Any) -> tuple[list[Any], tuple[str, ...]]:
        return list(vars(instance).values()), tuple(vars(instance))

    def unflatten(values: Any, names: tuple[str, ...]) -> Any:
        instance: Any = object.__new__(cls)
        vars(instance).update(zip(names, values, strict=True))
        return instance

    register_pytree_node(cls, flatten, unflatten)
    return cls


@dataclass(frozen=True)
class Range:
    """A tunable parameter: the grid that searches use, and the bounds on its value.

    Args:
        low: The grid's first value.
        high: The grid's last value.
        step: The grid's spacing. An `int` makes the parameter an integer.
        limits: The minimum and maximum valid value.
        stronger: The direction in which the transform gets stronger.
        tensor: With `"scalar"`, the parameter is a scalar tensor within a step, so a search changes it without
            compiling or refining the model again. Any float has that by default, except in a refinement or a per-copy
            transform. With `"row"` it may also have a value for each row, (B,), so that a search's candidates share a
            batch. A transform may then read it only in `draw_batch` and `smooth`. A subclass inherits it as a scalar.

    Examples:
        >>> dpo.Range(1, 6, 1).grid
        (1, 2, 3, 4, 5, 6)
    """

    low: float
    high: float
    step: float
    limits: tuple[float, float] = (0, math.inf)
    stronger: Literal["higher", "lower"] = "higher"
    tensor: Literal["scalar", "row"] | None = None

    @property
    def is_integer(self) -> bool:
        """Whether the parameter takes only integers."""
        return isinstance(self.step, int)

    @property
    def grid(self) -> tuple[float, ...]:
        """The values from `low` to `high`, `step` apart."""
        count = math.floor((self.high - self.low) / self.step + 1e-6) + 1
        return tuple(round(self.low + i * self.step, 10) for i in range(count))

    def validate_value(self, name: str, value: object) -> None:
        """Raise an `InputError` that names `name`, unless `value` has the parameter's type and is within `limits`."""
        minimum, maximum = self.limits
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or (self.is_integer and not isinstance(value, int))
            or not (math.isfinite(value) and minimum <= value <= maximum)
        ):
            kind = "a whole number" if self.is_integer else "a number"
            bounds = f"{minimum:g} or more" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
            raise InputError(f"{name} must be {kind}, {bounds}, not {value!r}.")


class BindContext(NamedTuple):
    """Where a component is about to run: the argument of `get_bindings`.

    Attributes:
        size: The images' height and width.
        pool: The data set's clean images.
        reuse_graph: Whether one compiled graph serves several values of the tunable parameters. A shape that depends
            on one of them should then be padded to `Component.get_capacity`.
        model: The refined surrogate. It is set for refinements.
    """

    size: tuple[int, int]
    pool: ResidentPool
    reuse_graph: bool = False
    model: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def device(self) -> torch.device:
        """The device of the attack."""
        return self.pool.device

    def to_tensor(self, value: Any) -> torch.Tensor:
        """Copy a number, or a nested list of numbers, to the device."""
        return torch.tensor(value, device=self.device)


def broadcast_rows(value: Any, dimension_count: int) -> Any:
    """View a value for each row, (B,), as (B, 1, ...) with `dimension_count` dimensions. A scalar is unchanged."""
    is_per_row = isinstance(value, torch.Tensor) and value.ndim == 1
    return value.reshape(-1, *[1] * (dimension_count - 1)) if is_per_row else value


class Component:
    """A configurable part of an attack.

    Write a subclass as a frozen dataclass. Its fields are the parameters, their defaults are the official values, and
    `ranges` lists those that `optimize` and `sweep` may vary. A field's range or `Literal` type is validated.
    """

    ranges: ClassVar[Mapping[str, Range]] = {}
    _integer_limits: ClassVar[Mapping[str, tuple[int, int | None]]] = {}
    """The minimum and maximum of each integer parameter that no search varies."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_tree_node(cls)

    def __post_init__(self) -> None:
        for name, value_range in self.ranges.items():
            value_range.validate_value(f"{type(self).__name__}'s {name}", getattr(self, name))
        for name, limits in self._integer_limits.items():
            validate_integer(f"{type(self).__name__}'s {name}", getattr(self, name), *limits)
        for name, item in getattr(self, "__dataclass_fields__", {}).items():
            if get_origin(item.type) is Literal and (value := getattr(self, name)) not in get_args(item.type):
                choices = " or ".join(map(str, get_args(item.type)))
                raise InputError(f"{type(self).__name__}'s {name} must be {choices}, not {value!r}.")

    @property
    def tensor_fields(self) -> Sequence[str]:
        """The parameters whose `Range` sets `tensor`."""
        return [name for name, bounds in self.ranges.items() if bounds.tensor]

    @property
    def row_fields(self) -> Sequence[str]:
        """The parameters with `tensor="row"`. An inherited range does not count: a subclass may expect a scalar."""
        inherited = {id(bounds) for base in type(self).__bases__ for bounds in getattr(base, "ranges", {}).values()}
        return [name for name, bounds in self.ranges.items() if bounds.tensor == "row" and id(bounds) not in inherited]

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of each constructor parameter, or `inspect.Parameter.empty` where it has none."""
        # Unlike `dataclasses.fields`, the signature also covers a subclass with its own `__init__`.
        return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}

    def get_init_args(self) -> dict[str, Any]:
        """Return the constructor's arguments, which are stored in attributes of the same names."""
        return {name: getattr(self, name) for name in self.get_defaults()}

    def format_init_args(self, omitted: Collection[str]) -> str:
        """Format the constructor's arguments except for those in `omitted`, as a key that compares them."""
        return repr({name: value for name, value in self.get_init_args().items() if name not in omitted})

    def get_values(self) -> dict[str, Any]:
        """Return the current value of each tunable parameter."""
        return {name: getattr(self, name) for name in self.ranges}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with some parameters changed.

        Raises:
            InputError: If a name is unknown, or a value is invalid.
        """
        if unknown := values.keys() - self.get_defaults().keys():
            known = ", ".join(self.ranges) or "none"
            raise InputError(f"{type(self).__name__} has no parameter {min(unknown)}. It has {known} to tune.")
        return type(self)(**{**self.get_init_args(), **values})

    def with_defaults(self) -> Self:
        """Return a copy with every tunable parameter at its official value."""
        defaults = self.get_defaults()
        return self.with_values({k: defaults[k] for k in self.ranges if defaults[k] is not inspect.Parameter.empty})

    def get_capacity(self, name: str, context: BindContext) -> int:
        """Return the integer parameter `name`, or the top of its grid if that is larger and the graph is reused."""
        return int(max(getattr(self, name), self.ranges[name].high if context.reuse_graph else 0))

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        """Return the attributes that `bind` sets. It runs once for each batch, on the host.

        By default, these are the tunable floats and the `tensor_fields` as scalar tensors. Annotate any other as a
        `ClassVar`, so that it is no field of the dataclass.
        """
        floats = {name: float(getattr(self, name)) for name, bounds in self.ranges.items() if not bounds.is_integer}
        values = {name: getattr(self, name) for name in self.tensor_fields} | floats
        return {name: context.to_tensor(value) for name, value in values.items()}

    def bind(self, context: BindContext) -> Self:
        """Return the copy that a step runs, with the attributes from `get_bindings`.

        Its tensors are inputs of the compiled graph, so their values can change without compiling again.
        """
        return self.with_attributes(self.get_bindings(context))

    def with_attributes(self, attributes: Mapping[str, Any]) -> Self:
        """Return a copy with `attributes` set and not validated, or this component if there are none."""
        if not attributes:
            return self
        bound = copy.copy(self)
        for name, value in attributes.items():
            object.__setattr__(bound, name, value)
        return bound

    def select_rows(self, rows: torch.Tensor | slice) -> Self:
        """Return this bound component for some rows of its batch."""
        values = {name: getattr(self, name) for name in self.row_fields}
        return self.with_attributes({name: value[rows] for name, value in values.items() if getattr(value, "ndim", 0)})

    def __str__(self) -> str:
        arguments = (f"{name}={value}" for name, value in self.get_init_args().items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"


def find_class[Class: type](name: str, classes: Iterable[Class]) -> Class | None:
    """Return the class that `name` spells, in any letter case and with any underscores, or None."""
    return next((cls for cls in classes if cls.__name__.lower() == name.replace("_", "").lower()), None)


def resolve_component[Base: Component](name: str, value: object, base: type[Base], classes: Sequence[type]) -> Base:
    """Return `value` if it is a `base`, or the default instance of the class in `classes` that it names.

    Raises:
        InputError: If `value` is neither. The message names the parameter `name`.
    """
    if isinstance(value, base):
        return value
    if isinstance(value, str) and (cls := find_class(value, classes)):
        return cls()
    names = ", ".join(map(get_short_name, classes))
    raise InputError(f"{name} must be a {base.__name__} object, or one of {names}, not {value!r}.")


def get_short_name(cls: type) -> str:
    """Return a class's name in snake case, such as `cross_entropy`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
