"""The three searches, on curves whose peak is known."""

import time
from pathlib import Path

import numpy as np
import pytest
from core_utils import Gain, create_trial_cache
from hypothesis import given
from hypothesis import strategies as st

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.transforms import BSR, DEM, TIM, Chain, Noise, Range
from dpo_lightning.exceptions import InputError
from dpo_lightning.tuning import CandidateScores, Search
from dpo_lightning.tuning.space import (
    Axis,
    apply_point,
    create_axis,
    create_epsilon_axis,
    create_space,
    get_baseline_kind,
)

GRID = Axis("z", tuple(np.linspace(0, 1, 25).round(10).tolist()), continuous=True)


def create_exact_cache(curve, calls=None):
    """Return a cache over 1000 images, on which the success rate is `curve(**point)`."""

    def compute_objective(point, indices):
        if calls is not None:
            calls.append(point)
        margin = curve(**point) - (np.array(indices)[None] + 0.5) / 1000
        return CandidateScores(margin > 0, margin)

    return create_trial_cache(compute_objective, range(1000))


def create_noisy_cache(mean_margins, seed, images=200):
    """Return a cache with per-image and per-candidate noise around the `mean_margins` on GRID."""
    rng = np.random.default_rng(seed)
    margins = mean_margins[:, None, None] + 3 * rng.normal(size=(2, images)) + rng.normal(size=(25, 2, images))

    def compute_objective(point, indices):
        margin = margins[GRID.values.index(point["z"])][:, indices]
        return CandidateScores(margin > 0, margin)

    return create_trial_cache(compute_objective, range(images))


def count_attacks(cache):
    return sum(trial.images for trial in cache.trials.values())


def compute_asymmetric_rate(z):
    return np.interp(z, [0, 0.2, 1], [0.3, 0.9, 0.5])


def test_search_with_asymmetric_peak_finds_it_except_by_bisect():
    results = {
        name: Search(name, [GRID], {"z": 0})(create_exact_cache(compute_asymmetric_rate))["z"]
        for name in ("bisect", "grid", "race")
    }
    assert results["bisect"] == 0.5
    assert results["grid"] == pytest.approx(0.2, abs=0.05)
    assert results["race"] == pytest.approx(0.2, abs=0.05)


@given(st.floats(0, 1), st.floats(0, 1))
def test_bisect_on_two_parameters_matches_algorithm_1(first, second):
    def curve(a, b):
        return 1 - (a - first) ** 2 / 2 - (b - second * a) ** 2 / 2

    low, high = [0.0, 0.0], [1.0, 1.0]
    for k in range(2):
        for _ in range(5):
            middle = (low[k] + high[k]) / 2
            if curve(*low) > curve(*low[:k], high[k], *low[k + 1 :]) + 1e-12:
                high[k] = middle
            else:
                low[k] = middle
    axes, calls = [Axis(name, GRID.values, continuous=True) for name in "ab"], []
    assert list(
        Search("bisect", axes, {"a": 0.5, "b": 0.5})(create_exact_cache(curve, calls)).values()
    ) == pytest.approx(low, abs=1 / 32)
    assert len(calls) == len({tuple(point.values()) for point in calls})


@given(st.integers(2, 40), st.data())
def test_bisect_on_integer_axis_finds_symmetric_peak(count, data):
    peak, calls = data.draw(st.integers(1, count)), []
    search = Search("bisect", [Axis("b", tuple(range(1, count + 1)))], {"b": 1})
    cache = create_exact_cache(lambda b: 1 - abs(b - peak) / 50, calls)
    assert search(cache) == {"b": peak}
    assert all(type(point["b"]) is int for point in calls)
    assert count_attacks(cache) <= sum(search.get_budgets(1000))


def test_bisect_with_closing_steps_tries_adjacent_values():
    assert Search("bisect", [GRID], {"z": 0}, closing_steps=3)(create_exact_cache(compute_asymmetric_rate)) == {
        "z": 0.375
    }


