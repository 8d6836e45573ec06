"""`report`: a self-contained HTML page, and its tables as files."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from dpo_lightning.exceptions import InputError, format_bullet_list
from dpo_lightning.reporting.comparison import (
    PairingError,
    compare_runs,
    create_shared_summaries,
    create_success_table,
    get_run_names,
)
from dpo_lightning.reporting.export import export_table, find_foreign_files
from dpo_lightning.reporting.formatting import (
    format_point,
    format_rate,
    get_effect_name,
    get_robust_accuracy_name,
    has_linf_norm,
)
from dpo_lightning.reporting.gallery import Gallery, encode_figure
from dpo_lightning.reporting.headline import describe_run, format_headline
from dpo_lightning.reporting.overview import create_overview, describe_threat_model, list_limits
from dpo_lightning.reporting.page_file import is_unedited_page, write_page
from dpo_lightning.reporting.parameters import create_parameters_table
from dpo_lightning.reporting.redaction import PathRedactor
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.stored_scores import complete_summary
from dpo_lightning.reporting.tables import Table, create_rates_table, create_tables
from dpo_lightning.runs.config import hash_config

MAX_GALLERY_IMAGES = 12
"""The number of images on a page, which its runs divide among them."""
FIGURE_CAPTIONS = {
    "search": "The mean success rate on the validation zoo, against each parameter.",
    "magnitude": "Success rate and KL divergence against each transform's magnitude.",
    "models": "Success rate for each model.",
    "decay": "The Concentric Decay Model: success rate against KL divergence.",
    "example": "One image across magnitudes.",
}


def _get_summary(run: Run) -> Mapping[str, Any]:
    return complete_summary(run.summary, run.results)


def _create_trials_table(search: Mapping[str, Any], is_linf: bool) -> Table:
    rows = [
        [
            format_point({name: trial[name] for name in search["best"]}, is_linf)
            + (" (chosen)" if trial["best"] else ""),
            f"{trial['images']:,}",
            f"{trial['gradients']:,}",
            format_rate(trial, counts=False),
        ]
        for trial in search["trials"]
    ]
    return Table("In the order tried", ["candidate", "images", "gradients", "validation success"], rows)


def _create_section(
    run: Run, summary: Mapping[str, Any], name: str, image_count: int, redactor: PathRedactor
) -> dict[str, Any]:
    gallery = None if "sweep" in run.summary else Gallery(run)
    config_path = shlex.quote(f"{run.path.resolve().name}/config.yaml")
    captions = FIGURE_CAPTIONS
    if "robustness" in summary.get("sweep", {}):
        captions = {"magnitude": f"{get_robust_accuracy_name(summary).capitalize()} against the budget ε."}
    return {
        "name": name,
        "summary": summary,
        "threat_model": describe_threat_model(summary),
        "description": describe_run(summary),
        "headline": format_headline(summary),
        "effect_name": get_effect_name(summary),
        "notes": [redactor.redact_note(note) for note in summary["notes"]],
        "scored_models": [model for model in summary["models"] if "success" in model],
        "tables": create_tables(summary),
        "figures": [(captions.get(path.stem.split("-")[0], path.stem), encode_figure(path)) for path in run.figures],
        "trials": _create_trials_table(summary["search"], has_linf_norm(summary)) if "search" in summary else None,
        "perturbation": gallery.create_perturbation_table() if gallery else None,
        "cards": gallery.create_cards(image_count) if gallery else [],
        "command": f"dpo-lightning {summary['command']} --config {config_path}",
        "settings": yaml.safe_dump(redactor.redact_value(summary["settings"]), sort_keys=False, allow_unicode=True),
    }


def _render_page(runs: Sequence[Run], headline: str, comparison: Table | None, parameters: Table | None) -> str:
    redactor, image_count = PathRedactor(run.summary for run in runs), max(1, MAX_GALLERY_IMAGES // len(runs))
    names = get_run_names(runs)
    summaries = create_shared_summaries(runs) if comparison else list(map(_get_summary, runs))
    sections = [_create_section(*items, image_count, redactor) for items in zip(runs, summaries, names, strict=True)]
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, finalize=redactor.redact_value
    )
    threat_models = list(dict.fromkeys(map(describe_threat_model, summaries)))
    return environment.get_template("report.html").render(
        headline=headline,
        comparison=comparison,
        parameters=parameters,
        threat_model=threat_models[0] if len(threat_models) == 1 else None,
        overview=None if len(runs) > 1 else create_overview(runs[0], summaries[0]),
        limits=list(dict.fromkeys(limit for summary in summaries for limit in list_limits(summary))),
        runs=sections,
    )


def _get_page_path(runs: Sequence[Run], output: str | Path | None) -> Path:
    if output is None and len(runs) == 1:
        return runs[0].path / "report.html"
    if output is None:
        key = hash_config([str(run.path.resolve()) for run in runs])[:8]
        return runs[0].path.resolve().with_name(f"comparison-{key}") / "report.html"
    path = Path(output).expanduser()
    return path if path.suffix.lower() in (".html", ".htm") else path / "report.html"


def _select_exported_tables(runs: Sequence[Run], comparison: Table | None) -> dict[str, Table]:
    if len(runs) > 1 and comparison is None:
        return {}
    summary = _get_summary(runs[0])
    if "robustness" in summary.get("sweep", {}):
        return {"robustness": create_tables(summary)[0]}
    if "sweep" in summary:
        return dict(zip(("optima", "pattern1", "pattern2", "pattern3"), create_tables(summary), strict=False))
    details = {"comparison": comparison} if comparison else {"rates": create_rates_table(summary)}
    return {"success": create_success_table(runs), **details}


def _validate_output_paths(page_path: Path, table_directory: Path, tables: Mapping[str, Table]) -> None:
    directories = [table_directory, *table_directory.parents]
    collisions = [path for path in directories if os.path.lexists(path) and not path.is_dir()]
    if os.path.lexists(page_path) and not is_unedited_page(page_path):
        collisions.append(page_path)
    for name, table in tables.items():
        collisions += find_foreign_files(table, table_directory, name)
    if collisions:
        raise InputError(
            "The report would overwrite files that were edited, or that no report wrote. "
            f"Move them, or choose another --output:{format_bullet_list(collisions)}"
        )


def _create_headline(runs: Sequence[Run], has_parameters: bool) -> tuple[str, Table | None]:
    """Return the headline, and the comparison if there is one. Searches need none for their table of values."""
    if len(runs) == 1:
        return format_headline(_get_summary(runs[0])), None
    try:
        return compare_runs(runs)
    except PairingError:
        if not has_parameters:
            raise
        return "These searches differ in their images, victims or goal, so their rates are not compared.", None


def report(*runs: Run | str | Path, output: str | Path | None = None) -> Path:
    """Write a self-contained HTML page, and its tables beside it as CSV, Markdown and LaTeX.

    Args:
        runs: One run, or several that share images. Each later run is compared with the first. Several runs
            of `optimize` also give a table of their values, for which they need share nothing.
        output: A directory, or a file that ends in `.html`. Defaults to the run's directory, or for a comparison to a
            new directory beside the first run's.

    Returns:
        The page's path.

    Raises:
        InputError: If a run is unfinished, the runs cannot be paired, or an output path holds a file that no report
            wrote. Nothing is written in that case.
    """
    if not runs:
        raise InputError("report requires at least one run.")
    loaded_runs = [Run(run.path if isinstance(run, Run) else run) for run in runs]
    are_searches = len(runs) > 1 and all("search" in run.summary for run in loaded_runs)
    parameters = create_parameters_table(loaded_runs) if are_searches else None
    headline, comparison = _create_headline(loaded_runs, are_searches)
    page_path, tables = _get_page_path(loaded_runs, output), _select_exported_tables(loaded_runs, comparison)
    tables |= {"parameters": parameters} if parameters else {}
    table_directory = page_path.with_name("tables" if page_path.name == "report.html" else f"{page_path.stem}-tables")
    _validate_output_paths(page_path, table_directory, tables)
    write_page(page_path, _render_page(loaded_runs, headline, comparison, parameters))
    for name, table in tables.items():
        export_table(table, table_directory, name)
    return page_path
