"""The figures of searches, sweeps and benchmarks, each as PNG and PDF."""

__lazy_modules__ = ["matplotlib", "matplotlib.axes", "matplotlib.figure", "matplotlib.lines", "matplotlib.ticker"]

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from dpo_lightning.files import open_atomic_path

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""The Okabe-Ito palette, which readers with color vision deficiency can distinguish."""
MARKERS = "osD^vPXh"
STYLE: Any = {
    "text.parse_math": False,  # Labels contain image IDs and model names, which must not be parsed as TeX.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "font.size": 9,
    "lines.markersize": 3.5,
    "legend.frameon": False,
}
RATE_LABEL = "success rate (%)"
KL_LABEL = "KL divergence (nats)"
LEGEND_TITLE = "Stars mark optima, and bands 95% intervals"


@contextmanager
def create_figure(stem: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width` × `height` inches, and save it as `<stem>.png` and `<stem>.pdf` on exit."""
    with matplotlib.rc_context(STYLE):
        yield (figure := Figure((width, height), layout="constrained"))
        for file_format in ("png", "pdf"):
            with open_atomic_path(stem.with_name(f"{stem.name}.{file_format}")) as path:
                figure.savefig(path, format=file_format, dpi=130)


def cycle_line_styles() -> Iterator[dict[str, Any]]:
    """Return an endless iterator of `color` and `marker` arguments for `Axes.plot`."""
    return ({"color": color, "marker": marker} for color, marker in zip(cycle(COLORS), cycle(MARKERS)))


def _plot_curve(
    axes: Axes, x: Sequence[float], line: Mapping[str, Any], curve: Mapping[str, Any], style: Mapping[str, Any]
) -> Line2D:
    rate, low, high = (100 * np.array(curve[key]) for key in ("rate", "low", "high"))
    (handle,) = axes.plot(x, rate, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.12, linewidth=0)
    index = line["values"].index(curve["optimum"])
    axes.plot(x[index], rate[index], "*", color=style["color"], markersize=13, markeredgecolor="black", zorder=3)
    return handle


def _add_legend(figure: Figure, handles: Mapping[str, Line2D], column_count: int) -> None:
    figure.legend(
        list(handles.values()), list(handles), loc="outside upper center", ncols=column_count, title=LEGEND_TITLE
    )


def _plot_magnitudes(lines: Sequence[Mapping[str, Any]], models: Sequence[str], stem: Path, with_kl: bool) -> None:
    """Plot the paper's Figure 1, with a column per parameter and a row per model."""
    row_count, handles = len(models) + with_kl, {}
    with create_figure(stem, max(4.5, 3.2 * len(lines)), 0.4 + 2.3 * row_count) as figure:
        grid = figure.subplots(row_count, len(lines), squeeze=False, sharex="col", sharey="row")
        for line, column in zip(lines, grid.T, strict=True):
            for model, axes in zip(models, column, strict=False):
                curves = (curve for curve in line["curves"] if curve["model"] == model)
                for curve, style in zip(curves, cycle_line_styles(), strict=False):
                    handles[f"T={curve['steps']}"] = _plot_curve(axes, line["values"], line, curve, style)
                title = f"{line['transform']}: {'mean of the zoo' if model == 'mean' else model}"
                axes.set(title=textwrap.fill(title, 42))
            if with_kl:
                column[-1].plot(line["values"], line["kl"], color="black", marker="o")
                column[-1].set(title=f"{line['transform']}: the surrogate's predictions")
            column[-1].set(xlabel=line["parameter"] + (" (lower is stronger)" if line["stronger"] == "lower" else ""))
        for row_index, axes in enumerate(grid[:, 0]):
            axes.set(ylabel=RATE_LABEL if row_index < len(models) else KL_LABEL)
        if models:
            _add_legend(figure, handles, column_count=6)


def _plot_decay(lines: Sequence[Mapping[str, Any]], stem: Path) -> None:
    """Plot the Concentric Decay Model: the success rate of every transform against its KL divergence."""
    step_counts, handles = sorted({curve["steps"] for curve in lines[0]["curves"]}), {}
    with create_figure(stem, max(5.5, 4 * len(step_counts)), 3.6) as figure:
        (row,) = figure.subplots(1, len(step_counts), squeeze=False, sharey=True)
        for steps, axes in zip(step_counts, row, strict=True):
            for line, style in zip(lines, cycle_line_styles(), strict=False):
                curve = next(curve for curve in line["curves"] if (curve["steps"], curve["model"]) == (steps, "mean"))
                handles[f"{line['transform']} {line['parameter']}"] = _plot_curve(axes, line["kl"], line, curve, style)
            axes.set(title=f"T={steps}", xlabel=KL_LABEL)
        row[0].set(ylabel=f"mean {RATE_LABEL}")
        _add_legend(figure, handles, column_count=4)


