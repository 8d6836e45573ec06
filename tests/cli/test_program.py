"""What the program adds to the functions: its devices, its advice after an interruption, and a user's attack."""

import errno
import functools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import yaml
from cli_utils import list_journal_attacks, read_pixels, read_results, read_summary, write_config

import dpo_lightning as dpo
from dpo_lightning.cli.lightning_cli import AttackCLI


@dataclass
class Brighten(dpo.BaseAttack):
    levels: int = 1
    steps: int = 1
    epsilon: str = "4/255"

    def perturb(self, model, images, goal):
        return images + self.steps * self.levels / 255

    def count_gradients(self, member_count):
        return 0


BRIGHTEN = f"{__name__}.Brighten"


def write_shared_config(directory):
    """Write a config with no option of the momentum loop, and return its flag."""
    flag = write_config(directory, 2, zoo={"validation": None, "test": tiny.create_spec(3)})
    config = yaml.safe_load(Path("tiny.yaml").read_text()) | {"model": {"surrogate": tiny.create_spec(0)}}
    Path("tiny.yaml").write_text(yaml.safe_dump(config))
    return flag


def get_max_change(run_directory):
    clean, adversarial = (read_pixels(Path(run_directory, name)) for name in ("clean", "images"))
    return max((adversarial[name] - image).max() for name, image in clean.items())


def interrupt_call(patch, owner, name, call_count, error):
    """Make a method raise `error` after it has been called `call_count` times."""
    method, calls = getattr(owner, name), iter(range(call_count))

    def call_or_raise(*arguments, **options):
        if next(calls, None) is None:
            raise error
        return method(*arguments, **options)

    patch.setattr(owner, name, call_or_raise)


def read_advice(cli, capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli(*arguments)
    return f"{capsys.readouterr().err} {exit_info.value}"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_advice_after_interrupted_overwrite_keeps_the_finished_images(cli, tmp_path, capsys, monkeypatch, error):
    command = ["predict", write_config(tmp_path, 4), "--data.batch_size=1", "--output=run"]
    cli(*command, "--model.steps=1")
    with monkeypatch.context() as patch:
        interrupt_call(patch, dpo.TransferAttack, "predict_step", 2, error)
        assert "repeat the command without --overwrite" in read_advice(cli, capsys, *command, "--overwrite")
    assert len(list_journal_attacks("run")) == 2
    with monkeypatch.context() as patch:
        interrupt_call(patch, dpo.TransferAttack, "predict_step", 2, AssertionError("a finished image was attacked"))
        cli(*command)
    assert read_summary("run")["attack"]["steps"] == 3


def test_advice_before_overwrite_takes_effect_keeps_the_switch(cli, tmp_path, capsys, monkeypatch):
    command = ["predict", write_config(tmp_path, 2), "--output=run", "--overwrite"]
    cli(*command, "--model.steps=1")
    with monkeypatch.context() as patch:
        interrupt_call(patch, dpo.ImageData, "load_images", 0, KeyboardInterrupt())
        assert "Repeat the command to resume" in read_advice(cli, capsys, *command)
    cli(*command)
    assert read_summary("run")["attack"]["steps"] == 3


def test_program_requests_all_devices_and_load_config_does_not(monkeypatch):
    requests, initialize = [], dpo.Trainer.__init__

    @functools.wraps(initialize)
    def record_devices(self, **options):
        requests.append(options.get("devices"))
        initialize(self, "cpu", 1)

    monkeypatch.setattr(dpo.Trainer, "__init__", record_devices)
    for name in ("predict", "benchmark"):
        AttackCLI(name, [])
        AttackCLI(name, ["--trainer.devices=2"])
    dpo.load_config()
    assert requests == ["auto", 2, "auto", 2, None]


def test_random_start_in_flag_changes_the_images_and_is_stored(cli, tmp_path):
    config = write_config(tmp_path, 2)
    cli("predict", config, "--output=plain")
    cli("predict", config, "--model.random_start=yes", "--output=random")
    cli("predict", "--config=random/config.yaml", "--trainer.accelerator=cpu", "--output=repeated")
    assert read_results("plain") != read_results("random") == read_results("repeated")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model.attack.levels=3"], 3),
        (["--model.attack.levels=99"], 4),
        (["--model.attack.levels=99", "--model.epsilon=16/255"], 16),
        (["--model.steps=10", "--model.epsilon=32/255"], 10),
    ],
)
def test_predict_with_user_attack_in_flags_stores_a_config_that_repeats_it(cli, tmp_path, flags, expected):
    cli("predict", write_shared_config(tmp_path), *flags, f"--model.attack={BRIGHTEN}", "--output=first")
    cli("predict", "--config=first/config.yaml", "--trainer.accelerator=cpu", "--output=second")
    assert get_max_change("first") == get_max_change("second") == expected


