"""The joint search: Thompson sampling on one response surface over all parameters."""

__lazy_modules__ = ["scipy.stats"]

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import qmc

from dpo_lightning.core.rng import create_rng
from dpo_lightning.tuning.race import compute_smooth_scores
from dpo_lightning.tuning.space import Axis, Point
from dpo_lightning.tuning.surface import Basis, Observations, Surface
from dpo_lightning.tuning.trials import CandidateScores, Job, TrialCache

MIN_PASSES = 6
"""The minimum number of candidates for each image. One of them only pays for estimating the image's difficulty."""
INITIAL_FRACTION = 1 / 3
"""The fraction of the passes whose candidates are a Latin hypercube."""
MAX_ROUNDS = 10
"""The maximum number of fits that propose candidates."""
EXPLORATION = 1.5
"""The factor on the posterior's standard deviation in Thompson sampling."""
CANDIDATES_PER_AXIS = 48
MAX_CANDIDATES = 256
START_COUNT = 32
"""The number of starts of the final maximization."""

type Indices = tuple[int, ...]


class JointPlan(NamedTuple):
    """In each of `pass_count` passes, each of `image_count` images tries one candidate."""

    pass_count: int
    image_count: int


def count_grid_points(axes: Sequence[Axis]) -> int:
    """Return the size of the full grid."""
    return math.prod(len(axis.values) for axis in axes)


