"""`optimize`, through the command line and from Python."""

from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import yaml
from cli_utils import create_run_inputs, list_journal_attacks, read_results, read_rows, read_summary, write_config

import dpo_lightning as dpo
from dpo_lightning.core.parameters import list_parameters
from dpo_lightning.models import zoo as zoos
from dpo_lightning.tuning.space import select_baseline


def test_optimize_with_grid_matches_predict_for_each_value(tmp_path):
    values = [0.3, 0.6, 0.95]
    run = dpo.optimize(
        *create_run_inputs(tmp_path, 40, transform=dpo.Resize()),
        search="grid",
        space={"scale": values},
        holdout=0,
        output=tmp_path / "run",
    )
    plain = {
        value: dpo.predict(*create_run_inputs(tmp_path, 40, transform=dpo.Resize(value)), output=tmp_path / str(value))
        for value in [*values, 0.7]
    }
    rates = {value: plain[value].rate("validation").rate for value in values}
    assert len(set(rates.values())) == 3
    assert {float(row["scale"]): float(row["rate"]) for row in read_rows(run.path / "trials.csv")} == pytest.approx(
        rates
    )
    assert run.best == {"scale": max(rates, key=rates.get)} == {"scale": 0.95}
    assert read_results(run.path) == read_results(tmp_path / "0.95")
    difference = run.summary["search"]["comparison"]["test"]["difference"]
    assert difference["difference"] == pytest.approx(plain[0.95].rate().rate - plain[0.7].rate().rate)
    assert (run.summary["gradients"], run.summary["closing_gradients"]) == (3 * 40 * 6, 2 * 40 * 6)
    assert "edge of its range" in str(run)
    effect = run.summary["search"]["comparison"]["test"]["effect"]["difference"]
    tuned, official = (plain[value].rate(kind="success_on_correct").rate for value in (0.95, 0.7))
    assert effect["difference"] == pytest.approx(tuned - official)
    assert ("the interval holds zero" in " ".join(str(run).split())) == (effect["low"] <= 0 <= effect["high"])
    assert not (run.path / "candidates").exists()


