"""The options, values and bundled configs that the docs of release 0.1.0 show. Never remove an entry."""

import itertools
from pathlib import Path

import pytest
import yaml
from released_utils import FORMAT1, TINY_OPTIONS, read_rows, select_keys

import dpo_lightning as dpo

# A command line, and the part of the printed config that it must produce.
OPTIONS = {
    "predict --model.epsilon=8/255 --model.steps=100 --model.copies=5 --model.step_size=3.2/255 --model.decay=0.5": (
        "model: {epsilon: 8/255, steps: 100, copies: 5, step_size: 3.2/255, decay: 0.5}"
    ),
    "predict --model.loss=logit --model.target=100 --model.precision=bfloat16 --seed_everything=7": (
        "{seed_everything: 7, model: {loss: logit, target: 100, precision: bfloat16}}"
    ),
    "predict --model.loss=cross_entropy --model.target=data --model.precision=auto --model.transform=null": (
        "model: {loss: cross_entropy, target: data, precision: auto, transform: null}"
    ),
    "predict --model.transform=BSR --model.transform.blocks=3 --model.transform.geometry=blocks": (
        "model: {transform: {init_args: {blocks: 3, geometry: blocks}}}"
    ),
    "predict --model.target=random": "model: {target: random}",
    "predict --model.transform=STM --model.transform.weights=/stm": "model: {transform: {init_args: {weights: /stm}}}",
    "predict --config bsr_r50.yaml --preset=official": "model: {transform: {init_args: {blocks: 2, degrees: 24}}}",
    "predict --config bsr_r50.yaml --preset=paper": "model: {transform: {init_args: {blocks: 3, degrees: 40}}}",
    "predict --preset=paper/r50/U10": "model: {transform: {init_args: {blocks: 3, degrees: 40}}}",
    "predict --config bsr_r50.yaml --config paper.yaml": "data: {source: nips17}",
    "predict --data.source=nips17 --data.limit=48 --data.skip=100 --data.size=128 --data.labels=trust": (
        "data: {source: nips17, limit: 48, skip: 100, size: 128, labels: trust}"
    ),
    "predict --data.source=sample --data.classes=[cat,dog] --data.labels=ignore": (
        "data: {source: sample, classes: [cat, dog], labels: ignore}"
    ),
    "predict --model.surrogate=resnet18.a1_in1k --zoo.validation=none --zoo.test=none --zoo.extra=r50": (
        "zoo: {validation: [], test: []}"
    ),
    "predict --trainer.devices=1 --trainer.strategy=auto --trainer.num_nodes=1": "data: {source: sample}",
    "optimize --search=bisect --closing_steps=1 --max_gradients=100000": (
        "{search: bisect, closing_steps: 1, max_gradients: 100000}"
    ),
    "optimize --search=grid --space.degrees=20..80:10": "{search: grid, space: {degrees: '20..80:10'}}",
    "optimize --search=race --space.degrees=[20,45]": "{search: race, space: {degrees: [20, 45]}}",
    "sweep --transforms=[Noise,Resize] --steps=[2,10] --seeds=[0,1] --only_kl=true --kl_images=12": (
        "{steps: [2, 10], seeds: [0, 1], only_kl: true, kl_images: 12}"
    ),
    "sweep --example=p1 --victim=net1 --layer=layer1": "{example: p1, victim: net1, layer: layer1}",
}
BUNDLED_ATTACKS = itertools.product(["Admix", "SSIM", "STM", "BSR"], ["r50", "vit_s16", "ens_cnns", "ens_vits"])
GROUP_SIZES = {
    "compact_validation": 2,
    "compact_test": 2,
    "r50": 1,
    "vit_s16": 1,
    "ens_cnns": 3,
    "ens_vits": 3,
    "paper_validation": 8,
    "paper_test": 8,
    "paper_robust": 8,
    "none": 0,
    "compact_test+jpeg:50": 2,
    "torchvision:resnet50/IMAGENET1K_V2": 1,
    "hf:google/vit-base-patch16-224": 1,
    "robustbench:Peng2023Robust": 1,
}