def create_plan(axes: Sequence[Axis], attack_count: int, image_count: int) -> JointPlan:
    """Divide a budget of `attack_count` single-image attacks among at most `image_count` images."""
    pass_count = min(count_grid_points(axes), max(MIN_PASSES, math.ceil(attack_count / image_count)))
    return JointPlan(pass_count, min(image_count, attack_count // pass_count))


def get_indices(axes: Sequence[Axis], point: Point) -> Indices:
    """Return the index of each of the values of `point` in its axis."""
    return tuple(axis.values.index(point[axis.name]) for axis in axes)


def _get_point(axes: Sequence[Axis], indices: Indices) -> Point:
    return {axis.name: axis.values[index] for axis, index in zip(axes, indices, strict=True)}


def collect_observations(
    axes: Sequence[Axis], cache: TrialCache, compute_scores: Callable[[CandidateScores], np.ndarray]
) -> Observations:
    """Return a row for each attack in `cache`. `compute_scores` reduces a trial's scores to one for each image."""
    trials = list(cache.trials.values())
    points = np.repeat([get_indices(axes, trial.point) for trial in trials], [trial.images for trial in trials], 0)
    images, scores = [trial.indices for trial in trials], [compute_scores(trial.scores) for trial in trials]
    return Observations(points, np.hstack(images), np.hstack(scores))


def _fit_surface(axes: Sequence[Axis], cache: TrialCache) -> Surface:
    observations = collect_observations(axes, cache, lambda scores: compute_smooth_scores(scores.margin))
    return Surface.fit(Basis(axes), observations)


def _find_maximum(surface: Surface, rng: np.random.Generator, start: Indices) -> np.ndarray:
    """Return the grid point with the highest posterior mean, or `start` if the scores distinguish none."""
    if not surface.weights.any():
        return np.array(start)
    basis = surface.basis
    starts = rng.integers(basis.sizes, size=(START_COUNT, len(basis.sizes)))
    points = basis.maximize_surfaces(np.tile(surface.weights, (START_COUNT, 1)), starts)
    return points[(basis.compute_features(points) @ surface.weights).argmax()]


def _select_winner(
    axes: Sequence[Axis], cache: TrialCache, start: Indices, seed: int, is_selected: Callable[[Point], bool]
) -> Point:
    """Return the surface's maximum if it leads `start` by more than one standard error, and otherwise `start`."""
    surface = _fit_surface(axes, cache)
    maximum = tuple(_find_maximum(surface, create_rng(seed, "joint", "maximum"), start))
    contrast = np.subtract(*surface.basis.compute_features(np.array([maximum, start])))
    has_lead = contrast @ surface.weights > np.linalg.norm(surface.factor @ contrast)
    return _get_point(axes, maximum if has_lead or is_selected(_get_point(axes, maximum)) else start)


def _assign_candidates(
    candidates: Sequence[Indices], tried: dict[int, set[Indices]], sizes: Sequence[int], rng: np.random.Generator
) -> dict[int, Indices]:
    """Give each image in `tried` a candidate that it has not tried, since the same draws would repeat its score."""
    assignments, neighbors = {}, dict[Indices, None]()
    for position, image in enumerate(rng.permutation(list(tried)).tolist()):
        offset = position % len(candidates)
        options = [*candidates[offset:], *candidates[:offset], *neighbors]
        choice, radius = next((option for option in options if option not in tried[image]), options[0]), 1.0
        while choice in tried[image]:
            center = np.array(options[0])
            low, high = np.maximum(center - int(radius), 0), np.minimum(center + int(radius) + 1, sizes)
            choice, radius = tuple(rng.integers(low, high).tolist()), min(radius + 0.25, max(sizes))
            neighbors[choice] = None
        assignments[image] = choice
        tried[image].add(choice)
    return assignments


def _propose_jobs(
    axes: Sequence[Axis], cache: TrialCache, plan: JointPlan, pass_count: int, start: Indices, rng: np.random.Generator
) -> list[Job]:
    """Return the candidates of the next `pass_count` passes, each with its images."""
    sizes, total = [len(axis.values) for axis in axes], min(MAX_CANDIDATES, CANDIDATES_PER_AXIS * len(axes))
    count = pass_count * min(plan.image_count, max(2, total // plan.pass_count))
    if cache.trials:
        surface = _fit_surface(axes, cache)
        weights = surface.weights + EXPLORATION * surface.sample_weights(rng, count)
        candidates = surface.basis.maximize_surfaces(weights, np.tile(_find_maximum(surface, rng, start), (count, 1)))
    else:
        candidates = qmc.LatinHypercube(len(axes), rng=rng).integers([0] * len(axes), u_bounds=sizes, n=count)
    tried = {image: set[Indices]() for image in cache.order[: plan.image_count]}
    for trial in cache.trials.values():
        indices = get_indices(axes, trial.point)
        for image in trial.indices:
            tried[image].add(indices)
    jobs = defaultdict(list)
    for rows in np.split(candidates, pass_count):
        for image, indices in _assign_candidates(list(map(tuple, rows.tolist())), tried, sizes, rng).items():
            jobs[indices].append(image)
    return [Job(_get_point(axes, indices), images) for indices, images in jobs.items()]


def run_joint_search(
    axes: Sequence[Axis],
    start: Point,
    cache: TrialCache,
    plan: JointPlan,
    seed: int,
    run_once: Callable[[Callable[[], Any]], Any],
    is_selected: Callable[[Point], bool],
) -> Point:
    """Search all `axes` together, and return the maximum of the fitted surface.

    Args:
        axes: The parameters.
        start: The grid point nearest to it is returned, unless the maximum leads that by one standard error.
        cache: An empty cache, which receives the trials.
        plan: The numbers of passes and images.
        seed: With the scores, it determines the candidates and their images.
        run_once: Calls a function in one process, and returns its result in all. Rounding then cannot make the
            processes disagree.
        is_selected: Whether the run already has a point's results. Such a maximum stays the winner without a lead.
    """
    initial_count = max(2, round(INITIAL_FRACTION * plan.pass_count))
    adaptive_rounds = np.array_split(np.arange(plan.pass_count - initial_count), MAX_ROUNDS)
    names, fallback = [axis.name for axis in axes], tuple(find_nearest_index(axis, start[axis.name]) for axis in axes)
    for number, pass_count in enumerate(filter(None, [initial_count, *map(len, adaptive_rounds)])):
        rng = create_rng(seed, "joint", number)
        cache.add_jobs(run_once(partial(_propose_jobs, axes, cache, plan, pass_count, fallback, rng)), names)
    return run_once(partial(_select_winner, axes, cache, fallback, seed, is_selected))


def find_nearest_index(axis: Axis, value: Any) -> int:
    """Return the index of the value of `axis` that is nearest to `value`."""
    if isinstance(value, str):
        return axis.values.index(value) if value in axis.values else 0
    return int(np.abs(np.array(axis.values) - value).argmin())