def test_optimize_prints_the_winner_before_the_closing_comparison(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dpo_lightning.commands.optimize.run_holdout_comparison", Mock(side_effect=TimeoutError))
    inputs = create_run_inputs(tmp_path, 40, transform=dpo.Resize())
    with pytest.raises(TimeoutError):
        dpo.optimize(*inputs, search="grid", space={"scale": [0.3, 0.95]}, holdout=0, output=tmp_path / "run")
    assert "Selected scale=0.95." in capsys.readouterr().err


@pytest.mark.parametrize("search", ["joint", "race", "bisect", "grid"])
def test_predict_with_best_yaml_reproduces_held_out_results(cli, tmp_path, search):
    config = write_config(tmp_path, model={"transform": "BSR"})
    printed = cli(
        "optimize", config, f"--search={search}", "--space.blocks=1..3", "--space.degrees=[20,40]", "--output=a"
    )
    cli("predict", "--config=a/best.yaml", "--output=b")
    assert read_results("a") == read_results("b")
    assert len(list_journal_attacks("a")) == len(set(list_journal_attacks("a")))
    summary = read_summary("a")
    assert summary["gradients"] + summary["closing_gradients"] == 6 * len(list_journal_attacks("a"))
    assert summary["gradients"] == sum(int(row["gradients"]) for row in read_rows("a/trials.csv"))
    assert summary["gradients"] <= summary["search"]["planned_gradients"]
    assert type(summary["search"]["best"]["blocks"]) is int
    used_count = max(trial["images"] for trial in summary["search"]["trials"])
    assert f"{used_count if search == 'joint' else summary['holdout']['tuning_images']} tuning images" in printed
    assert "--data.source=nips17" in printed
    assert {path.name for path in (tmp_path / "a/figures").iterdir()} == {"search.png", "search.pdf"}


def test_optimize_with_grid_searches_blocks_at_24_degrees_and_then_degrees(cli, tmp_path):
    config = write_config(tmp_path, 2, model={"transform": {"class_path": "BSR", "init_args": {"degrees": 40}}})
    cli("optimize", config, "--search=grid", "--output=run")
    tried = [(int(row["blocks"]), float(row["degrees"])) for row in read_rows("run/trials.csv")]
    best = read_summary("run")["search"]["best"]["blocks"]
    assert tried == [(blocks, 24) for blocks in range(1, 10)] + [(best, angle) for angle in range(20, 161, 20)]


def test_optimize_with_other_test_zoo_gives_same_trials(tmp_path):
    def get_trials(name, test):
        zoo = dpo.Zoo(tiny.create_spec(1), test, defence="bits:2")
        return dpo.optimize(*create_run_inputs(tmp_path, 40, zoo=zoo), output=tmp_path / name).summary["search"][
            "trials"
        ]

    assert get_trials("a", tiny.create_spec(3)) == get_trials("b", [tiny.create_spec(4), tiny.create_spec(5)])


def test_optimize_loads_each_model_once(tmp_path, monkeypatch):
    loads, load = [], zoos.load_model
    monkeypatch.setattr(
        zoos, "load_model", lambda spec, *args, **kwargs: loads.append(spec.label) or load(spec, *args, **kwargs)
    )
    dpo.optimize(*create_run_inputs(tmp_path), output=tmp_path / "run")
    assert sorted(loads) == [f"net{seed}" for seed in range(5)]


@pytest.mark.parametrize("search", ["joint", "race", "bisect", "grid"])
def test_optimize_with_max_gradients_stays_within_budget(tmp_path, search):
    run = dpo.optimize(*create_run_inputs(tmp_path, 60), search=search, max_gradients=400, output=tmp_path / "run")
    assert 150 < run.summary["gradients"] <= 400


def test_optimize_with_attack_options_searches_copies_loss_and_step_size(cli, tmp_path):
    config = write_config(tmp_path, model={"surrogate": [tiny.create_spec(0), tiny.create_spec(5)], "target": "random"})
    flags = [
        "--tune=copies,loss",
        "--space.step_size=[2/255,8/255]",
        "--space.amplitude=0.3",
        "--search=grid",
        "--holdout=0",
    ]
    cli("optimize", config, *flags, "--output=run")
    trials = read_rows("run/trials.csv")
    assert {(int(row["steps"]), int(row["copies"])) for row in trials} == {(6, 1), (3, 2), (2, 3), (1, 6)}
    assert {row["gradients"] for row in trials} == {str(12 * 6 * 2)}
    assert {row["loss"] for row in trials} == {"cross_entropy", "logit"}
    assert np.allclose([float(row["step_size"]) * 255 for row in trials[-2:]], [2, 8])
    best = yaml.safe_load((tmp_path / "run/best.yaml").read_text())["model"]
    assert best["transform"]["init_args"] == {"amplitude": 0.3}
    assert best["step_size"] in ("2/255", "8/255")
    assert "edge of its range: step_size (2/255 to 8/255)." in " ".join(read_summary(tmp_path / "run")["notes"])


TRANSFORMS = [
    kind() for kind in (dpo.Admix, dpo.SSIM, dpo.DIM, dpo.TIM, dpo.SIM, dpo.DEM, dpo.SIA, dpo.DeCoWA, dpo.OPS)
]
TRANSFORMS += [dpo.Translation(), dpo.Rotation(), dpo.BlockShuffle(), dpo.OneOf([dpo.Zoom(), dpo.Chain([dpo.Noise()])])]


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)
def test_optimize_with_each_transform_returns_valid_parameters(tmp_path, transform, monkeypatch):
    monkeypatch.setattr("dpo_lightning.commands.optimize.plot_search", lambda *args: None)
    run = dpo.optimize(
        *create_run_inputs(tmp_path, 7, transform=transform, steps=1, copies=5), search="bisect", output=tmp_path / "r"
    )
    parameters = {name: x for name, x in list_parameters(dpo.Attack(transform)).items() if "CrossEntropy" not in name}
    assert list(run.best) == list(parameters)
    assert all(item.range.low <= run.best[name] <= item.range.high for name, item in parameters.items())


