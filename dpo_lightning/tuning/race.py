"""A search of one parameter: a racing algorithm on paired images, for a unimodal objective."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

MIN_TEST_IMAGES = 8
"""The minimum sample size of the paired test that eliminates a candidate."""
INITIAL_CANDIDATE_COUNT = 5
INITIAL_BUDGET_FRACTION = 0.13
Z_THRESHOLD = 1.5
"""A candidate is eliminated when it is this many standard errors below the best."""
TEMPERATURE = 2.0
"""An image scores `sigmoid(margin / TEMPERATURE)`. Near 0, that is the success indicator."""
MAX_CANDIDATE_COUNTS = (5, 4, 3)
"""The maximum number of candidates in the second, the third and later rounds."""


def get_race_budget(value_count: int, image_count: int) -> int:
    """Return the number of single-image attacks that a race over `value_count` values may run."""
    return max(int(image_count * min(2.4, 0.4 * value_count)), min(value_count, INITIAL_CANDIDATE_COUNT))


def compute_smooth_scores(margins: np.ndarray) -> np.ndarray:
    """Map `margins`, (models, images), to a score in [0, 1] for each image: a smooth form of its success rate."""
    return expit(margins / TEMPERATURE).mean(0)


def _is_significantly_worse(scores: np.ndarray, best_scores: np.ndarray) -> bool:
    differences = best_scores - scores
    if len(differences) < MIN_TEST_IMAGES:
        return False
    return differences.mean() > Z_THRESHOLD * differences.std(ddof=1) / np.sqrt(len(differences))


def run_race(
    value_count: int,
    image_count: int,
    compute_margins: Callable[[int, int], np.ndarray],
    get_cost: Callable[[int, int], int],
    budget: int,
) -> int:
    """Race the values of a grid, and return the index of the best.

    Each round doubles the sample size. It keeps the best candidate and those not significantly worse, and adds the
    midpoints between the best and its nearest evaluated neighbours, which bracket the peak of a unimodal objective.

    Args:
        value_count: The size of the grid.
        image_count: The number of available images.
        compute_margins: Maps a grid index and a sample size to the logit margins, (models, sample size).
        get_cost: Maps the same arguments to the cost of the margins that are not cached yet.
        budget: The maximum total cost.
    """
    initial_indices = np.linspace(0, value_count - 1, min(value_count, INITIAL_CANDIDATE_COUNT))
    candidates = sorted({round(index) for index in initial_indices})

    def get_max_sample_size(indices: list[int], limit: int, max_cost: float) -> int:
        """Return the largest sample size up to `limit` at which all of `indices` cost at most `max_cost`."""
        sizes = range(limit, 0, -1)
        return next((size for size in sizes if sum(get_cost(index, size) for index in indices) <= max_cost), 0)

    sample_size = max(
        get_max_sample_size(candidates, image_count, budget * INITIAL_BUDGET_FRACTION),
        get_max_sample_size(candidates, min(image_count, MIN_TEST_IMAGES), budget),
    )
    evaluated: set[int] = set()
    for round_index in range(value_count + image_count.bit_length()):
        budget -= sum(get_cost(index, sample_size) for index in candidates)
        scores = {i: compute_smooth_scores(compute_margins(i, sample_size)) for i in candidates}
        evaluated.update(candidates)
        best, *others = sorted(candidates, key=lambda index: -scores[index].mean())
        survivors = [i for i in others if not _is_significantly_worse(scores[i], scores[best])]
        sides = [[index for index in evaluated if (index - best) * sign > 0] for sign in (-1, 1)]
        neighbours = [min(side, key=lambda index: abs(index - best)) for side in sides if side]
        neighbours.sort(key=lambda index: -scores[index].mean() if index in scores else 0)
        midpoints = [(best + index) // 2 for index in neighbours if abs(index - best) > 1]
        max_count = MAX_CANDIDATE_COUNTS[min(round_index, len(MAX_CANDIDATE_COUNTS) - 1)]
        candidates = [best, *survivors[:1], *midpoints, *survivors[1:]][:max_count]
        # Fewer candidates on a larger sample are more informative than many on the previous round's sample.
        doubled_size, min_size = min(image_count, 2 * sample_size), min(image_count, 1.4 * sample_size)
        while len(candidates) > 2 and get_max_sample_size(candidates, doubled_size, budget) < min_size:
            candidates.pop()
        next_size = get_max_sample_size(candidates, doubled_size, budget)
        has_new_scores = next_size > sample_size or (next_size == sample_size and not evaluated.issuperset(candidates))
        if len(candidates) < 2 or not has_new_scores:
            break
        sample_size = next_size
    return best
