"""The Skip Gradient Method, and the search for residual branches in any model."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from dpo_lightning.core.component import Range, broadcast_rows
from dpo_lightning.core.refinements.base import Refinement, RefinementLayer
from dpo_lightning.core.refinements.scaling import Scaling, ScalingLayer
from dpo_lightning.core.refinements.trial import Call, Trial, append_layers, compute_dominators, run_trial
from dpo_lightning.exceptions import InputError

_IDENTITY_NODE = re.compile(r"(Alias|Clone|View|UnsafeView|Permute|Transpose|ToCopy)Backward\d*")
_FIRST_RESNET_BLOCK = re.compile(r"(^|\.)layer\d+\.0\.")


@dataclass(frozen=True)
class SGM(Refinement):
    """Multiply each residual branch's gradient by `gamma`, so that more of it flows through the shortcuts.

    Source: Skip Gradient Method, Wu et al. 2020, arXiv:2002.05990. It fits any model with sums x + f(x) in which f
    calls a module once per pass, and so not DenseNet. It exempts projection shortcuts and each ResNet stage's first
    block, but not `layer3.10` and `layer3.20`, as the authors' name test does. It omits their rescaling by the batch's
    standard deviation, which changes no direction.

    Args:
        gamma: γ. The default is the authors' for ResNets. Tune it for other architectures.

    Examples:
        >>> attack = dpo.TransferAttack(model, None, refinements=[dpo.SGM(gamma=0.6)])
        >>> attack(images, labels).shape == images.shape
        True
    """

    gamma: float = 0.2
    ranges = {"gamma": Range(0.2, 1.0, 0.1, limits=(0, 1), stronger="lower", tensor="row")}

    def refine_model(self, model: nn.Module, examples: Tensor) -> int:
        calls = list(map(_select_cheapest_call, _list_branches(run_trial(model, examples))))
        calls = [call for call in calls if not _FIRST_RESNET_BLOCK.search(call.name.replace(".wrapped", ""))]
        if not calls:
            raise InputError(
                "SGM needs residual sums x + f(x) in which f calls a module, outside the first block of each ResNet "
                "stage, but the surrogate has none. Remove SGM, or use a surrogate such as a ResNet-18 or a ViT."
            )
        return append_layers(model, {call.name: _GradientDecay(self, call.shape, len(examples)) for call in calls})


class _GradientDecay(RefinementLayer[SGM], ScalingLayer):
    is_gradient_only = True

    def __init__(self, refinement: SGM, shape: Sequence[int], batch_size: int) -> None:
        super().__init__(refinement)
        self.dimension_count = len(shape)
        self.is_batch_first = shape[0] == batch_size  # Otherwise `get_batch_key` keeps gamma equal within a batch.

    def create_scaling(self) -> Scaling:
        return Scaling(broadcast_rows(self.get_bound().gamma, self.dimension_count))


def _list_branches(trial: Trial) -> Iterator[list[Call]]:
    """For each sum x + f(x), yield the calls whose output carries all of f's gradient, and no other."""
    dominators = compute_dominators(trial.parents, trial.parents)
    postdominators = compute_dominators(reversed(trial.parents), trial.consumers)
    for total, terms in trial.parents.items():
        if total.name() != "AddBackward0" or len(terms) != 2:
            continue
        for shortcut, branch in (terms, terms[::-1]):
            while _IDENTITY_NODE.fullmatch(shortcut.name()) and shortcut not in dominators[branch]:
                shortcut = trial.parents[shortcut][0]
            if shortcut in dominators[branch]:
                inside = dominators[branch] - dominators[shortcut]
                if calls := [
                    call for call in trial.calls if call.node in inside and total in postdominators[call.node]
                ]:
                    yield calls


def _select_cheapest_call(calls: list[Call]) -> Call:
    """Select the last of the leaf modules with the smallest output. It separates no convolution from its norm."""
    return min(reversed(calls), key=lambda call: (any(True for _ in call.module.children()), math.prod(call.shape)))
