"""Update rules: where a step evaluates gradients, and how it combines them before the momentum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpo_lightning.core.component import Component, Range
from dpo_lightning.core.norms import IMAGE_DIMS
from dpo_lightning.core.rng import BatchRng


class StepContext(NamedTuple):
    """What an update rule knows of the current step.

    Attributes:
        compute_gradient: Maps points, (B, 3, H, W), to ∇J over the transform's N copies. Each call has new draws.
        momentum: g before this step, (B, 3, H, W).
        step_size: α for each element, (), or for a built-in rule also (B, 1, 1, 1).
        decay: λ, in the same shape.
        epsilon: ε for each element, ().
        step_index: The step's index, from 0, (B,).
        rng: A generator with a stream for each image and step.
    """

    compute_gradient: Callable[[Tensor], Tensor]
    momentum: Tensor
    step_size: Tensor
    decay: Tensor
    epsilon: Tensor
    step_index: Tensor
    rng: BatchRng

    def sample_neighbor(self, images: Tensor, radius: Tensor | float) -> Tensor:
        """Add uniform noise of ±`radius`·ε to each element."""
        return images + radius * self.epsilon * self.rng.uniform_noise(*images.shape[1:])


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Divide each image's gradient by its mean absolute value. A zero or non-finite gradient becomes zero."""
    return (gradient / gradient.abs().mean(IMAGE_DIMS, keepdim=True)).nan_to_num(0, 0, 0)


class UpdateRule(Component):
    """The rule for a step's direction G. The attack then updates g ← λg + G/mean|G|, and steps along g.

    Write a subclass as a frozen dataclass that overrides `compute_direction`, and `passes` if it evaluates more than
    one gradient. Use tensor operations only. A tunable float field is a scalar tensor within a step.
    """

    @property
    def passes(self) -> int:
        """The number of calls to `compute_gradient` in a step."""
        return 1

    @property
    def warmup(self) -> tuple[int, float]:
        """The number of extra steps that come first and keep only their momentum, and the factor on their size."""
        return 0, 1.0

    def init_state(self, images: Tensor) -> Any:
        """Return the state before the first step: None, or tensors with a row for each of `images`, (B, 3, H, W)."""
        return None

    def compute_direction(self, images: Tensor, state: Any, step: StepContext) -> tuple[Tensor, Any]:
        """Return G at the current adversarial `images`, (B, 3, H, W), and the next state. Do not modify `state`."""
        return step.compute_gradient(images), state

    def scale_step(self, momentum: Tensor, state: Any, step: StepContext) -> tuple[Tensor | float, Any]:
        """Return a factor on the step size, given the updated `momentum`, and the next state."""
        return 1.0, state


@dataclass(frozen=True)
class Momentum(UpdateRule):
    """Use the gradient at the current image u: G = ∇J(u) (MI-FGSM; Dong et al. 2018, arXiv:1710.06081)."""


@dataclass(frozen=True)
class Nesterov(UpdateRule):
    """Use the gradient one step ahead along the momentum g: G = ∇J(u + αλg).

    Source: NI-FGSM, Lin et al. 2020, arXiv:1908.06281. torchattack's `NIFGSM` differs: it adds λ times the gradient in
    place of the previous momentum.
    """

    def compute_direction(self, images: Tensor, state: None, step: StepContext) -> tuple[Tensor, None]:
        return step.compute_gradient(images + step.step_size * step.decay * step.momentum), None


@dataclass(frozen=True)
class GI(UpdateRule):
    """Start with the momentum of a few larger steps (global initialization; Wang et al. 2024, arXiv:2211.11236).

    Args:
        warmup_steps: P, the number of steps after which the perturbation is reset.
        step_factor: S, their size as a multiple of α.
    """

    warmup_steps: int = 5
    step_factor: float = 10.0
    ranges = {"warmup_steps": Range(1, 9, 2, limits=(0, 1000), tensor="scalar"), "step_factor": Range(2.0, 14.0, 4.0)}

    @property
    def warmup(self) -> tuple[int, float]:
        return self.warmup_steps, self.step_factor


