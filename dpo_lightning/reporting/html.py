"""`report`: a self-contained HTML page, and its tables as files."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from dpo_lightning.exceptions import InputError
from dpo_lightning.files import write_json, write_text
from dpo_lightning.reporting.audits import compare_releases, create_class_tables
from dpo_lightning.reporting.benchmark import Benchmark, get_figure_caption, list_table_files
from dpo_lightning.reporting.comparison import Comparison, Series
from dpo_lightning.reporting.export import TABLE_SUFFIXES, export_table, replace_files
from dpo_lightning.reporting.formatting import Summary, get_effect_name
from dpo_lightning.reporting.gallery import Gallery, encode_figure
from dpo_lightning.reporting.gate import evaluate_gate, select_limits
from dpo_lightning.reporting.overview import create_overview, list_limits
from dpo_lightning.reporting.parameters import create_parameters_table
from dpo_lightning.reporting.redaction import PathRedactor
from dpo_lightning.reporting.results import PairingError, Results, load_shared_results, pool_runs
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.run_tables import compare_with_first, create_success_tables, get_shared_summary
from dpo_lightning.reporting.sections import create_sections
from dpo_lightning.reporting.sections.audit import AuditSections
from dpo_lightning.reporting.sections.search import SearchSections
from dpo_lightning.reporting.table_options import OPTIONS_FILENAME, TableOptions
from dpo_lightning.reporting.tables import Table, format_html
from dpo_lightning.runs.benchmark_index import is_benchmark_directory
from dpo_lightning.runs.config import hash_config
from dpo_lightning.runs.edits import list_recorded_files
from dpo_lightning.runs.ownership import REPORT_TABLE_PATTERN

MAX_GALLERY_IMAGES = 12
"""The number of images on a page, which its runs divide among them."""
DEFAULT_CONTENT = dict.fromkeys(
    ["overview", "is_compared", "gate", "gate_limits", "tables", "figures", "run_sections"], ()
)
SOURCES_FILENAME = ".runs.txt"
"""In the default directory of a report of several runs, a line with each relative path."""


def get_run_names(groups: Sequence[Sequence[Run]]) -> list[str]:
    """Name each group of pooled runs by their directories. A repeated name is followed by the group's number.

    A run of `benchmark` is named `<surrogate>/<settings>/seed-<seed>`, since its own directory says only the seed.
    """
    names = [
        " + ".join("/".join(path.parts[-3:]) if path.match("runs/*/*/seed-*") else path.name for path in paths)
        for paths in ([run.path.resolve() for run in group] for group in groups)
    ]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _format_command(run: Run) -> str:
    return f"dpo-lightning {run.summary['command']} --config {shlex.quote(f'{run.path.resolve().name}/config.yaml')}"


def _create_section(
    name: str, runs: Sequence[Run], summary: Summary, results: Results | None, image_count: int
) -> dict[str, Any]:
    """Return the template data of a run, or of pooled runs. A sweep has no `results`."""
    sections, gallery = create_sections(summary), results and Gallery(results)
    tables = [*sections.create_tables().values(), sections.create_model_table(), *sections.create_details()]
    return {
        "name": name,
        "summary": summary,
        "sections": sections,
        "effect_name": get_effect_name(summary),
        "tables": tables + ([gallery.create_perturbation_table()] if gallery else []),
        "figures": [(sections.captions[path.stem.split("-")[0]], encode_figure(path)) for path in runs[0].figures],
        "cards": gallery.create_cards(image_count) if gallery else [],
        "commands": list(map(_format_command, runs)),
    }


def _render_page(runs: Iterable[Run], template: str = "report.html", /, **content: Any) -> str:
    """Render `template` with `content`, and with the local paths of `runs` redacted."""
    summaries = [run.summary for run in runs]
    redactor = PathRedactor(summaries)
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, finalize=redactor.redact_value
    )

    def render_table(table: Table) -> Markup:
        table = table._replace(notes=list(map(redactor.redact_note, table.notes)))
        return Markup(format_html([Table(*redactor.redact_value(list(table)))]))

    threat_model, *other_threat_models = {create_sections(item).describe_threat_model() for item in summaries}
    return environment.get_template(template).render(
        DEFAULT_CONTENT | content,
        fingerprints=" ".join(map(hash_config, summaries)),
        threat_model=None if other_threat_models else threat_model,
        limits=list(dict.fromkeys(limit for summary in summaries for limit in list_limits(summary))),
        render_table=render_table,
        redact_note=redactor.redact_note,
        format_yaml=lambda value: yaml.safe_dump(redactor.redact_value(value), sort_keys=False, allow_unicode=True),
    )


def _create_single_report(
    runs: Sequence[Run], limits: dict[str, Any], options: TableOptions
) -> tuple[str, dict[str, Table]]:
    """Return the page and the exported tables of a run, or of pooled runs."""
    (name,) = get_run_names([runs])
    results = load_shared_results([runs])[0] if create_sections(runs[0].summary).has_images else None
    summary = results.summary if results and len(runs) > 1 else runs[0].summary
    section = _create_section(name, runs, summary, results, MAX_GALLERY_IMAGES)
    headline, tables = section["sections"].format_headline(), section["sections"].create_tables()
    if results:
        tables |= create_success_tables(Comparison([Series(name, [results])]), options)
    content = {"name": name, "headline": headline, "run_sections": [section], "gate_limits": limits}
    gate = evaluate_gate(runs[0], **limits) if limits else None
    return _render_page(runs, gate=gate, overview=results and create_overview(results), **content), tables


def _stack_tables(tables: dict[str, Table], key_name: str) -> Table:
    """Concatenate tables that have the same header. A new first column `key_name` has the key of each."""
    rows = [[key, *row] for key, table in tables.items() for row in table.rows]
    return Table("", [key_name, *next(iter(tables.values())).header], rows, 2)


def _create_audit_report(runs: Sequence[Run], limits: dict[str, Any]) -> tuple[str, dict[str, Table]]:
    """Return the page and the exported tables of an audit, or of later releases' audits against the first."""
    names = get_run_names([[run] for run in runs])
    run_sections, comparisons = list[dict[str, Any]](), list[tuple[str, Table]]()
    for name, run in zip(names, runs, strict=True):
        if run is not runs[0]:
            comparisons += compare_releases(runs[0], run, [names[0], name])
        sections = AuditSections(run.summary)
        model_tables = {"checks": sections.create_check_tables(), "classes": create_class_tables(run)}
        tables = sections.create_tables() | {key: _stack_tables(item, "model") for key, item in model_tables.items()}
        section = {"name": name, "summary": run.summary, "sections": sections, "commands": [_format_command(run)]}
        section |= {"gate": evaluate_gate(run, **limits), "attackers": tables["attackers"], **model_tables}
        run_sections.insert(0, section)
    if comparisons:
        tables = {"releases": _stack_tables({table.title: table for _, table in comparisons}, "comparison")}
    content = {"headlines": [text for text, _ in comparisons], "tables": [table for _, table in comparisons]}
    content |= {"name": ", ".join(names), "run_sections": run_sections, "gate_limits": limits}
    return _render_page(runs, "audit.html", **content), tables


