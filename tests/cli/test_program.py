"""What the program adds to the functions: its devices, its advice after an interruption, and a user's attack."""

import errno
import functools

import pytest
from cli_utils import list_journal_attacks, read_results, read_summary, write_config

import dpo_lightning as dpo
from dpo_lightning.cli.lightning_cli import AttackCLI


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
