"""Run directories and configs that commit `adbde25` stored open whole, and their seeds give the same pixels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from cli_utils import list_journal_attacks
from PIL import Image
from released_utils import (
    ADBDE25,
    assert_stored_results_kept,
    assert_tables_match,
    create_spec,
    read_rows,
    read_summary,
    requires_stored_weights,
    select_keys,
)

import dpo_lightning as dpo

RUNS_WITH_IMAGES = ["predict", "other_classes", "custom", "optimize", "tuned"]
RUNS = [*RUNS_WITH_IMAGES, "sweep"]
RATE_KINDS = ["clean_accuracy", "success", "success_on_correct", "effect"]
FIGURES = {"optimize": {"search"}, "sweep": {"magnitude"}}
PREDICTION_COLUMNS = ["image", "model", "split", "label", "clean_pred", "adv_pred", "success", "white_box", "linf"]
BENCHMARK_COLUMNS = ["attack", "budget", "model", "rate", "sd", "difference", "low", "high", "gradients", "directory"]


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(ADBDE25, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def assert_same_results(path, name):
    """Compare the predictions and the pixels. Another CPU's rounding can flip the sign of a rare step."""
    rows, expected_rows = (
        [[row[column] for column in PREDICTION_COLUMNS] for row in read_rows(directory / "results.csv")]
        for directory in (Path(path), ADBDE25 / name)
    )
    assert rows == expected_rows
    for expected_path in (ADBDE25 / name).glob("images/*.png"):
        pixels, expected = (np.array(Image.open(p)) for p in (Path(path, "images", expected_path.name), expected_path))
        assert (pixels == expected).mean() > 0.995


def assert_benchmark_rows_kept(directory):
    rows, expected_rows = (
        [[row[column] for column in BENCHMARK_COLUMNS] for row in read_rows(path / "tables/net0.csv")]
        for path in (Path(directory), ADBDE25 / "benchmark")
    )
    assert [row for row in rows if row in expected_rows] == expected_rows


@pytest.mark.parametrize("name", RUNS)
def test_run_returns_stored_summary_rows_rates_and_figures(name):
    run, stored, rows = dpo.Run(name), read_summary(ADBDE25 / name), read_rows(ADBDE25 / name / "results.csv")
    assert select_keys(run.summary, stored) == stored
    assert select_keys(run.results(), rows) == rows
    assert {path.stem for path in run.figures} == FIGURES.get(name, set())
    entries = {model["model"]: model for model in stored["models"] if "success" in model} | stored.get("zoos", {})
    for key, entry in entries.items():
        for kind in RATE_KINDS:
            assert {field: getattr(run.rate(key, kind), field) for field in entry[kind]} == entry[kind]
    assert all(f"{zoo['effect']['rate']:.1%}" in str(run) for zoo in stored.get("zoos", {}).values())


def test_run_best_returns_stored_parameters():
    assert dpo.Run("optimize").best == {"1_0_blocks": 1, "0_amplitude": 0.3, "decay": 0.5}


@pytest.mark.parametrize("name", RUNS)
def test_report_writes_released_tables(cli, name):
    cli("report", name)
    assert_tables_match(Path(name, "tables"), ADBDE25 / "expected" / name)


@pytest.mark.parametrize("name", RUNS_WITH_IMAGES)
def test_evaluate_without_data_adds_model_and_keeps_results(name):
    shutil.rmtree("data")
    run = dpo.evaluate(name, dpo.Zoo(None, None, create_spec(2) | {"name": "added"}), trainer=dpo.Trainer("cpu"))
    assert_stored_results_kept(run, ADBDE25 / name)
    assert run.rate("added") == run.rate("net2")
    assert list(Path(name).glob("edited-*")) == []


@requires_stored_weights
def test_evaluate_with_defence_scores_stored_models(cli):
    cli("evaluate", "optimize", "--zoo.defence=bits:8", "--trainer.accelerator=cpu")
    run = dpo.Run("optimize")
    assert_stored_results_kept(run, ADBDE25 / "optimize")
    assert run.rate("test+bits:8") == run.rate("test")


@requires_stored_weights
@pytest.mark.parametrize("name", RUNS)
def test_command_with_stored_config_repeats_pixels_and_predictions(cli, name):
    config = Path(name, "config.yaml")
    config.write_text(config.read_text("utf-8").replace("/tmp/adbde25/", ""), "utf-8")
    cli(read_summary(name)["command"], f"--config={config}", "--trainer.accelerator=cpu", "--output=repeat")
    assert_same_results("repeat", name)


@requires_stored_weights
@pytest.mark.parametrize("name", ["predict", "other_classes", "optimize", "tuned", "sweep"])
def test_command_with_stored_config_resumes_finished_run_without_attacking(cli, no_gradients, name):
    no_gradients()
    options = [f"--config={name}/config.yaml", "--trainer.accelerator=cpu", f"--output={name}"]
    cli(read_summary(name)["command"], *options)
    assert_same_results(name, name)
    assert list(Path(name).rglob("edited-*")) == []


@requires_stored_weights
def test_predict_with_earlier_image_extends_stored_run(cli):
    shutil.copy("data/images/p00001.png", "data/images/a.png")
    with Path("data/labels.csv").open("a") as file:
        file.write("a.png,1,2\n")
    cli("predict", "--config=tiny.yaml", "--output=uninterrupted")
    rows = [row for row in dpo.Run("uninterrupted").results() if row["image"] != "a"]
    assert (len(rows), rows) == (21, read_rows(ADBDE25 / "uninterrupted/results.csv"))
    assert Path("uninterrupted/images/a.png").is_file()


def test_predict_with_stored_user_transform_is_not_resumed(cli):
    """The stored hashes of its source cannot be computed any more, so an edit could go unnoticed."""
    with pytest.raises(SystemExit, match="changed code"):
        cli("predict", "--config=custom/config.yaml", "--output=custom")


@requires_stored_weights
def test_predict_resumes_interrupted_run_in_default_directory(cli):
    (path,) = Path("runs").iterdir()
    finished_image = path / "images/p00000.png"
    modification_time = finished_image.stat().st_mtime_ns
    cli("predict", "--config=tiny.yaml")
    assert (list(Path("runs").iterdir()), finished_image.stat().st_mtime_ns) == ([path], modification_time)
    assert_same_results(path, "uninterrupted")


@requires_stored_weights
def test_benchmark_resumes_without_attacking(cli, no_gradients):
    no_gradients()
    cli("benchmark", "--config=tiny_benchmark.yaml", "--output=benchmark")
    assert_benchmark_rows_kept("benchmark")
    assert list(Path("benchmark").rglob("edited-*")) == []


@requires_stored_weights
def test_benchmark_with_added_images_extends_stored_runs(cli):
    cli("benchmark", "--config=tiny_benchmark.yaml", "--data.limit=5", "--output=benchmark")
    assert {row["images"] for row in read_rows("benchmark/tables/net0.csv")} == {"5"}
    assert [len(list_journal_attacks(path)) for path in Path("benchmark").glob("runs/*/*/seed-*")] == [5] * 8


@requires_stored_weights
def test_benchmark_repeats_pixels_and_rates(cli):
    cli("benchmark", "--config=tiny_benchmark.yaml", "--output=repeat")
    assert_benchmark_rows_kept("repeat")
    for path in (ADBDE25 / "benchmark").glob("runs/*/*/seed-*"):
        assert_same_results("repeat" / path.relative_to(ADBDE25 / "benchmark"), path.relative_to(ADBDE25))
