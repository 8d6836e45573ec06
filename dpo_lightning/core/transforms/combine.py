"""Combinations of transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Component, Range
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.pool import ImagePool
from dpo_lightning.core.transforms.base import BatchTransform, CopyLoss, Transform
from dpo_lightning.core.transforms.patch_out import PatchOut
from dpo_lightning.core.transforms.routing import Routing, create_routing, merge_rows, split_rows
from dpo_lightning.exceptions import InputError


class Combination(BatchTransform):
    """The base of transforms that are made of `members`."""

    members: list[Transform]

    def __post_init__(self) -> None:
        members = self.members if isinstance(self.members, Sequence) else []
        if not members or not all(isinstance(member, Transform) for member in members):
            raise InputError(f"{type(self).__name__} needs a list of one transform or more as its members.")

    @property
    def is_batched(self) -> bool:
        return all(member.is_batched for member in self.members)

    @property
    def copies(self) -> int:
        return math.ceil(max(member.copies for member in self.members) / self.group) * self.group

    def prepare(self, pool: ImagePool) -> None:
        for member in self.members:
            member.prepare(pool)

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        return {"members": [member.bind(context) for member in self.members]}

    def select_rows(self, rows: Tensor | slice) -> Self:
        return self.with_attributes({"members": [member.select_rows(rows) for member in self.members]})

    def with_defaults(self) -> Self:
        return super().with_defaults().with_values({"members": [member.with_defaults() for member in self.members]})

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.members))})"


def list_nested(*components: Component) -> list[Component]:
    """Return `components`, each followed by its members at any depth."""
    nested = [[item, *list_nested(*item.members)] if isinstance(item, Combination) else [item] for item in components]
    return [item for items in nested for item in items]


class ChainDraws(NamedTuple):
    """The copies that were drawn for, and each member's draws."""

    copies: CopyBatch
    members: list[Any]


@dataclass(frozen=True)
class Chain(Combination):
    """Apply several transforms in sequence, each with independent draws. N defaults to the members' largest.

    Args:
        members: The transforms, first to last.

    Examples:
        >>> dpo.Attack(dpo.Chain([dpo.DIM(), dpo.SIM()])).copy_count
        5
    """

    members: list[Transform]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(isinstance(member, PatchOut) for member in list_nested(*self.members[1:])):
            raise InputError("PatchOut restores patches of the clean image, so it must be the first member of a Chain.")

    @property
    def group(self) -> int:
        return math.lcm(*(member.group for member in self.members))

    @property
    def passes(self) -> int:
        return 1 + sum(member.passes - 1 for member in self.members)

    def draw_batch(self, copies: CopyBatch) -> ChainDraws:
        return ChainDraws(copies, [member.draw_batch(copies.for_member(i)) for i, member in enumerate(self.members)])

    def apply_batch(self, images: Tensor, draws: ChainDraws) -> Tensor:
        return self._apply_members(images, draws, slice(None))

    def _apply_members(self, images: Tensor, draws: ChainDraws, span: slice) -> Tensor:
        for member, member_draws in zip(self.members[span], draws.members[span], strict=True):
            images = member.apply_batch(images, member_draws)
        return images

    def refine(self, images: Tensor, draws: ChainDraws, loss: CopyLoss) -> ChainDraws:
        """Refine each member's draws in turn, with a loss that includes the later members."""
        draws = ChainDraws(draws.copies, list(draws.members))

        def compute_loss(start: int, transformed: Tensor, rows: Tensor | Sequence[int] | None = None) -> Tensor:
            # The later members are not refined yet, so drawing again for some rows gives those rows' draws.
            selected = draws
            if rows is not None:
                indices = torch.as_tensor(rows)
                selected = self.select_rows(indices).draw_batch(draws.copies[indices])
            return loss(self._apply_members(transformed, selected, slice(start, None)), rows)

        for i, member in enumerate(self.members):
            if member.passes > 1:
                inputs = self._apply_members(images, draws, slice(i))
                draws.members[i] = member.refine(inputs, draws.members[i], partial(compute_loss, i + 1))
        return draws

    def smooth(self, gradient: Tensor) -> Tensor:
        for member in self.members:
            gradient = member.smooth(gradient)
        return gradient


