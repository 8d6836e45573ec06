"""A report or a benchmark's table always shows the current results of its runs."""

import shutil

import pytest
import tiny
from cli_utils import create_run_inputs, list_journal_attacks, read_rows

import dpo_lightning as dpo


def create_zoo(*seeds):
    return dpo.Zoo(None, [tiny.create_spec(seed) for seed in seeds])


def run_predict(directory, name="run", **attack):
    return dpo.predict(*create_run_inputs(directory, 4, create_zoo(3), **attack), output=directory / name)


def read_report(directory):
    return {path.name: path.read_bytes() for path in [directory / "report.html", *directory.glob("tables/*")]}


def test_evaluate_updates_the_reports_of_a_run_and_keeps_edits(tmp_path):
    run, other = run_predict(tmp_path), run_predict(tmp_path, "other", steps=1)
    page, comparison = dpo.report(run), dpo.report(other, run)
    page.write_text(edited := page.read_text("utf-8").replace("</h1>", "</h1>Approved."), "utf-8")
    run_predict(tmp_path)
    assert page.read_text("utf-8") == edited
    dpo.evaluate(run, create_zoo(5))
    assert page.with_name("edited-report.html").read_text("utf-8") == edited
    for path, runs in ((page, [run]), (comparison, [other, run])):
        assert "net5" in path.read_text("utf-8")
        assert read_report(path.parent) == read_report(dpo.report(*runs, output=tmp_path / str(len(runs))).parent)
    assert not (other.path / "report.html").exists()


def test_evaluate_leaves_a_foreign_page_and_updates_tables_without_a_page(tmp_path):
    run = run_predict(tmp_path)
    (run.path / "report.html").write_text("mine")
    dpo.evaluate(run, create_zoo(4))
    assert (run.path / "report.html").read_text() == "mine"
    dpo.report(run).unlink()
    dpo.evaluate(run, create_zoo(5))
    assert "net5" in read_rows(run.path / "tables/success.csv")[0]


def test_outdated_report_that_cannot_be_written_again_is_deleted(tmp_path):
    run, other = run_predict(tmp_path), run_predict(tmp_path, "other", steps=1)
    page = dpo.report(run, other)
    shutil.rmtree(other.path)
    run_predict(tmp_path)
    assert page.exists()
    dpo.evaluate(run, create_zoo(5))
    assert list(page.parent.rglob("[!.]*.*")) == []


@pytest.fixture
def run_benchmark(tmp_path):
    _, data, _ = create_run_inputs(tmp_path, 4)
    options = {"surrogates": [tiny.create_spec(0)], "gradients": 2, "data": data}
    return lambda name, *seeds: dpo.benchmark(["mi", "dim"], zoo=create_zoo(*seeds), output=tmp_path / name, **options)


def test_new_victim_in_a_finished_benchmark_takes_one_command(run_benchmark, no_gradients):
    expected, evaluated = run_benchmark("expected", 3, 5), run_benchmark("evaluated", 3)
    pages = [dpo.report(evaluated), dpo.report(evaluated.runs[0])]
    no_gradients()
    assert dpo.evaluate(evaluated.path, create_zoo(5)).rows == expected.rows
    assert read_rows(evaluated.path / "tables/net0.csv") == read_rows(expected.path / "tables/net0.csv")
    assert all("net5" in page.read_text("utf-8") for page in pages)
    assert run_benchmark("evaluated", 3).rows == expected.rows


def test_benchmark_repeated_with_a_new_victim_attacks_nothing(run_benchmark):
    page = dpo.report(run_benchmark("out", 3))
    result = run_benchmark("out", 3, 5)
    assert [len(list_journal_attacks(run.path)) for run in result.runs] == [4, 4]
    assert "net5" in page.read_text("utf-8")


def test_evaluate_on_each_run_of_a_benchmark_updates_its_tables(run_benchmark):
    result = run_benchmark("out", 3)
    for run in result.runs:
        assert "| net5 " not in (result.path / "tables/net0.md").read_text("utf-8")
        dpo.evaluate(run, create_zoo(5))
    assert "| net5 " in (result.path / "tables/net0.md").read_text("utf-8")


def test_damaged_index_of_a_benchmark_is_written_again(run_benchmark):
    path = run_benchmark("out", 3).path
    (path / "benchmark.json").write_text("{")
    with pytest.raises(dpo.InputError, match="Repeat the `benchmark` command"):
        dpo.report(path)
    assert dpo.report(run_benchmark("out", 3)).is_file()
