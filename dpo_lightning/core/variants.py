"""Attacks in which each image of a batch has its own parameter values, so that a search fills a GPU."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor, nn

from dpo_lightning.core.attack import UPDATE_RULES, Attack
from dpo_lightning.core.component import Component
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.losses import Loss
from dpo_lightning.core.step import StepInputs, StepState
from dpo_lightning.core.transforms.combine import Chain, OneOf


def _get_shared_values(component: Any) -> tuple[Any, ...]:
    """Return the parameters of `component` that all rows of a batch must share."""
    if type(component) in (Chain, OneOf):
        return type(component), component.get_values().get("share"), *map(_get_shared_values, component.members)
    return type(component), component.format_init_args(omitted=component.row_fields)


def _has_row_scalars(attack: Attack) -> bool:
    """Return whether `step_size` and `decay` may differ by row. A user's update rule expects scalars."""
    return type(attack.update_rule) in UPDATE_RULES


def _has_row_refinements(attack: Attack, model: nn.Module) -> bool:
    """Return whether refinements may differ by row. A loss computes its reference before the rows' values are set."""
    has_reference = type(attack.loss).compute_reference is not Loss.compute_reference
    return not has_reference and all(getattr(layer, "is_batch_first", True) for layer in model.modules())


def get_batch_key(attack: Attack, model: nn.Module) -> Hashable:
    """Return a key that is equal for the candidates of one search that can share a batch on the refined `model`."""
    if type(attack) is not Attack:
        return repr(attack)
    return (
        tuple(map(_get_shared_values, attack.components)),
        (attack.steps, attack.copy_count, attack.budget, attack.seed),
        None if _has_row_scalars(attack) else (attack.alpha, attack.decay),
        None if _has_row_refinements(attack, model) else repr(attack.refinements),
    )


def _bind_rows[Part: Component](bound: Part, variants: Sequence[Any]) -> Part:
    """Return `bound` with each of its `row_fields` as a tensor of the values in `variants`, (B,)."""
    if type(bound) in (Chain, OneOf):
        columns = zip(vars(bound)["members"], *(variant.members for variant in variants), strict=True)
        return bound.with_attributes({"members": [_bind_rows(first, rest) for first, *rest in columns]})
    values = {name: [getattr(variant, name) for variant in variants] for name in bound.row_fields}
    return bound.with_attributes({name: getattr(bound, name).new_tensor(rows) for name, rows in values.items()})


@dataclass(frozen=True)
class PerImageAttack(Attack):
    """Runs `variants[image_id]` on each image of a batch. Create it with `merge_attacks`."""

    variants: Mapping[str, Attack] = field(default_factory=dict, kw_only=True)

    def create_step(
        self, model: Any, pixels: Tensor, goal: Goal, ids: Sequence[str], *args: Any, **kwargs: Any
    ) -> tuple[StepInputs, StepState]:
        inputs, state = super().create_step(model, pixels, goal, ids, *args, **kwargs)
        attacks, objective = [self.variants[image_id] for image_id in ids], inputs.objective
        objective = objective._replace(
            transform=_bind_rows(objective.transform, [attack.transform for attack in attacks]),
            loss=_bind_rows(objective.loss, [attack.loss for attack in attacks]),
        )
        if _has_row_refinements(self, model):
            # A step may bind only the refinements of one member of an ensemble.
            slots = {(type(item), item.members): slot for slot, item in enumerate(self.refinements)}
            refinements = []
            for bound in objective.refinements:
                slot = slots[type(bound), bound.members]
                refinements.append(_bind_rows(bound, [attack.refinements[slot] for attack in attacks]))
            objective = objective._replace(refinements=refinements)
        if _has_row_scalars(self):
            element_count = pixels[0].numel()
            rows = [(self.norm.get_element_size(attack.alpha, element_count), attack.decay) for attack in attacks]
            step_size, decay = inputs.clean.new_tensor(rows).T[..., None, None, None]
            inputs = inputs._replace(step_size=step_size, decay=decay)
        return inputs._replace(objective=objective), state


def merge_attacks(variants: Mapping[str, Attack]) -> Attack:
    """Return the attack that runs `variants[image_id]` on each image. The variants have one `get_batch_key`."""
    first = next(iter(variants.values()))
    if type(first) is not Attack:
        return first
    return PerImageAttack(**{item.name: getattr(first, item.name) for item in fields(first)}, variants=variants)
