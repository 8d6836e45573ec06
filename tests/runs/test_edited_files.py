"""A user's edit to a derived file survives every command that replaces the file."""

import csv
import io
import shutil
from pathlib import Path

import pytest
import tiny
from cli_utils import create_run_inputs, read_rows, write_config

import dpo_lightning as dpo

FORMAT1 = Path(__file__).parents[1] / "released" / "format1"


def list_copies(directory, pattern="*"):
    paths = Path(directory).rglob(f"edited-{pattern}")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def edit_table(path, edit_rows, **dialect):
    rows, text = list(csv.reader(path.read_text("utf-8").splitlines())), io.StringIO()
    csv.writer(text, **dialect).writerows(edit_rows(rows))
    path.write_bytes(text.getvalue().encode())
    return path.read_bytes()


def add_column(rows):
    return [[*rows[0], "comment"], [*rows[1], "blurred"], *rows[2:]]


def run_predict(directory, **options):
    inputs = create_run_inputs(directory, 4, dpo.Zoo(None, tiny.create_spec(1)))
    return dpo.predict(*inputs, output=directory / "run", trainer=dpo.Trainer("cpu"), **options)


def run_evaluate(path, seed=5):
    return dpo.evaluate(path, dpo.Zoo(None, tiny.create_spec(seed)), trainer=dpo.Trainer("cpu"))


@pytest.fixture(params=["new", "format1"])
def run_path(request, tmp_path):
    if request.param == "new":
        return run_predict(tmp_path).path
    return shutil.copytree(FORMAT1 / "predict", tmp_path / "run")


def test_evaluate_keeps_each_edited_results_file(run_path, caplog):
    first = edit_table(run_path / "results.csv", add_column)
    run_evaluate(run_path)
    assert "edited-results.csv" in caplog.text
    second = edit_table(run_path / "results.csv", lambda rows: [["My title"], *rows], delimiter=";")
    run_evaluate(run_path, 6)
    run_evaluate(run_path, 7)
    assert list_copies(run_path, "*.csv") == {"edited-results.csv": first, "edited-2-results.csv": second}
    assert {"net5", "net6", "net7"} <= {row["model"] for row in read_rows(run_path / "results.csv")}


def test_evaluate_after_changing_line_endings_keeps_no_copy(run_path):
    content = edit_table(run_path / "results.csv", list, lineterminator="\n")
    (run_path / "results.csv").write_bytes(b"\xef\xbb\xbf" + content)
    run_evaluate(run_path)
    assert list_copies(run_path, "*.csv") == {}


def test_overwrite_keeps_edited_results_file(run_path):
    expected = edit_table(run_path / "results.csv", add_column)
    for _ in range(2):
        run_predict(run_path.parent, overwrite=True)
    assert list_copies(run_path, "*.csv") == {"edited-results.csv": expected}


def test_evaluate_leaves_edited_config_in_place(run_path):
    (run_path / "config.yaml").write_text("# Mine.\n")
    run_evaluate(run_path)
    assert ((run_path / "config.yaml").read_text(), list_copies(run_path, "*.yaml")) == ("# Mine.\n", {})


@pytest.mark.parametrize(
    ("command", "overwrite"), [(["optimize"], ["--overwrite"]), (["sweep", "--steps=[1]", "--kl_images=0"], [])]
)
def test_repeated_command_keeps_every_edited_file(cli, tmp_path, command, overwrite):
    config = write_config(tmp_path, 4, zoo={"validation": [tiny.create_spec(1)], "test": [tiny.create_spec(3)]})
    arguments = [*command, config, "--space.amplitude=[0.1,0.2]", "--output=run"]
    cli(*arguments)
    expected = {}
    for path in [*Path("run").glob("*.csv"), *Path("run").glob("*.yaml"), *Path("run").glob("figures/*")]:
        path.write_bytes(content := path.read_bytes() + b"# Mine.\n")
        expected[path.with_name(f"edited-{path.name}").relative_to("run").as_posix()] = content
    cli(*arguments, *overwrite)
    assert len(expected) >= 6
    assert list_copies("run") == expected


def test_repeated_predict_keeps_edited_summary(tmp_path):
    path = run_predict(tmp_path).path / "summary.json"
    path.write_text(path.read_text().replace("{", '{"reviewed": true,', 1))
    expected = path.read_bytes()
    for _ in range(2):
        run_predict(tmp_path)
    assert list_copies(path.parent) == {"edited-summary.json": expected}


def test_edited_report_page_is_kept_by_report_and_by_overwrite(run_path):
    path = dpo.report(run_path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_text("utf-8").replace("\n", "\r\n").encode())
    dpo.report(run_path)
    path.write_bytes(expected := path.read_bytes().replace(b"</h1>", b"</h1><p>Approved.</p>"))
    dpo.report(run_path)
    path.write_bytes(expected)
    run_predict(run_path.parent, overwrite=True)
    copies = dict.fromkeys(["edited-report.html", "edited-2-report.html"], expected)
    assert (path.exists(), list_copies(run_path, "*.html")) == (False, copies)
