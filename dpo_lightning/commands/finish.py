"""The last step of every command."""

from collections.abc import Callable

from dpo_lightning.engine.context import RunContext
from dpo_lightning.engine.loggers import log_results
from dpo_lightning.reporting.refresh import refresh_reports
from dpo_lightning.reporting.run import Run


def finish_run(context: RunContext, write_files: Callable[[], None], refresh: bool = True) -> Run:
    """On rank 0, call `write_files` and log the run. Collective.

    With `refresh`, the reports that show the run are updated too. A benchmark does that once, for all its runs.
    """

    def write_and_open_run() -> Run:
        with context.directory.preserve_edits():
            write_files()
        run = Run(context.directory.path)
        if refresh:
            refresh_reports(run.path)
        log_results(context.distributed.trainer, run.summary)
        return run

    context.distributed.all_gather(None)  # Every rank has written its images.
    return context.distributed.run_on_rank_zero(write_and_open_run)
