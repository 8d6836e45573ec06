"""One surrogate's part of a benchmark: its numbers, and their tables."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpo_lightning.exceptions import format_count
from dpo_lightning.metrics.intervals import Difference
from dpo_lightning.reporting.comparison import (
    Comparison,
    Estimate,
    Series,
    Victim,
    compute_difference,
    estimate_rate,
    find_mismatch,
)
from dpo_lightning.reporting.formatting import format_budget, format_iterations, get_effect_name
from dpo_lightning.reporting.names import shorten_model_labels
from dpo_lightning.reporting.run_tables import format_estimate
from dpo_lightning.reporting.sections import create_sections
from dpo_lightning.reporting.tables import Block, Table
from dpo_lightning.runs.benchmark_index import TableEntry

MAX_VICTIM_COLUMNS = 8
"""A table with more victims is divided by zoo."""
CSV_COLUMNS = (
    "surrogate", "attack", "budget", "zoo", "model", "white_box", "rate", "sd", "reference", "difference", "low",
    "high", "gradients", "rms", "steps", "copies", "step_size", "epsilon", "images", "seeds", "directory", "note",
    "clean_rate",
)  # fmt: skip


def get_mean_cost(series: Series) -> float:
    """Return the mean number of gradients that an image cost."""
    return float(np.mean([image.record.gradients for item in series.results for image in item.images.values()]))


def _get_mean_rms(series: Series) -> float:
    return float(np.mean([item.summary["perturbation"]["rms"] for item in series.results]))


class SurrogateResults(Comparison):
    """The attacks on one surrogate, each ranked against its reference at the same budget.

    Attributes:
        entry: The table's entry in the index.
        name: The surrogate's short name.
        references: The name of each series' reference, if it has one.
        rankings: By series and zoo, the difference from that reference, or why there is none.
    """

    def __init__(self, entry: TableEntry, series: Sequence[Series]) -> None:
        super().__init__(series)
        self.entry, self.name = entry, " + ".join(shorten_model_labels(entry["surrogate"]).values())
        self._omitted_labels = [victim.label for victim in self.victims if not self.is_shared(victim)]
        self.victims = list(filter(self.is_shared, self.victims))
        self.zoos = {victim.zoo: self.zoos[victim.zoo] for victim in self.victims}
        self.image_count = len(self.results[0].images) if self.results else 0
        finished = {(item.name, item.budget): item for item in series if item.results}
        default = None if any(item.reference for item in series) else next((name for name, _ in finished), None)
        names = {item: item.reference or default for item in finished.values()}
        self.references = {item: name for item, name in names.items() if name and name != item.name}
        self.rankings: dict[tuple[Series, str], Difference | str] = {}
        pairs = []
        for item, name in self.references.items():
            for zoo in (zoo for zoo, victims in self.zoos.items() if self.estimate(item, victims)):
                if (reference := finished.get((name, item.budget))) is None:
                    self.rankings[item, zoo] = "not ranked: no reference"
                elif mismatch := find_mismatch(item, reference):
                    self.rankings[item, zoo] = f"not ranked: {mismatch.label}"
                else:
                    pairs.append((item, reference, zoo))
        self.comparison_count = len(pairs)
        for item, reference, zoo in pairs:
            difference = compute_difference(item, reference, self.zoos[zoo], entry["rate"], len(pairs))
            mismatch = find_mismatch(item, reference, difference)
            self.rankings[item, zoo] = f"not ranked: {mismatch.label}" if mismatch else difference

    def estimate(self, series: Series, victims: Sequence[Victim]) -> Estimate | None:
        """Return the table's rate for `series`, averaged over `victims`."""
        return estimate_rate(series.results, victims, self.entry["rate"])

    def get_rate_name(self) -> str:
        """Return the name of the table's rate."""
        is_success = self.entry["rate"] == "success"
        return "all-images success rate" if is_success else get_effect_name(self.results[0].summary)

    def iterate_rows(self, output: Path) -> Iterator[dict[str, Any]]:
        """Yield the rows of the CSV file of a benchmark in `output`."""
        columns: list[tuple[str, list[Victim], Victim | None]] = [(item.zoo, [item], item) for item in self.victims]
        columns += [(zoo, victims, None) for zoo, victims in self.zoos.items() if victims]
        clean_rates = [self.estimate_clean_rate(victims).mean for _, victims, _ in columns]
        for series in self.series:
            shared: dict[str, Any] = dict.fromkeys(CSV_COLUMNS)
            shared.update(surrogate=" + ".join(self.entry["surrogate"]), attack=series.name, budget=series.budget)
            shared.update(white_box=False, images=self.image_count, seeds=len(series.results), note=series.skip_reason)
            if not series.results:
                yield shared
                continue
            attack = (run := series.results[0].runs[0]).summary["attack"]
            shared.update(steps=attack.get("steps"), copies=attack.get("copies"), step_size=attack.get("alpha"))
            shared.update(gradients=get_mean_cost(series), rms=_get_mean_rms(series))
            shared.update(epsilon=format_budget(run.summary), directory=run.path.parent.relative_to(output).as_posix())
            for (zoo, victims, victim), clean_rate in zip(columns, clean_rates, strict=True):
                rate, sd = self.estimate(series, victims) or (None, None)
                row = shared | {"zoo": zoo, "rate": rate, "sd": sd, "clean_rate": clean_rate}
                if victim:
                    row.update(model=victim.label, white_box=victim.is_white_box)
                elif isinstance(ranking := self.rankings.get((series, zoo)), Difference):
                    row.update(zip(("difference", "low", "high"), ranking[:3], strict=True))
                else:
                    row["note"] = ranking
                yield row | {"reference": None if victim else self.references.get(series)}

    def _format_ranking(self, series: Series, zoo: str) -> str:
        if isinstance(ranking := self.rankings.get((series, zoo)), Difference):
            return f"{100 * ranking.difference:+.1f} ({100 * ranking.low:+.1f} to {100 * ranking.high:+.1f})"
        return ranking or "reference" * bool(series.results and series.name in self.references.values())

    def _list_epsilons(self) -> list[str]:
        return list(dict.fromkeys(format_budget(results.summary) for results in self.results))

    def _create_table(self, zoos: Sequence[str], means_first: bool = False) -> Table:
        """Create a table from columns, each with its name, its cell in the clean row, and a cell for each series."""

        def create_column(name: str, format_cell: Callable[[Series], str]) -> list[str]:
            return [name, "", *(format_cell(series) if series.results else "n/a" for series in self.series)]

        def create_rate_column(name: str, victims: Sequence[Victim]) -> list[str]:
            estimates = [self.estimate_clean_rate(victims), *(self.estimate(item, victims) for item in self.series)]
            return [name, *map(format_estimate, estimates)]

        columns = [["Attack", "Clean", *(series.name for series in self.series)]]
        if has_budgets := len({series.budget for series in self.series}) > 1:
            columns.append(["Budget", "", *(str(series.budget) for series in self.series)])
        if len(self._list_epsilons()) > 1:
            columns.append(create_column("ε", lambda series: format_budget(series.results[0].summary)))
        if len(set(self.references.values())) > 1:
            columns.append(create_column("Reference", lambda series: self.references.get(series, "")))
        columns.append(create_column("T × N", lambda series: format_iterations(series.results[0].summary)))
        columns.append(create_column("Gradients", lambda series: f"{get_mean_cost(series):.1f}".removesuffix(".0")))
        columns.append(create_column("RMS", lambda series: f"{_get_mean_rms(series):.1f}"))
        names = shorten_model_labels([victim.label for victim in self.victims])
        for zoo in zoos:
            suffix, victim_columns = f", {zoo}" * (len(zoos) > 1), []
            for victim in (victim for victim in self.victims if victim.zoo == zoo):
                mark = "*" if victim.is_white_box else " (duplicate)" * victim.is_duplicate
                victim_columns.append(create_rate_column(names[victim.label] + mark, [victim]))
            means = [create_rate_column(f"Mean{suffix}", self.zoos[zoo])] if self.zoos[zoo] else []
            if means and self.references:
                means.append([f"Δ{suffix}", "", *(self._format_ranking(series, zoo) for series in self.series)])
            columns += means + victim_columns if means_first else victim_columns + means
        header, *rows = map(list, zip(*columns, strict=True))
        return Table(self._create_caption(zoos), header, rows[self.entry["rate"] != "success" :], 1 + has_budgets)

    def _create_caption(self, zoos: Sequence[str]) -> str:
        if not self.results:
            return f"No attack fits {self.name}."
        target, epsilons = self.results[0].summary["attack"]["target"], self._list_epsilons()
        budget, *other_budgets = {series.budget for series in self.series}
        settings = ["untargeted" if target is None else f"target={target}", format_count(self.image_count, "image")]
        settings += [f"ε: {epsilons[0]}"] * (len(epsilons) == 1)
        settings += [f"a budget of {format_count(budget, 'gradient')}"] if budget and not other_budgets else []
        subject = f"the {zoos[0]} zoo" if len(zoos) == 1 else f"the {', '.join(zoos[:-1])} and {zoos[-1]} zoos"
        seed_count = max(len(series.results) for series in self.series)
        sentences = [
            f"{self.get_rate_name().capitalize()} (%) from {self.name} to {subject} ({'; '.join(settings)}).",
            f"Mean ± SD over {seed_count} seeds." if seed_count > 1 else "One seed.",
        ]
        if any(victim.is_white_box and victim.zoo in zoos for victim in self.victims):
            sentences.append("* marks a white-box model, which the mean excludes.")
        if count := self.comparison_count:
            reference, *others = set(self.references.values())
            correction = f", Bonferroni-corrected for {count} comparisons" * (count > 1)
            sentences.append(
                f"Δ is the mean's difference from {'the reference' if others else reference} in points, "
                f"with a 95% interval paired by image{correction}."
            )
        return " ".join([*sentences, "Gradients are those spent on an image, and RMS is in 8-bit levels."])

    def _list_notes(self) -> list[str]:
        """List why rows were skipped, and each note of the runs, after its attacks' names unless all have it."""
        notes = [f"{series.name} is n/a. {series.skip_reason}" for series in self.series if not series.results]
        names_by_note: dict[str, dict[str, None]] = {}
        for series in self.series:
            for note in (note for results in series.results for note in results.summary["notes"]):
                names_by_note.setdefault(note, {})[series.name] = None
        name_count = len({series.name for series in self.series if series.results})
        notes += self.entry["notes"]
        notes += [f"{'; '.join(names)}: " * (len(names) < name_count) + note for note, names in names_by_note.items()]
        if any(results.runs[0].summary["data"]["images"] > self.image_count for results in self.results):
            notes.append("Every row omits the images that any run lacks, such as those on which its attack was tuned.")
        if labels := ", ".join(self._omitted_labels):
            notes.append(f"Omitted {labels}, which some runs lack. Repeat `evaluate` on the benchmark's directory.")
        return [f"Note: {note}" for note in dict.fromkeys(notes)]

    def create_tables(self) -> list[Table]:
        """Return the table with its caption and notes, or one for each zoo if there are many victims."""
        groups = [[zoo] for zoo in self.zoos] if len(self.victims) > MAX_VICTIM_COLUMNS else [list(self.zoos)]
        return [self._create_table(zoos)._replace(notes=self._list_notes()) for zoos in groups]

    def create_printed_blocks(self) -> list[Block]:
        """Return the caption, what was assumed, a table for each zoo with its mean first, and the notes."""
        blocks: list[Block] = [self._create_caption(list(self.zoos))]
        for sections in (create_sections(results.summary) for results in self.results[:1]):
            blocks.append(f"{sections.describe_images()} {sections.describe_models(with_victims=True)}")
        blocks += [self._create_table([zoo], means_first=True)._replace(title=f"{zoo} zoo:") for zoo in self.zoos]
        return [*blocks, *self._list_notes()]