def test_optimize_on_finished_run_repeats_output_without_gradients(cli, tmp_path, no_gradients):
    first = cli("optimize", write_config(tmp_path), "--space.amplitude=0.1..0.5:0.1", "--output=run")
    no_gradients()
    assert cli("optimize", "--config=run/config.yaml", "--output=run") == first


@pytest.mark.parametrize(
    ("flags", "zoo", "message"),
    [
        ([], {"validation": tiny.create_spec(0)}, "a model that is not the surrogate"),
        ([], {"validation": "none"}, "a model that is not the surrogate"),
        ([], {"test": tiny.create_spec(1, name="alias")}, "net1 are in both"),
        (["--space.blocks=[1,2]"], {}, "no parameter blocks.*amplitude"),
        (["--space.amplitude=[0.5,2]"], {}, "from 0 to 1"),
        (["--space.amplitude=0.5..0.1"], {}, "must have 1 to"),
        (["--space.amplitude=0..1:1e-9"], {}, "must have 1 to"),
        (["--space.amplitude=wide"], {}, "not a value of amplitude"),
        (["--space.amplitude=0.2"], {}, "no parameter left"),
        (["--space.copies=[1,4]"], {}, "does not divide"),
        (["--model.transform=null"], {}, "step_size"),
        (["--max_gradients=5", "--search=race"], {}, "30 or more"),
        (["--max_gradients=5"], {}, "36 or more"),
        (["--closing_steps=1"], {}, "bisect"),
        (["--search=random"], {}, "race"),
    ],
)
def test_optimize_with_invalid_options_exits_with_message(cli, tmp_path, no_gradients, flags, zoo, message):
    no_gradients()
    with pytest.raises(SystemExit, match=f"(?s){message}"):
        cli("optimize", write_config(tmp_path, zoo=zoo), *flags)
    assert not list(tmp_path.glob("runs/*"))


def test_optimize_first_message_names_initial_attack(cli, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(
        "dpo_lightning.engine.progress.Progress.write_message", lambda self, text: messages.append(text)
    )
    flags = ["--model.transform=BSR", "--model.transform.blocks=3", "--model.transform.degrees=80", "--tune=degrees"]
    cli("optimize", write_config(tmp_path, 2), *flags, "--space.degrees=[20,40]")
    assert "from BSR(blocks=3, degrees=24.0" in messages[0]


@pytest.mark.parametrize("search", ["joint", "race"])
def test_optimize_compares_combination_with_its_configured_values(tmp_path, search):
    def create_inputs(scale):
        return create_run_inputs(tmp_path, 40, transform=dpo.Chain([dpo.Noise(0.02), dpo.Resize(scale)]), copies=2)

    space = {"Resize.scale": [0.2, 0.3]}
    run = dpo.optimize(
        *create_inputs(0.95), search=search, tune=list(space), space=space, holdout=0, output=tmp_path / "run"
    )
    configured = dpo.predict(*create_inputs(0.95), output=tmp_path / "configured")
    assert run.summary["search"]["official"] == configured.summary["attack"]["description"]
    assert run.summary["search"]["comparison"]["test"]["official"]["rate"] == configured.rate().rate > run.rate().rate
    assert "against the configured values" in " ".join(str(run).split())


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (dpo.Attack(dpo.BSR(3, 40.0), loss="logit"), dpo.Attack(dpo.BSR(), loss="logit")),
        (dpo.Attack(refinements=[dpo.SGM(0.6)]), dpo.Attack(refinements=[dpo.SGM()])),
        (dpo.Attack(dpo.BSR(3, 40.0), refinements=[dpo.SGM(0.6)]), None),
        (dpo.Attack(dpo.Noise(0.2), loss=dpo.CrossEntropy(4.0)), None),
    ],
)
def test_baseline_has_official_values_only_for_one_method(attack, expected):
    assert select_baseline(attack) == (expected or attack)
