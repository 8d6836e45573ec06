"""Config values reach their parameters as typed, and configs past a limit are rejected quickly."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import tiny
import yaml
from cli_utils import read_results, write_config
from hypothesis import given
from hypothesis import strategies as st

import dpo_lightning as dpo
from dpo_lightning.cli.lightning_cli import AttackCLI
from dpo_lightning.options.config_file import parse_yaml
from dpo_lightning.options.conversion import ValueConverter
from dpo_lightning.options.parser import ModelConfig

NAMES = [
    "true",
    "no",
    "yes",
    "On",
    "OFF",
    "007",
    "010",
    "089",
    "0x10",
    "0o7",
    "1e-3",
    "1_000",
    "1:30",
    "1.10",
    ".inf",
    "2024-01-02",
    "=",
    "12",
    "cat🐈",
]


@dataclass(frozen=True)
class TaggedNoise(dpo.Noise):
    tag: str = ""
    bounds: tuple[float, float] = (0, 1)
    is_enabled: bool = True


class UntypedNoise(dpo.Noise):
    def __init__(self, sizes, tag=None, **options):
        vars(self).update(sizes=sizes, tag=tag, **options)


def convert_yaml(text, annotation):
    return ValueConverter().convert_value(parse_yaml(text, "test"), annotation, "option")


def load_printed_config(cli, *arguments):
    return yaml.safe_load(cli(*arguments, "--print_config"))


def create_nested_chain(depth):
    return "{class_path: Chain, init_args: {members: [" * depth + "Noise" + "]}}" * depth


def test_class_names_in_flag_and_config_stay_as_typed(cli):
    names = [*NAMES, "null"]
    Path("config.yaml").write_text("data:\n  classes:\n" + "".join(f"  - {name}\n" for name in names), "utf-8")
    for argument in ("--config=config.yaml", f"--data.classes=[{','.join(names)}]"):
        assert load_printed_config(cli, "predict", argument)["data"]["classes"] == names


@pytest.mark.parametrize("name", NAMES)
def test_path_and_name_in_config_stay_as_typed(cli, name):
    Path(name).touch()
    model = f"    model: tiny:Net\n    name: {name}\n    checkpoint: {name}\n"
    text = f"example: {name}\noutput: {name}\ndata:\n  source: {name}\nzoo:\n  test:\n{model}"
    Path("config.yaml").write_text(text, "utf-8")
    config = AttackCLI("sweep", ["--config=config.yaml"]).config_init
    (spec,) = config["zoo"].specs["test"]
    assert (config["example"], config["output"], spec.name) == (name, name, name)
    assert config["data"].source == spec.checkpoint == str(Path(name).absolute())


@pytest.mark.parametrize("name", [*NAMES, "a #1", "a: b", "[2024] photos", "{x}", "*a", "!a", "'a'", "@a", "a=b"])
def test_path_and_name_in_flag_stay_as_typed(cli, name):
    config = AttackCLI("sweep", [f"--data.source={name}", "--example", name, f"--output={name}"]).config_init
    assert (config["data"].source, config["example"], config["output"]) == (str(Path(name).absolute()), name, name)
    assert AttackCLI("evaluate", [name]).config_init["run"] == name


@pytest.mark.parametrize(("text", "expected"), [("010", 10), ("089", 89), ("1_000", 1000), ("1e2", 100), ("+7", 7)])
def test_steps_in_flag_and_config_is_decimal(cli, text, expected):
    Path("config.yaml").write_text(f"seed_everything: {text}\nmodel:\n  steps: {text}")
    for arguments in (["--config=config.yaml"], [f"--model.steps={text}", f"--seed_everything={text}"]):
        attack = AttackCLI("predict", arguments).config_init["model"].attack
        assert (attack.steps, attack.seed) == (expected, expected)


@pytest.mark.parametrize("text", ["1:30", "yes", "2.5", "2024-01-02", "null", "[1]"])
def test_steps_with_non_integer_exits_with_option_name(cli, text):
    with pytest.raises(SystemExit, match="model.steps must be a whole number"):
        cli("predict", f"--model.steps={text}")


def test_convert_value_without_annotation_infers_decimal_numbers_and_booleans():
    actual = convert_yaml("[010, 1e-3, '010', no, true, null, 1:30, 2024-01-02, nan]", Any)
    assert json.dumps(actual) == '[10, 0.001, "010", false, true, null, "1:30", "2024-01-02", "nan"]'


def test_convert_value_for_user_transform_follows_field_annotations():
    text = f"{{class_path: {__name__}.TaggedNoise, amplitude: 1e-1, tag: no, bounds: [0, 010], is_enabled: no}}"
    assert convert_yaml(text, dpo.Transform) == TaggedNoise(0.1, "no", (0.0, 10.0), False)


@given(st.one_of(st.text(min_size=1), st.sampled_from([*NAMES, "null", "~"])))
def test_convert_value_on_dumped_name_returns_same_name(name):
    model = {"model": "tiny:Net", "name": name, "size": 16}
    for text in (yaml.safe_dump(model, allow_unicode=False), json.dumps(model)):
        assert convert_yaml(text, ModelConfig) == model


def test_config_with_anchor_and_merge_key_expands_them(cli):
    Path("config.yaml").write_text("zoo:\n  test:\n  - &a {model: tiny:Net, size: 16, name: a}\n  - {<<: *a, name: b}")
    models = load_printed_config(cli, "predict", "--config=config.yaml")["zoo"]["test"]
    assert models == [{"model": "tiny:Net", "size": 16, "name": name} for name in "ab"]


def test_predict_with_stored_config_and_emoji_path_repeats_run(cli, tmp_path):
    source = tiny.write_data(tmp_path / "photos 🐈", 4)
    cli("predict", write_config(tmp_path, 4), f"--data.source={source}", "--output=first")
    cli("predict", "--config=first/config.yaml", "--trainer.accelerator=cpu", "--output=second")
    assert read_results("second") == read_results("first")


@pytest.mark.parametrize("text", ["[{class_path: lightning.pytorch.callbacks.Timer}]", "Timer"])
def test_trainer_callbacks_in_config_are_instantiated(text):
    callbacks = AttackCLI("predict", [f"--trainer.callbacks={text}"]).config_init["trainer"].callbacks
    assert "Timer" in [type(callback).__name__ for callback in callbacks]


def test_untyped_fields_of_user_transform_are_inferred_unless_quoted():
    text = f"{{class_path: {__name__}.UntypedNoise, sizes: [1, 0.5], tag: '12', extra: {{a: [no]}}}}"
    assert vars(convert_yaml(text, dpo.Transform)) == {"sizes": [1, 0.5], "tag": "12", "extra": {"a": [False]}}


def test_later_list_keeps_no_field_of_an_earlier_list():
    attack = dpo.load_config("strong_r50", "--model.refinements=[SGM,FeatureDecay,GradientBlur]").model.attack
    assert list(attack.refinements) == [dpo.SGM(), dpo.FeatureDecay(), dpo.GradientBlur()]


def test_advice_for_a_missing_bracket_gives_a_valid_list():
    with pytest.raises(dpo.InputError, match=r"in brackets: \[0,1]"):
        AttackCLI("sweep", ["--seeds=0,1"])
    assert AttackCLI("sweep", ["--seeds=[0,1]"]).config_init["seeds"] == [0, 1]


def test_chain_nested_20_deep_is_built_within_seconds(cli):
    Path("config.yaml").write_text(f"model: {{transform: {create_nested_chain(20)}}}")
    expected, start = dpo.Noise(), time.process_time()
    for _ in range(20):
        expected = dpo.Chain([expected])
    assert AttackCLI("predict", ["--config=config.yaml"]).config_init["model"].attack.transform == expected
    assert time.process_time() - start < 5


def test_config_with_22000_class_names_is_accepted():
    names = [f"n{index:08d} a long description of the class" for index in range(22_000)]
    assert convert_yaml("".join(f"- {name}\n" for name in names), list[str]) == names


OVERSIZED_CONFIGS = {
    "alias bomb": ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(10)), "100,000"),
    "merge bomb": (
        "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(10)),
        "100,000",
    ),
    "text bomb": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "2,000,000 characters"),
    "alias depth": ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "64 levels"),
    "cycle": ("zoo: {test: &a [*a]}", "cyclic alias"),
    "deep chain": (f"model: {{transform: {create_nested_chain(200)}}}", "64 levels"),
    "brackets": ("[" * 100_000, "64 levels"),
    "wide chain": (f"model: {{transform: {{class_path: Chain, members: [{'Noise,' * 1001}]}}}}", "1,000 components"),
    "size": ("#" * 2_000_001, "2,000,000 bytes"),
}


@pytest.mark.parametrize("name", OVERSIZED_CONFIGS)
def test_config_past_limit_exits_within_seconds(cli, name):
    text, message = OVERSIZED_CONFIGS[name]
    Path("config.yaml").write_text(text)
    start = time.process_time()
    with pytest.raises(SystemExit, match=message):
        cli("predict", "--config=config.yaml")
    assert time.process_time() - start < 5


def test_flag_with_cyclic_alias_exits_with_cause(cli):
    with pytest.raises(SystemExit, match="--zoo.test has a cyclic alias"):
        cli("predict", "--zoo.test=[&a [*a]]")
