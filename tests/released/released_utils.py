"""Paths and model specs for the tests of released behavior. These tests use only the documented interface."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

FORMAT1 = Path(__file__).parent / "format1"
ADBDE25 = Path(__file__).parent / "adbde25"
TINY_OPTIONS = [f"--config={FORMAT1 / 'tiny.yaml'}", f"--data.source={FORMAT1 / 'data'}"]
IMAGE_COUNT = 7

requires_stored_weights = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="without AVX2, torch.randn gives tiny.Net weights whose hash differs from the stored one",
)


def create_spec(seed):
    """Return the config of the tiny model `net<seed>`."""
    return {"model": "tiny:Net", "name": f"net{seed}", "args": {"seed": seed}, "size": 16, "mean": 0.5, "std": 0.25}


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_summary(directory):
    return json.loads((Path(directory) / "summary.json").read_text(encoding="utf-8"))


def select_keys(actual, expected):
    """Return `actual` without the dict keys, at any depth, that `expected` lacks. A release may add keys."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_keys(actual[key], value) for key, value in expected.items() if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return [select_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def find_numbers(text):
    return re.findall(r"[-+]?\d+(?:[./]\d+)?", text)


def count_statistics(text):
    """Count the decimal numbers and the `hits/total` fractions in `text`."""
    return Counter(re.findall(r"\d+[./]\d+", text))


def assert_tables_match(directory, expected_directory):
    paths = sorted(expected_directory.glob("*.csv"))
    assert paths
    for path in paths:
        expected_rows, rows = read_rows(path), read_rows(directory / path.name)
        rows = [row for row in rows if row.get("Attack") != "Clean"]
        for row, expected in zip(rows, expected_rows, strict=True):
            assert {key: find_numbers(row[key]) for key in expected} == {
                key: find_numbers(cell) for key, cell in expected.items()
            }
        assert (directory / path.name).with_suffix(".md").stat().st_size > 0
        assert (directory / path.name).with_suffix(".tex").stat().st_size > 0


def assert_stored_results_kept(run, stored_path):
    stored, stored_rows = read_summary(stored_path), read_rows(stored_path / "results.csv")
    rows = {(row["split"], row["model"], row["image"]): row for row in run.results()}
    for expected in stored_rows:
        assert select_keys(rows[expected["split"], expected["model"], expected["image"]], expected) == expected
    models = {model["model"]: model for model in run.summary["models"]}
    for expected in stored["models"]:
        expected.pop("source", None)  # The hashes of source files were internal.
        assert select_keys(models[expected["model"]], expected) == expected
    for key in stored.keys() & {"format", "command", "data", "attack", "gradients", "perturbation", "search", "zoos"}:
        assert select_keys(run.summary[key], stored[key]) == stored[key]
    for path in stored_path.glob("*/*.png"):
        assert (run.path / path.parent.name / path.name).read_bytes() == path.read_bytes()
