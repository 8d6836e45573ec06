"""Fitting an attack to a gradient budget."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from dpo_lightning.core.attack import MAX_COPIES, MAX_STEPS, Attack
from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.core.transforms import SIM
from dpo_lightning.exceptions import InputError


def get_default_scale(attack: Attack) -> Literal["steps", "copies"]:
    """Return the count that follows the budget. SIM's copies are fixed scales, which more copies would repeat."""
    return "steps" if attack.copy_count == 1 or type(attack.transform) is SIM else "copies"


def fit_to_budget[AttackType: BaseAttack](
    attack: AttackType,
    gradients: int,
    member_count: int = 1,
    scale: Literal["steps", "copies"] | None = None,
    seeds: Sequence[int] = (0,),
) -> AttackType:
    """Return `attack` with the largest counts whose cost is at most `gradients`.

    Args:
        attack: The attack as configured. Only an `Attack` has counts to fit, and any other keeps its cost.
        gradients: The budget for one image, over all members of the surrogate.
        member_count: The number of those members.
        scale: `copies` fits N at the configured T, and then T at that N. `steps` fits only T. Unset means
            `get_default_scale`.
        seeds: The seeds that must all fit. They determine which member of an alternating ensemble takes a step.

    Raises:
        InputError: If one step costs more than `gradients`.
    """
    if not isinstance(attack, Attack):
        if (cost := attack.count_gradients(member_count)) > gradients:
            raise InputError(f"It needs {cost:,} gradients.")
        return attack

    def count_gradients(steps: int, copies: int) -> int:
        return max(
            replace(attack, steps=steps, copies=copies, seed=seed).count_gradients(member_count) for seed in seeds
        )

    copies, group = attack.copy_count, attack.transform.group
    if (scale or get_default_scale(attack)) == "copies":
        candidates = range(group, min(gradients, MAX_COPIES) + 1, group)
        copies = group * max(1, bisect_right(candidates, gradients, key=partial(count_gradients, attack.steps)))
    candidates = range(1, min(gradients, MAX_STEPS) + 1)
    if not (steps := bisect_right(candidates, gradients, key=partial(count_gradients, copies=copies))):
        raise InputError(f"It needs at least {count_gradients(1, copies):,} gradients.")
    # With fewer steps, a fixed step size would leave a part of ε unreachable.
    max_distance, step_size = min(attack.budget, attack.alpha * attack.steps), attack.step_size
    if step_size is not None and attack.alpha * steps < max_distance * (1 - 1e-9):
        step_size = max_distance / steps
    return replace(attack, steps=steps, copies=copies, step_size=step_size)
