"""`predict`: its results against a reference implementation, and resuming."""

import json
import shutil

import lightning.pytorch as pl
import numpy as np
import pytest
import tiny
import torch
from cli_utils import (
    create_run_inputs,
    list_journal_attacks,
    read_pixels,
    read_results,
    read_rows,
    read_summary,
    write_config,
)
from PIL import Image
from scipy.stats import binomtest
from torch.utils.data import DataLoader, TensorDataset

import dpo_lightning as dpo


def predict_reference_class(seed, image):
    with torch.no_grad():
        return int(tiny.Net(seed)((torch.tensor(image).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25).argmax())


def test_predict_results_match_reference_scores_of_saved_pixels(cli, tmp_path):
    config = write_config(tmp_path, 24)
    labels = tmp_path / "data" / "labels.csv"
    labels.write_text(
        labels.read_text().replace("p00000.png,0", "p00000.png,2").replace("p00001.png,1", "p00001.png,3")
    )
    printed = cli("predict", config, "--output=run")
    clean, adversarial, table = read_pixels("run/clean"), read_pixels("run/images"), read_rows("run/results.csv")

    assert list(table[0])[:7] == ["image", "model", "split", "label", "clean_pred", "adv_pred", "success"]
    assert len(table) == len({(row["image"], row["model"]) for row in table}) == 24 * 4
    assert max(np.abs(adversarial[name] - clean[name]).max() for name in clean) == 16
    for row in table:
        seed = int(row["model"][-1])
        assert int(row["clean_pred"]) == predict_reference_class(seed, clean[row["image"]])
        assert int(row["adv_pred"]) == predict_reference_class(seed, adversarial[row["image"]])
        assert int(row["success"]) == (row["adv_pred"] != row["label"])

    summary = read_summary("run")
    assert (summary["format"], summary["gradients"]) == (1, 24 * 3 * 2)
    for model in summary["models"]:
        model_rows = [row for row in table if row["model"] == model["model"]]
        correct_rows = [row for row in model_rows if row["clean_pred"] == row["label"]]
        assert (model["clean_accuracy"]["hits"], len(correct_rows)) == (22, 22)
        for kind, counted in (("success", model_rows), ("success_on_correct", correct_rows)):
            hits = sum(row["success"] == "1" for row in counted)
            assert 0 < hits < len(counted)
            interval = binomtest(hits, len(counted)).proportion_ci(method="wilson")
            assert list(model[kind].values()) == pytest.approx([hits / len(counted), *interval, hits, len(counted)])
            assert f"{hits / len(counted):.1%} ({100 * interval.low:.1f} to {100 * interval.high:.1f})" in printed
    tested = [row["success"] == "1" for row in table if row["split"] == "test"]
    assert summary["zoos"]["test"]["success"]["rate"] == pytest.approx(np.mean(tested))


def test_predict_with_renamed_surrogate_in_zoo_excludes_it_from_mean(tmp_path):
    zoo = dpo.Zoo(None, [tiny.create_spec(0, name="alias"), tiny.create_spec(1)])
    run = dpo.predict(*create_run_inputs(tmp_path, zoo=zoo), output=tmp_path / "run")
    assert "alias (white-box)" in str(run)
    assert run.rate("test") == run.rate("net1") != run.rate("alias")


def test_predict_with_zero_epsilon_keeps_clean_accuracy(tmp_path):
    run = dpo.predict(*create_run_inputs(tmp_path, epsilon=0), output=tmp_path / "run")
    assert (run.rate("test").hits, run.rate("test", "clean_accuracy").rate) == (0, 1)
    assert run.summary["perturbation"]["linf"] == 0


@pytest.mark.parametrize("transform", [dpo.BSR(), dpo.Admix(), None], ids=str)
def test_predict_with_other_batch_size_and_file_order_gives_same_results(tmp_path, transform):
    dpo.predict(*create_run_inputs(tmp_path, transform=transform), output=tmp_path / "a")
    model, data, zoo = create_run_inputs(tmp_path, transform=transform)
    labels = tmp_path / "data12" / "labels.csv"
    header, *lines = labels.read_text().splitlines()
    labels.write_text("\n".join([header, *reversed(lines)]))
    data.batch_size = 5
    dpo.predict(model, data, zoo, output=tmp_path / "b")
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")


def test_predict_with_other_seed_gives_other_images(cli, tmp_path):
    config = write_config(tmp_path)
    cli("predict", config, "--output=a")
    cli("predict", config, "--output=b", "--seed_everything=1")
    assert read_results("a")[1] != read_results("b")[1]


@pytest.mark.parametrize("inference_mode", [True, False])
def test_predict_step_under_default_trainer_matches_predict(tmp_path, monkeypatch, inference_mode):
    monkeypatch.chdir(tmp_path)
    model, data, zoo = create_run_inputs(tmp_path, transform=dpo.Admix())
    batches = pl.Trainer(accelerator="cpu", inference_mode=inference_mode).predict(model, data)
    dpo.predict(*create_run_inputs(tmp_path, transform=dpo.Admix()), output="run", trainer=dpo.Trainer("cpu"))
    actual = {
        name: image.permute(1, 2, 0).tolist() for b in batches for name, image in zip(b.ids, b.images, strict=True)
    }
    assert actual == read_results("run")[1]


def test_predict_step_with_data_loader_perturbs_by_epsilon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = tiny.create_images(6)
    loader = DataLoader(TensorDataset(images / 255, labels), batch_size=4)
    batches = pl.Trainer(accelerator="cpu").predict(dpo.TransferAttack(tiny.create_spec(0), None), loader)
    assert (torch.cat([batch.images for batch in batches]).int() - images).abs().amax((1, 2, 3)).tolist() == [16] * 6


@pytest.mark.parametrize("target", [0, "data", "random"])
def test_predict_with_target_counts_only_target_class(tmp_path, target):
    run = dpo.predict(*create_run_inputs(tmp_path, target=target, epsilon="40/255"), output=tmp_path / "run")
    for row in run.results():
        assert (row["success"] == "1") == (row["adv_pred"] == row["target"] != row["label"])
        assert (row["target_is_label"] == "1") == (target == 0 and row["label"] == "0")
        assert target != "data" or int(row["target"]) == (int(row["label"]) + 1) % 4
    assert run.rate().rate > 0.5
    assert ("3 of 12 images have their own label as the target" in str(run)) == (target == 0)


def test_predict_with_ensemble_counts_gradients_of_each_member(tmp_path):
    run = dpo.predict(
        *create_run_inputs(tmp_path, surrogate=[tiny.create_spec(0), tiny.create_spec(1)]), output=tmp_path / "run"
    )
    assert run.summary["gradients"] == 12 * 3 * 2 * 2
    assert [model["white_box"] for model in run.summary["models"]] == [True, False, False, False]


def test_predict_without_labels_uses_surrogate_predictions(cli, tmp_path):
    printed = cli("predict", write_config(tmp_path), "--data.source=data/images", "--output=run")
    assert "no labels" in printed
    assert all(int(row["label"]) == int(row["image"][1:]) % 4 for row in read_rows("run/results.csv"))


def test_predict_with_modules_and_dataset_matches_named_inputs(tmp_path):
    def create_spec(seed):
        return dpo.ModelSpec(tiny.Net(seed), size=16, mean=0.5, std=0.25)

    data = dpo.ImageData(TensorDataset(*tiny.create_images(12)), size=16)
    run = dpo.predict(
        dpo.TransferAttack(create_spec(0), None),
        data,
        dpo.Zoo(create_spec(1), [create_spec(2), create_spec(3)]),
        output=tmp_path / "run",
    )
    expected = dpo.predict(
        *create_run_inputs(tmp_path, transform=None, steps=10, copies=1), output=tmp_path / "expected"
    )
    assert [model["model"] for model in run.summary["models"]] == ["Net", "Net#2", "Net#3"]
    assert run.rate("Net#3") == expected.rate("net3")


class ZeroGradientNet(tiny.Net):
    def forward(self, images):
        is_constant = images.flatten(1).std(1).view(-1, 1, 1, 1) < 0.01
        return super().forward(torch.where(is_constant, images.detach(), images))


def test_predict_with_zero_gradient_reports_image(tmp_path):
    surrogate = dpo.ModelSpec(ZeroGradientNet(), size=16, mean=0.5, std=0.25)
    model, data, zoo = create_run_inputs(tmp_path, surrogate=surrogate, transform=None)
    Image.new("RGB", (16, 16), "grey").save(tmp_path / "data12/images/p00007.png")
    run = dpo.predict(model, data, zoo, output=tmp_path / "run")
    assert "1 of 12 images had a zero or non-finite gradient" in str(run)
    assert "1 of 12 adversarial images are the same as the clean ones" in str(run)
    assert {row["image"] for row in run.results() if row["bad_steps"] == "3"} == {"p00007"}


class OnlyFloat32(tiny.Net):
    def forward(self, images):
        return super().forward(images.float())


def test_predict_with_unsupported_precision_records_actual_precision(tmp_path):
    surrogate = dpo.ModelSpec(OnlyFloat32(), size=16, mean=0.5, std=0.25)
    run = dpo.predict(*create_run_inputs(tmp_path, surrogate=surrogate, precision="bfloat16"), output=tmp_path / "run")
    assert run.summary["precision"] == "float32"
    assert "The surrogate ran in float32" in str(run)


def test_predict_after_out_of_memory_gives_same_results(tmp_path, monkeypatch):
    dpo.predict(*create_run_inputs(tmp_path), output=tmp_path / "a")
    forward = tiny.Net.forward

    def forward_with_memory_limit(self, images):
        if len(images) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, images)

    monkeypatch.setattr(tiny.Net, "forward", forward_with_memory_limit)
    dpo.predict(*create_run_inputs(tmp_path), output=tmp_path / "b")
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")


