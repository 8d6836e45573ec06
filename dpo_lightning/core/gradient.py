"""The gradient of the loss over transformed copies: sample, apply, forward, backward, sum."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.forward import FeatureTap, ForwardPass, Model, ModelOutput, PassLayer, multiply_rows, run_model
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.losses import Loss
from dpo_lightning.core.refinements.base import Refinement
from dpo_lightning.core.transforms.base import Transform

MIN_COMPILED_FRACTION = 0.75
"""The fraction of a compiled chunk's rows from which padding it is faster than running them eagerly."""


class Compiler(Protocol):
    """Compiles functions of tensors for one model. `acceleration.compiler.GraphCompiler` implements it."""

    batch_size: int | None
    """The number of images for which a whole step is compiled. With None, the unit is a chunk's gradient."""

    @property
    def is_enabled(self) -> bool:
        """Whether compilation has not failed."""

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, compiled once for each structure and shape of the arguments."""


class Objective(NamedTuple):
    """The function whose gradient the attack follows.

    Attributes:
        model: The refined surrogate.
        scale_loss: Whether it needs loss scaling.
        transform: The bound transform.
        loss: The bound loss.
        refinements: The bound refinements.
        goal: A row for each row of `copies`.
        reference: The loss's reference, with such rows too.
        copies: The copies to transform.
        clean: The clean image of each row, if a refinement needs a clean pass.
    """

    model: Model
    scale_loss: bool
    transform: Transform
    loss: Loss
    refinements: Sequence[Refinement]
    goal: Goal
    reference: Any
    copies: CopyBatch
    clean: Tensor | None = None

    def select_rows(self, rows: Tensor) -> "Objective":
        """Return the objective of some rows."""
        return self._replace(
            transform=self.transform.select_rows(rows),
            loss=self.loss.select_rows(rows),
            refinements=[refinement.select_rows(rows) for refinement in self.refinements],
            goal=self.goal[rows],
            reference=_select_rows(self.reference, rows),
            copies=self.copies[rows],
            clean=_select_rows(self.clean, rows),
        )


class Gradient(NamedTuple):
    """The gradient of a batch, summed over each image's copies.

    Attributes:
        values: (B, 3, H, W). Non-finite terms of the sum count as zero.
        pass_counts: The forward-and-backward passes that each image took, (B,).
        has_nonfinite: Whether an image had such a term, (B,).
        model_state: `ForwardPass.state`, with a row for each copy.
    """

    values: Tensor
    pass_counts: Tensor
    has_nonfinite: Tensor
    model_state: list[Tensor]


def _select_rows(tree: Any, rows: Tensor | slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows], tree)


@torch.no_grad()
def _compute_clean_features(objective: Objective, draws: Any, model_state: list[Tensor]) -> list[Tensor]:
    """Run the clean images under the same `draws`, up to the last layer that uses their features."""
    model = objective.model
    if objective.clean is None or not isinstance(model, nn.Module):
        return []
    limit = sum(isinstance(layer, PassLayer) and layer.uses_clean_features for layer in model.modules())
    forward_pass = ForwardPass(objective.copies, objective.refinements, model_state, clean_limit=limit)
    run_model(model, objective.transform.apply_batch(objective.clean, draws), forward_pass, scale_loss=False)
    return forward_pass.clean_features


def _compute_output(
    objective: Objective, images: Tensor, model_state: list[Tensor], clean_features: Sequence[Tensor] = ()
) -> tuple[ModelOutput, list[Tensor]]:
    """Let the loss run the surrogate. Returns the output, and the state that the last pass left."""
    model, passes = objective.model, []

    def run_surrogate(
        images: Tensor, *, needs_logits: bool = True, edit_features: Callable[[int, Tensor], Tensor] | None = None
    ) -> ModelOutput:
        modules = model.modules() if isinstance(model, nn.Module) and not needs_logits else ()
        feature_limit = sum(isinstance(module, FeatureTap) for module in modules) or None
        passes.append(
            ForwardPass(
                objective.copies, objective.refinements, model_state, edit_features, feature_limit, list(clean_features)
            )
        )
        return run_model(model, images, passes[-1], objective.scale_loss)[0]

    return objective.loss.compute_output(run_surrogate, images, objective.copies, objective.reference), passes[-1].state


@torch.enable_grad()
def compute_copy_gradients(objective: Objective, images: Tensor, model_state: list[Tensor]) -> Gradient:
    """Compute the gradient of one transformed copy for each row of `images`, (B, 3, H, W)."""
    transform, loss = objective.transform, objective.loss
    pass_counts, next_state = torch.zeros_like(objective.copies.index), model_state

    def compute_loss(
        transformed: Tensor, rows: Tensor | Sequence[int] | None = None, clean_features: Sequence[Tensor] = ()
    ) -> Tensor:
        nonlocal pass_counts, next_state
        if rows is None:
            pass_counts, leaders = pass_counts + 1, slice(None, None, transform.group)
            output, next_state = _compute_output(objective, transformed, model_state, clean_features)
            if transform.group > 1:
                output = tree_map_only(Tensor, lambda part: part.unflatten(0, (-1, transform.group)).mean(1), output)
            goal, reference = objective.goal[leaders], _select_rows(objective.reference, leaders)
            return loss.select_rows(leaders).compute_loss(output, goal, reference).sum()
        # Selected rows need not fill their groups, so each has its own loss.
        rows = torch.as_tensor(rows, device=images.device)
        pass_counts, selected = (
            pass_counts.index_add(0, rows.clamp(min=0), (rows >= 0).long()),
            objective.select_rows(rows),
        )
        output, _ = _compute_output(selected, transformed, _select_rows(model_state, rows))
        return selected.loss.compute_loss(output, selected.goal, selected.reference).sum()

    draws = transform.refine(images, transform.draw_batch(objective.copies), compute_loss)
    inputs, clean_features = images.detach().requires_grad_(), _compute_clean_features(objective, draws, model_state)
    (values,) = torch.autograd.grad(compute_loss(transform.apply_batch(inputs, draws), None, clean_features), inputs)
    has_nonfinite = ~values.sum((1, 2, 3)).isfinite()
    return Gradient(values.nan_to_num(0, 0, 0), pass_counts, has_nonfinite, [part.detach() for part in next_state])


def compute_gradient(
    objective: Objective,
    images: Tensor,
    model_state: list[Tensor],
    copy_count: int,
    chunker: Chunker,
    compiler: Compiler | None = None,
) -> Gradient:
    """Sum each image's gradient over its copies, a chunk of copies at a time, without synchronizing.

    Args:
        objective: It has a row for each image.
        images: The points at which to differentiate, (B, 3, H, W).
        model_state: That of the previous result, or an empty list.
        copy_count: N.
        chunker: How many copies pass through the model at once.
        compiler: Compiles the gradient of a chunk. A nearly full chunk is padded, so that all have one shape, and
            a shorter one runs eagerly.
    """
    group, total = objective.transform.group, len(images) * copy_count

    def compute_chunk(span: range) -> tuple[Tensor, Gradient]:
        active_compiler, row_count = None, len(span)
        if compiler and compiler.is_enabled:
            compiled_count = min(chunker.get_length(group), total) if compiler.batch_size else chunker.get_length(group)
            if row_count >= MIN_COMPILED_FRACTION * compiled_count:
                active_compiler, row_count = compiler, compiled_count
        rows = torch.arange(span.start, span.start + row_count, device=images.device)
        image_indices = (rows // copy_count).clamp(max=len(images) - 1)
        chunk = objective.select_rows(image_indices)
        # The padding's copy indices run on, which keeps its draws independent, as `create_routing` assumes.
        copies = replace(
            chunk.copies, index=rows - image_indices * copy_count, host=None if active_compiler else chunk.copies.host
        )
        function = partial(active_compiler.run, compute_copy_gradients) if active_compiler else compute_copy_gradients
        gradient = function(
            chunk._replace(copies=copies), images[image_indices], _select_rows(model_state, rows.clamp(max=total - 1))
        )
        return image_indices[: len(span)], _select_rows(gradient, slice(len(span)))

    values, chunk_states = torch.zeros_like(images), []
    pass_counts, nonfinite_counts = (torch.zeros_like(objective.copies.index) for _ in range(2))
    for image_indices, gradient in chunker.map(compute_chunk, total, group):
        # On a CPU this adds copy by copy, so the sum does not depend on where chunks end.
        values.index_add_(0, image_indices, gradient.values)
        pass_counts.index_add_(0, image_indices, gradient.pass_counts)
        nonfinite_counts.index_add_(0, image_indices, gradient.has_nonfinite.long())
        chunk_states.append(gradient.model_state)
    next_state = [torch.cat(parts) for parts in zip(*chunk_states, strict=True)]
    return Gradient(values, pass_counts, nonfinite_counts > 0, next_state)


def differentiate_logits(
    objective: Objective, images: Tensor, function: Callable[[Tensor, Goal], Tensor], chunker: Chunker
) -> tuple[Tensor, list[Tensor]]:
    """Differentiate `function(logits, goal)` with respect to `images` and each feature layer, without a transform."""

    @torch.enable_grad()
    def compute_chunk(span: range) -> list[Tensor]:
        rows = torch.arange(span.start, span.stop, device=images.device)
        chunk, inputs = objective.select_rows(rows), images[rows].requires_grad_()
        forward_pass = ForwardPass(chunk.copies, chunk.refinements)
        output, scales = run_model(chunk.model, inputs, forward_pass, chunk.scale_loss)
        gradient, *of_features = torch.autograd.grad(
            function(output.logits, chunk.goal).sum(), [inputs, *forward_pass.features]
        )
        return [
            gradient,
            *(multiply_rows(part.float(), 1 / scales[-1]) if scales else part.float() for part in of_features),
        ]

    gradient, *of_features = map(torch.cat, zip(*chunker.map(compute_chunk, len(images)), strict=True))
    return gradient, of_features
