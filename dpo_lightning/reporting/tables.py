"""A run's summary as tables, for the terminal and for the report."""

from collections.abc import Callable
from typing import NamedTuple

from dpo_lightning.metrics.intervals import Difference
from dpo_lightning.metrics.patterns import format_difference
from dpo_lightning.reporting.formatting import (
    Summary,
    format_curve_name,
    format_point,
    format_rate,
    format_value,
    get_baseline_name,
    get_robust_accuracy_name,
    group_models_by_zoo,
    has_linf_norm,
)
from dpo_lightning.runs.curves import MEAN
from dpo_lightning.runs.schema import RATE_KINDS

RateFormatter = Callable[[Summary], str]


class Table(NamedTuple):
    """A table of formatted text.

    Attributes:
        title: Its caption.
        header: The column names.
        rows: The cells of each row.
        mean_indices: The indices of the rows that average the rows above them.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    mean_indices: tuple[int, ...] = ()


def create_rates_table(summary: Summary, format_cell: RateFormatter = format_rate) -> Table:
    """Create a table with a row for each model and for each zoo's mean."""
    rows, mean_indices = [], []
    columns = dict(zip(RATE_KINDS, ("clean accuracy", "success, all images", "success, clean-correct"), strict=True))
    if summary["data"]["labels"] != "data":
        columns["effect"] = "predictions changed"
    for zoo, models in group_models_by_zoo(summary).items():
        for model in models:
            name = f"{model['model']} (white-box)" if model["white_box"] else model["model"]
            name += " (duplicate)" if model["duplicate_of"] else ""
            rows.append([name, zoo, *(format_cell(model[metric]) for metric in columns)])
        if len(models) > 1 and (mean := summary["zoos"].get(zoo)):
            mean_indices.append(len(rows))
            rows.append([f"mean of {mean['models']}", zoo, *(format_cell(mean[metric]) for metric in columns)])
    header = ["model", "zoo", *columns.values()]
    return Table("Rates, with 95% intervals and counts", header, rows, tuple(mean_indices))


def _create_tuning_table(search: Summary, format_cell: RateFormatter) -> Table:
    rows = [
        [
            zoo,
            format_cell(comparison["tuned"]),
            format_cell(comparison["official"]),
            format_difference(Difference(**comparison["difference"])),
        ]
        for zoo, comparison in search["comparison"].items()
    ]
    baseline = get_baseline_name(search)
    title = f"Tuned against {baseline} values, by the all-images success rate, paired by image"
    return Table(title, ["zoo", "tuned", baseline, "difference"], rows)


def _create_effects_table(search: Summary, is_linf: bool) -> Table:
    effects = sorted(search.get("effects", {}).items(), key=lambda item: -item[1]["difference"])
    rows = [
        [
            name,
            format_value(name, search["best"][name], is_linf),
            format_value(name, effect["worst_value"], is_linf),
            format_difference(Difference(effect["difference"], effect["low"], effect["high"], 0)),
        ]
        for name, effect in effects
    ]
    title = "Each parameter's fitted effect on the validation rate, on the tuning images"
    return Table(title, ["parameter", "chosen", "worst", "chosen minus worst"], rows)


def _create_optima_table(sweep: Summary) -> Table:
    rows = []
    for line in sweep["lines"]:
        for curve in (curve for curve in line["curves"] if curve["model"] == MEAN):
            index = line["values"].index(curve["optimum"])
            optimum = format_point({line["parameter"]: curve["optimum"]})
            if index in (0, len(line["values"]) - 1):
                optimum += " (edge)"
            rate = format_rate({key: curve[key][index] for key in ("rate", "low", "high")}, counts=False)
            divergence = f"{line['kl'][index]:.3g}" if line["kl"] else ""
            rows.append([line["transform"], str(curve["steps"]), optimum, rate, divergence])
    return Table(
        "Optima of the mean all-images success rate", ["transform", "T", "optimum", "success", "KL, nats"], rows
    )


def _create_divergence_table(sweep: Summary) -> Table:
    rows = [
        [line["transform"], format_point({line["parameter"]: value}), f"{divergence:.3g}"]
        for line in sweep["lines"]
        for value, divergence in zip(line["values"], line["kl"], strict=True)
    ]
    return Table("KL divergence from the clean predictions", ["transform", "value", "KL, nats"], rows)


def _create_pattern_table(number: int, pattern: Summary) -> Table:
    rows = [[case["subject"], case["verdict"], case["figures"]] for case in pattern["cases"]]
    rows = rows or [["needs more transforms, step counts or values", pattern["verdict"], ""]]
    return Table(f"Pattern {number}. {pattern['claim']}: {pattern['verdict']}", ["case", "verdict", "figures"], rows)


def _create_robustness_table(summary: Summary, format_cell: RateFormatter) -> Table:
    robustness, rows, mean_indices = summary["sweep"]["robustness"], list[list[str]](), []
    for curve in robustness["curves"]:
        name = curve["model"] + " (white-box)" * curve["white_box"]
        name = ", ".join(filter(None, [name, format_curve_name(curve, summary)]))
        for epsilon, rate in zip(robustness["epsilons"], curve["robust_accuracy"], strict=True):
            mean_indices += [len(rows)] * curve["is_mean"]
            budget = format_value("epsilon", epsilon, has_linf_norm(summary))
            rows.append([name, curve["zoo"], budget, format_cell(curve["clean_accuracy"]), format_cell(rate)])
    rate_name = get_robust_accuracy_name(summary)
    title = f"{rate_name.capitalize()} against ε, with 95% intervals and counts"
    return Table(title, ["model", "zoo", "ε", "clean accuracy", rate_name], rows, tuple(mean_indices))


def create_tables(summary: Summary, format_cell: RateFormatter = format_rate) -> list[Table]:
    """Create the non-empty tables of a run. `format_cell` formats the rates that have counts."""
    if sweep := summary.get("sweep"):
        if "robustness" in sweep:
            return [_create_robustness_table(summary, format_cell)]
        if not sweep["patterns"]:
            return [_create_divergence_table(sweep)]
        patterns = [_create_pattern_table(number, pattern) for number, pattern in enumerate(sweep["patterns"], 1)]
        return [_create_optima_table(sweep), *patterns]
    tables = [create_rates_table(summary, format_cell)]
    if "search" in summary:
        tables.append(_create_effects_table(summary["search"], has_linf_norm(summary)))
        tables.append(_create_tuning_table(summary["search"], format_cell))
    return [table for table in tables if table.rows]
