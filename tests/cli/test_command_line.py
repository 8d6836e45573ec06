"""Options, configs, presets, and the errors raised before the first gradient."""

import json

import pytest
import tiny
import torch
import yaml
from cli_utils import read_summary, write_config

from dpo_lightning.core.transforms import BSR
from dpo_lightning.core.transforms.style_network import StyleNetwork
from dpo_lightning.options.config_file import get_bundled_config_directory

# commands/test_method_configs.py covers the configs of published methods, some of which need an architecture.
CONFIG_PATTERNS = ("paper.yaml", "*_r50.yaml", "*_vit_s16.yaml", "*_swin_t.yaml", "*_ens_*.yaml")
CONFIGS = sorted(path.name for pattern in CONFIG_PATTERNS for path in get_bundled_config_directory().glob(pattern))


@pytest.mark.parametrize("command", ["audit", "predict", "optimize", "sweep", "evaluate", "report"])
def test_help_of_each_command_is_under_200_lines(cli, capsys, command):
    with pytest.raises(SystemExit) as exit_info:
        cli(command, "--help")
    assert exit_info.value.code == 0
    assert 5 < len(capsys.readouterr().out.splitlines()) < 200


def test_help_lists_only_built_in_transforms(cli, capsys):
    class UnlistedTransform(BSR):
        pass

    with pytest.raises(SystemExit):
        cli("predict", "--help")
    output = capsys.readouterr().out
    assert "BlockShuffle" in output
    assert UnlistedTransform.__name__ not in output


@pytest.mark.parametrize(
    ("flags", "class_name", "fields", "copies"),
    [
        ("", "BSR", {"blocks": 2, "degrees": 24}, 20),
        ("--config bsr_r50.yaml", "BSR", {"blocks": 3, "degrees": 40}, 20),
        ("--model.transform.blocks=5 --config bsr_r50", "BSR", {"blocks": 5, "degrees": 40}, 20),
        ("--config bsr_r50.yaml --model.transform.init_args.degrees 10", "BSR", {"blocks": 3, "degrees": 10}, 20),
        ("--config bsr_r50.yaml --preset=official", "BSR", {"blocks": 2, "degrees": 24}, 20),
        ("--config bsr_r50.yaml --preset=paper --model.steps=100", "BSR", {"blocks": 4, "degrees": 60}, 20),
        ("--preset=paper --model.steps=200 --model.target=100", "BSR", {"blocks": 5, "degrees": 40}, 20),
        ("--preset=paper --model.transform=Admix --model.surrogate=vit_s16", "Admix", {"strength": 0.38}, 15),
        ("--config stm_ens_cnns.yaml --config paper.yaml", "STM", {"beta": 1.6}, 20),
        ("--model.transform=sia", "SIA", {"blocks": 3}, 20),
        ("--config bsr_vit_s16.yaml --model.transform=BlockShuffle", "BlockShuffle", {"blocks": 3}, 20),
        ("--model.transform=dpo_lightning.DIM --model.transform.rate=1.5", "DIM", {"rate": 1.5}, 1),
    ],
)
def test_print_config_with_transform_options_shows_merged_transform(cli, flags, class_name, fields, copies):
    model = yaml.safe_load(cli("predict", *flags.split(), "--print_config"))["model"]
    assert (model["transform"]["class_path"], model["copies"]) == (class_name, copies)
    assert fields.items() <= model["transform"]["init_args"].items()


def test_flag_before_config_overrides_config(cli):
    model = yaml.safe_load(
        cli("predict", "--model.steps=7", "--model.transform=null", "-c", "bsr_r50", "--print_config")
    )
    assert (model["model"]["steps"], model["model"]["transform"], model["model"]["copies"]) == (7, None, 1)