def plot_sweep(sweep: Mapping[str, Any], directory: Path) -> None:
    """Write the `magnitude`, `models` and `decay` figures of `summary["sweep"]` to `directory`."""
    lines = sweep["lines"]
    models = list(dict.fromkeys(curve["model"] for curve in lines[0]["curves"]))
    _plot_magnitudes(lines, models[:1], directory / "magnitude", with_kl=bool(lines[0]["kl"]))
    if models:
        _plot_magnitudes(lines, models[1:], directory / "models", with_kl=False)
    if models and lines[0]["kl"]:
        _plot_decay(lines, directory / "decay")


def plot_robustness(robustness: Mapping[str, Any], directory: Path, rate_name: str, is_linf: bool) -> None:
    """Write the `magnitude` figure of a sweep of epsilon, with a panel for each transform, step count and zoo."""
    panels = defaultdict(list)
    for curve in robustness["curves"]:
        panels[f"{curve['zoo']} zoo: {curve['transform']}, T={curve['steps']}"].append(curve)
    budgets = np.array(robustness["epsilons"]) * (255 if is_linf else 1)
    row_count, column_count = math.ceil(len(panels) / 2), min(2, len(panels))
    panel_height = 3.2 + 0.18 * max(map(len, panels.values()))
    with create_figure(directory / "magnitude", 5 * column_count, panel_height * row_count) as figure:
        for number, (title, curves) in enumerate(panels.items(), 1):
            axes, handles, names = figure.add_subplot(row_count, column_count, number), [], []
            for curve, style in zip(curves, cycle_line_styles(), strict=False):
                rate, low, high = (
                    [100 * point[key] for point in curve["robust_accuracy"]] for key in ("rate", "low", "high")
                )
                handles += axes.plot(budgets, rate, linewidth=3 if curve["is_mean"] else 1.5, clip_on=False, **style)
                names.append(textwrap.fill(curve["model"] + " (white-box)" * curve["white_box"], 64))
                axes.fill_between(budgets, low, high, color=style["color"], alpha=0.12, linewidth=0)
                axes.axhline(100 * curve["clean_accuracy"]["rate"], color=style["color"], linestyle=":", linewidth=1)
            axes.set(title=title, xlabel="ε (8-bit levels)" if is_linf else "ε", ylabel=f"{rate_name} (%)")
            axes.set(ylim=(0, 102), xlim=(0, None), **({"xticks": budgets} if len(budgets) <= 8 else {}))
            axes.legend(handles, names, loc="upper left", bbox_to_anchor=(0, -0.2))
        figure.suptitle("Bands are 95% intervals. Dotted lines are clean accuracies.", fontsize=9)


def plot_example(
    stem: Path,
    title: str,
    column_titles: Sequence[str],
    pixels: np.ndarray,
    feature_maps: np.ndarray,
    probabilities: Sequence[float],
    linf_levels: int,
) -> None:
    """Plot the paper's Figure 2: one image attacked at several magnitudes.

    Args:
        stem: The output path without a suffix.
        title: The figure's title.
        column_titles: A title for each magnitude.
        pixels: The adversarial images, (magnitudes, 3, H, W), uint8.
        feature_maps: The victim's feature maps, (magnitudes, h, w).
        probabilities: The victim's probability of the true class for each image. Differences are relative to the
            image with the lowest.
        linf_levels: The largest L∞ norm of the perturbations in 8-bit levels, which scales the differences.
    """
    best_index = int(np.argmin(probabilities))
    differences = np.abs(pixels.astype(float) - pixels[best_index]) / max(1, 2 * linf_levels)
    width = max(7, 1.5 * len(column_titles) + 0.4)
    with create_figure(stem, width, 5.4) as figure:
        # Matplotlib's `wrap=True` parses text between dollar signs as math, regardless of `text.parse_math`.
        figure.suptitle(textwrap.fill(title, int(13 * width)), fontsize=9)
        frameless = {"xticks": [], "yticks": [], "frame_on": False}
        grid = figure.subplots(3, len(column_titles), squeeze=False, subplot_kw=frameless)
        for index, (top, middle, bottom) in enumerate(grid.T):
            top.imshow(pixels[index].transpose(1, 2, 0))
            top.set(title=column_titles[index])
            middle.imshow(differences[index].transpose(1, 2, 0).clip(0, 1))
            bottom.imshow(feature_maps[index], vmin=feature_maps.min(), vmax=feature_maps.max(), cmap="viridis")
            bottom.set(xlabel=f"true class: {probabilities[index]:.1%}")
        row_labels = ("adversarial", f"difference from\n{column_titles[best_index]}", "features")
        for axes, label in zip(grid[:, 0], row_labels, strict=True):
            axes.set(ylabel=label)


