"""Replay the searches on recorded per-image margins, beside Optuna's samplers at the same cost.

`tables.npz` holds margins, (values, models, images), from the sweep in `recording.yaml`, and `record_grids.py` records
`grid_*.npz`. The joint search's constants were chosen on `DEVELOPMENT_TABLES` and on synthetic surfaces, and the
race's on none of these tables. Anyone who tunes them on the others must record new tables to judge on.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna
from printing import print_header, print_row
from record_grids import create_grid, get_table_path

import dpo_lightning as dpo
from dpo_lightning.tuning import CandidateScores, Search, TrialCache
from dpo_lightning.tuning.effects import estimate_effects
from dpo_lightning.tuning.joint import find_nearest_index
from dpo_lightning.tuning.race import compute_smooth_scores
from dpo_lightning.tuning.space import Axis, get_current_point, with_official_values

TABLES = Path(__file__).with_name("tables.npz")
DEVELOPMENT_TABLES = ("Noise T=2", "Resize T=8")
EVALUATION_TABLES = ("Noise T=8", "Resize T=2")


class Problem(NamedTuple):
    """A grid of `sizes`. `get_margins` maps value indices to (models, images), and `start` has the official ones."""

    sizes: tuple[int, ...]
    get_margins: Callable
    start: tuple[int, ...]
    best_rate: float

    @property
    def image_count(self):
        return self.get_margins(self.start).shape[1]

    def compute_rate(self, point):
        return (self.get_margins(tuple(point.values())) > 0).mean()

    def create_cache(self, seed):
        def compute_objective(point, indices):
            margins = self.get_margins(tuple(point.values()))[:, indices]
            return CandidateScores(margins > 0, margins)

        order = np.random.default_rng(seed).permutation(self.image_count).tolist()
        return TrialCache(lambda jobs: [compute_objective(*job) for job in jobs], order)

    def create_search(self, method, **options):
        axes = [Axis(str(number), tuple(range(size))) for number, size in enumerate(self.sizes)]
        return Search(method, axes, {str(number): index for number, index in enumerate(self.start)}, **options)

    def get_budget(self, saving):
        """Return the attacks that are `saving` times fewer than the full grid's. None means the race's budget."""
        if saving is None:
            return sum(self.create_search("race").get_budgets(self.image_count))
        return math.prod(self.sizes) * self.image_count // saving


def record_tables(run):
    tables = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for result in dpo.Run(run).results():
        # Rounding must not carry a margin across zero.
        margin = max(abs(float(result["margin"])), 1e-3) * (1 if result["success"] == "1" else -1)
        tables[f"{result['transform']} T={result['steps']}"][result["value"]][result["model"]].append(margin)
    arrays = {name: [list(models.values()) for models in table.values()] for name, table in tables.items()}
    np.savez_compressed(TABLES, **{name: np.array(array, np.float16) for name, array in arrays.items()})


def create_problem(margins, start=(0,)):
    margins = margins.astype(float)
    return Problem(margins.shape[:-2], margins.__getitem__, start, (margins > 0).mean((-1, -2)).max())


def load_grid(name):
    _, attack, axes = create_grid(name)
    official = get_current_point(with_official_values(attack))
    start = tuple(find_nearest_index(axis, official[axis.name]) for axis in axes)
    return create_problem(np.load(get_table_path(name))["margins"], start)


def create_simulator():
    """Combine all one-parameter tables and BSR's into a simulator of eight parameters, which is no real attack.

    A margin is the tables' mean for its image and model, plus each table's deviation from its own mean, over the root
    of their number. The best rate is that of coordinate ascent from 20 starts.
    """
    tables = [table.astype(float) for table in (*np.load(TABLES).values(), np.load(get_table_path("bsr"))["margins"])]
    means = [table.mean(tuple(range(table.ndim - 2))) for table in tables]
    deviations = [(table - mean) / math.sqrt(len(tables)) for table, mean in zip(tables, means, strict=True)]
    sizes, level = tuple(size for table in tables for size in table.shape[:-2]), np.mean(means, 0)

    def get_margins(point):
        return level + deviations[-1][point[-2:]] + sum(map(np.ndarray.__getitem__, deviations[:-1], point))

    def compute_rate(point):
        return (get_margins(point) > 0).mean()

    def find_local_maximum(point):
        for _, axis in product(range(4), range(len(sizes))):
            point = max(((*point[:axis], i, *point[axis + 1 :]) for i in range(sizes[axis])), key=compute_rate)
        return compute_rate(point)

    best_rate = max(map(find_local_maximum, np.random.default_rng(0).integers(sizes, size=(20, len(sizes)))))
    return Problem(sizes, get_margins, tuple(size // 2 for size in sizes), best_rate)


def run_search(method, problem, cache, seed, saving=None, **options):
    budget = saving and problem.get_budget(saving)
    return problem.create_search(method, max_gradients=budget, seed=seed, **options)(cache)


def run_optuna(sampler, problem, cache, seed, saving=None, trial_count=None, pruner=optuna.pruners.NopPruner):
    """Run a sampler on the smooth score, until the budget is spent. Cached scores cost nothing.

    With `trial_count`, that many candidates share the budget. Otherwise samples double, to half of the images.
    """
    budget, image_count, scores = problem.get_budget(saving), len(cache.order), {}
    sizes = [min(image_count, budget // trial_count)] if trial_count else [image_count >> n for n in (4, 3, 2, 1)]
    study = optuna.create_study(direction="maximize", sampler=sampler(seed=seed, n_startup_trials=5), pruner=pruner())

    def compute_objective(trial):
        nonlocal budget
        point = {str(number): trial.suggest_int(str(number), 0, size - 1) for number, size in enumerate(problem.sizes)}
        key = tuple(point.items())
        for count in sizes:
            if (cost := max(0, count - cache.count_scored_images(point))) > budget:
                raise optuna.TrialPruned
            budget -= cost
            margins = cache.compute_scores(point, count, "").margin
            score = compute_smooth_scores(margins).mean()
            scores[key] = max(scores.get(key, (0, 0)), (count, score))
            trial.report(score, count)
            if trial.should_prune():
                raise optuna.TrialPruned
        return score

    for _ in range(2 * (trial_count or 30)):
        if budget >= sizes[0]:
            study.optimize(compute_objective, n_trials=1)
    return dict(max(scores, key=scores.get))


def replay_search(search, problem, seed):
    """Return the number of attacks that the search runs, and its regret in percentage points."""
    cache = problem.create_cache(seed)
    rate = problem.compute_rate(search(problem, cache, seed))
    return sum(trial.images for trial in cache.trials.values()), 100 * (problem.best_rate - rate)


def measure_coverage(problems, seed_count):
    """Return how often the interval of a joint search's effect holds the difference on the whole table."""
    hits = []
    for problem, seed in product(problems, range(seed_count)):
        search, cache = problem.create_search("joint", seed=seed), problem.create_cache(seed)
        best = search(cache)
        for axis, effect in zip(search.axes, estimate_effects(search.axes, cache, best), strict=True):
            _, low, high = effect.differences[effect.worst_index]
            difference = problem.compute_rate(best) - problem.compute_rate(best | {axis.name: effect.worst_index})
            hits.append(low <= difference <= high)
    return np.mean(hits)


