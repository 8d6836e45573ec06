"""Run directories and configs that release 0.1.0 stored open whole."""

import html
import json
import shutil
from pathlib import Path

import pytest
import yaml
from released_utils import (
    FORMAT1,
    IMAGE_COUNT,
    assert_stored_results_kept,
    assert_tables_match,
    count_statistics,
    create_spec,
    read_rows,
    read_summary,
    requires_stored_weights,
    select_keys,
)

import dpo_lightning as dpo

RUNS_WITH_IMAGES = ["predict", "unlabelled", "targeted", "optimize", "third_party"]
RUNS = [*RUNS_WITH_IMAGES, "sweep"]
RATE_KINDS = ["clean_accuracy", "success", "success_on_correct"]
FIGURES = {"optimize": {"search"}, "sweep": {"magnitude", "models", "decay", "example-Noise-amplitude"}}
CLEAN_COLUMNS = ["image", "model", "split", "label", "clean_pred", "target", "target_is_label", "white_box", "file"]


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FORMAT1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RUNS)
def test_run_on_format1_returns_stored_summary_rows_and_figures(name):
    run, stored, rows = dpo.Run(name), read_summary(FORMAT1 / name), read_rows(FORMAT1 / name / "results.csv")
    assert select_keys(run.summary, stored) == stored
    assert select_keys(run.results(), rows) == rows
    assert {path.stem for path in run.figures} == FIGURES.get(name, set())
    assert all(path.is_file() and path.with_suffix(".pdf").is_file() for path in run.figures)


@pytest.mark.parametrize("name", RUNS_WITH_IMAGES)
def test_run_rate_on_format1_returns_every_stored_rate(name):
    run, stored = dpo.Run(name), read_summary(FORMAT1 / name)
    for key, entry in ({model["model"]: model for model in stored["models"]} | stored["zoos"]).items():
        for kind in RATE_KINDS:
            assert {field: getattr(run.rate(key, kind), field) for field in entry[kind]} == entry[kind]


def test_run_best_on_format1_returns_stored_parameters():
    assert dpo.Run("optimize").best == {"scale": 0.9}


@pytest.mark.parametrize("name", RUNS)
def test_format1_run_prints_or_reports_every_released_statistic(name):
    expected = count_statistics((FORMAT1 / "expected" / name / "printed.txt").read_text(encoding="utf-8"))
    text = str(dpo.Run(name)) + dpo.report(name).read_text("utf-8")
    assert expected.keys() - count_statistics(text).keys() == set()


@pytest.mark.parametrize("name", RUNS)
def test_report_on_format1_writes_released_tables_figures_and_gallery(cli, name):
    cli("report", name)
    assert_tables_match(Path(name, "tables"), FORMAT1 / "expected" / name)
    page = html.unescape(Path(name, "report.html").read_text(encoding="utf-8"))
    gallery_size = 0 if name == "sweep" else IMAGE_COUNT
    assert page.count("data:image/") >= len(FIGURES.get(name, ())) + 2 * gallery_size
    assert all(f"p{index:05d}" in page for index in range(gallery_size))
    table = FORMAT1 / "expected" / name / ("optima.csv" if name == "sweep" else "rates.csv")
    assert count_statistics(table.read_text(encoding="utf-8")).keys() <= count_statistics(page).keys()


def test_report_on_several_format1_runs_writes_released_comparison(cli):
    cli("report", "predict", "optimize", "third_party", "--output", "comparison")
    assert_tables_match(Path("comparison/tables"), FORMAT1 / "expected/comparison")
    assert "14.3" in Path("comparison/report.html").read_text(encoding="utf-8")


def test_report_on_format1_run_and_new_run_compares_them(cli):
    cli("predict", "--config=tiny.yaml", "--output=new")
    page = dpo.report("predict", "new", output="comparison")
    assert [row["run"] for row in read_rows(page.parent / "tables/comparison.csv")] == ["predict", "new"] * 2


