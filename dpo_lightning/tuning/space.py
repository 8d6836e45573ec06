"""The parameter space of a search or a sweep, and the attack at each of its points."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpo_lightning.core.attack import MAX_COPIES, MAX_STEPS, Attack
from dpo_lightning.core.component import get_short_name
from dpo_lightning.core.losses import CrossEntropy
from dpo_lightning.core.parameters import index_parameters, list_parameters, replace_components, with_parameters
from dpo_lightning.core.pixels import parse_fraction
from dpo_lightning.core.transforms import Range
from dpo_lightning.core.transforms.combine import list_nested
from dpo_lightning.exceptions import InputError

Point = dict[str, Any]
"""Parameter values by name."""

ATTACK_PARAMETERS = ("step_size", "decay", "copies", "loss")
DECAY_RANGE = Range(0.5, 1.2, 0.1)
EPSILON = "epsilon"
"""The name of the budget, which a sweep can vary and a search cannot."""
MAX_AXIS_VALUES = 1000
MAX_AXIS_COUNT = 100
MAX_GRID_SIZE = 20_000


@dataclass(frozen=True)
class Axis:
    """The grid of one parameter.

    Attributes:
        name: The parameter's name.
        values: Its values, in ascending order.
        continuous: Whether values between the grid points are valid too.
        stronger: `higher` or `lower`: the direction in which the transform's magnitude grows.
    """

    name: str
    values: tuple[Any, ...]
    continuous: bool = False
    stronger: str = "higher"


def _format_tunable_names(attack: Attack) -> str:
    return ", ".join(dict.fromkeys([*list_parameters(attack), *ATTACK_PARAMETERS]))


def with_official_values(attack: Attack) -> Attack:
    """Return `attack` with every tunable parameter of its components at its official value."""
    return replace_components(attack, [component.with_defaults() for component in attack.components])


def select_baseline(attack: Attack) -> Attack:
    """Return the attack that a search starts from, and that its winner is compared with.

    For one method, that has the official values. A combination has none, and keeps its configured values: each
    member's default was chosen for that member alone, so a gain over the defaults would overstate the search's.
    """
    is_combination = sum(bool(item.ranges) and item != CrossEntropy() for item in list_nested(*attack.components)) > 1
    return attack if is_combination else with_official_values(attack)


def get_baseline_kind(baseline: Attack) -> str:
    """Return whose values `baseline` has: `configured`, `official`, or the `default` ones of a user's component."""
    if baseline != with_official_values(baseline):
        return "configured"
    modules = [type(item).__module__ for item in list_nested(*baseline.components) if item.ranges]
    return "official" if all(module.startswith("dpo_lightning.") for module in modules) else "default"


def _get_range(attack: Attack, name: str) -> Range | None:
    if parameter := index_parameters(attack).get(name):
        return parameter.range
    return DECAY_RANGE if name == "decay" else None


def apply_point(attack: Attack, point: Mapping[str, Any]) -> Attack:
    """Return `attack` with the values of `point`. A change of `copies` also changes `steps`, to keep T·N constant.

    A change of `epsilon` scales an explicit `step_size` by the same factor.

    Raises:
        InputError: If a value is invalid for its parameter.
    """
    parameters = index_parameters(attack)
    changes = {name: value for name, value in point.items() if name not in parameters}
    if "copies" in changes:
        total, copies = attack.steps * attack.copy_count, changes["copies"]
        if not isinstance(copies, int) or copies <= 0 or total % copies:
            raise InputError(
                f"copies={copies} does not divide steps × copies = {total}, which a search keeps constant."
            )
        changes["steps"] = total // copies
    if EPSILON in changes and attack.step_size is not None and not attack.has_relative_step:
        if attack.budget == 0:
            raise InputError("step_size scales with epsilon, so --model.epsilon must be above 0. Or unset step_size.")
        changes["step_size"] = attack.alpha * attack.norm.parse_epsilon(changes[EPSILON]) / attack.budget
    return with_parameters(attack, {parameters[name]: point[name] for name in point if name in parameters}, **changes)


def get_current_point(attack: Attack) -> Point:
    """Return the value of each tunable parameter of `attack`, under each of its spellings."""
    values = {
        "step_size": round(attack.alpha, 10),
        "decay": attack.decay,
        "copies": attack.copy_count,
        "loss": get_short_name(type(attack.loss)),
    }
    return values | {name: parameter.value for name, parameter in index_parameters(attack).items()}


