"""A step size relative to epsilon, and one member in each step, through the commands."""

import pytest
import tiny
import yaml
from cli_utils import list_journal_attacks, read_results, read_summary, write_config
from hypothesis import given
from hypothesis import strategies as st

import dpo_lightning as dpo
from dpo_lightning.runs.config import get_attack_key
from dpo_lightning.tuning.space import create_axis


@given(st.integers(1, 64), st.integers(1, 32), st.sampled_from(["linf", "l2"]))
def test_relative_step_has_the_key_of_the_absolute_step(levels, sixteenths, norm):
    relative, absolute = (
        dpo.Attack(epsilon=levels / 255, step_size=step_size, norm=norm)
        for step_size in (f"{sixteenths / 16}eps", levels * sixteenths / 16 / 255)
    )
    assert get_attack_key(relative) == get_attack_key(absolute)


@pytest.mark.parametrize("text", ["0.25eps", ".25 EPS", "0.25*epsilon", "1/4eps", "eps/4", "0.5ε/2", "2.5e-1eps"])
def test_relative_step_notations_parse_to_same_value(text):
    assert dpo.Attack(epsilon=3, step_size=text, norm="l2").alpha == 0.75


@pytest.mark.parametrize("text", ["-0.5eps", "0eps", "eps/0", "0,5eps", "eps0.5", "20eps", "1e999eps"])
def test_invalid_relative_step_is_rejected(text):
    with pytest.raises(dpo.InputError, match="step_size"):
        dpo.Attack(step_size=text)


def test_oversized_relative_step_error_names_typed_value():
    with pytest.raises(dpo.InputError, match="step_size=100eps is 6.27 at epsilon=16/255.*smaller multiple"):
        dpo.Attack(step_size="100eps")


@pytest.mark.parametrize("override", [["0.25eps", 1.5, "0.75eps"], "0.25eps..0.75eps:0.25eps"])
def test_search_space_takes_relative_steps(override):
    assert create_axis(dpo.Attack(epsilon=3, norm="l2"), "step_size", override).values == (0.75, 1.5, 2.25)


def test_relative_and_absolute_steps_are_the_same_run(cli, tmp_path):
    flag = write_config(tmp_path, count=3)
    for step_size in ("8/255", "0.5eps"):
        cli("predict", flag, f"--model.step_size={step_size}")
    (directory,) = (tmp_path / "runs").iterdir()
    assert len(list_journal_attacks(directory)) == 3
    cli("predict", flag, "--model.step_size=0.5eps", "--output=relative")
    assert read_results("relative") == read_results(directory)
    assert yaml.safe_load((tmp_path / "relative/config.yaml").read_text())["model"]["step_size"] == "0.5eps"


@pytest.mark.parametrize("option", ["model", "space"])
def test_relative_step_scales_in_a_sweep_of_epsilon(cli, tmp_path, option):
    flag = write_config(tmp_path, count=2)
    cli("sweep", flag, f"--{option}.step_size=0.5eps", "--space.epsilon=4/255..8/255", "--output=sweep")
    attacks = [dpo.Attack(dpo.Noise(), f"{levels}/255", 3, 2, f"{levels // 2}/255") for levels in (4, 8)]
    assert {key for key, _ in list_journal_attacks("sweep")} == set(map(get_attack_key, attacks))


def test_alternating_ensemble_costs_one_pass_and_ignores_the_batch_size(cli, tmp_path):
    model = {"surrogate": [tiny.create_spec(0), tiny.create_spec(5)], "ensemble": "alternate"}
    flag = write_config(tmp_path, count=4, model=model)
    for batch_size in (1, 3):
        cli("predict", flag, f"--data.batch_size={batch_size}", f"--output=batch{batch_size}")
    assert read_results("batch1") == read_results("batch3")
    assert read_summary("batch1")["gradients"] == 4 * 3 * 2
    assert dpo.load_config("batch1/config.yaml").model.attack.ensemble == "alternate"
