"""`optimize`: find the parameters that transfer best, and compare them with a baseline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dpo_lightning.commands.finish import finish_run
from dpo_lightning.commands.holdout_comparison import run_holdout_comparison
from dpo_lightning.core.attack import Attack
from dpo_lightning.core.norms import Linf
from dpo_lightning.core.rng import create_rng
from dpo_lightning.engine.attack_run import get_run_config, get_search_config, open_attack_run
from dpo_lightning.engine.context import RunContext
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.distributed import launch_ranks
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.results import create_step_size_notes, write_results
from dpo_lightning.engine.runner import AttackJob, AttackRunner
from dpo_lightning.engine.trainer import Trainer
from dpo_lightning.exceptions import InputError, format_count
from dpo_lightning.files import write_csv, write_yaml
from dpo_lightning.metrics.intervals import compute_mean_rate
from dpo_lightning.models.fingerprint import has_same_behavior, is_same_model
from dpo_lightning.models.zoo import Zoo, ZooMember
from dpo_lightning.reporting.formatting import format_point, format_value
from dpo_lightning.reporting.plots import plot_search
from dpo_lightning.reporting.run import Run
from dpo_lightning.runs.config import get_attack_key
from dpo_lightning.runs.schema import (
    TRIAL_KEY_PREFIX,
    HoldoutSummary,
    ParameterEffect,
    SearchSummary,
    TrialResult,
)
from dpo_lightning.runs.summary import (
    Scores,
)
from dpo_lightning.tuning import CandidateScores, Job, Method, Search, TrialCache
from dpo_lightning.tuning.effects import estimate_effects
from dpo_lightning.tuning.space import (
    Axis,
    Point,
    apply_point,
    create_space,
    get_baseline_kind,
    get_current_point,
    select_baseline,
)

MIN_INFORMATIVE_IMAGES = 50
"""Below this image count, even a paired interval is wider than the gain from tuning."""
DECISIVE_MARGIN = 50.0
"""The magnitude of a missing margin in a search. The smooth score is then the success indicator."""


def _select_validation_members(context: RunContext, zoo: Zoo) -> list[ZooMember]:
    """Return the distinct black-box validation models, which define the search objective."""
    members = [member for member in context.plan.members if member.spec in zoo.specs["validation"]]
    members = [member for member in members if member.split == "validation"]
    if members and context.plan.proxies:
        raise InputError(
            "The validation zoo mixes models that have the victim's classes with models that have the surrogate's. "
            "Keep one kind in --zoo.validation."
        )
    members = [member for member in members or context.plan.proxies if not context.is_white_box(member.spec.label)]
    if not members:
        raise InputError(
            "A search needs a validation zoo with a model that is not the surrogate. Set --zoo.validation."
        )
    metadata = {
        spec.label: context.store.get_model_metadata(spec.label) for _, spec in [*context.plan.members, *members]
    }
    test_labels = [spec.label for spec in zoo.specs["test"] if spec.label in metadata]
    if overlap := [
        spec.label
        for _, spec in members
        if any(is_same_model(metadata[spec.label], metadata[label]) for label in test_labels)
    ]:
        raise InputError(
            f"The weights of {', '.join(overlap)} are in both the validation and the test zoo, so the test would "
            "overstate the gain. Keep each model in a single zoo."
        )
    distinct: list[ZooMember] = []
    for member in members:
        earlier = (metadata[spec.label] for _, spec in distinct if spec.defence == member.spec.defence)
        if not any(has_same_behavior(metadata[member.spec.label], other) for other in earlier):
            distinct.append(member)
    return distinct


def _split_runner(runner: AttackRunner, members: Sequence[ZooMember]) -> tuple[AttackRunner, AttackRunner]:
    """Return runners for the tuning images and for the results, which are the same images if none is held out.

    Each has its own image pool, so a transform that mixes images never shows a held-out image to the search.
    """
    context, images = runner.context, runner.context.images
    tuning_indices = [index for index in context.indices if images.ids[index] in images.tuning_ids]
    held_out_indices = [index for index in context.indices if images.ids[index] not in images.tuning_ids]
    tuning, closing = context.select_images(tuning_indices or held_out_indices), context.select_images(held_out_indices)
    models = [context.store.get_model_metadata(member.spec.label) for member in members]
    closing.images.tuned_on = images.tuned_on.extend(tuning.images.ids, tuning.images.digests, models)
    tuning = replace(tuning, goal=tuning.surrogate_goal) if context.plan.proxies else tuning
    return replace(runner, context=tuning), replace(runner, context=closing)


def _create_boundary_notes(axes: Sequence[Axis], best: Point, is_linf: bool) -> list[str]:
    ranges = {
        axis.name: " to ".join(format_value(axis.name, value, is_linf) for value in (axis.values[0], axis.values[-1]))
        for axis in axes
        if not isinstance(axis.values[0], str) and best[axis.name] in (axis.values[0], axis.values[-1])
    }
    names, flag = ", ".join(f"{name} ({text})" for name, text in ranges.items()), f"--space.{next(iter(ranges), '')}"
    return [f"Selected at the edge of its range: {names}. To search beyond it, widen {flag}."] if ranges else []


def _create_sample_size_notes(usable_count: int, is_budget_limited: bool) -> list[str]:
    if usable_count >= MIN_INFORMATIVE_IMAGES:
        return []
    hint = "--max_gradients" if is_budget_limited else "--data.source=nips17, or a higher --data.limit"
    return [
        f"{format_count(usable_count, 'tuning image')} cannot tell candidates apart, so noise dominates the selection. "
        f"Use more images with {hint}."
    ]


def _convert_scores(table: Sequence[Scores]) -> CandidateScores:
    success, margin = (np.stack([getattr(scores, name) for scores in table]) for name in ("success", "margin"))
    fallback = np.where(success, DECISIVE_MARGIN, -DECISIVE_MARGIN).astype(margin.dtype)
    return CandidateScores(success, np.where(np.isnan(margin), fallback, margin))


def _run_search(
    runner: AttackRunner, searcher: Search, base: Attack, candidates: Sequence[Attack], members: Sequence[ZooMember]
) -> tuple[Point, TrialCache]:
    """Return the best point, and the trials."""
    context = runner.context
    with runner.plan_phase("Searching", candidates, sum(searcher.get_budgets(len(context.images)))) as phase:

        def score_jobs(jobs: Sequence[Job]) -> list[CandidateScores]:
            attacks = [(apply_point(base, point), indices) for point, indices in jobs]
            attack_jobs = [AttackJob(attack, TRIAL_KEY_PREFIX + get_attack_key(attack), i) for attack, i in attacks]
            expected_progress = phase.bar.n + sum(len(i) * runner.model.count_gradients(item) for item, i in attacks)
            tables = runner.score_candidates(phase, attack_jobs, members)
            phase.bar.update(max(0, expected_progress - phase.bar.n))
            return list(map(_convert_scores, tables))

        def is_selected(point: Point) -> bool:
            key = get_attack_key(apply_point(base, point))
            return any(context.store.has_attack(key, image_id) for image_id in context.store.get_goal().ids)

        # Shuffle by ID and seed, so that the order of the files and classes cannot bias a search.
        order = sorted(context.indices, key=lambda i: create_rng(base.seed, context.images.ids[i], "order").random())
        trial_cache = TrialCache(score_jobs, order)
        return searcher(trial_cache, context.distributed.run_on_rank_zero, is_selected), trial_cache


def _summarize_effects(axes: Sequence[Axis], trial_cache: TrialCache, best: Point) -> dict[str, ParameterEffect]:
    summaries = {}
    for axis, effect in zip(axes, estimate_effects(axes, trial_cache, best), strict=True):
        curve = effect.differences.tolist()
        difference, low, high = curve[effect.worst_index]
        summaries[axis.name] = ParameterEffect(
            worst_value=axis.values[effect.worst_index], difference=difference, low=low, high=high, curve=curve
        )
    return summaries


def _summarize_trials(runner: AttackRunner, trial_cache: TrialCache, base: Attack, best: Point) -> list[dict[str, Any]]:
    """Return a row for each trial."""
    rows = []
    for number, trial in enumerate(trial_cache.trials.values(), 1):
        attack = apply_point(base, trial.point)
        gradient_count = runner.count_spent_gradients(attack, trial.indices, key_prefix=TRIAL_KEY_PREFIX)
        success, margin = trial.scores
        rate = compute_mean_rate(success)
        result = TrialResult(
            steps=attack.steps,
            images=trial.images,
            gradients=gradient_count,
            rate=rate.rate,
            low=rate.low,
            high=rate.high,
            margin=None if (abs(margin) == DECISIVE_MARGIN).any() else float(margin.mean()),
            best=trial.point == best,
        )
        rows.append({"trial": number, "searching": trial.parameters, **trial.point, **result})
    return rows


def optimize(
    model: TransferAttack | None = None,
    data: ImageData | None = None,
    zoo: Zoo | None = None,
    *,
    search: Method = "joint",
    tune: list[str] | str | None = None,
    space: dict[str, Any] | None = None,
    max_gradients: int | None = None,
    closing_steps: int = 0,
    output: str | Path | None = None,
    trainer: Trainer | None = None,
    holdout: float = 0.5,
    overwrite: bool = False,
) -> Run:
    """Find the parameters with the best mean success rate on the validation zoo (DPO).

    Args:
        model: The surrogate and the attack to tune. Unset means BSR on ResNet-50.
        data: The clean images. Unset means the bundled samples.
        zoo: The validation models to tune on, and the other models to score on. Unset means the compact zoos.
        search: joint fits one response surface to all parameters. race tunes one at a time, and drops inferior
            candidates early. grid and bisect are the paper's methods.
        tune: The parameters to search, in order. Unset means those of every component. There are also
            step_size, decay, loss, and copies, which trades against steps at a fixed number of gradients.
        space: Values for a parameter, as in --space.degrees=20..80, 20..80:10 or [20,40]. A single value fixes it.
        max_gradients: Gradient budget of the search, excluding the closing comparison. joint spends all of it.
        closing_steps: After bisect, also try this many grid values on each side of its result.
        output: The run directory. Unset means a directory under runs/, named after the settings.
        trainer: The devices. Unset means one, or those of a launcher.
        holdout: The fraction of the images that the search never sees, and that the results cover. 0 is the
            paper's protocol, which tunes and reports on the same images.
        overwrite: Whether to replace an earlier run in `output`.

    Returns:
        The finished run, with the tuned attack's held-out images. `Run.best` holds the parameters.

    Raises:
        InputError: If the settings, data or models are invalid, or `output` holds another run.

    Examples:
        ```python
        print(dpo.optimize(dpo.TransferAttack("resnet50.a1_in1k"), dpo.ImageData("nips17", limit=200)).best)
        ```
    """
    model, data, zoo = model or TransferAttack(), data or ImageData(), zoo or Zoo()
    if isinstance(holdout, bool) or not isinstance(holdout, int | float) or not 0 <= holdout < 1:
        raise InputError(f"holdout must be a fraction of at least 0 and below 1, such as 0.5, not {holdout!r}.")
    configured, data = model.get_momentum_attack(), data.split_for_search(holdout)
    tune = tune.split(",") if isinstance(tune, str) else tune
    base, axes = create_space(configured, tune, space or {})
    baseline = select_baseline(configured)
    start = {axis.name: get_current_point(baseline)[axis.name] for axis in axes}
    searcher = Search(
        search,
        axes,
        start,
        lambda point: model.count_gradients(apply_point(base, point)),
        max_gradients,
        closing_steps,
        seed=base.seed,
    )
    options = {"search": search, "tune": tune, "space": space, "max_gradients": max_gradients}
    config = get_search_config(model, data, zoo, options | {"closing_steps": closing_steps, "holdout": holdout})
    with (
        launch_ranks(trainer) as distributed,
        open_attack_run(
            distributed, "optimize", model, data, zoo, output, config=config, overwrite=overwrite
        ) as runner,
    ):
        members = _select_validation_members(runner.context, zoo)
        tuning_runner, closing_runner = _split_runner(runner, members)
        context, tuning_ids = closing_runner.context, tuning_runner.context.images.sorted_ids
        image_count = len(tuning_ids)
        candidates = [apply_point(base, {axis.name: value}) for axis in axes for value in axis.values]
        usable_count = searcher.count_usable_images(image_count)
        planned_gradients = sum(searcher.get_budgets(image_count))
        runner.start_run(candidates)
        distributed.progress.write_message(
            f"Searching {', '.join(start)} by {search}, from {apply_point(base, start).describe()}.\n"
            f"Planned: at most {planned_gradients:,} gradients on {format_count(usable_count, 'tuning image')}, "
            f"and {2 * len(context.images) * model.count_gradients(baseline):,} for the closing comparison "
            f"on {format_count(len(context.images), 'held-out image') if holdout else 'the same images'}."
        )
        notes = _create_sample_size_notes(usable_count, is_budget_limited=image_count >= MIN_INFORMATIVE_IMAGES)
        for note in notes:
            distributed.progress.write_message(note)
        best, trial_cache = _run_search(tuning_runner, searcher, base, candidates, members)
        distributed.progress.write_message(f"Selected {format_point(best, isinstance(base.norm, Linf))}.")
        tuned = apply_point(base, best)
        comparison = run_holdout_comparison(closing_runner, tuned, baseline)

        def write_files() -> None:
            trials = _summarize_trials(tuning_runner, trial_cache, base, best)
            closing = {
                get_attack_key(attack): closing_runner.count_spent_gradients(attack, context.indices)
                for attack in (tuned, baseline)
            }
            summary = closing_runner.create_summary(tuned, sum(trial["gradients"] for trial in trials))
            summary["closing_gradients"] = sum(closing.values())
            summary["holdout"] = HoldoutSummary(
                fraction=holdout,
                tuning_images=image_count,
                held_out_images=len(context.images) if holdout else 0,
                tuning_ids=tuning_ids,
            )
            summary["search"] = SearchSummary(
                method=search,
                best=best,
                baseline=get_baseline_kind(baseline),
                official=baseline.describe(),
                is_official=len(closing) == 1,
                space={axis.name: list(axis.values) for axis in axes},
                planned_gradients=planned_gradients,
                trials=trials,
                comparison=comparison,
            )
            summary["notes"] += create_step_size_notes([tuned])
            summary["notes"] += notes + _create_boundary_notes(axes, best, isinstance(base.norm, Linf))
            path = context.directory.path
            write_csv(path / "trials.csv", (trial | {"searching": " ".join(trial["searching"])} for trial in trials))
            best_config = context.resolve_config(get_run_config(model, data, zoo, tuned))
            best_config["data"]["tuned_on"] = context.images.tuned_on.serialize()
            write_yaml(path / "best.yaml", best_config)
            if search == "joint":
                summary["search"]["effects"] = _summarize_effects(axes, trial_cache, best)
            plot_search(summary["search"], context.directory.figures, isinstance(base.norm, Linf))
            write_results(context, summary, get_attack_key(tuned))

        return finish_run(context, write_files)
