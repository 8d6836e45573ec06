"""The release gate: limits on the rates of every test model, and the evidence that a pass needs."""

import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from dpo_lightning.core.pixels import parse_fraction
from dpo_lightning.exceptions import InputError, format_bullet_list, format_count
from dpo_lightning.metrics.intervals import compute_mean_rate, compute_paired_difference, compute_required_sample_size
from dpo_lightning.reporting.formatting import Summary, format_budget, format_rate, has_linf_norm
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.sections.audit import get_strongest_attacker
from dpo_lightning.runs.reader import RunReader
from dpo_lightning.runs.summary import Scores

type Outcome = Literal["passed", "failed", "inconclusive"]

EXIT_STATUSES: dict[Outcome, int] = {"passed": 0, "failed": 3, "inconclusive": 4}
LIMIT_NAMES = ("max_success_rate", "min_clean_accuracy")
MAX_PRINTED_FAILURES = 4


class GateResult(NamedTuple):
    """The outcome of the gate. The field names are the keys of `gate` in the output of `--json`.

    Attributes:
        max_success_rate: The limit on each test model's clean-correct success rate, if any.
        min_clean_accuracy: The limit on each test model's clean accuracy, if any.
        passed: Whether the outcome is `passed`.
        outcome: `failed` if a measured rate is beyond its limit. `inconclusive` if none is, but the evidence is weak.
        failures: A sentence for each reason not to pass, starting with the rates that are beyond a limit.
        required_images: If an interval includes its limit, the number of images that would pass at the same rates.
    """

    max_success_rate: float | None
    min_clean_accuracy: float | None
    passed: bool
    outcome: Outcome
    failures: list[str]
    required_images: int | None

    @property
    def exit_status(self) -> int:
        """The status with which the program exits."""
        return EXIT_STATUSES[self.outcome]

    def describe_limits(self) -> str:
        """State the limits, as in `a clean-correct success rate of at most 20%`."""
        names = ("a clean-correct success rate of at most", "a clean accuracy of at least")
        limits = zip(names, (self.max_success_rate, self.min_clean_accuracy), strict=True)
        return " and ".join(f"{name} {100 * limit:g}%" for name, limit in limits if limit is not None)

    def __str__(self) -> str:
        if self.passed:
            return f"Gate passed: under this run's attacks, every test model has {self.describe_limits()}."
        outcome = "failed" if self.outcome == "failed" else "failed as inconclusive"
        lines = self.failures[:MAX_PRINTED_FAILURES]
        if len(self.failures) > len(lines):
            lines.append(f"--json lists all {len(self.failures)} reasons.")
        return f"Gate {outcome}. It requires {self.describe_limits()}.{format_bullet_list(lines)}"


class GateError(Exception):
    """A run does not show that every test model is within the limits.

    Attributes:
        result: The `outcome`, which is `failed` or `inconclusive`, its `failures`, and the `required_images`.
    """

    def __init__(self, result: GateResult) -> None:
        super().__init__(result)
        self.result = result


class _Failure(NamedTuple):
    message: str
    outcome: Outcome = "inconclusive"
    required_images: int | None = None


def select_limits(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the gate's limits that are set in `values`."""
    return {name: values[name] for name in LIMIT_NAMES if values.get(name) is not None}


def validate_limits(max_success_rate: object, min_clean_accuracy: object = None) -> None:
    """Raise `InputError` unless each limit is None or a number from 0 to 1."""
    for name, value in zip(LIMIT_NAMES, (max_success_rate, min_clean_accuracy), strict=True):
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1):
            raise InputError(f"{name} must be a fraction from 0 to 1, such as 0.2 for 20%, not {value!r}.")