@given(st.sampled_from([0, 0.1, 0.2, 0.5, 0.85, 1]), st.floats(2, 6), st.floats(2, 6))
def test_race_with_asymmetric_peak_has_low_regret_at_tenth_of_grid_cost(peak, rise, fall):
    offsets = np.array(GRID.values) - peak
    mean_margins = 1 - np.where(offsets < 0, rise, fall) * np.abs(offsets)
    losses = []
    for seed in range(8):
        best = Search("race", [GRID], {"z": 0})(cache := create_noisy_cache(mean_margins, seed))
        losses.append(mean_margins.max() - mean_margins[GRID.values.index(best["z"])])
        assert count_attacks(cache) <= 25 * 200 / 10
    assert np.mean(losses) < 0.25  # In logits, against 3 between images: about 3 points of success.


@given(st.integers(1, 300), st.integers(5, 900), st.integers(0, 9))
def test_race_on_flat_curve_stays_within_max_gradients(images, max_attacks, seed):
    cache = create_noisy_cache(np.zeros(25), seed, images)
    assert Search("race", [GRID], {"z": 0}, lambda point: 3, max_gradients=3 * max_attacks)(cache)["z"] in GRID.values
    assert count_attacks(cache) <= max_attacks


def test_race_on_recorded_tables_has_regret_under_one_point():
    regrets = []
    for margins in np.load(Path(__file__).parents[2] / "benchmarks/tables.npz").values():

        def compute_objective(point, indices, margins=margins):
            margin = margins[GRID.values.index(point["z"])][:, indices].astype(float)
            return CandidateScores(margin > 0, margin)

        rates = 100 * (margins > 0).mean((1, 2))
        for seed in range(100 * (len(margins) == 25)):
            cache = create_trial_cache(compute_objective, np.random.default_rng(seed).permutation(200))
            regrets.append(rates.max() - rates[GRID.values.index(Search("race", [GRID], {"z": 0})(cache)["z"])])
            assert count_attacks(cache) <= 25 * 200 / 10
    assert len(regrets) == 400
    assert np.mean(regrets) < 1


def test_race_on_decreasing_curve_stops_early_at_first_value():
    cache = create_noisy_cache(-30 * np.array(GRID.values), seed=0, images=2000)
    assert Search("race", [GRID], {"z": 0})(cache) == {"z": 0}
    assert count_attacks(cache) < 2000 * 2.4


@pytest.mark.parametrize(
    ("transform", "name", "override", "values"),
    [
        (BSR(), "blocks", "2..4", (2, 3, 4)),
        (BSR(), "blocks", [4.0, 2, 2], (2, 4)),
        (BSR(), "degrees", "10..50", (10, 30, 50)),
        (Noise(), "amplitude", "0.1..0.3:0.1", (0.1, 0.2, 0.3)),
        (TIM(), "kernel", "3..7", (3, 5, 7)),
        (DEM(), "copies", None, (5, 10, 25, 50)),
        (BSR(), "step_size", "2/255..4/255", (2 / 255, 3 / 255, 4 / 255)),
    ],
)
def test_create_axis_with_override_returns_its_values(transform, name, override, values):
    assert create_axis(Attack(transform), name, override).values == pytest.approx(values)


def test_create_space_with_single_value_fixes_it_and_apply_point_keeps_cost():
    attack, axes = create_space(Attack(BSR()), None, {"degrees": 60})
    assert (attack.transform, [axis.name for axis in axes]) == (BSR(2, 60), ["blocks"])
    modified = apply_point(attack, {"copies": 4, "blocks": 5})
    assert (modified.steps, modified.cost, modified.alpha, modified.transform) == (50, 200, 16 / 255 / 50, BSR(5, 60))


class FineNoise(Noise):
    ranges = {"amplitude": Range(0.0, 1.0, 1e-12)}


