"""`--preset`: named parameter values for a transform."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dpo_lightning.core.attack import Attack
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.exceptions import InputError
from dpo_lightning.models.paper import PAPER, paper_values


def _get_preset_values(model: TransferAttack, attack: Attack, preset: str) -> dict[str, Any]:
    transform = attack.transform
    if preset == "official":
        return transform.with_defaults().get_init_args()
    prefix, *cell = preset.split("/")
    if prefix != "paper" or len(cell) > 2:
        raise InputError(
            f"preset must be official, paper, or a cell of the paper's Table 2 such as paper/r50/U10, not {preset!r}."
        )
    if len(cell) < 2:
        labels = sorted(spec.label for spec in model.specs)
        group_names = (name for name, members in PAPER["surrogates"].items() if sorted(members) == labels)
        column = cell[0] if cell else f"{'U' if model.target is None else 'T'}{attack.steps}"
        cell = [next(group_names, "+".join(labels)), column]
    return paper_values(type(transform), *cell)


def apply_preset(model: TransferAttack, preset: str, overrides: Collection[str]) -> None:
    """Set the tunable fields of `model`'s transform to a preset's values.

    Args:
        model: The module, which is modified in place.
        preset: `official`, `paper`, a column of the paper's Table 2 such as `paper/U10`, or a cell: `paper/r50/U10`.
        overrides: The fields that keep their current values.

    Raises:
        InputError: If the preset is unknown, or Table 2 has no such cell.
    """
    if not isinstance(attack := model.attack, Attack):
        raise InputError(f"preset sets a transform's values, and {type(attack).__name__} has none. Omit it.")
    values = {name: value for name, value in _get_preset_values(model, attack, preset).items() if name not in overrides}
    model.attack = replace(attack, transform=attack.transform.with_values(values))