def _create_comparison_report(groups: Sequence[Sequence[Run]], options: TableOptions) -> tuple[str, dict[str, Table]]:
    """Return the page and the exported tables of several attacks. Searches have a table even if they share nothing."""
    runs, names = [run for group in groups for run in group], get_run_names(groups)
    are_searches = all(isinstance(create_sections(run.summary), SearchSections) for run in runs)
    tables = {"parameters": create_parameters_table(runs)} if are_searches else {}
    try:
        results = load_shared_results(groups)
        comparison = Comparison([Series(name, [item]) for name, item in zip(names, results, strict=True)])
        headline, tables["comparison"] = compare_with_first(comparison)
        tables |= create_success_tables(comparison, options)
        summaries = [get_shared_summary(comparison, item) for item in results]
    except PairingError:
        if not tables:
            raise
        headline = "These searches differ in their images, victims or goal, so their rates are not compared."
        results = [load_shared_results([group])[0] for group in groups]
        summaries = [item.summary for item in results]
    image_count = max(1, MAX_GALLERY_IMAGES // len(groups))
    sections = [_create_section(*items, image_count) for items in zip(names, groups, summaries, results, strict=True)]
    content = {"name": ", ".join(names), "headline": headline, "tables": tables.values(), "run_sections": sections}
    return _render_page(runs, is_compared="comparison" in tables, **content), tables


def _create_report(runs: Sequence[Run], limits: dict[str, Any], options: TableOptions) -> tuple[str, dict[str, Table]]:
    if audits := [run for run in runs if "audit" in run.summary]:
        if len(audits) < len(runs):
            raise InputError(f"{audits[0].path} is an audit, which compares only with audits. Report it separately.")
        return _create_audit_report(runs, limits)
    if limits and len(runs) > 1:
        raise InputError(f"{next(iter(limits))} applies to one run, or to audits. Report each run separately.")
    groups = pool_runs(runs)
    if len(groups) > 1:
        return _create_comparison_report(groups, options)
    return _create_single_report(groups[0], limits, options)


def list_report_files(page_path: Path, names: Iterable[str] = ()) -> list[Path]:
    """List the page, the files of the tables `names`, and the other tables that a report has written beside it."""
    directory = get_table_directory(page_path)
    paths = [directory / f"{name}.{suffix}" for name in names for suffix in TABLE_SUFFIXES]
    earlier = (path for path in list_recorded_files(page_path.parent) if re.fullmatch(REPORT_TABLE_PATTERN, path.name))
    return list(dict.fromkeys([page_path, *paths, *(path for path in earlier if path.parent == directory)]))


def get_table_directory(page_path: Path) -> Path:
    """Return the directory of a page's tables."""
    return page_path.with_name("tables" if page_path.name == "report.html" else f"{page_path.stem}-tables")


def _report_benchmark(benchmark: Benchmark, page_path: Path) -> None:
    if page_path == benchmark.path / "report.html":
        write_json(benchmark.path / OPTIONS_FILENAME, asdict(benchmark.options))
        benchmark.write_files()
    tables = benchmark.create_tables()
    for results in benchmark.results.values():
        tables += [create_sections(item.summary).create_model_table() for item in results.results[:1]]
    surrogates = ", ".join(results.name for results in benchmark.results.values())
    page = _render_page(
        benchmark.runs,
        name=benchmark.path.resolve().name,
        headline=f"Benchmark of transfer attacks from {surrogates}",
        tables=tables,
        figures=[(get_figure_caption(path), encode_figure(path)) for path in benchmark.figures],
    )
    directory = get_table_directory(page_path)
    with replace_files(page_path.parent, list_report_files(page_path) + list_table_files(directory, benchmark.results)):
        benchmark.export_tables(directory)
        write_text(page_path, page)


def report(
    *runs: Run | Benchmark | str | Path,
    output: str | Path | None = None,
    max_success_rate: float | None = None,
    min_clean_accuracy: float | None = None,
    **table_options: Any,
) -> Path:
    """Write a self-contained HTML page, and its tables beside it as CSV, Markdown and LaTeX.

    A command that changes a run also updates its report, unless `output` put that elsewhere. A file that you have
    edited is kept as `edited-<name>`.

    Args:
        runs: One run, one benchmark, or several runs. Runs of one attack on disjoint images are pooled. Each later
            attack is compared with the first, on the images that all share. Several runs of `optimize` also give a
            table of their values, for which they need share nothing. Several audits are compared as releases of a
            model, paired by image.
        output: A directory, or a file that ends in `.html`. Defaults to the directory of the run or benchmark, or for
            several runs to a new directory beside the first one's.
        max_success_rate: The limit of the gate whose outcome the page shows. An audit defaults to its own.
        min_clean_accuracy: The gate's other limit. See `check_success_rate`.
        table_options: `columns`, `means_only`, `label` and `environment`, as in `benchmark`, and `latex_names`, which
            maps a row's name to its LaTeX. A benchmark keeps those that are not given.

    Returns:
        The page's path.

    Raises:
        InputError: If a run is unfinished, or the runs cannot be paired. Nothing is written in that case.

    Examples:
        ```python
        dpo.report("runs/bsr")
        dpo.report("runs/plain", "runs/bsr", output="comparison")
        ```
    """
    paths = [Path(run.path if isinstance(run, Run | Benchmark) else run).expanduser() for run in runs]
    if not paths:
        raise InputError("report requires at least one run.")
    limits = select_limits({"max_success_rate": max_success_rate, "min_clean_accuracy": min_clean_accuracy})
    default = paths[0]
    if len(paths) > 1:
        default = default.resolve().with_name(f"comparison-{hash_config([str(path.resolve()) for path in paths])[:8]}")
    page_path = Path(default if output is None else output).expanduser()
    if output is None or page_path.suffix.lower() not in (".html", ".htm"):
        page_path /= "report.html"
    if benchmark_path := next(filter(is_benchmark_directory, paths), None):
        if len(paths) > 1 or limits:
            raise InputError(
                f"{benchmark_path} is a benchmark. Report it alone and without limits, or name runs under its runs "
                "directory."
            )
        _report_benchmark(Benchmark(benchmark_path, **table_options), page_path)
        return page_path
    options = TableOptions(**table_options)
    page, tables = _create_report(list(map(Run, paths)), limits, options)
    with replace_files(page_path.parent, list_report_files(page_path, tables)):
        for name, table in tables.items():
            export_table(table, get_table_directory(page_path), name)
        write_text(page_path, page)
    if page_path.name == "report.html" and (table_options or page_path.with_name(OPTIONS_FILENAME).exists()):
        write_json(page_path.with_name(OPTIONS_FILENAME), asdict(options))
    if output is None and len(paths) > 1:
        write_text(default / SOURCES_FILENAME, "\n".join(os.path.relpath(path.resolve(), default) for path in paths))
    return page_path
