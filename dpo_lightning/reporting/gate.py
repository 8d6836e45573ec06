"""The release gate: a limit on the clean-correct success rate of every test model."""

from pathlib import Path
from typing import NamedTuple

from dpo_lightning.exceptions import InputError, format_bullet_list
from dpo_lightning.metrics.intervals import compute_mean_rate
from dpo_lightning.reporting.formatting import format_rate
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.sections import create_sections
from dpo_lightning.runs.reader import RunReader


class GateError(Exception):
    """A run does not show that every test model is within `max_success_rate`."""


class GateResult(NamedTuple):
    """The outcome of the gate. The field names are the keys of `gate` in the output of `--json`."""

    max_success_rate: float
    passed: bool
    failures: list[str]

    def __str__(self) -> str:
        if self.passed:
            return f"Gate passed: no test model's clean-correct success rate exceeds {self.max_success_rate:g}."
        return f"Gate failed (max_success_rate={self.max_success_rate:g}):{format_bullet_list(self.failures)}"


def validate_max_success_rate(value: object) -> None:
    """Raise `InputError` unless `value` is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"max_success_rate must be a fraction from 0 to 1, such as 0.2 for 20%, not {value!r}.")


def _list_failures(run: Run, max_success_rate: float) -> list[str]:
    summary = run.summary
    if not create_sections(summary).has_images:
        raise InputError(f"{run.path} is a sweep, which has many attacks. Apply max_success_rate to a `predict` run.")
    if summary["data"]["labels"] != "data":
        return ["The images have no labels, so none is known to be clean-correct. Label them."]
    models = {model["model"]: model for model in summary["models"] if model["split"] == "test"}
    failures = [
        f"{label} has not scored every image. Repeat the command that added it."
        for split, label in RunReader(run.path).read_store().get_members()
        if split == "test" and label not in models
    ]
    if not models:
        return failures or ["The run has no test model. Name one with --zoo.test."]
    if summary["perturbation"]["linf"] == 0:
        failures.append("Every adversarial image equals its clean image, so no attack was tested.")
    # An image of the target class cannot be attacked. As a failure, it would halve the rate of a two-class model.
    rows = [row for row in run.read_rows() if row["split"] == "test"]
    scope = " outside the target class" if any(row["target_is_label"] for row in rows) else ""
    rows = [row for row in rows if row["clean_pred"] == row["label"] and not row["target_is_label"]]
    for label in models:
        if not (successes := [row["success"] for row in rows if row["model"] == label]):
            failures.append(
                f"{label} classifies no clean image{scope} correctly. Check the labels and its preprocessing."
            )
        elif sum(successes) / len(successes) > max_success_rate:
            rate = format_rate(compute_mean_rate(successes)._asdict())
            failures.append(f"{label} has a clean-correct success rate of {rate}{scope}.")
    return failures


def evaluate_gate(run: Run, max_success_rate: float) -> GateResult:
    """Compare every model of the test split with the limit, including defended and white-box models."""
    validate_max_success_rate(max_success_rate)
    failures = _list_failures(run, max_success_rate)
    return GateResult(max_success_rate, not failures, failures)


def check_success_rate(run: Run | str | Path, max_success_rate: float) -> None:
    """Check that no test model's clean-correct success rate exceeds a limit, as `--max_success_rate` does.

    Args:
        run: A finished run, or its directory.
        max_success_rate: The limit, from 0 to 1.

    Raises:
        GateError: If a rate exceeds the limit, or cannot be measured.
        InputError: If the limit is out of range, or the run is unfinished or a sweep.

    Examples:
        ```python
        dpo.check_success_rate("runs/gate", 0.2)
        ```
    """
    result = evaluate_gate(Run(run.path if isinstance(run, Run) else run), max_success_rate)
    if not result.passed:
        raise GateError(str(result))