def test_preset_with_untunable_field_keeps_field(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("model: {transform: {init_args: {blocks: 5, geometry: blocks}}}")
    model = yaml.safe_load(cli("predict", "--config=a.yaml", "--preset=official", "--print_config"))["model"]
    assert model["transform"]["init_args"] == {"blocks": 2, "degrees": 24, "geometry": "blocks"}


def test_later_config_with_model_replaces_whole_model(cli, tmp_path):
    config = write_config(tmp_path)
    (tmp_path / "b.yaml").write_text("model: {surrogate: {model: resnet18.a1_in1k, size: 128}}")
    config = yaml.safe_load(cli("predict", config, "--config=b.yaml", "--print_config"))
    assert config["model"]["surrogate"] == {"model": "resnet18.a1_in1k", "size": 128}


@pytest.mark.parametrize("name", CONFIGS)
def test_predict_with_bundled_config_uses_its_transform_and_cost(cli, tmp_path, name):
    write_config(tmp_path, 2)
    config = yaml.safe_load((tmp_path / "tiny.yaml").read_text())
    config["model"] = {
        "surrogate": [tiny.create_spec(0), tiny.create_spec(5)] if "ens" in name else tiny.create_spec(0),
        "steps": 1,
    }
    if name.startswith(("quick", "fast", "strong", "targeted_swin")):  # Their refinements need a residual network.
        resnets = [tiny.create_spec(seed, model="core_utils:create_resnet", size=32) for seed in (0, 5)]
        config["model"]["surrogate"] = resnets if "r50_vit" in name else resnets[0]
    if name.startswith("stm"):
        styles = {"pbn_embedding_mean": torch.zeros(100), "pbn_embedding_covariance": torch.eye(100)}
        torch.save(styles, tmp_path / "checkpoint_embeddings.pth")
        torch.save({"state_dict_ghiasi": StyleNetwork().state_dict()}, tmp_path / "checkpoint_transformer.pth")
        config["model"]["transform"] = {"init_args": {"weights": str(tmp_path)}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(config))
    expected = yaml.safe_load(cli("predict", "--config", name, "--print_config"))["model"]
    cli("predict", "--config", name, "--config=tiny.yaml", "--output=run")
    summary = read_summary("run")
    assert summary["gradients"] == 2 * expected["copies"] * (1 + ("ens" in name))
    summary["attack"]["transform"]["init_args"] |= {"weights": None} if name.startswith("stm") else {}
    assert summary["attack"]["transform"] == expected["transform"]


FIVE_CLASS_MODEL = json.dumps(tiny.create_spec(7, args={"classes": 5}))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.epsilon=16"], "Did you mean 16/255"),
        (["--model.stepz=3"], "stepz"),
        (["--model.step=3"], "step"),
        (["--model.steps=0"], "steps must be a whole number"),
        (["--model.steps=many"], "steps"),
        (["--model.transform=BRS"], "BRS.*BSR"),
        (["--model.transform.blocks=3"], "Noise has no field blocks.*amplitude"),
        (["--model.transform.amplitude=3"], "amplitude must be a number, from 0 to 1"),
        (["--model.transform=null", "--model.transform.blocks=3"], "is null, so it has no field blocks"),
        (["--model.transform=BSR", "--model.transform.blocks=17"], "cannot hold 17 blocks"),
        (["--model.transform=Admix", "--data.limit=1"], "only one"),
        (["--model.transform=STM", "--model.transform.weights=nowhere"], "checkpoint_transformer.pth"),
        (["--model.surrogate=resnet5O"], "Did you mean"),
        (["--model.target=4"], "target 4"),
        (["--preset=paper"], "Table 2 has no values for Noise"),
        (["--preset=best"], "preset must be"),
        (["--config=missing.yaml"], "bsr_r50.yaml"),
        (["--data.source=nowhere"], "does not exist"),
        (["--data.skip=12"], "leaves none"),
        (["--data.classes=[a,b,c,d,e]"], "name 5 classes"),
        ([f"--zoo.test={FIVE_CLASS_MODEL}"], "net7 has 5 outputs"),
        ([f"--zoo.test=[{json.dumps(tiny.create_spec(5, name='net1'))}]"], "Two models are called net1"),
        (["--zoo.defence=blur"], "no defence called blur"),
        (["--trainer.precision=bf16-mixed"], "must stay 32"),
        (["--trainer.strategy=ddp_spawn", "--trainer.devices=2"], "Only the ddp strategy"),
        (["--trainer.accelerator=abacus"], "--trainer options"),
        (["--seed_everything=-1"], "seed_everything"),
    ],
    ids=lambda value: value[0][:40] if isinstance(value, list) else "",
)
def test_predict_with_invalid_option_exits_before_first_gradient(cli, tmp_path, no_gradients, flags, message):
    no_gradients()
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}") as exit_info:
        cli("predict", write_config(tmp_path), *flags, "--output=run")
    assert len(str(exit_info.value)) < 700
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("shift_label", "message"),
    [
        (lambda label: label + 1, "start at 1"),
        (lambda label: (label + 1) % 4, "not in the model's order"),
        (lambda label: label % 3 + 1, "1 too high"),
        (lambda label: (label + 2) % 4, "near chance"),
    ],
)
def test_predict_with_shifted_labels_exits_with_cause(cli, tmp_path, no_gradients, shift_label, message):
    config = write_config(tmp_path)
    lines = [f"p{i:05d}.png,{shift_label(i % 4)}" for i in range(12)]
    (tmp_path / "data/labels.csv").write_text("\n".join(["filename,label", *lines]))
    no_gradients()
    with pytest.raises(SystemExit, match=message):
        cli("predict", config)
    assert not list(tmp_path.glob("runs/*"))


def test_predict_with_model_near_chance_exits_unless_labels_are_trusted(cli, tmp_path):
    config = write_config(tmp_path, 24, zoo={"test": tiny.create_spec(3, model="tiny:ConstantNet")})
    with pytest.raises(SystemExit, match="net3 gets 6 of 24 clean images right"):
        cli("predict", config, "--output=run")
    assert "net3 is near chance" in cli("predict", config, "--output=run", "--data.labels=trust")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: [", "not valid YAML"),
        ("model:\n\tsteps: 1", "line 2: .*Replace the tabs"),
        ("seed_everything:\u00a03\nmodel:\n  steps: 1", "non-breaking spaces"),
        ("```yaml\nmodel: {steps: 1}\n```", "code fence"),
        ("model.steps: 2\nmodel: {steps: 1}", "model.steps is set twice"),
        ("- 1", "must hold settings"),
        ("", "must hold settings"),
        ("model: {stepz: 1}", "stepz"),
        ("a: 1", "'a'"),
        ("model: {steps: 1}\nmodel: {copies: 1}", "line 2 sets model a second time"),
    ],
)
def test_predict_with_invalid_config_exits_with_cause(cli, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        cli("predict", "--config=bad.yaml")


def test_print_config_with_numeric_class_names_quotes_them(cli):
    printed = cli("predict", "--data.classes=[008,1e3]", "--overwrite", "--print_config")
    assert "'008'" in printed
    assert "'1e3'" in printed
    assert "overwrite" not in printed