def _check_limit(subject: str, hits: np.ndarray, limit: float, sign: int, image_count: int) -> Iterator[_Failure]:
    """Compare the rate of `hits` with a maximum if `sign` is 1, or with a minimum if it is -1.

    `subject` precedes the rate in the message, and `image_count` is the number of images that gave `hits`.
    """
    rate = compute_mean_rate(hits)._asdict()
    text = f"{subject} {format_rate(rate)}"
    if sign * (rate["rate"] - limit) > 0:
        yield _Failure(f"{text}, which is {'above' if sign > 0 else 'below'} {100 * limit:g}%.", "failed")
    elif sign * (rate["high" if sign > 0 else "low"] - limit) > 0:
        text += f", whose interval includes {100 * limit:g}%. At this rate,"
        if rate["rate"] == limit:
            yield _Failure(f"{text} no number of images would pass.")
        else:
            count = math.ceil(compute_required_sample_size(rate["rate"], limit) * image_count / len(hits))
            yield _Failure(f"{text} a pass needs about {format_count(count, 'image')}.", required_images=count)


def _check_budget(summary: Summary) -> Iterator[_Failure]:
    """Check that the attack used the budget that the run states."""
    attack, budget = summary.get("attack", summary["settings"]), format_budget(summary)
    epsilon = parse_fraction("epsilon", attack.get("epsilon") or 0, math.inf)
    # An audit keeps only the images that succeed, so its perturbations do not show what was tried.
    distance = epsilon if "audit" in summary else summary["perturbation"]["linf"] / 255
    if distance == 0:
        yield _Failure("Every adversarial image equals its clean image, so no attack was tested.")
    elif "alpha" in attack and (fraction := attack["alpha"] * attack["steps"] / epsilon) < 0.99:
        yield _Failure(
            f"The attack's steps add up to {fraction:.0%} of ε ({budget}), so they cannot reach it. "
            "Raise --model.steps or --model.step_size."
        )
    elif has_linf_norm(summary) and distance < 0.99 * epsilon:
        yield _Failure(f"No pixel changed by more than {255 * distance:.0f}/255, so ε ({budget}) was not tested.")


def _check_attack(run: Run, model: Summary, eligible_count: int) -> Iterator[_Failure]:
    """Check that the attack on `model` was sound, and that it beat noise unless a strong attacker ran."""
    label, remedy = model["model"], "`dpo-lightning audit` runs stronger attackers."
    if audit := run.summary.get("audit"):
        record = audit["models"][label]
        is_limited = audit["attacker"] == "transfer"
        remedy = "Omit --attacker to run a stronger one." if is_limited else "Audit a model that returns scores."
        yield from (_Failure(f"{label}: {item['message']}") for item in record["checks"] if item["status"] == "failed")
        if get_strongest_attacker(run.summary, label) != "transfer":
            return
        # A later stage never sees the images that noise broke, so it gets no credit for them.
        noise_count = sum(stage["broken"] for stage in record["stages"] if stage["attacker"] == "noise")
        attack_count = sum(stage["broken"] for stage in record["stages"]) - noise_count
        indices = np.arange(eligible_count)
        lead = compute_paired_difference(indices < attack_count, indices[::-1] < noise_count).low
    elif noise := model.get("noise"):
        attack_count, noise_count = model["effect"]["hits"], noise["success_on_correct"]["hits"]
        lead = noise["attack_lead"]["low"]
    else:
        command = f"dpo-lightning evaluate {shlex.quote(str(run.path))}"
        yield _Failure(f"{label} has no random-noise control to compare the attack with. `{command}` adds it.")
        return
    if lead <= 0:
        yield _Failure(
            f"The attack on {label} is not significantly better than random noise: it broke "
            f"{format_count(attack_count, 'image')}, and noise {noise_count}. {remedy}"
        )


def _check_model(
    run: Run, model: Summary, scores: Scores, max_success_rate: float | None, min_clean_accuracy: float | None
) -> Iterator[_Failure]:
    label, labels, correct = scores.model, scores.goal.labels.numpy(), scores.correct.numpy()
    if min_clean_accuracy is not None:
        yield from _check_limit(f"{label} has a clean accuracy of", correct, min_clean_accuracy, -1, len(labels))
    # An image of the target class cannot be attacked. As a failure, it would halve the rate of a two-class model.
    is_target = (scores.goal.classes.numpy() == labels) & (scores.goal.targets is not None)
    eligible, scope = correct & ~is_target, " outside the target class" * bool(is_target.any())
    if not eligible.any():
        yield _Failure(f"{label} classifies no clean image{scope} correctly. Check the labels and its preprocessing.")
        return
    if max_success_rate is not None:
        subject = f"{label} has a clean-correct success rate{scope} of"
        yield from _check_limit(subject, scores.success.numpy()[eligible], max_success_rate, 1, len(labels))
    is_largest = labels == np.bincount(labels).argmax()
    if compute_paired_difference(correct, is_largest).low <= 0:
        yield _Failure(
            f"{label} is not significantly better than always predicting the largest class: its clean accuracy is "
            f"{correct.mean():.1%}, against {is_largest.mean():.1%}. Check the model, or add images of other classes."
        )
    if max_success_rate is not None or min_clean_accuracy is None:
        yield from _check_attack(run, model, int(eligible.sum()))


