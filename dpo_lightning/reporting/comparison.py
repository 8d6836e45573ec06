"""Comparison of runs on the images and black-box models that they share, and the table in the paper's layout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpo_lightning.exceptions import InputError, format_count
from dpo_lightning.metrics.intervals import (
    Difference,
    compute_mean_rate,
    compute_paired_difference,
    compute_rate_difference,
)
from dpo_lightning.metrics.patterns import format_difference
from dpo_lightning.reporting.formatting import (
    format_rate,
    format_surrogate,
    get_effect_name,
    get_norm_name,
    is_scored_on_tuning_images,
    select_headline_zoo,
)
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.stored_scores import restore_scores
from dpo_lightning.reporting.tables import Table
from dpo_lightning.runs.directory import RunDirectory
from dpo_lightning.runs.summary import (
    Scores,
    find_equivalent,
    group_black_box_scores,
    stack_effects,
    summarize_models,
    summarize_zoos,
)


class PairingError(InputError):
    """The runs have no common images, victims or goal."""


class _Entry(NamedTuple):
    """A run's `table` on the shared images, and its maximum `gradients` per image, which is 0 if unknown."""

    name: str
    summary: Mapping[str, Any]
    table: list[Scores]
    gradients: int


def get_run_names(runs: Sequence[Run]) -> list[str]:
    """Return each run's directory name. A name that occurs more than once is followed by the run's number.

    A run of `benchmark` is named `<surrogate>/<settings>/seed-<seed>`, since its own directory says only the seed.
    """
    paths = [run.path.resolve() for run in runs]
    names = ["/".join(path.parts[-3:]) if path.match("runs/*/*/seed-*") else path.name for path in paths]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _find_shared_ids(runs: Sequence[Run]) -> list[str]:
    digests = [{image.id: image.digest for image in RunDirectory(run.path).read_manifest().images} for run in runs]
    ids = list(digests[0])
    for run, run_digests in zip(runs, digests, strict=True):
        if "sweep" in run.summary:
            raise InputError(f"{run.path} is a sweep, which has no single rate to compare. Report it separately.")
        ids = [image_id for image_id in ids if image_id in run_digests]
        if not ids or any(run_digests[image_id] != digests[0][image_id] for image_id in ids):
            raise PairingError(
                f"{run.path} was made on different images than the runs before it, so they cannot be paired. "
                "Report them separately."
            )
    return sorted(ids)


def _load_entries(runs: Sequence[Run]) -> list[_Entry]:
    ids, entries, criteria = _find_shared_ids(runs), [], []
    for name, run in zip(get_run_names(runs), runs, strict=True):
        rows = run.results()
        goals = {row["image"]: (row["label"], row["target"]) for row in rows}
        if goals:
            criteria.append((run.summary["data"]["labels"], [goals[image_id] for image_id in ids]))
        if criteria and criteria[-1] != criteria[0]:
            raise PairingError(
                f"{runs[0].path} and {run.path} have different labels or targets, so their success criteria differ. "
                "Report them separately."
            )
        records = RunDirectory(run.path).read_store().get_attacks(run.summary["key"], ids) if len(runs) > 1 else []
        gradients = max((record.gradients for record in records), default=0)
        entries.append(_Entry(name, run.summary, restore_scores(run.summary, rows, ids), gradients))
    return entries


def _match_models(entries: Sequence[_Entry]) -> dict[str, list[list[Scores]]]:
    """Return, by zoo, each run's scores on the models that are black-box members of that zoo in every run."""
    zoos_by_run, matched = [group_black_box_scores(entry.table) for entry in entries], {}
    for zoo, members in zoos_by_run[0].items():
        matches = [[find_equivalent(scores, zoos.get(zoo, [])) for zoos in zoos_by_run] for scores in members]
        if complete := [list(filter(None, match)) for match in matches if all(match)]:
            matched[zoo] = [list(column) for column in zip(*complete, strict=True)]
    return matched


def create_shared_summaries(runs: Sequence[Run]) -> list[Mapping[str, Any]]:
    """Return each run's summary, with its rates on the shared images and its means over the shared models."""
    entries = _load_entries(runs)
    tables_by_zoo, summaries = _match_models(entries), list[Mapping[str, Any]]()
    for index, entry in enumerate(entries):
        zoos = summarize_zoos([scores for tables in tables_by_zoo.values() for scores in tables[index]])
        summaries.append({**entry.summary, "models": summarize_models(entry.table), "zoos": zoos})
    return summaries


def format_budget(summary: Mapping[str, Any]) -> str:
    """Return the norm and ε. Third-party images have their stated ε, or else their measured L∞."""
    if "attack" not in summary:
        return f"L∞ {summary['settings'].get('epsilon') or f'{summary["perturbation"]["linf"]}/255'}"
    return f"{get_norm_name(summary)} {summary['attack']['epsilon']}"


