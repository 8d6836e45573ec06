"""The paper's search of one parameter. It scores each candidate on every image."""

import math
from collections.abc import Callable
from typing import Any

from dpo_lightning.tuning.space import Axis

ScoreFunction = Callable[[Any], tuple[float, float]]
"""Maps a parameter value to its mean success rate and its mean margin, which breaks ties."""


def count_bisection_steps(axis: Axis) -> int:
    """Return the number of halvings that reduce `axis` to one value."""
    return math.ceil(math.log2(len(axis.values)))


def search_bisection(axis: Axis, compute_score: ScoreFunction, closing_steps: int = 0) -> Any:
    """Run the paper's Algorithm 1, and return the value that it selects.

    It compares only the endpoints of its interval, so it can discard an asymmetric peak. A discrete parameter is
    bisected over its grid indices, with the midpoint rounded towards the better endpoint.

    Args:
        axis: The parameter's grid.
        compute_score: The objective.
        closing_steps: The number of grid values to try afterwards on each side of the result (section 3.4).
    """
    values = axis.values
    low, high = (values[0], values[-1]) if axis.continuous else (0, len(values) - 1)

    def get_value(endpoint: Any) -> Any:
        return endpoint if axis.continuous else values[endpoint]

    for _ in range(count_bisection_steps(axis)):
        if compute_score(get_value(low)) > compute_score(get_value(high)):
            high = round((low + high) / 2, 10) if axis.continuous else (low + high) // 2
        else:
            low = round((low + high) / 2, 10) if axis.continuous else (low + high + 1) // 2
    result = get_value(low)
    if not closing_steps:
        return result
    below, above = [value for value in values if value < result], [value for value in values if value > result]
    return max([result, *below[-closing_steps:], *above[:closing_steps]], key=compute_score)
