"""How much each parameter of a joint search changes the success rate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dpo_lightning.core.rng import create_rng
from dpo_lightning.metrics.intervals import Z_95
from dpo_lightning.tuning.joint import collect_observations, get_indices
from dpo_lightning.tuning.space import Axis, Point
from dpo_lightning.tuning.surface import Basis, Surface
from dpo_lightning.tuning.trials import TrialCache

WEIGHT_SCALE = 0.25
"""A wide prior. A fitted one would shrink the only relevant parameter of many towards the others' zero effect."""
SAMPLE_COUNT = 2000
MAX_COMPARED_VALUES = 25
"""The number of evenly spaced values whose pairs determine the width of a simultaneous interval."""


class Effect(NamedTuple):
    """The fitted success rate of the selected value minus that of each value, with the other parameters as selected.

    Attributes:
        worst_index: The index of the other value with the lowest fitted rate. The data support that ranking only if
            the lower bound of its difference is above 0.
        differences: For each value, the difference and the bounds of its 95% interval, (values, 3).
    """

    worst_index: int
    differences: np.ndarray


def _compute_critical_value(samples: np.ndarray) -> float:
    """Return the number of standard errors that bounds 95% of `samples`, (draws, values), for all pairs at once."""
    samples = samples[:, np.unique(np.linspace(0, samples.shape[1] - 1, MAX_COMPARED_VALUES).round().astype(int))]
    first, second = np.triu_indices(samples.shape[1], 1)
    differences = samples[:, first] - samples[:, second]
    return float(np.quantile(np.abs(differences / differences.std(0)).max(1), 0.95))


def estimate_effects(axes: Sequence[Axis], cache: TrialCache, best: Point) -> list[Effect]:
    """Return each parameter's effect around `best`.

    The scores selected both the best and the worst value, so an interval holds for all pairs of the parameter's values.
    """
    observations = collect_observations(axes, cache, lambda scores: scores.success.mean(0))
    surface, center = Surface.fit(Basis(axes), observations, WEIGHT_SCALE), get_indices(axes, best)
    samples, effects = surface.sample_weights(create_rng("effects"), SAMPLE_COUNT), []
    image_count = len(np.unique(observations.images))
    small_sample_factor = stdtrit(max(1, image_count - 1), 0.975) / Z_95
    for position, axis in enumerate(axes):
        points = np.tile(center, (len(axis.values), 1))
        points[:, position] = np.arange(len(points))
        features = surface.basis.compute_features(points)
        features = features[center[position]] - features
        difference, errors = features @ surface.weights, samples @ features.T
        half_width = small_sample_factor * _compute_critical_value(errors) * errors.std(0)
        worst_index = np.where(points[:, position] == center[position], -np.inf, difference).argmax()
        bounds = np.column_stack([difference, difference - half_width, difference + half_width])
        effects.append(Effect(int(worst_index), bounds.clip(-1, 1)))
    return effects