@pytest.mark.parametrize("name", RUNS_WITH_IMAGES)
def test_evaluate_on_format1_without_data_adds_model_and_keeps_results(name):
    shutil.rmtree("data")
    shutil.rmtree("their_images")
    # This model has the weights of the stored net2, so the stored rows are its reference.
    spec = create_spec(2) | {"name": "added"}
    run = dpo.evaluate(name, dpo.Zoo(None, None, spec), trainer=dpo.Trainer("cpu"))
    assert_stored_results_kept(run, FORMAT1 / name)
    assert len(run.results()) == len(read_rows(FORMAT1 / name / "results.csv")) + IMAGE_COUNT
    added, reference = (
        [(row["image"], row["clean_pred"], row["adv_pred"], row["success"]) for row in rows if row["model"] == model]
        for rows, model in ((run.results(), "added"), (read_rows(FORMAT1 / name / "results.csv"), "net2"))
    )
    assert added == reference


@requires_stored_weights
@pytest.mark.parametrize("name", RUNS_WITH_IMAGES)
def test_evaluate_on_format1_with_defence_scores_stored_models(cli, name):
    cli("evaluate", name, "--zoo.defence=bits:8", "--trainer.accelerator=cpu")
    run = dpo.Run(name)
    assert_stored_results_kept(run, FORMAT1 / name)
    # Eight bits per channel leave every image unchanged.
    for key in ("net1", "net2", "net3", "test"):
        assert run.rate(f"{key}+bits:8") == run.rate(key)


@requires_stored_weights
@pytest.mark.parametrize("name", RUNS_WITH_IMAGES)
def test_evaluate_on_format1_with_stored_model_reuses_journal_scores(name):
    (journal,) = Path(name, "journal").glob("*.jsonl")
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    for _, records in lines:
        for key, value in records:
            if key[0] == "score":
                value[1] += 1000  # Scoring the image again would restore the margin.
    journal.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    zoo = dpo.Zoo(None, [create_spec(2), create_spec(3)], create_spec(5))
    rows = dpo.evaluate(name, zoo, trainer=dpo.Trainer("cpu")).results()
    assert {row["model"] for row in rows if float(row["margin"]) < 500} == {"net5"}
    assert sum(row["model"] == "net2" for row in rows) == IMAGE_COUNT


@pytest.mark.parametrize(
    ("command", "config", "reference"),
    [
        ("predict", "predict/config.yaml", "predict"),
        ("predict", "unlabelled/config.yaml", "unlabelled"),
        ("predict", "targeted/config.yaml", "targeted"),
        ("predict", "optimize/best.yaml", "optimize"),
        ("sweep", "sweep/config.yaml", "sweep"),
    ],
)
def test_command_with_format1_config_repeats_settings_and_clean_results(cli, command, config, reference):
    cli(command, "--config", config, "--data.source=data", "--output=repeat")
    assert_settings_repeated(config)
    run, stored_rows = dpo.Run("repeat"), read_rows(FORMAT1 / reference / "results.csv")
    expected = [{key: row[key] for key in CLEAN_COLUMNS} for row in stored_rows]
    assert select_keys(run.results(), expected) == expected
    assert max(int(row["linf"]) for row in run.results()) == max(int(row["linf"]) for row in stored_rows)
    assert stored_rows[0].keys() <= run.results()[0].keys()


def test_optimize_with_format1_config_searches_stored_space(cli):
    cli("optimize", "--config=optimize/config.yaml", "--data.source=data", "--output=repeat")
    assert_settings_repeated("optimize/config.yaml")
    assert {row["scale"] for row in read_rows("repeat/trials.csv")} == {"0.3", "0.6", "0.9"}
    assert dpo.Run("repeat").best["scale"] in (0.3, 0.6, 0.9)


def test_evaluate_with_format1_config_repeats_stored_rates(cli):
    cli("evaluate", "--config=third_party/config.yaml", "--run=their_images", "--data.source=data", "--output=repeat")
    expected = read_summary(FORMAT1 / "third_party")["zoos"]
    assert select_keys(dpo.Run("repeat").summary["zoos"], expected) == expected


def assert_settings_repeated(config):
    expected, actual = (yaml.safe_load(Path(path).read_text("utf-8")) for path in (config, "repeat/config.yaml"))
    del expected["data"]["source"]
    assert select_keys(actual, expected) == expected