def _check_run(
    run: Run, max_success_rate: float | None, min_clean_accuracy: float | None, selected_label: str | None = None
) -> Iterator[_Failure]:
    summary = run.summary
    if "sweep" in summary:
        raise InputError(f"{run.path} is a sweep, which has many attacks. Apply max_success_rate to a `predict` run.")
    if summary["data"]["labels"] != "data":
        yield _Failure("The images have no labels, so none is known to be clean-correct. Label them.")
        return
    reader = RunReader(run.path)
    pairs = zip(summary["models"], reader.read_scores(), strict=True)
    models = {scores.model: (model, scores) for model, scores in pairs if scores.split == "test"}
    labels = [label for split, label in reader.read_store().get_members() if split == "test"]
    if not labels:
        yield _Failure("The run has no test model. Name one with --zoo.test.")
    if max_success_rate is not None or min_clean_accuracy is None:
        yield from _check_budget(summary)
    for label in [selected_label] if selected_label else labels:
        if label in models:
            yield from _check_model(run, *models[label], max_success_rate, min_clean_accuracy)
        else:
            yield _Failure(f"{label} has not scored every image. Repeat the command that added it.")


def is_conclusive(run: Run, label: str) -> bool:
    """Return whether the evidence on the test model `label` would support a pass, at limits that its rates meet."""
    return not any(_check_run(run, None, None, label))


def evaluate_gate(
    run: Run, max_success_rate: float | None = None, min_clean_accuracy: float | None = None
) -> GateResult:
    """Check every model of the test split, including defended and white-box models.

    An unset limit is the one that the run stored, if any. Without limits, only the evidence is checked.
    """
    validate_limits(max_success_rate, min_clean_accuracy)
    maximum, minimum = (
        run.summary["settings"].get(name) if value is None else value
        for name, value in zip(LIMIT_NAMES, (max_success_rate, min_clean_accuracy), strict=True)
    )
    failures = sorted(_check_run(run, maximum, minimum), key=lambda failure: failure.outcome != "failed")
    outcome = failures[0].outcome if failures else "passed"
    messages = [failure.message for failure in failures]
    counts = [failure.required_images for failure in failures if failure.required_images and outcome != "failed"]
    return GateResult(maximum, minimum, not failures, outcome, messages, max(counts, default=None))


def check_success_rate(
    run: Run | str | Path, max_success_rate: float | None = None, min_clean_accuracy: float | None = None
) -> None:
    """Apply the release gate to every test model, as `--max_success_rate` and `--min_clean_accuracy` do.

    A rate passes if its whole 95% interval is within the limit. The gate is inconclusive if the attack did not reach
    ε, failed a soundness check, or was no better than noise with no stronger attacker. So it is if a model is no
    better than always predicting the largest class.

    Args:
        run: A finished run, or its directory.
        max_success_rate: The highest clean-correct success rate, from 0 to 1. Unset means that of the audit.
        min_clean_accuracy: The lowest clean accuracy, from 0 to 1. Unset means that of the audit.

    Raises:
        GateError: If the gate fails or is inconclusive.
        InputError: If there is no limit or one is out of range, or if the run is unfinished or a sweep.

    Examples:
        ```python
        dpo.check_success_rate("runs/gate", 0.2, min_clean_accuracy=0.9)
        ```
    """
    result = evaluate_gate(Run(run.path if isinstance(run, Run) else run), max_success_rate, min_clean_accuracy)
    if not result.describe_limits():
        raise InputError("The run stores no limit. Set max_success_rate or min_clean_accuracy.")
    if not result.passed:
        raise GateError(result)
