"""The values that several searches chose, in the layout of the paper's Table 2."""

import re
from collections.abc import Sequence
from itertools import count

from dpo_lightning.reporting.formatting import Summary, format_budget, format_value, has_linf_norm
from dpo_lightning.reporting.names import shorten_model_labels
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.tables import Table


def _format_official_values(summary: Summary) -> str:
    """Return the official values, from their stored description. It is empty unless that names each of them once."""
    search = summary["search"]
    if search["baseline"] != "official":
        return ""
    matches = [re.findall(rf"[( ]{re.escape(name)}=([^,()]+)[,)]", search["official"]) for name in search["best"]]
    return ", ".join(match[0].removesuffix(".0") for match in matches) if all(len(m) == 1 for m in matches) else ""


def _format_attack(summary: Summary, with_epsilon: bool) -> str:
    transform = summary["attack"]["transform"]
    name = transform["class_path"].rpartition(".")[2] if transform else "No transform"
    return f"{name} ({', '.join(summary['search']['best'])})" + f", {format_budget(summary)}" * with_epsilon


def create_parameters_table(runs: Sequence[Run]) -> Table:
    """Create a table with a row for each attack and surrogate, and a column for each task and step count.

    A run whose cell is taken, such as a repetition with another seed, continues in a numbered row.
    """
    summaries = [run.summary for run in runs]
    names = shorten_model_labels([member["model"] for summary in summaries for member in summary["surrogate"]])
    with_epsilon = len(set(map(format_budget, summaries))) > 1
    cells: dict[tuple[str, str, str, int], dict[tuple[bool, int], str]] = {}
    for summary in summaries:
        surrogate = " + ".join(names[member["model"]] for member in summary["surrogate"])
        key = (_format_attack(summary, with_epsilon), surrogate, _format_official_values(summary))
        column = (summary["attack"]["target"] is not None, summary["settings"]["model"]["steps"])
        number = next(number for number in count(1) if column not in cells.get((*key, number), {}))
        values = (
            format_value(name, value, has_linf_norm(summary)) for name, value in summary["search"]["best"].items()
        )
        cells.setdefault((*key, number), {})[column] = ", ".join(values)
    attacks = list(dict.fromkeys(attack for attack, *_ in cells))
    columns = sorted({column for row in cells.values() for column in row})
    rows = [
        [attack + f" ({number})" * (number > 1), surrogate, official, *(row.get(column, "") for column in columns)]
        for (attack, surrogate, official, number), row in sorted(
            cells.items(), key=lambda item: attacks.index(item[0][0])
        )
    ]
    header = [
        "Attack",
        "Surrogate",
        "Official",
        *(f"{'T' if is_targeted else 'U'}{steps}" for is_targeted, steps in columns),
    ]
    return Table("Tuned values. U is untargeted, T is targeted, and the number is the step count", header, rows, 2)
