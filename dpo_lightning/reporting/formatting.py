"""Names and formatted values of a run's summary, which its tables and sentences share."""

from collections.abc import Mapping, Sequence
from typing import Any

Summary = Mapping[str, Any]


def format_rate(rate: Summary, counts: bool = True) -> str:
    """Format the fields of a `Rate` as `97.9% (89.1 to 99.6) 47/48`. With `counts=False`, omit `hits/total`."""
    if rate["rate"] is None:
        return "no images"
    text = f"{rate['rate']:.1%} ({100 * rate['low']:.1f} to {100 * rate['high']:.1f})"
    return f"{text} {rate['hits']}/{rate['total']}" if counts else text


def get_norm_name(summary: Summary) -> str:
    """Return the name of the norm of a run's budget, such as `L∞` or `L2`."""
    norm = summary.get("attack", {}).get("norm") or "linf"
    name: str = norm["class_path"] if isinstance(norm, Mapping) else norm
    return {"linf": "L∞", "l2": "L2"}.get(name.lower(), name)


def has_linf_norm(summary: Summary) -> bool:
    """Return whether a run's distances are L∞ distances."""
    return get_norm_name(summary) == "L∞"


def format_budget(summary: Summary) -> str:
    """Return the norm and ε. Third-party images have their stated ε, or else their measured L∞."""
    epsilon = summary.get("attack", summary["settings"]).get("epsilon")
    return f"{get_norm_name(summary)} {epsilon or f'{summary["perturbation"]["linf"]}/255'}"


def format_iterations(summary: Summary) -> str:
    """Return `T × N`, or `n/a` for an attack that has no steps and copies."""
    attack = summary.get("attack", {})
    return "{steps} × {copies}".format_map(attack) if "copies" in attack else "n/a"


def format_size(size: int | Sequence[int]) -> str:
    """Format a side length, or a height and a width, as `224×224`."""
    return "×".join(map(str, (size, size) if isinstance(size, int) else size))


def format_value(name: str, value: Any, is_linf: bool = True) -> str:
    """Format the value of the parameter `name`. An L∞ distance is a fraction of 255, and any other is a length."""
    if name in ("step_size", "epsilon"):
        return f"{value * 255:.3g}/255" if is_linf else f"{value:.4g}"
    return f"{value:g}" if type(value) is float else str(value)


def format_point(point: Mapping[str, Any], is_linf: bool = True) -> str:
    """Format parameter values as `blocks=3, degrees=40`."""
    return ", ".join(f"{name}={format_value(name, value, is_linf)}" for name, value in point.items())


def select_headline_zoo(zoos: Mapping[str, Any]) -> str:
    """Return the name of the zoo that the headline reports: `test`, or else the first."""
    return "test" if "test" in zoos else next(iter(zoos))


def get_effect_name(summary: Summary) -> str:
    """Return the name of a run's `effect` rate, which counts only what the attack changed."""
    return "clean-correct success rate" if summary["data"]["labels"] == "data" else "prediction change rate"


def get_clean_rate_name(summary: Summary) -> str:
    """Return the name of the all-images rate without an attack."""
    return "clean error" if summary.get("attack", summary["settings"])["target"] is None else "clean target rate"


def get_robust_accuracy_name(summary: Summary) -> str:
    """Return the name of the rate of images that the attack leaves correct, or for unlabelled images unchanged."""
    return "robust accuracy" if summary["data"]["labels"] == "data" else "unchanged prediction rate"


def is_scored_on_tuning_images(summary: Summary) -> bool:
    """Return whether a run is a search that held no images out."""
    return "holdout" in summary and not summary["holdout"]["fraction"]


def format_surrogate(summary: Summary) -> str:
    """Return the names of the surrogate's models, or `unknown` for third-party images."""
    return " + ".join(metadata["model"] for metadata in summary.get("surrogate", [])) or "unknown"
