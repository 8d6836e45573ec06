"""Entry point of the `dpo-lightning` program."""

import argparse
import errno
import os
import sys

import dpo_lightning
from dpo_lightning.exceptions import InputError
from dpo_lightning.options.commands import COMMANDS


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dpo-lightning",
        description="Measure how well image classifiers stand up to transfer, white-box and query attacks.",
        epilog="Start with `dpo-lightning predict --config quick_swin_t.yaml`. Each command accepts --help.",
    )
    parser.add_argument("--version", action="version", version=dpo_lightning.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.description)
    return parser


def _run_command(name: str, arguments: list[str], owns_process: bool) -> None:
    """Run a command. Each import waits until it is needed, since torch and Lightning take seconds."""
    # Configs name user classes by import path. Appending keeps a local file from shadowing an installed package.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if COMMANDS[name].sections:
        from dpo_lightning.cli.lightning_cli import run_command

        run_command(name, arguments, owns_process)
        return
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(f"dpo-lightning {name}", description=COMMANDS[name].description)
    if name == "report":
        parser.add_argument("runs", nargs="+", metavar="RUN", help="runs to compare with the first, or a benchmark")
        parser.add_argument("--output", help="a directory or an .html file; the tables are written beside the page")
        for limit in ("max_success_rate", "min_clean_accuracy"):
            parser.add_argument(f"--{limit}", type=float, help="show the gate's outcome at this limit")
        parser.add_argument("--columns", type=list[str] | str | None, help="further columns, as in [seconds,psnr,ssim]")
        parser.add_argument("--means_only", type=bool | None, help="whether to omit the columns of single victims")
        parser.add_argument("--label", help="the main table's LaTeX label")
        parser.add_argument("--environment", choices=["table", "table*"], help="by default, table if it fits a column")
        parser.add_argument("--latex_names", type=dict[str, str] | None, help="the LaTeX of rows, by their names")
        options = {name: value for name, value in parser.parse_args(arguments).items() if value is not None}
        print(f"Wrote {dpo_lightning.report(*options.pop('runs'), **options)}")
    elif name == "visualize":
        parser.add_argument("run", metavar="RUN", help="the directory of a run that saved images")
        parser.add_function_arguments(dpo_lightning.visualize, skip={"run"}, as_group=False)
        print(f"Wrote {dpo_lightning.visualize(**parser.parse_args(arguments).as_dict())}")
    else:
        parser.add_argument("query", nargs="?", metavar="NAME", help="a kind such as transforms, or a name such as BSR")
        query = parser.parse_args(arguments).query
        from dpo_lightning.cli.listing import format_listing

        print(format_listing(query))


def _get_resume_hint(error: BaseException) -> str:
    return " ".join(getattr(error, "__notes__", ["Finished work is saved. Repeat the command to resume."]))


def main(arguments: list[str] | None = None) -> None:
    """Run a command.

    Args:
        arguments: The command's name, followed by its options. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: With a message instead of a traceback, on invalid input, a file system error or Ctrl-C.
            With status 3 if the run fails the gate, and 4 if the gate is inconclusive.
    """
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    command = _create_parser().parse_args(arguments[:1] or ["--help"]).command
    try:
        _run_command(command, arguments[1:], owns_process)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno is None:
            raise
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = f"Free some space. {_get_resume_hint(error)}" if is_disk_full else "Check the path and its permissions."
        sys.exit(f"error: {error}. {hint}")
    except KeyboardInterrupt as error:
        print(f"\nStopped. {_get_resume_hint(error)}", file=sys.stderr)
        sys.exit(130)
