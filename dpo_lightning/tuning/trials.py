"""The cache of a search's trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpo_lightning.tuning.space import Point


class CandidateScores(NamedTuple):
    """A candidate's scores.

    Attributes:
        success: Whether the attack succeeded, (models, images).
        margin: The logit distance past the decision boundary, (models, images).
    """

    success: np.ndarray
    margin: np.ndarray


class Job(NamedTuple):
    """A candidate, and the indices of the images to score it on."""

    point: Point
    indices: Sequence[int]


Objective = Callable[[Sequence[Job]], Sequence[CandidateScores]]
"""Maps jobs to their scores. It takes several at once, which lets their images share batches."""


@dataclass
class Trial:
    """One candidate and its scores.

    Attributes:
        point: The candidate's parameter values.
        scores: Its scores.
        indices: The image of each column of `scores`.
        parameters: The parameters whose search requested it.
    """

    point: Point
    scores: CandidateScores
    indices: list[int]
    parameters: list[str]

    @property
    def images(self) -> int:
        """The number of scored images."""
        return self.scores.success.shape[1]


class TrialCache:
    """The trials of one search.

    Args:
        objective: The function that scores candidates.
        order: The image indices, in the order in which they are used.
    """

    def __init__(self, objective: Objective, order: Sequence[int]) -> None:
        self.objective, self.order = objective, list(order)
        self.trials: dict[frozenset[tuple[str, Any]], Trial] = {}

    def count_scored_images(self, point: Point) -> int:
        """Return the number of images on which `point` has cached scores."""
        trial = self.trials.get(frozenset(point.items()))
        return trial.images if trial else 0

    def add_jobs(self, jobs: Sequence[Job], parameters: Sequence[str]) -> None:
        """Score `jobs`, whose pairs of candidate and image are all new, for the search of `parameters`."""
        for (point, indices), scores in zip(jobs, self.objective(jobs), strict=True):
            if trial := self.trials.get(key := frozenset(point.items())):
                trial.scores = CandidateScores(*map(np.hstack, zip(trial.scores, scores, strict=True)))
                trial.indices += indices
            else:
                self.trials[key] = Trial(point, scores, list(indices), list(parameters))

    def compute_scores(self, point: Point, image_count: int, parameter: str) -> CandidateScores:
        """Return the scores of `point` on the first `image_count` images, for the search of `parameter`."""
        if image_count > (cached_count := self.count_scored_images(point)):
            self.add_jobs([Job(point, self.order[cached_count:image_count])], [parameter])
        trial = self.trials[frozenset(point.items())]
        if parameter not in trial.parameters:
            trial.parameters.append(parameter)
        return CandidateScores(*(array[:, :image_count] for array in trial.scores))
