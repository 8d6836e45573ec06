"""A run is identified only by what decides its results: it can move, and take more images and victims."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from cli_utils import list_journal_attacks, read_pixels

import dpo_lightning as dpo
from dpo_lightning.engine.surrogate import Surrogate
from dpo_lightning.runs.store import ResultStore


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    tiny.write_data(tmp_path / "project/data", 8)
    monkeypatch.chdir(tmp_path / "project")
    for seed, name in enumerate(("surrogate.pt", "victim.pt")):
        torch.save(tiny.Net(seed).state_dict(), name)


def create_spec(checkpoint):
    return {"model": "tiny:Net", "checkpoint": checkpoint, "size": 16, "mean": 0.5, "std": 0.25}


def run_command(output="run", command=dpo.predict, *, files=("surrogate.pt", "victim.pt"), **options):
    model_options = {"transform": dpo.Noise(), "steps": 2, "copies": 1} | options.pop("model", {})
    model = dpo.TransferAttack(create_spec(files[0]), **model_options)
    data = dpo.ImageData("data", **{"size": tiny.SIZE} | options.pop("data", {}))
    zoo = options.pop("zoo", None) or dpo.Zoo(None, create_spec(files[1]))
    return command(model, data, zoo, output=output, trainer=dpo.Trainer("cpu"), **options)


def assert_equal_runs(run, expected):
    assert sorted(run.results(), key=str) == sorted(expected.results(), key=str)
    for key in ("data", "zoos", "gradients", "perturbation", "sweep", "notes"):
        assert run.summary.get(key) == expected.summary.get(key)
    pixels, expected_pixels = (read_pixels(item.path / "images") for item in (run, expected))
    assert {key: image.tolist() for key, image in pixels.items()} == {k: v.tolist() for k, v in expected_pixels.items()}


def move_project(tmp_path, monkeypatch):
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))


@pytest.mark.parametrize("output", ["run", None])
def test_predict_after_moving_project_and_renaming_checkpoints_resumes(tmp_path, monkeypatch, no_gradients, output):
    first = run_command(output)
    move_project(tmp_path, monkeypatch)
    files = [Path(name).rename(f"final-{name}") for name in ("surrogate.pt", "victim.pt")]
    no_gradients()
    run = run_command(output, files=files)
    assert (run.path, run.rate("test")) == (first.path, first.rate("test"))
    assert [model["model"] for model in run.summary["models"]] == ["tiny:Net@final-victim.pt"]
    assert dpo.evaluate(run, dpo.Zoo(None, None, defence="bits:8")).rate("test+bits:8") == first.rate("test")


def test_evaluate_after_renaming_checkpoint_asks_for_the_model():
    expected = run_command().rate("test")
    spec = create_spec(Path("victim.pt").rename("final.pt"))
    with pytest.raises(dpo.InputError, match="pass the model again in --zoo.test"):
        dpo.evaluate("run", dpo.Zoo(None, None, defence="bits:8"))
    run = dpo.evaluate("run", dpo.Zoo(None, spec, defence="bits:8"))
    assert run.rate("test") == run.rate("test+bits:8") == expected


def test_evaluate_after_moving_project_finds_stored_checkpoint(tmp_path, monkeypatch):
    expected = run_command().rate("test")
    move_project(tmp_path, monkeypatch)
    assert dpo.evaluate("run", dpo.Zoo(None, None, defence="bits:8")).rate("test+bits:8") == expected


@pytest.mark.parametrize("name", ["surrogate.pt", "victim.pt"])
def test_predict_with_other_weights_in_same_checkpoint_is_refused(name):
    run_command()
    torch.save(tiny.Net(7).state_dict(), name)
    with pytest.raises(dpo.InputError, match="changed weights"):
        run_command()


@pytest.mark.parametrize(
    ("data", "model"),
    [
        ({"limit": 3}, {"transform": dpo.BSR(2), "target": "random"}),
        ({"skip": 5, "labels": "ignore"}, {}),  # The first images, on which the models are probed, change.
    ],
)
def test_predict_with_added_images_attacks_only_those_and_equals_one_run(data, model):
    run_command(data=data, model=model)
    all_data = {"labels": data.get("labels", "check")}
    run, expected = (run_command(output, data=all_data, model=model) for output in ("run", "fresh"))
    assert_equal_runs(run, expected)
    assert len(list_journal_attacks(run.path)) == 8
    assert dpo.evaluate(run, dpo.Zoo(None, None, defence="bits:8")).rate("test+bits:8") == expected.rate("test")
    assert all(f"p0000{index}" in dpo.report(run).read_text("utf-8") for index in range(8))


def test_sweep_with_added_images_equals_one_run():
    options = {"command": dpo.sweep, "space": {"epsilon": ["8/255", "16/255"]}}
    run_command(data={"skip": 4}, **options)
    assert_equal_runs(run_command(**options), run_command("fresh", **options))


def test_evaluate_with_added_external_images_equals_one_run():
    def evaluate_images(output, limit=None):
        data = dpo.ImageData("data", size=tiny.SIZE, limit=limit)
        return dpo.evaluate("external", dpo.Zoo(None, tiny.create_spec(2)), data, output=output)

    shutil.copytree(run_command().path / "images", "external")
    evaluate_images("grown", limit=4)
    assert_equal_runs(evaluate_images("grown"), evaluate_images("fresh"))


def test_predict_with_added_victims_only_scores_them(no_gradients):
    zoo = dpo.Zoo(tiny.create_spec(3), [create_spec("victim.pt"), tiny.create_spec(2)], defence="bits:4")
    expected = run_command("fresh", zoo=zoo)
    run_command()
    no_gradients()
    assert_equal_runs(run_command(zoo=zoo), expected)


def test_predict_with_victim_in_other_split_is_refused():
    run_command()
    with pytest.raises(dpo.InputError, match="victim.pt there, but not now"):
        run_command(zoo=dpo.Zoo(create_spec("victim.pt"), tiny.create_spec(2)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": {"transform": dpo.Chain([dpo.Noise(), dpo.Admix()])}}, "reads other images"),
        ({"command": dpo.optimize, "space": {"amplitude": [0.1, 0.2]}, "search": "grid"}, "chooses its winner"),
    ],
)
def test_command_whose_results_depend_on_all_images_refuses_added_images(options, reason):
    options = options | {"zoo": dpo.Zoo(tiny.create_spec(2), tiny.create_spec(3))}
    run_command(data={"limit": 4}, **options)
    with pytest.raises(dpo.InputError, match=f"cannot take more images.*{reason}.*--overwrite"):
        run_command(**options)
    assert run_command(overwrite=True, **options).summary["settings"]["data"]["limit"] is None


def test_predict_with_added_images_and_changed_stored_image_is_refused():
    run_command(data={"limit": 4})
    shutil.copy("data/images/p00004.png", "data/images/p00000.png")
    with pytest.raises(dpo.InputError, match="data.fingerprint"):
        run_command()


def test_predict_with_added_images_at_other_size_advises_stored_size():
    run_command(data={"limit": 4})
    with pytest.raises(dpo.InputError, match="--data.size=16"):
        run_command(data={"size": 12})


def test_predict_with_added_images_keeps_run_until_valid_and_resumes_after_interrupt():
    expected = run_command(data={"limit": 4}).results()
    with pytest.raises(dpo.InputError, match="has 5 outputs"):
        run_command(zoo=dpo.Zoo(None, [create_spec("victim.pt"), tiny.create_spec(2, args={"classes": 5})]))
    assert dpo.Run("run").results() == expected
    with patch.object(ResultStore, "add_attacks", side_effect=MemoryError), pytest.raises(MemoryError):
        run_command()
    with pytest.raises(dpo.InputError, match="has not finished its added images. Repeat"):
        dpo.Run("run")
    assert_equal_runs(run_command(), run_command("fresh"))


def test_predict_with_added_image_keeps_user_file_of_its_name():
    run_command(data={"limit": 4})
    Path("run/images/p00006.png").write_text("mine")
    with pytest.raises(dpo.InputError, match="would overwrite its images/p00006.png"):
        run_command()


@pytest.mark.parametrize("output", ["run", None])
def test_predict_with_unset_precision_resumes_run_that_started_in_float32(monkeypatch, no_gradients, output):
    first = run_command(output, model={"precision": "float32"})
    with pytest.raises(dpo.InputError, match="model.precision: float32 there, bfloat16 now"):
        run_command(first.path, model={"precision": "bfloat16"})
    monkeypatch.setattr(Surrogate, "select_precision", lambda *_: "float16")
    no_gradients()
    run = run_command(output, model={"precision": None})
    assert (run.path, run.summary["precision"], run.summary["notes"]) == (first.path, "float32", [])


class BrokenTransform(dpo.ImageTransform):
    def draw(self, copy):
        return None

    def apply_one(self, image, draw):
        return image * (1 / 0)


def test_predict_after_correcting_component_that_crashed_needs_no_overwrite(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        run_command(model={"transform": BrokenTransform()})
    assert Path("run/config.yaml").is_file()
    monkeypatch.setattr(BrokenTransform, "apply_one", lambda self, image, draw: image)
    assert run_command(model={"transform": BrokenTransform()}).summary["perturbation"]["linf"] == 16


@pytest.mark.parametrize("content", ['{"format": 1, "comm', "[]", None])
def test_overwrite_replaces_run_with_damaged_or_missing_manifest(content):
    run_command()
    Path("run/images/mine.png").write_text("mine")
    Path("run/run.json").unlink() if content is None else Path("run/run.json").write_text(content)
    with pytest.raises(dpo.InputError, match="--overwrite"):
        run_command()
    assert run_command(data={"limit": 1}, overwrite=True).summary["data"]["images"] == 1
    assert sorted(path.name for path in Path("run/images").iterdir()) == ["mine.png", "p00000.png"]


def test_predict_with_victim_renamed_to_label_of_evaluated_model_is_refused():
    dpo.evaluate(run_command(zoo=dpo.Zoo(None, tiny.create_spec(1))), dpo.Zoo(None, tiny.create_spec(2)))
    with pytest.raises(dpo.InputError, match="net2 is not the model"):
        run_command(zoo=dpo.Zoo(None, tiny.create_spec(1, name="net2")))


def test_overwrite_keeps_manifest_of_other_tool():
    Path("run").mkdir()
    Path("run/run.json").write_text("{}")
    with pytest.raises(dpo.InputError, match="not written by dpo-lightning"):
        run_command(overwrite=True)
    assert Path("run/run.json").read_text() == "{}"


def test_stored_config_with_deleted_source_does_not_attack_the_runs_own_images():
    model, data = dpo.TransferAttack(create_spec("surrogate.pt"), None, steps=1), dpo.ImageData("data/images")
    dpo.predict(model, data, dpo.Zoo(None, create_spec("victim.pt")), output="run")
    shutil.rmtree("data")
    with pytest.raises(dpo.InputError, match="does not exist"):
        dpo.predict(**dpo.load_config("run/config.yaml"))
