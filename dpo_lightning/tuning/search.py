"""A search over several parameters, within a gradient budget."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

import numpy as np

from dpo_lightning.exceptions import InputError, validate_integer
from dpo_lightning.tuning.bisection import count_bisection_steps, search_bisection
from dpo_lightning.tuning.joint import MIN_PASSES, JointPlan, count_grid_points, create_plan, run_joint_search
from dpo_lightning.tuning.race import INITIAL_CANDIDATE_COUNT, get_race_budget, run_race
from dpo_lightning.tuning.space import MAX_AXIS_VALUES, Axis, Point
from dpo_lightning.tuning.trials import TrialCache

Method = Literal["joint", "race", "bisect", "grid"]


@dataclass(frozen=True)
class Search:
    """A search of the parameters' grids. Call it with a `TrialCache` to get the best point.

    Args:
        method: `joint` varies all parameters together, and the others one at a time.
        axes: The parameters, in the order in which they are searched.
        start: The value of each parameter until it is searched.
        get_cost: Maps a point to the maximum number of gradients per image.
        max_gradients: The total budget. `joint` spends it, and unset gives it that of `race`. A race stops early to
            meet it, and the other methods use fewer images.
        closing_steps: For `bisect`, the number of grid values to try afterwards on each side of the result.
        seed: The seed of the candidates of `joint`.

    Raises:
        InputError: If an argument is invalid, or the budget does not cover one image per candidate.
    """

    method: Method
    axes: Sequence[Axis]
    start: Point
    get_cost: Callable[[Point], int] = lambda point: 1  # noqa: E731
    max_gradients: int | None = None
    closing_steps: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise InputError(f"search must be joint, race, bisect or grid, not {self.method!r}.")
        validate_integer("closing_steps", self.closing_steps, minimum=0, maximum=MAX_AXIS_VALUES)
        if self.closing_steps and self.method != "bisect":
            raise InputError(f"closing_steps requires --search=bisect, not --search={self.method}.")
        if self.max_gradients is not None:
            name = "For this search to try each candidate on one image, max_gradients"
            validate_integer(name, self.max_gradients, self._cost_per_image)

    @cached_property
    def _max_candidate_cost(self) -> int:
        point = dict(self.start)
        for axis in self.axes:
            point[axis.name] = max(axis.values, key=lambda value: self.get_cost(point | {axis.name: value}))
        return self.get_cost(point)

    @property
    def _cost_per_image(self) -> int:
        if self.method == "joint":
            return self._max_candidate_cost * min(MIN_PASSES, count_grid_points(self.axes))
        return self._max_candidate_cost * sum(map(self._count_candidates, self.axes))

    def _create_joint_plan(self, image_count: int) -> JointPlan:
        if self.max_gradients is None:
            attack_count = max(MIN_PASSES, sum(get_race_budget(len(axis.values), image_count) for axis in self.axes))
        else:
            attack_count = self.max_gradients // self._max_candidate_cost
        return create_plan(self.axes, attack_count, image_count)

    def _count_candidates(self, axis: Axis) -> int:
        """Return the maximum number of candidates of `grid` or `bisect`, or the initial number of `race`."""
        if self.method == "bisect":
            return count_bisection_steps(axis) + 2 + 2 * self.closing_steps
        return len(axis.values) if self.method == "grid" else min(len(axis.values), INITIAL_CANDIDATE_COUNT)

    def count_usable_images(self, image_count: int) -> int:
        """Return how many of `image_count` images the budget allows the search to use."""
        if self.method == "joint":
            return self._create_joint_plan(image_count).image_count
        if self.method == "race" or self.max_gradients is None:
            return image_count
        return min(image_count, self.max_gradients // self._cost_per_image)

    def get_budgets(self, image_count: int) -> list[int]:
        """Return the maximum number of gradients for each axis, or for `joint` their total, given `image_count`."""
        cost = self._max_candidate_cost
        if self.method == "joint":
            return [math.prod(self._create_joint_plan(image_count)) * cost]
        if self.method != "race":
            return [self._count_candidates(axis) * self.count_usable_images(image_count) * cost for axis in self.axes]
        minimum = np.array([self._count_candidates(axis) for axis in self.axes]) * cost
        budgets = np.array([get_race_budget(len(axis.values), image_count) for axis in self.axes]) * cost
        if self.max_gradients is not None and budgets.sum() > self.max_gradients:
            surplus = (budgets - minimum) * ((self.max_gradients - minimum.sum()) / (budgets - minimum).sum())
            budgets = minimum + surplus.astype(int)
        return budgets.tolist()

    def __call__(
        self,
        cache: TrialCache,
        run_once: Callable[[Callable[[], Any]], Any] = operator.call,
        is_selected: Callable[[Point], bool] = lambda point: False,
    ) -> Point:
        """Run the search, record every trial in `cache`, and return the best point. See `run_joint_search`."""
        if self.method == "joint":
            plan = self._create_joint_plan(len(cache.order))
            return run_joint_search(self.axes, self.start, cache, plan, self.seed, run_once, is_selected)
        image_count = self.count_usable_images(len(cache.order))
        # Algorithm 1 holds the later parameters at their lower bounds.
        point = {axis.name: axis.values[0] for axis in self.axes} if self.method == "bisect" else dict(self.start)
        for axis, budget in zip(self.axes, self.get_budgets(len(cache.order)), strict=True):
            compute_score = partial(_compute_score, cache, point, axis.name, image_count)
            if self.method == "race":
                value = self._race_axis(cache, point, axis, budget)
            elif self.method == "grid":
                value = max(axis.values, key=compute_score)
            else:
                value = search_bisection(axis, compute_score, self.closing_steps)
            point = point | {axis.name: value}
        if not cache.count_scored_images(point):  # Algorithm 1 can end on a midpoint that it has not scored.
            cache.compute_scores(point, image_count, self.axes[-1].name)
        return point

    def _race_axis(self, cache: TrialCache, point: Point, axis: Axis, budget: int) -> Any:
        points = [point | {axis.name: value} for value in axis.values]
        costs = list(map(self.get_cost, points))
        best_index = run_race(
            len(points),
            len(cache.order),
            lambda index, count: cache.compute_scores(points[index], count, axis.name).margin,
            lambda index, count: max(0, count - cache.count_scored_images(points[index])) * costs[index],
            budget,
        )
        return axis.values[best_index]


def _compute_score(cache: TrialCache, point: Point, name: str, image_count: int, value: Any) -> tuple[float, float]:
    success, margin = cache.compute_scores(point | {name: value}, image_count, name)
    return float(success.mean()), float(margin.mean())
