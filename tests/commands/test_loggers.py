"""Lightning loggers receive each command's settings and results."""

from pathlib import Path

import pytest
import tiny
import yaml
from cli_utils import create_run_inputs, read_rows, read_summary, write_config
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, Logger

import dpo_lightning as dpo
from dpo_lightning.runs.metric_rows import iterate_metric_rows

RELEASED = Path(__file__).parents[1] / "released/format1"


class RecordingLogger(Logger):
    name, version = "recording", 0

    def __init__(self, **options):
        self.options, self.settings, self.rows, self.statuses = options, [], {}, []

    def log_hyperparams(self, params):
        self.settings.append(params)

    def log_metrics(self, metrics, step=None):
        self.rows[step] = metrics

    def finalize(self, status):
        self.statuses.append(status)


def test_csv_logger_by_short_name_gets_the_settings_and_the_rates(cli, tmp_path):
    cli("predict", write_config(tmp_path, count=4), "--trainer.logger=CSVLogger", "--output=run")
    (directory,) = (tmp_path / "lightning_logs").iterdir()
    (row,), summary = read_rows(directory / "metrics.csv"), read_summary("run")
    assert float(row["zoo/test/success"]) == summary["zoos"]["test"]["success"]["rate"]
    assert float(row["model/validation/net1/effect_high"]) == summary["models"][0]["effect"]["high"]
    assert int(row["gradients"]) == 4 * 3 * 2
    assert yaml.safe_load((directory / "hparams.yaml").read_text())["model"]["steps"] == 3


def test_one_logger_gets_each_trial_cell_and_run_once_and_callbacks_see_it(tmp_path):
    class LoggerProbe(Callback):
        def on_predict_batch_end(self, trainer, *arguments):
            self.logger = trainer.logger

    logger, probe = RecordingLogger(), LoggerProbe()
    trainer, inputs = dpo.Trainer("cpu", logger=logger, callbacks=[probe]), create_run_inputs(tmp_path, 4)
    search = dpo.optimize(
        *inputs, search="grid", space={"amplitude": [0.1, 0.2]}, trainer=trainer, output=tmp_path / "a"
    )
    sweep = dpo.sweep(*inputs, space={"epsilon": ["4/255", "8/255"]}, trainer=trainer, output=tmp_path / "b")
    dpo.evaluate(search, dpo.Zoo(None, tiny.create_spec(5)), trainer=trainer)
    rows = [logger.rows[step] for step in range(len(logger.rows))]
    trials = [(row["trial/amplitude"], row["trial/rate"]) for row in rows if "trial/rate" in row and row["run"] == 0]
    assert trials == [(trial["amplitude"], trial["rate"]) for trial in search.summary["search"]["trials"]]
    cells = [
        (row["sweep/parameter/epsilon"], row["sweep/robust_accuracy/test/mean"]) for row in rows if "sweep/steps" in row
    ]
    rates = [rate["rate"] for rate in sweep.summary["sweep"]["robustness"]["curves"][-1]["robust_accuracy"]]
    assert cells == list(zip([4 / 255, 8 / 255], rates, strict=True))
    assert "model/test/net5/success" in rows[-1]
    assert (logger.settings[0]["command"], logger.settings[1]["run_1"]["command"]) == ("optimize", "sweep")
    assert (set(logger.statuses), probe.logger, trainer.logger) == ({"success"}, logger, logger)


def test_cells_of_a_magnitude_sweep_match_its_table():
    *cells, _ = iterate_metric_rows(dpo.Run(RELEASED / "sweep").summary)
    actual = {
        (cell["sweep/parameter/amplitude"], cell["sweep/steps"], name.removeprefix("sweep/success/")): rate
        for cell in cells
        for name, rate in cell.items()
    }
    for row in read_rows(RELEASED / "sweep/sweep.csv"):
        assert actual[float(row["value"]), int(row["steps"]), row["model"]] == float(row["rate"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.logger=csv_logger", "--trainer.logger.save_dir=007"],
        ["--trainer.logger.init_args.save_dir=007", "--trainer.logger=lightning.pytorch.loggers.CSVLogger"],
        ["--trainer.logger=[{class_path: CSVLogger, init_args: {save_dir: 007}}]"],
        [{"trainer.logger": CSVLogger("007")}],
    ],
)
def test_logger_option_accepts_each_notation(flags):
    assert dpo.load_config(*flags).trainer.logger.save_dir == "007"


def test_logger_option_parses_booleans_and_extra_arguments():
    assert [len(dpo.load_config(f"--trainer.logger={text}").trainer.loggers) for text in ("false", "true")] == [0, 1]
    config = dpo.load_config(trainer={"logger": {"class_path": RecordingLogger, "project": "attacks"}})
    assert config.trainer.logger.options == {"project": "attacks"}
    with pytest.raises(dpo.InputError, match="must be a Lightning logger"):
        dpo.Trainer(logger="CSVLogger")


@pytest.mark.parametrize("name", ["images", "Tables/logs", "results.csv"])
def test_logger_among_the_files_of_the_run_is_refused_before_any_write(tmp_path, name):
    trainer = dpo.Trainer("cpu", logger=CSVLogger(tmp_path / "run", name))
    with pytest.raises(dpo.InputError, match="would write to"):
        dpo.predict(*create_run_inputs(tmp_path, 2), trainer=trainer, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_logger_below_a_file_is_refused_before_the_attack(tmp_path):
    (tmp_path / "file").touch()
    trainer = dpo.Trainer("cpu", logger=CSVLogger(tmp_path / "file/logs", version=0))
    with pytest.raises(dpo.InputError, match="file is not a writable directory"):
        dpo.predict(*create_run_inputs(tmp_path, 2), trainer=trainer, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()