def test_predict_with_special_file_names_escapes_them_and_writes_only_to_output(cli, tmp_path):
    config = write_config(tmp_path, 2)
    (tmp_path / "photos").mkdir()
    for name in ("=1+1.png", "a.png", "a.PNG"):
        shutil.copy(tmp_path / "data/images/p00000.png", tmp_path / "photos" / name)
    shutil.copy(tmp_path / "data/images/p00000.png", tmp_path / "out.png")
    (tmp_path / "photos/labels.csv").write_text("filename,label\n=1+1.png,0\na.png,0\na.PNG,0\n../out.png,0\n")
    before = set(tmp_path.rglob("*"))
    cli("predict", config, "--data.source=photos", "--output=run")
    assert len(list((tmp_path / "run/images").iterdir())) == 4
    assert all("run" in path.relative_to(tmp_path).parts[:1] for path in set(tmp_path.rglob("*")) - before)
    assert not [
        cell for row in read_rows("run/results.csv") for cell in (row["image"], row["file"]) if cell[0] in "=+-@"
    ]


def test_predict_with_stored_config_in_other_directory_repeats_run(cli, tmp_path, monkeypatch):
    transform = "{class_path: OneOf, init_args: {members: [{class_path: BSR, init_args: {blocks: 3}}, Noise]}}"
    flags = [f"--model.transform={transform}", "--model.step_size=3/255", "--seed_everything=4", "--data.source=data"]
    cli("predict", write_config(tmp_path), *flags, "--model.target=random", "--output=a")
    monkeypatch.chdir(tmp_path / "data")
    cli("predict", "--config", tmp_path / "a/config.yaml", "--output", tmp_path / "b")
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")
    assert (tmp_path / "a/config.yaml").read_text() == (tmp_path / "b/config.yaml").read_text()


