"""`optimize` holds images out, and no later result counts a tuning image or a validation model."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import yaml
from cli_utils import create_run_inputs, list_journal_attacks, read_rows, write_config

import dpo_lightning as dpo
from dpo_lightning.cli.lightning_cli import AttackCLI
from dpo_lightning.data.holdout import TuningRecord, select_tuning_ids
from dpo_lightning.files import write_yaml
from dpo_lightning.tuning import joint

SEARCH = ["--search=grid", "--space.amplitude=[0.2,0.3]"]
IDS = {f"p{index:05d}" for index in range(20)}


@pytest.fixture(autouse=True)
def skip_search_plot(monkeypatch):
    monkeypatch.setattr("dpo_lightning.commands.optimize.plot_search", lambda *arguments: None)


@pytest.fixture
def tuned(cli, tmp_path):
    cli("optimize", write_config(tmp_path, 20), *SEARCH, "--data.limit=14", "--output=tuned")
    return dpo.Run("tuned")


def get_image_ids(path):
    return {row["image"] for row in read_rows(f"{path}/results.csv")}


@pytest.mark.parametrize("seed", range(5))
def test_select_tuning_ids_on_shuffled_subset_keeps_each_assignment(seed):
    rng = random.Random(seed)
    ids, holdout = [f"{rng.random()}" for _ in range(2000)], rng.uniform(0.2, 0.8)
    tuning_ids, subset = select_tuning_ids(ids, holdout), rng.sample(ids, 100)
    assert len(tuning_ids) / len(ids) == pytest.approx(1 - holdout, abs=0.04)
    assert select_tuning_ids(subset, holdout) == tuning_ids & set(subset)


@pytest.mark.parametrize("holdout", [0.001, 0.5, 0.999])
@pytest.mark.parametrize("count", [2, 6, 7])
def test_select_tuning_ids_on_few_images_leaves_neither_part_empty(holdout, count):
    assert 0 < len(select_tuning_ids(sorted(IDS)[:count], holdout)) < count


def test_optimize_by_default_reports_only_images_that_no_trial_attacked(cli, tuned):
    holdout, held_out_ids = tuned.summary["holdout"], get_image_ids("tuned")
    assert held_out_ids == set(sorted(IDS)[:14]) - set(holdout["tuning_ids"])
    assert (holdout["fraction"], holdout["held_out_images"]) == (0.5, len(held_out_ids))
    assert {path.stem for path in tuned.path.glob("*/*.png")} == held_out_ids
    attacked_ids = [image_id for _, image_id in list_journal_attacks("tuned")]
    # Two candidates on each tuning image, and the tuned and the official attack on each held-out image.
    assert sorted(attacked_ids) == sorted([*holdout["tuning_ids"], *held_out_ids] * 2)
    assert tuned.summary["gradients"] == 2 * 6 * holdout["tuning_images"]
    assert tuned.summary["closing_gradients"] == 2 * 6 * len(held_out_ids)
    assert f"{len(held_out_ids)} held-out images" in dpo.report(tuned).read_text()


def test_optimize_after_interruption_resumes_or_overwrites_without_stale_files(cli, tmp_path, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    arguments = ["optimize", write_config(tmp_path), *SEARCH]
    with monkeypatch.context() as patch:
        patch.setattr("dpo_lightning.commands.optimize.run_holdout_comparison", raise_interrupt)
        with pytest.raises(SystemExit):
            cli(*arguments, "--output=resumed")
    assert list_journal_attacks("resumed")
    assert not list(tmp_path.glob("resumed/**/*.png"))
    shutil.copytree("resumed", "replaced")
    cli(*arguments, "--output=resumed")
    cli(*arguments, "--output=replaced", "--overwrite", "--holdout=0.7")
    assert len(list_journal_attacks("resumed")) == 2 * 12
    assert not list(tmp_path.glob("*/candidates"))


def test_repeated_joint_search_keeps_stored_winner_that_has_no_lead(cli, tmp_path, monkeypatch):
    options = ["--tune=step_size", "--space.step_size=[0.001,0.1]", "--model.step_size=0.001"]
    arguments = ["optimize", write_config(tmp_path), *options]
    cli(*arguments, "--output=run")
    attacks, fit_surface = list_journal_attacks("run"), joint._fit_surface
    monkeypatch.setattr(joint, "_fit_surface", lambda *items: replace(fit_surface(*items), factor=np.full((1, 1), 1e9)))
    winner = dpo.Run("run").best
    cli(*arguments, "--output=run")
    cli(*arguments, "--output=new")
    assert (dpo.Run("run").best, list_journal_attacks("run")) == (winner, attacks)
    assert dpo.Run("new").best == {"step_size": 0.001} != winner


def test_optimize_with_other_held_out_pixels_gives_same_trials(tmp_path):
    def run_search(name):
        data = dpo.ImageData(tmp_path / "data12")
        return dpo.optimize(model, data, zoo, tune="step_size", output=tmp_path / name).summary

    model, _, zoo = create_run_inputs(tmp_path, transform=dpo.Admix(), copies=5)
    first = run_search("first")
    for path in tiny.write_data(tmp_path / "other", 12, seed=1).glob("images/*.png"):
        if path.stem not in first["holdout"]["tuning_ids"]:
            shutil.copy(path, tmp_path / "data12/images")
    assert run_search("second")["search"]["trials"] == first["search"]["trials"]


def test_predict_with_best_yaml_and_other_selection_omits_tuning_images(cli, tuned, tmp_path):
    shutil.copytree("data", "copy")
    unused_ids = IDS - set(tuned.summary["holdout"]["tuning_ids"])
    cases = {
        "--data.limit=14": sorted(IDS)[:14],
        "--data.limit=20": IDS,
        "--data.skip=5": sorted(IDS)[5:19],
        "--data.source=copy": sorted(IDS)[:14],
        "--data.size=24": sorted(IDS)[:14],
    }
    for index, (flag, selected_ids) in enumerate(cases.items()):
        cli("predict", "--config=tuned/best.yaml", flag, f"--output=run{index}")
        assert get_image_ids(f"run{index}") == unused_ids & set(selected_ids)
    cli("predict", "--config=run1/config.yaml", "--output=repeat")
    assert get_image_ids("repeat") == unused_ids


def test_predict_with_best_yaml_omits_renamed_tuning_images(cli, tuned, tmp_path):
    (tmp_path / "renamed").mkdir()
    for path in tmp_path.glob("data/images/*.png"):
        shutil.copy(path, f"renamed/x{path.name}")
    cli("predict", "--config=tuned/best.yaml", "--data.source=renamed", "--output=run")
    assert get_image_ids("run") == {f"x{image_id}" for image_id in get_image_ids("tuned")}


def test_validation_model_under_other_name_never_enters_test_mean(cli, tuned):
    flag = f"--zoo.test={json.dumps([tiny.create_spec(1, name='alias'), tiny.create_spec(3), tiny.create_spec(4)])}"
    cli("predict", "--config=tuned/best.yaml", "--zoo.validation=none", flag, "--output=run")
    cli("evaluate", "tuned", flag)
    cli("evaluate", "run", f"--zoo.test={json.dumps(tiny.create_spec(2, name='second'))}")
    for run in map(dpo.Run, ("run", "tuned")):
        assert run.summary["zoos"] == tuned.summary["zoos"]
        assert "alias counts in the validation mean" in str(run)
    rows = read_rows(dpo.report("run", "tuned").parent / "tables/comparison.csv")
    assert {row["zoo"] for row in rows} == {"validation, mean of 2", "test, mean of 2"}


def test_optimize_with_zero_holdout_is_labelled_and_best_yaml_needs_new_images(cli, tmp_path):
    printed = cli("optimize", write_config(tmp_path, 20), *SEARCH, "--data.limit=8", "--holdout=0", "--output=tuned")
    assert "the paper's protocol" in printed
    assert len(get_image_ids("tuned")) == 8
    with pytest.raises(SystemExit, match="tuned on every selected image"):
        cli("predict", "--config=tuned/best.yaml")
    cli("predict", "--config=tuned/best.yaml", "--data.skip=4", "--output=run")
    assert get_image_ids("run") == set(sorted(IDS)[8:12])
    assert "was tuned on these images" in dpo.report("tuned", "tuned").read_text()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--data.limit=1", "--holdout=0"), ("--holdout=1", "below 1"), ("--data.tuned_on=text", "Copy it again")],
)
def test_optimize_with_invalid_split_raises_input_error(cli, tmp_path, flag, message):
    with pytest.raises(SystemExit, match=message):
        cli("optimize", write_config(tmp_path), flag)


def test_tuning_record_of_50000_images_loads_from_config(tmp_path):
    ids = [f"{'long name ' * 10}{index}" for index in range(50_000)]
    record = TuningRecord().extend(ids, map(str, range(50_000)), [])
    write_yaml(path := tmp_path / "best.yaml", {"data": {"tuned_on": record.serialize()}})
    assert AttackCLI("predict", [f"--config={path}"]).config_init["data"].tuned_on == record
    assert record.has_image(ids[-1], "other")
    assert not record.has_image("other", "other")


def test_best_yaml_with_unset_size_stores_inferred_size(cli, tmp_path):
    cli("optimize", write_config(tmp_path, data={"size": None}), *SEARCH, "--output=run")
    for name in ("best.yaml", "config.yaml"):
        assert yaml.safe_load((tmp_path / "run" / name).read_text())["data"]["size"] == tiny.SIZE
