"""The cache of a search's trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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


Objective = Callable[[Point, Sequence[int]], CandidateScores]
"""Maps a candidate and image indices to the candidate's scores on those images."""


class Job(NamedTuple):
    """A candidate, and the indices of the images to score it on."""

    point: Point
    indices: Sequence[int]


BatchObjective = Callable[[Sequence[Job]], Sequence[CandidateScores]]
"""Scores several jobs at once, which lets their images share batches."""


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
    parameters: list[str] = field(default_factory=list)

    @property
    def images(self) -> int:
        """The number of scored images."""
        return self.scores.success.shape[1]


class TrialCache:
    """The trials of one search, which uses either `compute_scores` or `add_jobs`.

    Args:
        objective: The function that scores a candidate.
        order: The image indices, in the order in which they are used.
        batch_objective: The function that scores several candidates. Unset means `objective` for each.
    """

    def __init__(
        self, objective: Objective, order: Sequence[int], *, batch_objective: BatchObjective | None = None
    ) -> None:
        self.batch_objective = batch_objective or (lambda jobs: [objective(*job) for job in jobs])
        self.objective, self.order = objective, list(order)
        self.trials: dict[frozenset[tuple[str, Any]], Trial] = {}

    def count_scored_images(self, point: Point) -> int:
        """Return the number of images on which `point` has cached scores."""
        trial = self.trials.get(frozenset(point.items()))
        return trial.images if trial else 0

    def _add_scores(self, job: Job, scores: CandidateScores) -> Trial:
        if trial := self.trials.get(key := frozenset(job.point.items())):
            trial.scores = CandidateScores(*map(np.hstack, zip(trial.scores, scores, strict=True)))
            trial.indices += job.indices
        return self.trials.setdefault(key, Trial(job.point, scores, list(job.indices)))

    def add_jobs(self, jobs: Sequence[Job], parameters: Sequence[str]) -> None:
        """Score `jobs`, whose pairs of candidate and image are all new, for the search of `parameters`."""
        for job, scores in zip(jobs, self.batch_objective(jobs), strict=True):
            self._add_scores(job, scores).parameters = list(parameters)

    def compute_scores(self, point: Point, image_count: int, parameter: str) -> CandidateScores:
        """Return the scores of `point` on the first `image_count` images, for the search of `parameter`."""
        if image_count > (cached_count := self.count_scored_images(point)):
            job = Job(point, self.order[cached_count:image_count])
            self._add_scores(job, self.objective(*job))
        trial = self.trials[frozenset(point.items())]
        if parameter not in trial.parameters:
            trial.parameters.append(parameter)
        return CandidateScores(*(array[:, :image_count] for array in trial.scores))