def load_printed_config(cli, *arguments):
    return yaml.safe_load(cli(*arguments, "--print_config"))


@pytest.mark.parametrize("command_line", OPTIONS)
def test_print_config_with_released_options_shows_their_values(cli, command_line):
    expected = yaml.safe_load(OPTIONS[command_line])
    assert select_keys(load_printed_config(cli, *command_line.split()), expected) == expected


@pytest.mark.parametrize(("attack", "surrogate"), list(BUNDLED_ATTACKS))
def test_print_config_with_bundled_attack_shows_its_transform_and_steps(cli, attack, surrogate):
    model = load_printed_config(cli, "predict", f"--config={attack.lower()}_{surrogate}.yaml")["model"]
    assert model["transform"]["class_path"].endswith(attack)
    assert model["steps"] == (100 if surrogate.startswith("ens") else 10)


@pytest.mark.parametrize("name", ["fast_r50", "strong_r50", "targeted_r50"])
def test_print_config_with_bundled_preset_shows_resnet50_surrogate(cli, name):
    model = load_printed_config(cli, "predict", f"--config={name}.yaml")["model"]
    assert "resnet50.a1_in1k" in str(model["surrogate"])
    assert (model["target"] is not None) == (name == "targeted_r50")


@pytest.mark.parametrize("name", GROUP_SIZES)
def test_print_config_with_released_model_name_lists_its_members(cli, name):
    config = load_printed_config(cli, "predict", "--zoo.validation=none", f"--zoo.test={name}")
    assert len(config["zoo"]["test"]) == GROUP_SIZES[name]


def test_predict_and_evaluate_with_released_defences_write_released_files(cli):
    cli("predict", *TINY_OPTIONS)
    (directory,) = Path("runs").iterdir()
    cli("evaluate", directory, "--zoo.defence=jpeg:75,bits:4,resize_pad", "--trainer.accelerator=cpu")
    cli("report", directory)
    run = dpo.Run(directory)
    assert {"test", "test+jpeg:75", "test+bits:4", "test+resize_pad:1.1"} <= run.summary["zoos"].keys()
    assert {"format", "models", "zoos", "versions", "data", "notes", "gradients"} <= run.summary.keys()
    released_columns = list(read_rows(FORMAT1 / "predict/results.csv")[0])
    assert list(run.results()[0])[: len(released_columns)] == released_columns
    names = "config.yaml run.json journal images/p00000.png clean/p00000.png report.html tables/rates.csv"
    assert [name for name in names.split() if not (directory / name).exists()] == []


def test_evaluate_with_target_option_counts_targeted_success(cli):
    options = [f"--config={FORMAT1 / 'zoo.yaml'}", f"--data.source={FORMAT1 / 'data'}", "--output=run"]
    cli("evaluate", FORMAT1 / "targeted/images", "--target=data", *options)
    assert dpo.Run("run").rate("test") == dpo.Run(FORMAT1 / "targeted").rate("test")


def test_optimize_with_released_tune_names_writes_their_trials(cli):
    names = ["Zoom.scale", "BSR.blocks", "OneOf.share", "step_size", "copies", "loss"]
    spaces = [
        "Zoom.scale=[0.5,0.9]",
        "BSR.blocks=1..2",
        "OneOf.share=[0.25,0.5]",
        "step_size=[4/255,8/255]",
        "copies=[1,2]",
    ]
    options = [f"--config={FORMAT1 / 'combination.yaml'}", f"--tune={','.join(names)}", "--model.steps=2"]
    cli("optimize", *TINY_OPTIONS, *options, *(f"--space.{space}" for space in spaces), "--search=grid", "--output=run")
    assert set(names) <= dpo.Run("run").best.keys()
    assert set(names) <= read_rows("run/trials.csv")[0].keys()
