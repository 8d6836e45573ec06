"""A run as typed rows, and as a table in a notebook."""

import html
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dpo_lightning as dpo

RELEASED = Path(__file__).parents[1] / "released/format1"
every_run = pytest.mark.parametrize("name", ["predict", "targeted", "unlabelled", "third_party", "optimize", "sweep"])


@every_run
def test_typed_rows_have_the_values_of_the_text_rows(name):
    run = dpo.Run(RELEASED / name)
    types = {"image": str, "label": int, "success": bool, "white_box": bool, "rms": float, "linf": int}
    types |= {"target": int if name == "targeted" else type(None)}
    types |= {"value": float, "steps": int, "transform": str} if name == "sweep" else {}
    for row, text_row in zip(run.read_rows(), run.results(), strict=True):
        assert {key: type(row[key]) for key in types} == types
        texts = {key: int(value) if isinstance(value, bool) else value for key, value in row.items()}
        assert {key: "" if value is None else str(value) for key, value in texts.items()} == text_row


def test_typed_rows_load_into_pandas():
    run = dpo.Run(RELEASED / "predict")
    frame = pd.DataFrame(run.read_rows())
    for model, rate in frame.groupby("model")["success"].mean().items():
        assert rate == pytest.approx(run.rate(model).rate)


@every_run
def test_notebook_table_has_the_printed_rates(name):
    run = dpo.Run(RELEASED / name)
    page, pattern = run._repr_html_(), r"\d+\.\d%"
    assert "<table>" in page
    assert set(re.findall(pattern, page)) == set(re.findall(pattern, str(run))) != set()


def test_notebook_table_keeps_names_as_text(tmp_path):
    text = "<b>&{{ 1 }}"
    run = dpo.Run(shutil.copytree(RELEASED / "sweep", tmp_path / text))
    run.summary["sweep"]["lines"][0]["transform"] = run.summary["surrogate"][0]["model"] = text
    run.summary["notes"].append(text)
    page = run._repr_html_()
    assert "<b>" not in page
    assert html.unescape(page).count(text) == 6  # The surrogate twice, a row for each T, the note and the path.
