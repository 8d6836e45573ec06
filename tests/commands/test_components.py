"""Update rules, refinements, losses and norms through the commands, on tiny models."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import yaml
from cli_utils import read_pixels, read_results, read_rows, read_summary, write_config

import dpo_lightning as dpo

IMAGE_COUNT, STEPS = 4, 2
DEFAULTS = set(dpo.Attack().components)
CHAIN = {"class_path": "Chain", "init_args": {"members": [{"class_path": "BSR"}, {"class_path": "Noise"}]}}
PGN = {"class_path": "PGN", "init_args": {"samples": 1}}


def create_spec(network, seed=0):
    return tiny.create_spec(seed, model=f"core_utils:create_{network}", name=f"{network}{seed}")


def write_attack_config(directory, count=IMAGE_COUNT, **model):
    return write_config(directory, count, model={"surrogate": create_spec("resnet"), "steps": STEPS} | model)


@pytest.mark.parametrize(
    ("flags", "options", "cost"),
    [
        (["--model.update_rule=PGN", "--model.update_rule.samples=2"], {"update_rule": dpo.PGN(samples=2)}, 16),
        (["--model.refinements=[SGM,CFM]"], {"refinements": [dpo.SGM(), dpo.CFM()]}, 4),
        (["--model.loss=FIA", "--model.loss.layer=layer3.0"], {"loss": dpo.FIA("layer3.0")}, 34),
        (["--model.norm=l2", "--model.epsilon=0.75"], {"norm": "l2", "epsilon": 0.75}, 4),
    ],
    ids=["update_rule", "refinements", "loss", "norm"],
)
def test_predict_with_a_component_matches_the_python_api_and_is_reported(cli, tmp_path, flags, options, cost):
    cli("predict", write_attack_config(tmp_path), *flags, "--output=run")
    assert read_summary("run")["gradients"] == IMAGE_COUNT * cost
    model = dpo.TransferAttack(create_spec("resnet"), dpo.Noise(), steps=STEPS, copies=2, **options)
    data = dpo.ImageData(tmp_path / "data", size=tiny.SIZE)
    zoo = dpo.Zoo([tiny.create_spec(1), tiny.create_spec(2)], [tiny.create_spec(3), tiny.create_spec(4)])
    assert read_results("run") == read_results(dpo.predict(model, data, zoo, output="python").path)
    cli("report", "run")
    page = Path("run/report.html").read_text()
    assert all(type(component).__name__ in page for component in set(model.attack.components) - DEFAULTS)
    cli("predict", "--config=run/config.yaml", "--output=again")
    assert read_results("again") == read_results("run")


def test_predict_with_l2_keeps_the_saved_images_within_the_budget(cli, tmp_path):
    cli("predict", write_attack_config(tmp_path, norm="l2", epsilon=0.75, step_size=0.7), "--output=run")
    clean, saved = read_pixels("data/images"), read_pixels("run/images")
    lengths = [np.linalg.norm(saved[name] - clean[name]) / 255 for name in clean]
    assert 0.74 < min(lengths) <= max(lengths) <= 0.75


SEARCHES = [
    ({"update_rule": PGN}, "PGN.radius", [1, 4]),
    ({"refinements": ["SGM"]}, "SGM.gamma", [0.1, 0.9]),
    ({"transform": CHAIN}, "BSR.blocks", [1, 3]),
]


def parametrize_searches(*fast_names):
    """Each search draws figures, so all but `fast_names` are marked as slow."""
    cases = [
        pytest.param(*case, id=case[1], marks=[] if case[1] in fast_names else [pytest.mark.slow]) for case in SEARCHES
    ]
    return pytest.mark.parametrize(("model", "name", "values"), cases)


@parametrize_searches("SGM.gamma", "BSR.blocks")
def test_optimize_over_a_component_parameter_stores_the_best_value(cli, tmp_path, model, name, values):
    config = write_attack_config(tmp_path, **model)
    cli(
        "optimize", config, f"--tune={name}", f"--space.{name}={values}", "--search=grid", "--holdout=0", "--output=run"
    )
    ((best_name, best_value),) = dpo.Run("run").best.items()
    assert best_name == name
    assert sorted(float(row[best_name]) for row in read_rows("run/trials.csv")) == values
    field = name.partition(".")[2]
    assert f"{field}: {best_value}" in yaml.safe_dump(yaml.safe_load(Path("run/best.yaml").read_text())["model"])
    cli("predict", config, "--config=run/best.yaml", "--data.tuned_on=null", "--output=best")
    assert read_results("best")[1] == read_results("run")[1]


@parametrize_searches("PGN.radius")
def test_sweep_over_a_component_parameter_attacks_with_each_value(cli, tmp_path, model, name, values):
    config = write_attack_config(tmp_path, **model)
    cli("sweep", config, f"--tune={name}", f"--space.{name}={values}", "--steps=[1]", "--kl_images=0", "--output=run")
    rows = read_rows("run/sweep.csv")
    assert {row["parameter"] for row in rows} == {name}
    assert sorted({float(row["value"]) for row in rows}) == values
    assert read_summary("run")["gradients"] == len(values) * IMAGE_COUNT * 2 * (2 if "update_rule" in model else 1)


def test_predict_with_different_components_uses_different_run_directories(cli, tmp_path):
    config = write_attack_config(tmp_path, 1, steps=1, epsilon="64/255")
    variants = ["update_rule=Momentum", "update_rule=Nesterov", "refinements=[SGM]", "loss=margin", "norm=l2"]
    for variant in [*variants, variants[1]]:
        cli("predict", config, f"--model.{variant}")
    assert len(list(Path("runs").iterdir())) == len(variants)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--model.refinements=[TGR]"], "resnet0.*TGR"), (["--model.loss=FIA", "--model.loss.layer=x"], "no layer 'x'")],
    ids=["TGR", "FIA"],
)
def test_predict_with_a_component_that_does_not_fit_exits_before_any_work(cli, tmp_path, no_gradients, flags, message):
    no_gradients()
    with pytest.raises(SystemExit, match=message):
        cli("predict", write_attack_config(tmp_path), *flags, "--output=run")
    assert not Path("run").exists()