def test_predict_without_output_derives_directory_from_settings(cli, tmp_path):
    config = write_config(tmp_path)
    for flags in ([], ["--data.batch_size=2"], ["--model.epsilon=0.0627"], ["--model.decay=0.5"]):
        cli("predict", config, *flags)
    directories = list((tmp_path / "runs").iterdir())
    assert [len(list_journal_attacks(directory)) for directory in directories] == [12, 12]
    assert all(directory.name.startswith("predict-Noise-net0-T3-") for directory in directories)


class TestResume:
    @pytest.fixture
    def config(self, cli, tmp_path):
        cli("predict", config := write_config(tmp_path), "--output=run")
        return config

    def test_predict_with_missing_image_attacks_only_that_image(self, cli, config, tmp_path):
        before = read_results("run")
        (tmp_path / "run/images/p00003.png").unlink()
        with next((tmp_path / "run/journal").iterdir()).open("a") as journal:
            journal.write('[1, [[["attack", "cut sh')
        cli("predict", config, "--output=run")
        assert (read_results("run"), len(list_journal_attacks("run"))) == (before, 13)

    @pytest.mark.parametrize(
        ("flag", "expected"),
        [
            ("--model.steps=4", "model.steps: 3 there, 4 now"),
            ("--model.transform.amplitude=0.2", "model.transform.amplitude: 0.1 there, 0.2 now"),
            ("--seed_everything=1", "seed_everything"),
            ("--model.target=0", "model.target"),
            ("--data.limit=5", "data.images: 12 there, 5 now"),
            ("--zoo.test=none", "evaluate"),
        ],
    )
    def test_predict_with_other_settings_exits_with_option_name(self, cli, config, flag, expected):
        before = read_results("run")
        with pytest.raises(SystemExit, match=expected):
            cli("predict", config, flag, "--output=run")
        assert read_results("run") == before

    def test_predict_with_changed_data_exits_with_cause(self, cli, config, tmp_path):
        shutil.copy(tmp_path / "data/images/p00004.png", tmp_path / "data/images/p00000.png")
        with pytest.raises(SystemExit, match="data.fingerprint"):
            cli("predict", config, "--output=run")

    def test_predict_with_changed_model_code_exits_with_cause(self, cli, config, monkeypatch):
        forward = tiny.Net.forward
        monkeypatch.setattr(tiny.Net, "forward", lambda self, images: 2 * forward(self, images))
        with pytest.raises(SystemExit, match="--overwrite(?s:.*)surrogate.0: changed code in tiny.Net"):
            cli("predict", config, "--output=run")

    def test_predict_with_modified_image_exits_with_file_name(self, cli, config, tmp_path):
        shutil.copy(tmp_path / "run/clean/p00002.png", tmp_path / "run/images/p00002.png")
        with pytest.raises(SystemExit, match="p00002.png was changed"):
            cli("predict", config, "--output=run")

    @pytest.mark.parametrize("command", ["predict", "evaluate", "report"])
    def test_command_on_newer_format_exits_with_upgrade_hint(self, cli, config, tmp_path, command):
        for path in (tmp_path / "run/run.json", tmp_path / "run/summary.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
        with pytest.raises(SystemExit, match="format 2.*Upgrade"):
            cli(command, *([config, "--output=run"] if command == "predict" else ["run"]))


def test_predict_with_changed_user_transform_starts_new_run(tmp_path, monkeypatch):
    class Dim(dpo.ImageTransform):
        factor = 0.5

        def draw(self, copy):
            return None

        def apply_one(self, image, draw):
            return image * self.factor

    monkeypatch.chdir(tmp_path)
    first, repeated = (dpo.predict(*create_run_inputs(tmp_path, transform=dpo.Chain([Dim()]))) for _ in range(2))
    Dim.factor = 0.9
    assert first.path == repeated.path != dpo.predict(*create_run_inputs(tmp_path, transform=dpo.Chain([Dim()]))).path


def test_predict_with_user_files_in_output_changes_nothing(cli, tmp_path):
    config = write_config(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="would overwrite its images"):
        cli("predict", config, "--output=data")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("step_size", "note_count"), [("2/255", 1), ("5.33/255", 0), (None, 0)])
def test_predict_warns_when_the_steps_cannot_reach_epsilon(tmp_path, step_size, note_count):
    run = dpo.predict(*create_run_inputs(tmp_path, 2, step_size=step_size), output=tmp_path / "run")
    assert sum("α·T is 6/255, which cannot reach ε=16/255" in note for note in run.summary["notes"]) == note_count
    assert len(run.summary["notes"]) == note_count
    assert run.summary["perturbation"]["linf"] == (6 if note_count else 16)
