"""The joint search, its response surface and its effects, on surfaces whose shape is known."""

import numpy as np
import pytest
from core_utils import create_trial_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

from dpo_lightning.tuning import CandidateScores, Search
from dpo_lightning.tuning.effects import estimate_effects
from dpo_lightning.tuning.space import Axis
from dpo_lightning.tuning.surface import Basis, Observations, Surface


def create_axes(*sizes):
    return [Axis(f"x{number}", tuple(np.linspace(0, 1, size).tolist())) for number, size in enumerate(sizes)]


def run_search(axes, compute_margin, seed=0, image_count=100, method="joint", **options):
    """Search margins with a difficulty from N(0, 3²) for each image, and noise from N(0, 1) for each attack."""
    rng = np.random.default_rng(seed)
    difficulty = 3 * rng.normal(size=image_count)

    def compute_objective(point, indices):
        margin = compute_margin(*point.values()) + difficulty[indices] + rng.normal(size=(1, len(indices)))
        return CandidateScores(margin > 0, margin)

    cache = create_trial_cache(compute_objective, range(image_count))
    return Search(method, axes, {axis.name: axis.values[0] for axis in axes}, seed=seed, **options)(cache), cache


def test_surface_matches_least_squares_with_an_indicator_for_each_image():
    rng, basis = np.random.default_rng(0), Basis(create_axes(4, 3))
    points, images = rng.integers([4, 3], size=(2000, 2)), rng.integers(50, size=2000)
    table = rng.normal(size=(4, 3))
    scores = table[tuple(points.T)] + 100 * rng.normal(size=50)[images] + 0.1 * rng.normal(size=2000)
    design = np.hstack([np.eye(12)[points @ [3, 1]], np.eye(50)[images]])
    expected = np.linalg.lstsq(design, scores)[0][:12]
    features = basis.compute_features(np.array(list(np.ndindex(4, 3))))
    actual = features @ Surface.fit(basis, Observations(points, images, scores)).weights
    assert actual - actual.mean() == pytest.approx(expected - expected.mean(), abs=2e-3)


def test_coordinate_ascent_ends_where_no_single_parameter_improves():
    rng, sizes = np.random.default_rng(0), (7, 2, 12)
    basis = Basis(create_axes(*sizes))
    features = basis.compute_features(np.array(list(np.ndindex(sizes))))
    weights = rng.normal(size=(20, features.shape[1]))
    for row, (i, j, k) in zip(weights, basis.maximize_surfaces(weights, np.zeros((20, 3), int)), strict=True):
        values = (features @ row).reshape(sizes)
        assert values[i, j, k] == max(values[:, j, k].max(), values[i, :, k].max(), values[i, j].max())


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(2, 9), min_size=1, max_size=3), st.integers(1, 20), st.integers(6, 300))
def test_joint_search_stays_within_budget_and_repeats_no_attack(sizes, image_count, attack_count):
    axes, options = create_axes(*sizes), {"get_cost": lambda point: 3, "max_gradients": 3 * attack_count}
    best, cache = run_search(axes, lambda *values: sum(values), image_count=image_count, **options)
    attacks = [(key, index) for key, trial in cache.trials.items() for index in trial.indices]
    assert len(attacks) == len(set(attacks))
    assert [3 * len(attacks)] == Search("joint", axes, best, **options).get_budgets(image_count)
    assert min(attack_count, np.prod(sizes) * image_count) / 2 <= len(attacks) <= attack_count
    assert all(best[axis.name] in axis.values for axis in axes)


def test_joint_search_follows_a_ridge_on_which_coordinate_search_stops():
    def compute_margin(x, y):
        return 2 * (x + y) - 2 - 12 * (x - y) ** 2

    axes = create_axes(5, 5)
    assert sum(run_search(axes, compute_margin, method="grid")[0].values()) <= 0.5
    assert all(sum(run_search(axes, compute_margin, seed)[0].values()) >= 1.75 for seed in range(3))


def test_joint_search_finds_interior_optimum_of_eight_parameters():
    peak = np.array([0, 0.25, 0.5, 0.75, 1, 0.5, 0.25, 0.75])
    best, _ = run_search(create_axes(*[5] * 8), lambda *values: 2 - 4 * np.square(values - peak).sum())
    assert np.square(list(best.values()) - peak).sum() <= 0.25**2 * 2


def test_joint_search_with_equal_scores_returns_values_nearest_to_start():
    cache = create_trial_cache(lambda point, indices: CandidateScores(*np.ones((2, 1, len(indices)))), range(20))
    axes = [*create_axes(5), Axis("loss", ("cross_entropy", "logit", "margin"))]
    best = Search("joint", axes, {"x0": 0.7, "loss": "logit"})(cache)
    assert best == {"x0": 0.75, "loss": "logit"}
    assert all(
        effect.differences[effect.worst_index].tolist() == [0, -1, 1] for effect in estimate_effects(axes, cache, best)
    )


def test_joint_search_on_few_images_rarely_leaves_the_best_start():
    def count_changes(compute_margin):
        winners = (run_search(create_axes(9, 8), compute_margin, seed, image_count=4)[0] for seed in range(30))
        return sum(any(winner.values()) for winner in winners)

    assert count_changes(lambda x, y: -(x + y) / 2) <= 4
    assert count_changes(lambda x, y: 4 * (x + y) - 4) >= 28


def test_effect_intervals_cover_the_true_differences_and_separate_relevant_parameters():
    axes, covered, significant = create_axes(6, 6), [], []
    for seed in range(20):
        best, cache = run_search(axes, lambda x, y: 4 * x - 2, seed, max_gradients=600)
        for axis, effect in zip(axes, estimate_effects(axes, cache, best), strict=True):
            points = [best, best | {axis.name: axis.values[effect.worst_index]}]
            chosen, worst = (ndtr((4 * point["x0"] - 2) / np.sqrt(10)) for point in points)
            _, low, high = effect.differences[effect.worst_index]
            covered.append(low <= chosen - worst <= high)
            significant.append(low > 0)
    assert np.mean(covered) >= 0.9
    assert sum(significant[::2]) >= 18
    assert sum(significant[1::2]) <= 2