def _has_smoothing(transform: Transform) -> bool:
    leaves: list[Any] = [item for item in list_nested(transform) if not isinstance(item, Combination)]
    return any(type(leaf).smooth is not Transform.smooth for leaf in leaves)


class OneOfDraws(NamedTuple):
    """Each copy's member, (B,), the rows that each member processes, and its draws for them."""

    choices: Tensor
    routing: Routing
    members: list[Any]


@dataclass(frozen=True)
class OneOf(Combination):
    """Apply one of several transforms, picked at random for each copy.

    `TIM`, `LumaGradient` and `DEM` act on several copies together, so they belong in a `Chain` next to it. On a GPU,
    each member has a fixed number of rows, which fewer than one chunk in a billion exceeds. A copy that does not fit is
    dropped, and counts as a bad step.

    Args:
        members: The transforms.
        share: The probability of the first member. The others split the rest evenly. Unset means that all are equally
            likely.
    """

    members: list[Transform]
    share: float | None = None
    ranges = {"share": Range(0.0, 1.0, 0.25, limits=(0, 1))}

    max_probabilities: ClassVar[Sequence[float]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.members) < 2:
            raise InputError("OneOf needs two members or more to pick from.")
        self.ranges["share"].validate_value("OneOf's share", self._get_share())
        for member in self.members:
            if member.group > 1 or _has_smoothing(member):
                raise InputError(
                    f"{member} acts on several copies together, so OneOf cannot pick it for one. "
                    "Put it in a Chain, next to the OneOf."
                )

    def _get_share(self) -> float:
        return 1 / len(self.members) if self.share is None else self.share

    @property
    def passes(self) -> int:
        return max(member.passes for member in self.members)

    def get_values(self) -> dict[str, Any]:
        return {"share": self._get_share()}

    def __str__(self) -> str:
        return super().__str__() if self.share is None else f"{super().__str__()[:-1]}, share={self.share})"

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        share, other_count = float(self._get_share()), len(self.members) - 1
        first, rest = (1, 1) if context.reuse_graph else (share, 1 - share)
        probabilities = [first, *[rest / other_count] * other_count]
        return super().get_bindings(context) | {"share": context.to_tensor(share), "max_probabilities": probabilities}

    def draw_batch(self, copies: CopyBatch) -> OneOfDraws:
        choices = (copies.rng.uniform() >= self._get_share()) * (1 + copies.rng.integers(len(self.members) - 1))
        # A per-copy member synchronizes anyway, and padding would cost it more Python.
        routing = create_routing(choices, self.max_probabilities, copies.has_static_shapes and self.is_batched)
        members = [
            member.select_rows(rows).draw_batch(copies[rows].for_member(i)) if len(rows) else None
            for i, (member, rows) in enumerate(zip(self.members, routing.rows, strict=True))
        ]
        return OneOfDraws(choices, routing, members)

    def apply_batch(self, images: Tensor, draws: OneOfDraws) -> Tensor:
        branches = zip(self.members, split_rows(images, draws.routing), draws.members, strict=True)
        outputs = [member.apply_batch(part, member_draws) for member, part, member_draws in branches if len(part)]
        return merge_rows(outputs, draws.routing)

    def refine(self, images: Tensor, draws: OneOfDraws, loss: CopyLoss) -> OneOfDraws:
        """Refine each member's draws on the copies that picked it."""

        def compute_loss(outer: Tensor, transformed: Tensor, rows: Tensor | Sequence[int] | None = None) -> Tensor:
            if rows is None:
                return loss(transformed, outer)
            rows = torch.as_tensor(rows, device=outer.device)
            return loss(transformed, torch.where(rows < 0, -1, outer[rows]))  # Padding stays -1.

        members = list(draws.members)
        for i, (member, rows) in enumerate(zip(self.members, draws.routing.rows, strict=True)):
            if member.passes > 1 and len(rows):
                members[i] = member.select_rows(rows).refine(images[rows], members[i], partial(compute_loss, rows))
        return draws._replace(members=members)