@dataclass(frozen=True)
class NeighborhoodRule(UpdateRule):
    """The base of rules that evaluate gradients at `samples` random points within ±`radius`·ε of each element."""

    radius: float
    samples: int = 20
    _integer_limits = {"samples": (1, 1000)}

    def compute_mean(self, images: Tensor, step: StepContext, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the mean of `function` over the random points around `images`."""
        values = (function(step.sample_neighbor(images, self.radius)) for _ in range(self.samples))
        return sum(values, torch.zeros_like(images)) / self.samples


@dataclass(frozen=True)
class VarianceTuning(NeighborhoodRule):
    """Add to the gradient the previous step's difference between its neighbors' mean gradient and its own.

    Source: VMI-FGSM, Wang and He 2021, arXiv:2103.15571. A step costs `samples` + 1 gradients for each copy.

    Args:
        radius: β, the neighborhood's radius as a multiple of ε.
        samples: The number of points in it.
    """

    radius: float = 1.5
    ranges = {"radius": Range(0.5, 4.0, 0.5)}

    @property
    def passes(self) -> int:
        return self.samples + 1

    def init_state(self, images: Tensor) -> Tensor:
        return torch.zeros_like(images)

    def compute_direction(self, images: Tensor, state: Tensor, step: StepContext) -> tuple[Tensor, Tensor]:
        gradient = step.compute_gradient(images)
        return gradient + state, self.compute_mean(images, step, step.compute_gradient) - gradient


@dataclass(frozen=True)
class PGN(NeighborhoodRule):
    """Average, over random neighbors, a mix of each one's gradient and the gradient one step back from it.

    Source: Penalizing Gradient Norm, Ge et al. 2023, arXiv:2306.05225.

    Args:
        radius: ζ, the neighborhood's radius as a multiple of ε.
        samples: The number of points in it. Each takes two gradients.
        balance: δ, the weight of the second gradient.
    """

    radius: float = 3.0
    balance: float = 0.5
    ranges = {"radius": Range(0.5, 4.0, 0.5), "balance": Range(0.1, 0.9, 0.2, limits=(0, 1))}

    @property
    def passes(self) -> int:
        return 2 * self.samples

    def compute_direction(self, images: Tensor, state: None, step: StepContext) -> tuple[Tensor, None]:
        def compute_penalized_gradient(points: Tensor) -> Tensor:
            first = step.compute_gradient(points)
            return first.lerp(step.compute_gradient(points - step.step_size * normalize_gradient(first)), self.balance)

        return self.compute_mean(images, step, compute_penalized_gradient), None


@dataclass(frozen=True)
class GRA(NeighborhoodRule):
    """Mix the gradient with its neighbors' mean, weighted by their cosine, and shrink the steps that oscillate.

    Source: Gradient Relevance Attack, Zhu et al., ICCV 2023. torchattack's version shrinks an element's step on any
    change of its momentum, and agrees with this one at an `attenuation` of 1.

    Args:
        radius: β, the neighborhood's radius as a multiple of ε.
        samples: The number of points in it.
        attenuation: η, the factor on an element's step size each time that its momentum changes sign.
    """

    radius: float = 3.5
    attenuation: float = 0.94
    ranges = {"radius": Range(0.5, 4.0, 0.5), "attenuation": Range(0.88, 1.0, 0.03, limits=(0, 1))}

    @property
    def passes(self) -> int:
        return self.samples + 1

    def init_state(self, images: Tensor) -> Tensor:
        return torch.ones_like(images)

    def compute_direction(self, images: Tensor, state: Tensor, step: StepContext) -> tuple[Tensor, Tensor]:
        gradient = step.compute_gradient(images)
        mean = self.compute_mean(images, step, step.compute_gradient)
        # Normalizing first keeps the squares of a confident image's tiny gradient from underflowing.
        cosine = torch.cosine_similarity(normalize_gradient(gradient).flatten(1), normalize_gradient(mean).flatten(1))
        return mean.lerp(gradient, cosine[:, None, None, None]), state

    def scale_step(self, momentum: Tensor, state: Tensor, step: StepContext) -> tuple[Tensor, Tensor]:
        has_flipped = (momentum.sign() != step.momentum.sign()) & (step.step_index > 0)[:, None, None, None]
        factors = torch.where(has_flipped, state * self.attenuation, state)
        return factors, factors


@dataclass(frozen=True)
class MEF(NeighborhoodRule):
    """Average the gradients of random neighbors, each shifted by a momentum of its own.

    Source: Maximin Expected Flatness, Qiu et al., arXiv:2405.16181. `mef.yaml` has its T, α and λ.

    Args:
        radius: γ, the neighborhood's radius as a multiple of ε.
        samples: The number of points in it. Each keeps an image-sized tensor.
        exploration: ξ, the size of the shift as a multiple of ε.
        inner_decay: The decay factor of each point's momentum.
    """

    radius: float = 2.0
    exploration: float = 0.15
    inner_decay: float = 0.9
    ranges = {
        "radius": Range(0.5, 4.0, 0.5),
        "exploration": Range(0.05, 0.45, 0.1),
        "inner_decay": Range(0.5, 0.9, 0.2, limits=(0, 1)),
    }

    @property
    def passes(self) -> int:
        return self.samples

    def init_state(self, images: Tensor) -> list[Tensor]:
        return [torch.zeros_like(images)] * self.samples

    def compute_direction(self, images: Tensor, state: list[Tensor], step: StepContext) -> tuple[Tensor, list[Tensor]]:
        total, next_state = torch.zeros_like(images), []
        for shift in state:
            points = step.sample_neighbor(images, self.radius) + self.exploration * step.epsilon * shift
            gradient = step.compute_gradient(points)
            total = total + gradient
            next_state.append(normalize_gradient(gradient) - self.inner_decay * shift)
        return total / self.samples, next_state