def validate_grid_size(attack_count: int) -> None:
    """Raise `InputError` if a search or a sweep has more than `MAX_GRID_SIZE` attacks."""
    if attack_count > MAX_GRID_SIZE:
        raise InputError(
            f"The grid has {attack_count:,} attacks, which exceeds the limit of {MAX_GRID_SIZE:,}. "
            "Use fewer parameters, values, step counts or seeds."
        )


def _validate_value_count(name: str, count: float) -> None:
    if not 1 <= count <= MAX_AXIS_VALUES:
        raise InputError(
            f"{name} must have 1 to {MAX_AXIS_VALUES} values, not {max(0, count):,.0f}. Set --space.{name}."
        )


def _create_grid(name: str, low: float, high: float, step: float) -> tuple[float, ...]:
    _validate_value_count(name, (high - low) / step + 1 - 1e-9 if step > 0 and high > low else int(high == low))
    return Range(low, high, step).grid if high > low else (low,)


def _get_default_values(attack: Attack, name: str) -> tuple[Any, ...]:
    if declared := _get_range(attack, name):
        return _create_grid(name, declared.low, declared.high, declared.step)
    if name == "loss":
        return "cross_entropy", "logit"
    if name == "copies":
        total, group = attack.steps * attack.copy_count, attack.transform.group
        counts = range(group, min(total, MAX_COPIES) + 1, group)
        return tuple(count for count in counts if total % count == 0 and total // count <= MAX_STEPS)
    sizes = {attack.alpha, *(attack.budget * numerator / 16 for numerator in (1, 2, 3, 4, 6, 8, 12, 16))}
    return tuple(sorted({round(size, 10) for size in sizes}))


def _parse_value(attack: Attack, axis: Axis, value: Any) -> float:
    if axis.name == "step_size":
        return round(attack.norm.parse_step_size(value, attack.budget), 10)
    if axis.name == EPSILON or (isinstance(value, str) and "/" in value):
        value = round(parse_fraction(axis.name, value, maximum=math.inf), 10)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or isinstance(value, bool):
        raise InputError(f"{value!r} is not a value of {axis.name}. Write 0.2, [0.1,0.3], 0.1..0.3 or 0.1..0.3:0.05.")
    return int(number) if not axis.continuous and number.is_integer() else number


def _parse_override(attack: Attack, axis: Axis, override: Any) -> Sequence[Any]:
    declared = _get_range(attack, axis.name)
    is_categorical = axis.name == "loss" and declared is None
    if is_categorical or not (isinstance(override, str) and ".." in override):
        values = override if isinstance(override, list | tuple | range) else [override]
        _validate_value_count(axis.name, len(values))
        return values if is_categorical else [_parse_value(attack, axis, value) for value in values]
    bounds, _, step = override.partition(":")
    low, high = (_parse_value(attack, axis, bound) for bound in bounds.partition("..")[::2])
    if step:
        return _create_grid(axis.name, low, high, _parse_value(attack, axis, step))
    if declared:
        return _create_grid(axis.name, low, high, declared.step)
    if axis.name == EPSILON:
        doubled = (max(low or high / 8, 1 / 255) * 2**exponent for exponent in range(32))
        return [low, *(budget for budget in doubled if budget < high * (1 - 1e-6)), high]
    return [value for value in _get_default_values(attack, axis.name) if low <= value <= high]


def _parse_axis(attack: Attack, name: str, override: Any) -> Axis:
    """Create an axis whose values are not yet validated against the attack, which takes far longer."""
    if name not in ATTACK_PARAMETERS and name not in index_parameters(attack):
        raise InputError(f"The attack has no parameter {name} to vary. It has {_format_tunable_names(attack)}.")
    declared = _get_range(attack, name)
    axis = (
        Axis(name, (), not declared.is_integer, declared.stronger) if declared else Axis(name, (), name == "step_size")
    )
    if override is None:
        return replace(axis, values=_get_default_values(attack, name))
    values = _parse_override(attack, axis, override)
    _validate_value_count(name, len(values))
    return replace(axis, values=tuple(values))


def create_axis(attack: Attack, name: str, override: Any = None) -> Axis:
    """Create the grid of one parameter.

    Args:
        attack: The attack that has the parameter.
        name: The parameter's name.
        override: A value, a list, `low..high` or `low..high:step`. Defaults to the parameter's declared grid.

    Raises:
        InputError: If the parameter is unknown, a value is invalid, or the grid is empty or too large.
    """
    axis = _parse_axis(attack, name, override)
    if override is None:
        return axis
    for value in axis.values:
        apply_point(attack, {name: value})
    return replace(axis, values=tuple(sorted(set(axis.values))))


def create_epsilon_axis(attack: Attack, override: Any = None) -> Axis:
    """Create the grid of budgets. `override` is as for `create_axis`, and defaults to ε/8, ε/4, ε/2 and ε.

    A range without a step doubles from its lower end, and includes both ends: `2/255..12/255` is 2, 4, 8 and 12 levels.

    Raises:
        InputError: If a budget is invalid in the attack's norm, or there are fewer than two.
    """
    axis = Axis(EPSILON, (), continuous=True)
    defaults = [budget for divisor in (8, 4, 2, 1) if (budget := attack.budget / divisor) >= 1 / 255]
    values = defaults if override is None else _parse_override(attack, axis, override)
    budgets = sorted({attack.norm.parse_epsilon(value) for value in values})
    if len(budgets) < 2:
        raise InputError(
            f"A sweep of epsilon needs at least 2 distinct budgets, not {len(budgets)}. Set them as in "
            "--space.epsilon=[4/255,8/255], or set one with --model.epsilon."
        )
    return replace(axis, values=tuple(budgets))


def _select_names(attack: Attack, tune: Sequence[str] | None, overrides: Mapping[str, Any]) -> list[str]:
    """Return each parameter of `tune` and `overrides` once. An override's spelling of a parameter wins."""
    parameters, owners = index_parameters(attack), list_nested(*attack.components)
    defaults = [name for name, item in list_parameters(attack).items() if owners[item.owner_index] != CrossEntropy()]
    names = [*(defaults if tune is None else tune), *overrides]
    if len({parameters.get(name, name) for name in overrides}) < len(overrides):
        raise InputError(f"--space names one parameter twice, in two spellings: {', '.join(overrides)}. Keep one.")
    selected = list({parameters.get(name, name): name for name in names}.values())
    if "loss" in selected and (
        of_loss := [name for name in selected if name.startswith(f"{type(attack.loss).__name__}.")]
    ):
        raise InputError(f"{of_loss[0]} belongs to the loss, so it cannot vary together with loss. Set --tune.")
    return selected


def create_space(attack: Attack, tune: Sequence[str] | None, overrides: Mapping[str, Any]) -> tuple[Attack, list[Axis]]:
    """Create the space of a search or a sweep.

    Args:
        attack: The initial attack.
        tune: The parameters to vary, in order. Defaults to every component's, except the default loss's temperature.
        overrides: The user's values by parameter, as for `create_axis`. A single value fixes the parameter.

    Returns:
        The attack with the fixed parameters applied, and an axis for each parameter that varies.

    Raises:
        InputError: If an axis is invalid, no parameter varies, or the space exceeds a limit.
    """
    names = _select_names(attack, tune, overrides)
    if EPSILON in names:
        raise InputError(
            "epsilon cannot be tuned: it is the attacker's budget, and a search would only select the largest. Set it "
            "with --model.epsilon, or measure its effect with `sweep --tune=epsilon`."
        )
    if len(names) > MAX_AXIS_COUNT:
        raise InputError(f"{len(names)} parameters exceed the limit of {MAX_AXIS_COUNT}. Select some with --tune.")
    value_counts = [len(_parse_axis(attack, name, overrides.get(name)).values) for name in names]
    validate_grid_size(sum(value_counts))
    user_axes = [create_axis(attack, name, override) for name, override in overrides.items()]
    fixed_point = {axis.name: axis.values[0] for axis in user_axes if len(axis.values) == 1}
    attack = apply_point(attack, fixed_point)
    axes = [axis for name in names if len((axis := create_axis(attack, name, overrides.get(name))).values) > 1]
    if not axes:
        tunable_names = _format_tunable_names(attack)
        raise InputError(f"The attack has no parameter left to vary. Name one of {tunable_names} with --tune.")
    return attack, axes