def _plot_effect(axes: Axes, search: Mapping[str, Any], name: str, scale: int) -> None:
    rate, high, low = -100 * np.array(search["effects"][name]["curve"]).T
    positions = [value * scale for value in search["space"][name]]
    axes.plot(positions, rate, color=COLORS[0], marker="o")
    axes.fill_between(positions, low, high, color=COLORS[0], alpha=0.12, linewidth=0)
    axes.plot([search["best"][name] * scale], [0], "*", color=COLORS[1], markersize=15)
    axes.set(ylabel="fitted change in success (points)")


def _plot_trials(axes: Axes, search: Mapping[str, Any], name: str, scale: int) -> None:
    trials = [trial for trial in search["trials"] if name in trial["searching"]]
    max_image_count = max((trial["images"] for trial in trials), default=1)
    for trial in trials:
        rate, low, high = (100 * trial[key] for key in ("rate", "low", "high"))
        marker_size = 3 + 6 * math.sqrt(trial["images"] / max_image_count)
        style: dict[str, Any] = {"color": COLORS[0], "marker": "o", "markersize": marker_size}
        if trial[name] == search["best"][name]:
            style = {"color": COLORS[1], "marker": "*", "markersize": 15}
        axes.errorbar([trial[name] * scale], [rate], [[rate - low], [high - rate]], elinewidth=0.8, **style)
    axes.set(ylabel=f"validation {RATE_LABEL}")


def plot_search(search: Mapping[str, Any], directory: Path, is_linf: bool) -> None:
    """Write the `search` figure of `summary["search"]`: each parameter's fitted effect, or else its trials' rates.

    With `is_linf`, a `step_size` is shown in 8-bit levels.
    """
    names, is_fitted = list(search["best"]), "effects" in search
    row_count, column_count = math.ceil(len(names) / 3), min(3, len(names))
    with create_figure(directory / "search", 3.6 * column_count + 1, 0.6 + 2.8 * row_count) as figure:
        for number, name in enumerate(names, 1):
            scale, unit = (255, " (levels)") if name == "step_size" and is_linf else (1, "")
            first = figure.axes[0] if is_fitted and figure.axes else None
            axes = figure.add_subplot(row_count, column_count, number, xlabel=name + unit, sharey=first)
            (_plot_effect if is_fitted else _plot_trials)(axes, search, name, scale)
        detail = "Bands are 95% intervals." if is_fitted else "Bars are 95% intervals. Larger dots had more images."
        figure.suptitle(f"The star is the selected value.\n{detail}", fontsize=9)


def plot_budgets(
    curves: Mapping[str, Sequence[tuple[float, float, float]]], title: str, rate_name: str, stem: Path
) -> None:
    """Plot each attack's rate against its gradients. A point of a curve is (gradients, rate, standard deviation)."""
    with create_figure(stem, 7.5, max(4.2, 0.2 * len(curves) + 0.6)) as figure:
        axes = figure.add_subplot(xscale="log", xlabel="gradients per image", ylabel=f"{rate_name} (%)")
        handles = []
        for index, (points, style) in enumerate(zip(curves.values(), cycle_line_styles(), strict=False)):
            gradients, rates, deviations = np.array(points).T
            line_style = ("-", "--", ":", "-.")[index // len(COLORS) % 4]
            handles += axes.plot(gradients, 100 * rates, linestyle=line_style, markersize=5, **style)
            axes.errorbar(gradients, 100 * rates, 100 * deviations, fmt="none", color=style["color"], linewidth=1)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.set(title=textwrap.fill(title, 80), ylim=np.clip(axes.get_ylim(), -1, 101))
        figure.legend(handles, list(curves), loc="outside right center")
