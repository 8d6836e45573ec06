"""The LightningCLI of the commands that take a config."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from dpo_lightning.cli.output import reserve_stdout
from dpo_lightning.data.sources import is_run_directory
from dpo_lightning.engine.attack_run import get_run_config
from dpo_lightning.engine.trainer import suppress_lightning_output
from dpo_lightning.exceptions import InputError, RemoteRankError
from dpo_lightning.files import format_yaml
from dpo_lightning.options.parser import get_command_parser
from dpo_lightning.reporting.gate import LIMIT_NAMES, evaluate_gate, select_limits
from dpo_lightning.reporting.run import Run
from dpo_lightning.runs.benchmark_index import is_benchmark_directory
from dpo_lightning.runs.config import to_serializable

PROGRAM_DEFAULTS = {"trainer.devices": "auto"}
"""Lightning starts further ranks by repeating the process's command, which a user's script does not expect."""


def _get_manifest_version(output: str | None) -> object:
    """Return a value that changes when the run in `output` is replaced. It always differs if `output` is unset."""
    path = Path(output or "", "run.json").expanduser()
    return object() if output is None else os.path.isfile(path) and path.stat().st_mtime_ns


class AttackCLI(LightningCLI):
    """Parses one command's options, and builds its objects.

    Args:
        name: A key of `COMMANDS`.
        arguments: The command line after the command's name.

    Attributes:
        config_init: The command's keyword arguments, with an object for each section.

    Raises:
        InputError: If an option or a config is invalid.
    """

    def __init__(self, name: str, arguments: list[str]) -> None:
        self.options = get_command_parser(name)
        self.values: dict[str, Any]
        super().__init__(args=arguments, run=False, seed_everything_default=False, load_from_checkpoint_support=False)

    def setup_parser(self, *_: Any) -> None:
        """Use the parser that `load_config` uses too."""
        self.parser = self.options.parser

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse the flags, and read the configs."""
        self.config, sources = self.options.parse_arguments(args)
        self.sources = [PROGRAM_DEFAULTS, *sources]
        if self.config.get("json") and self.config.get("print_config"):
            raise InputError("--json prints a run's summary, so it cannot be combined with --print_config.")

    def _set_seed(self) -> None:
        """Do nothing, since no draw uses a global generator."""

    def instantiate_classes(self) -> None:
        """Build the command's arguments. Lightning's implementation calls a method that jsonargparse 5 removed."""
        options = self.options.merge_sources(self.sources)
        if "config" in self.options.parameters:  # The command merges the sources with each attack's config.
            self.config_init, self.values = (
                {"config": self.sources, "trainer": self.options.create_trainer(options)},
                {},
            )
        else:
            self.config_init, self.values = self.options.create_arguments(options)
        self.config_init["overwrite"] = self.config.get("overwrite", False)

    def _is_query(self) -> bool:
        """Return whether `evaluate` only requests the gate or the summary of a finished run."""
        config = self.config_init
        names = {name for name in self.values if not name.startswith("trainer.")}
        has_query = self.config.get("json") or select_limits(self.values)
        has_options = names - {"run", "seed_everything", *LIMIT_NAMES} or config["overwrite"] or config["seed"]
        return bool(has_query) and not has_options

    def _print_config(self) -> None:
        config = self.config_init
        options = {name: config[name] for name in self.options.own_names}
        if not options.get("lpips"):  # `optimize` and `sweep`, which accept the config of `predict`, lack the option.
            options.pop("lpips", None)
        settings = get_run_config(config["model"], config["data"], config["zoo"]) | to_serializable(options)
        if "model.loss" not in self.values:
            settings["model"].pop("loss", None)
        print(format_yaml(settings | select_limits(self.values)), end="")

    def _call_command(self) -> Any:
        """Call the command. If it is interrupted after `--overwrite` has taken effect, attach advice to the error."""
        config = self.config_init
        if "run" in config:
            if config["run"] is None:
                raise InputError("Name the run directory, as in `dpo-lightning evaluate runs/bsr --zoo.test=r50`.")
            path = Path(config["run"]).expanduser()
            for name in select_limits(self.values) if is_benchmark_directory(path) else []:
                raise InputError(f"{name} applies to one run. Name a run's directory under {path / 'runs'}.")
            if self._is_query() and is_run_directory(path):
                return Run(path)
        version = _get_manifest_version(config.get("output"))
        try:
            return self.options.function(**config)
        except (KeyboardInterrupt, OSError) as error:
            is_overwriting = config["overwrite"] and self.options.command.is_single_run
            if is_overwriting and _get_manifest_version(config["output"]) != version:
                error.add_note("Finished work is saved. To resume, repeat the command without --overwrite.")
            raise

    def execute(self, json_file: TextIO | None = None) -> None:
        """Run the command and print its result, or print the config if `--print_config` is set.

        Args:
            json_file: Receives a run's summary or a benchmark's rows, as JSON.

        Raises:
            SystemExit: With the gate's exit status, unless the run passes it.
        """
        if self.config.get("print_config"):
            self._print_config()
            return
        result, limits = self._call_command(), select_limits(self.values)
        # The other ranks exit with status 0, or their launcher might kill rank 0 before it prints.
        if not self.config_init["trainer"].is_global_zero:
            return
        print(result)
        gate = evaluate_gate(result, **limits) if limits else None
        if json_file:
            document = result.summary if isinstance(result, Run) else result.rows
            print(json.dumps(document | {"gate": gate._asdict()} if gate else document, indent=2), file=json_file)
        if gate:
            print(gate, file=sys.stdout if gate.passed else sys.stderr)
            if not gate.passed:
                sys.exit(gate.exit_status)


def run_command(command: str, arguments: list[str], owns_process: bool = False) -> None:
    """Run a command that takes a config. `owns_process` is whether the process then exits."""
    try:
        # Parsing imports the user's modules, which may print.
        with (
            reserve_stdout(until_exit=owns_process) if "--json" in arguments else nullcontext() as json_file,
            suppress_lightning_output(),
        ):
            AttackCLI(command, arguments).execute(json_file)
    except RemoteRankError:
        # If this rank failed, its launcher might kill the rank that is about to print the error.
        sys.exit(int(os.environ.get("LOCAL_RANK", "0") == "0"))