def _find_mismatch(entry: _Entry, reference: _Entry, difference: Difference) -> str | None:
    """Return why two runs cannot be ranked, or None. A lead at an equal or lower cost is a valid ranking."""
    budget, reference_budget = format_budget(entry.summary), format_budget(reference.summary)
    if budget != reference_budget:
        return f"the budgets differ ({budget} and {reference_budget})"
    for item in (entry, reference):
        if is_scored_on_tuning_images(item.summary):
            return f"{item.name} was tuned on these images"
    leader, other = (entry, reference) if difference.difference > 0 else (reference, entry)
    if difference.is_significant and leader.gradients > other.gradients > 0:
        costs = f"{leader.gradients} gradients per image and {other.gradients}"
        return f"{leader.name} has the higher rate at a higher cost ({costs})"
    return None


def _describe_difference(difference: Difference) -> str:
    if not difference.is_significant:
        return "no difference is shown, as the interval holds zero"
    return "stronger" if difference.low > 0 else "weaker"


def _format_cost(summary: Mapping[str, Any]) -> str:
    attack = summary.get("attack")
    return f"{attack['steps']} × {attack['copies']}" if attack else "unknown"


def _stack_successes(table: Sequence[Scores]) -> np.ndarray:
    return np.stack([scores.success for scores in table])


def compare_runs(runs: Sequence[Run]) -> tuple[str, Table]:
    """Compare each run with the first, paired by image.

    Returns:
        A headline and a table.

    Raises:
        InputError: If a run is a sweep, if the labels or targets differ, or if no image or black-box model is common.
    """
    entries = _load_entries(runs)
    if not (tables_by_zoo := _match_models(entries)):
        raise PairingError("These runs share no black-box model. Score them on the same zoo with `evaluate`.")
    reference, effect_name, rows, sentences = entries[0], get_effect_name(entries[0].summary), [], []
    for zoo, tables in tables_by_zoo.items():
        successes, effects = list(map(_stack_successes, tables)), list(map(stack_effects, tables))
        eligible = np.all([mask for _, mask in effects], 0)
        for entry, success, (effect, _) in zip(entries, successes, effects, strict=True):
            difference = compute_rate_difference(effect, effects[0][0], eligible)
            mismatch = _find_mismatch(entry, reference, difference)
            if entry is reference:
                success_text = effect_text = verdict = "the reference"
            else:
                success_text = format_difference(compute_paired_difference(success.mean(0), successes[0].mean(0)))
                effect_text = format_difference(difference)
                verdict = f"not ranked, since {mismatch}" if mismatch else _describe_difference(difference)
            rows.append(
                [
                    entry.name,
                    f"{zoo}, mean of {len(success)}",
                    format_rate(compute_mean_rate(success)._asdict(), counts=False),
                    success_text,
                    "{linf}, {rms:.1f}".format_map(entry.summary["perturbation"]),
                    _format_cost(entry.summary),
                    format_rate(compute_mean_rate(effect, eligible)._asdict(), counts=False),
                    effect_text,
                    verdict,
                ]
            )
            if entry is not reference and zoo == select_headline_zoo(tables_by_zoo):
                sentences.append(
                    f"{entry.name} is not ranked against {reference.name}, since {mismatch}."
                    if mismatch
                    else f"By the {effect_name} on the {zoo} zoo, {entry.name} is {effect_text} against "
                    f"{reference.name}: {verdict}."
                )
    header = [
        "run",
        "zoo",
        "success",
        "paired difference",
        "L∞, RMS",
        "T × N",
        effect_name,
        "its difference",
        "verdict",
    ]
    images = format_count(len(reference.table[0].success), "image")
    title = f"Against the first run, on the {images} and the black-box models that all runs share"
    return " ".join(sentences), Table(title, header, rows)


def _get_column_name(scores: Scores, namesakes: list[Scores]) -> str:
    """Return a model's name, numbered if an earlier run has another model of that name. Extends `namesakes`."""
    if (match := find_equivalent(scores, namesakes)) is None:
        namesakes.append(match := scores)
    index = namesakes.index(match)
    return f"{scores.model} ({index + 1})" if index else scores.model


def create_success_table(runs: Sequence[Run]) -> Table:
    """Create a table like the paper's Tables 3 to 6, with a row per run. `*` marks a white-box model.

    Every cell is over the shared images, and each `AVG` over the zoo's models that are black-box in every run.
    """
    entries = _load_entries(runs)
    tables_by_zoo = _match_models(entries)
    cells: dict[str, dict[int, str]] = {}
    namesakes: dict[str, list[Scores]] = {}
    for zoo in dict.fromkeys(scores.zoo for entry in entries for scores in entry.table):
        for index, entry in enumerate(entries):
            for scores in (scores for scores in entry.table if scores.zoo == zoo):
                column = cells.setdefault(_get_column_name(scores, namesakes.setdefault(scores.model, [])), {})
                column[index] = f"{100 * scores.success.numpy().mean():.1f}{'*' if scores.white_box else ''}"
        for index, table in enumerate(tables_by_zoo.get(zoo, [])):
            cells.setdefault(f"AVG {zoo}", {})[index] = f"{100 * _stack_successes(table).mean(1).mean():.1f}"
    rows = [
        [format_surrogate(entry.summary), entry.summary.get("attack", {}).get("description", entry.name)]
        + [column.get(index, "") for column in cells.values()]
        for index, entry in enumerate(entries)
    ]
    return Table("Success rates (%)", ["Surrogate", "Attack", *cells], rows)