def format_cell(search, problems, seed_count):
    """Return the mean attack count, and the mean regret with its standard error over the orders of the images."""
    results = np.mean([[replay_search(search, item, seed) for seed in range(seed_count)] for item in problems], 0)
    attack_count, regret = results.mean(0)
    return f"{attack_count:,.0f}: {regret:.2f} ± {results[:, 1].std(ddof=1) / math.sqrt(seed_count):.2f}"


JOINT, RACE = partial(run_search, "joint"), partial(run_search, "race")
TPE, GP = (partial(run_optuna, sampler) for sampler in (optuna.samplers.TPESampler, optuna.samplers.GPSampler))
PRUNED_TPE = partial(TPE, pruner=lambda: optuna.pruners.SuccessiveHalvingPruner(12, 2))
ONE_PARAMETER_SEARCHES = {
    "joint, 20 times cheaper": partial(JOINT, saving=20),
    "race, 20 times cheaper": partial(RACE, saving=20),
    "joint": JOINT,
    "race": RACE,
    "TPE, successive halving": PRUNED_TPE,
    "bisect": partial(run_search, "bisect"),
}
BSR_SEARCHES = {
    "joint, 40 times cheaper": partial(JOINT, saving=40),
    "race, 40 times cheaper": partial(RACE, saving=40),
    "joint": JOINT,
    "race": RACE,
    "bisect": partial(run_search, "bisect"),
    "grid": partial(run_search, "grid"),
}
EIGHT_PARAMETER_SEARCHES = {"joint": JOINT, "race": RACE, "TPE, successive halving": PRUNED_TPE} | {
    f"{name}, {count} trials": partial(search, trial_count=count)
    for (name, search), count in product({"TPE": TPE, "GP": GP}.items(), (20, 40))
}


def create_comparison(name):
    """Return the searches of a comparison, and the problems that each column averages."""
    if name == "one":
        tables = np.load(TABLES)
        columns = {name: [create_problem(tables[name])] for name in EVALUATION_TABLES}
        return ONE_PARAMETER_SEARCHES, columns | {
            "both": [problem for (problem,) in columns.values()],
            "BlockShuffle": [create_problem(table) for name, table in tables.items() if "BlockShuffle" in name],
            "development": [create_problem(tables[name]) for name in DEVELOPMENT_TABLES],
        }
    problem = create_simulator() if name == "simulator" else load_grid(name)
    return BSR_SEARCHES if name == "bsr" else EIGHT_PARAMETER_SEARCHES, {name: [problem]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["one", "bsr", "eight", "simulator"], nargs="?", default="one")
    parser.add_argument("--record", metavar="RUN", help="first rebuild tables.npz from a sweep's directory")
    parser.add_argument("--seeds", type=int, default=100, help="the number of image permutations")
    parser.add_argument("--only", default="", help="replay only the searches whose names start with this")
    options = parser.parse_args()
    if options.record:
        record_tables(options.record)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    searches, columns = create_comparison(options.comparison)
    print("Each cell: the mean number of attacks, and the mean regret in points with its standard error.")
    print_header("search", *columns)
    for name, search in searches.items():
        if name.startswith(options.only):
            print_row(name, *(format_cell(search, problems, options.seeds) for problems in columns.values()))
    if "coverage".startswith(options.only):
        coverages = [measure_coverage(problems, options.seeds) for problems in columns.values()]
        print_row("coverage of the effects' intervals", *(f"{coverage:.0%}" for coverage in coverages))


if __name__ == "__main__":
    main()
