"""The generated reference is complete, and the scripts draw the manual's images."""

import re
import runpy

import pytest
from docs_utils import DOCS, ROOT, read_page

import dpo_lightning as dpo

MACROS = runpy.run_path(str(DOCS / "reference/macros.py"))
KINDS = {
    "transforms": "Transform",
    "update_rules": "UpdateRule",
    "refinements": "Refinement",
    "losses": "Loss",
    "norms": "Norm",
}


def find_documented_names(text):
    return set(re.findall(r"^::: dpo_lightning\.(\w+)$", text, re.MULTILINE))


@pytest.mark.parametrize(("kind", "base_name"), KINDS.items())
def test_component_page_has_every_name_that_list_prints(cli, kind, base_name):
    listed = set(re.findall(r"^  (\w+)", cli("list", kind), re.MULTILINE))
    assert find_documented_names(MACROS["format_components"](base_name)) - {"Identity"} == listed - {"Identity"}


def test_reference_documents_every_export():
    pages = [MACROS["format_api"](), *map(MACROS["format_components"], KINDS.values())]
    names = find_documented_names("\n".join([*pages, read_page(DOCS / "reference/base-classes.md")]))
    assert names == set(dpo.__all__)
    assert [name for name in names if not getattr(dpo, name).__doc__] == []


def test_component_section_has_grid_and_copy_count():
    section = MACROS["format_component"](dpo.BSR)
    assert "`degrees`: 20 to 160 by 20. Higher is stronger." in section
    assert "Default N: 20." in section


def test_script_draws_exactly_the_images_of_the_reference(tmp_path):
    runpy.run_path(str(DOCS / "draw_transforms.py"))["main"](tmp_path)
    shown = set(re.findall(r"images/transforms/(.+?)\)", MACROS["format_components"]("Transform")))
    for directory in (tmp_path, DOCS / "images" / "transforms"):
        assert {path.name for path in directory.glob("*.jpg")} == shown


def test_result_image_marks_the_changed_predictions():
    run = dpo.Run(ROOT / "tests/released/format1/predict")
    figure = runpy.run_path(str(DOCS / "draw_result.py"))["draw_result"](run)
    rows = [row for row in run.results() if f" {row['model']}," in figure.get_suptitle()][:6]
    expected = [False] * 6 + [row["adv_pred"] != row["clean_pred"] for row in rows]
    assert any(expected)
    assert [panel.xaxis.label.get_color() == "firebrick" for panel in figure.axes] == expected
