"""The tunable parameters of an attack's components, by readable name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.component import Component, Range
from dpo_lightning.core.transforms.combine import Combination, list_nested


class Parameter(NamedTuple):
    """The `field` of the component at `owner_index` in `list_nested(*attack.components)`, with its current `value`."""

    owner_index: int
    field: str
    range: Range
    value: Any


def list_parameters(attack: Attack) -> dict[str, Parameter]:
    """Return each tunable parameter under its name.

    The transform's own fields have their bare names, such as `degrees`. Any other is `<Class>.<field>`, such as
    `SGM.gamma`. Where a class occurs several times, it is numbered from 1 in the config's order: `DIM#2.rate`.
    """
    owners = list_nested(*attack.components)
    totals, seen, parameters = Counter(type(owner).__name__ for owner in owners), Counter[str](), {}
    for index, owner in enumerate(owners):
        seen[label := type(owner).__name__] += 1
        label += f"#{seen[label]}" if totals[label] > 1 else ""
        for name, value in owner.get_values().items():
            parameters[f"{label}.{name}" if index else name] = Parameter(index, name, owner.ranges[name], value)
    return parameters


def index_parameters(attack: Attack) -> dict[str, Parameter]:
    """Return `list_parameters` with one more spelling: `BSR.blocks` for a bare `blocks`."""
    parameters, transform = list_parameters(attack), attack.transform
    return {f"{type(transform).__name__}.{name}": parameters[name] for name in transform.ranges} | parameters


def replace_components(attack: Attack, components: list[Any], **changes: Any) -> Attack:
    """Return `attack` with `components` in place of `attack.components`, and with other fields changed."""
    fields: dict[str, Any] = dict(zip(("transform", "update_rule", "loss", "norm"), components, strict=False))
    fields["refinements"] = components[4:]
    return replace(attack, **(fields | changes))


def with_parameters(attack: Attack, values: Mapping[Parameter, Any], **changes: Any) -> Attack:
    """Return `attack` with new `values` of some parameters, and with `changes` to its own fields."""
    indices = count()

    def update_component(component: Component) -> Component:
        index = next(indices)
        fields = {parameter.field: value for parameter, value in values.items() if parameter.owner_index == index}
        if isinstance(component, Combination):
            fields["members"] = list(map(update_component, component.members))
        return component.with_values(fields) if fields else component

    return replace_components(attack, list(map(update_component, attack.components)), **changes)