@given(st.integers(1, 60), st.integers(1, 12))
def test_create_axis_for_copies_returns_every_valid_divisor(steps, group_count):
    total = steps * 5 * group_count
    expected = tuple(copies for copies in range(5, total + 1, 5) if total % copies == 0)
    assert create_axis(Attack(DEM(), steps=steps, copies=5 * group_count), "copies").values == expected


def test_create_space_with_maximum_steps_and_copies_returns_within_seconds():
    attack, start = Attack(Noise(), steps=100_000, copies=50_400), time.process_time()
    _, (axis,) = create_space(attack, ["copies"], {})
    assert {50_400, 100_000} <= set(axis.values)
    assert all(apply_point(attack, {"copies": copies}).cost == attack.cost for copies in axis.values)
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("transform", "overrides", "message"),
    [
        (FineNoise(), {}, "1 to 1000 values"),
        (Noise(), {"amplitude": range(10**12)}, "1 to 1000 values"),
        (Noise(), {"amplitude": "0..1:0.001"}, "1 to 1000 values, not 1,001"),
        (Noise(), {"amplitude": "0..1e308:1e-308"}, "1 to 1000 values"),
        (Noise(), {"amplitude": "0..1:0"}, "1 to 1000 values"),
        (Noise(), {"amplitude": "." * 10**6 + ":"}, "not a value"),
        (Noise(), {"amplitude": True}, "not a value"),
        (Chain([Noise()] * 101), {}, "limit of 100"),
        (Chain([Noise()] * 21), {f"Noise#{n}.amplitude": "0.001..1:0.001" for n in range(1, 22)}, "limit of 20,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_create_space_past_limit_raises_input_error(transform, overrides, message):
    with pytest.raises(InputError, match=message):
        create_space(Attack(transform), None, overrides)


def test_create_axis_at_limit_returns_1000_values():
    assert len(create_axis(Attack(FineNoise()), "amplitude", "0.001..1:0.001").values) == 1000


@pytest.mark.parametrize(
    ("override", "levels"),
    [
        ("2/255..8/255", [2, 4, 8]),
        ("3/255..32/255", [3, 6, 12, 24, 32]),
        ("0..4/255", [0, 1, 2, 4]),
        ("0.0078..0.031", [2, 4, 8]),
        ("2/255..8/255:2/255", [2, 4, 6, 8]),
    ],
)
def test_create_epsilon_axis_with_a_range_includes_both_ends(override, levels):
    assert create_epsilon_axis(Attack(), override).values == tuple(level / 255 for level in levels)


@given(st.integers(1, 20), st.integers(1, 5), st.integers(1, 30), st.sampled_from(["step_size", "amplitude"]))
def test_create_axis_with_fractions_includes_both_ends(low, step, count, name):
    override = f"{low}/255..{low + count * step}/255:{step}/255"
    expected = [(low + index * step) / 255 for index in range(count + 1)]
    assert create_axis(Attack(Noise()), name, override).values == pytest.approx(expected)


def test_apply_point_changes_only_the_named_member_of_a_nested_chain():
    def create_attack(amplitude, blocks):
        return Attack(Chain([Noise(), Chain([BSR(blocks), Noise(amplitude)])]))

    assert apply_point(create_attack(0.1, 2), {"Noise#2.amplitude": 0.3, "BSR.blocks": 4}) == create_attack(0.3, 4)
    with pytest.raises(InputError, match="no parameter 1_0_blocks.*It has Noise#1.amplitude, BSR.blocks"):
        create_axis(create_attack(0.1, 2), "1_0_blocks")


@pytest.mark.parametrize(
    ("transform", "kind"), [(BSR(), "official"), (Gain(), "default"), (Chain([BSR(3), Gain()]), "configured")]
)
def test_get_baseline_kind_calls_only_built_in_defaults_official(transform, kind):
    assert get_baseline_kind(Attack(transform)) == kind