def test_benchmark_with_user_attack_in_config_and_in_item_has_their_rows(cli, tmp_path):
    Path("two.yaml").write_text(f"model:\n  attack: {{class_path: {BRIGHTEN}, init_args: {{levels: 2}}}}")
    attacks = f"--attacks=[two.yaml,{{name: three, model.attack: {BRIGHTEN}, model.attack.levels: 3}}]"
    rows = json.loads(cli("benchmark", write_shared_config(tmp_path), attacks, "--output=out", "--json"))
    directories = {row["attack"]: Path("out", row["directory"], "seed-0") for row in rows}
    assert {name: get_max_change(path) for name, path in directories.items()} == {"two": 2, "three": 3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "--model.attack=Brighten"], "Unknown BaseAttack Brighten. Expected an import path"),
        (["predict", "--model.attack=dpo_lightning.BSR"], "not a concrete subclass of BaseAttack"),
        (["predict", f"--model.attack={BRIGHTEN}", "--model.attack.levels=x"], "model.attack.levels must be a whole"),
        (["predict", f"--model.attack={BRIGHTEN}", "--model.transform=DIM"], "has no option transform"),
        (["predict", f"--model.attack={BRIGHTEN}", "--preset=official"], "Brighten has none"),
        (["benchmark", f"--model.attack={BRIGHTEN}", "--attacks=[bsr]"], "BSR: .* has no option transform"),
    ],
)
def test_invalid_user_attack_exits_with_cause(cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli(*arguments)


def test_config_with_relative_paths_resumes_after_the_project_moves(cli, tmp_path, monkeypatch, no_gradients):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    write_config(Path(), 2)
    cli("predict", "--config=tiny.yaml", "--output=run")
    expected = read_results("run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(Path("project").rename("moved"))
    no_gradients()
    for config in ("tiny.yaml", "run/config.yaml"):
        cli("predict", f"--config={config}", "--trainer.accelerator=cpu", "--output=run")
    assert read_results("run") == expected


def test_fractions_in_flags_reach_the_sweep_and_the_model(cli, tmp_path):
    victim = json.dumps(tiny.create_spec(3)).replace("0.25", "1/4")
    flags = ["--zoo.validation=none", f"--zoo.test={victim}", "--space.epsilon=2/255..8/255", "--output=run"]
    cli("sweep", write_config(tmp_path, 2), *flags)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["zoo"]["test"][0]["std"] == 0.25
    assert len({key for key, _ in list_journal_attacks("run")}) == 3


def test_evaluate_and_report_take_a_benchmark_directory(cli, tmp_path):
    cli("benchmark", write_shared_config(tmp_path), "--attacks=[mi,ni]", "--model.steps=1", "--output=out")
    victim = f"--zoo.test={json.dumps(tiny.create_spec(4))}"
    rows = json.loads(cli("evaluate", "out", victim, "--trainer.accelerator=cpu", "--json"))
    assert {(row["attack"], row["model"]) for row in rows} >= {("MI-FGSM", "net4"), ("NI-FGSM", "net4")}
    assert "net4" in Path(cli("report", "out").removeprefix("Wrote ").strip()).read_text(encoding="utf-8")
    with pytest.raises(SystemExit, match="max_success_rate applies to one run"):
        cli("evaluate", "out", "--max_success_rate=0.5")
