"""Lightning's Trainer with the options that matter to an attack, and the prediction loop."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Literal

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch.distributed.rendezvous import rendezvous

from dpo_lightning.engine.cluster import read_layout, validate_device_count
from dpo_lightning.exceptions import InputError, format_error

COLLECTIVE_TIMEOUT = timedelta(days=30)
"""How long a rank waits in a collective. Shards can finish hours apart."""
STARTUP_TIMEOUT = timedelta(minutes=5)
"""How long a rank waits for the others to start."""
SUBPROCESS_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")
LAUNCHER_LOGGER = "lightning.fabric.strategies.launchers.subprocess_script"
"""Reports a child process that exits, which is the only report if the ranks have not connected yet."""
LOG_LEVELS = dict.fromkeys(["lightning", "lightning.pytorch", "lightning.fabric"], logging.ERROR)
LOG_LEVELS[LAUNCHER_LOGGER] = logging.INFO


@contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Hide the banners, tips and warnings of Lightning and jsonargparse within the block. Other warnings show."""
    loggers = list(map(logging.getLogger, LOG_LEVELS))
    previous_levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(LOG_LEVELS[logger.name])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(lightning|lightning_utilities|jsonargparse)\b")
            yield
    finally:
        for logger, level in zip(loggers, previous_levels, strict=True):
            logger.setLevel(level)


@contextmanager
def handle_signals(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    """Install `handlers` within the block. Outside the main thread, which alone receives signals, it does nothing."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items() if is_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Signal(BaseException):
    """SIGINT or SIGTERM in a prediction loop. It unwinds the loop, so that the writer finishes its batch."""


def _raise_signal(number: int, _: Any) -> None:
    raise _Signal(number)


class _SignalTrap(pl.Callback):
    """Keeps the caller's signal handling during a loop.

    Lightning would ignore SIGTERM, and on Ctrl-C kill the other ranks during their writes.
    """

    def __init__(self, stack: ExitStack) -> None:
        defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        current = {number: signal.getsignal(number) or signal.SIG_DFL for number in defaults}
        self._handlers = {
            number: _raise_signal if item == defaults[number] else item for number, item in current.items()
        }
        self._stack = stack
        stack.enter_context(handle_signals(current))

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stack.enter_context(handle_signals(self._handlers))


def run_prediction_loop(
    trainer: pl.Trainer, module: pl.LightningModule, data: pl.LightningDataModule, *callbacks: pl.Callback
) -> None:
    """Run `trainer.predict` with `callbacks` added to the user's for this loop."""
    registered: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
    try:
        with ExitStack() as stack:
            trainer.callbacks = [_SignalTrap(stack), *callbacks, *registered]  # type: ignore[attr-defined]
            trainer.predict(module, datamodule=data, return_predictions=False)
    except _Signal as interrupt:
        signal.raise_signal(interrupt.args[0])
    except SystemExit as error:  # Lightning's translation of `KeyboardInterrupt`.
        raise error.__context__ if isinstance(error.__context__, KeyboardInterrupt) else error from None
    finally:
        trainer.callbacks = registered  # type: ignore[attr-defined]


def validate_precision(trainer: pl.Trainer) -> None:
    """Raise `InputError` unless the trainer's precision is 32."""
    if trainer.precision != "32-true":
        raise InputError(
            f"trainer.precision must stay 32, not {trainer.precision}, since it would also apply to the zoos. "
            "Use --model.precision=float16."
        )


class GlooStrategy(DDPStrategy):
    """`ddp` over gloo on every accelerator. The ranks exchange only small objects, which need no NCCL."""

    def __init__(self) -> None:
        super().__init__(process_group_backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    @property
    def root_device(self) -> torch.device:
        """This rank's device. A launcher may show each rank only its own GPU."""
        assert self.parallel_devices
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The sampler's arguments. The world size need not be the product of the node and device counts."""
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_distributed(self) -> None:
        """Connect the ranks within `STARTUP_TIMEOUT`, with a process group that is bound to no GPU."""
        if not dist.is_initialized():
            environment, rank, world_size = self.cluster_environment, self.global_rank, self.world_size
            assert environment is not None
            address, port = environment.main_address, environment.main_port
            os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
            try:
                store, _, _ = next(rendezvous("env://", rank, world_size, timeout=STARTUP_TIMEOUT))
                dist.init_process_group(
                    "gloo", store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT
                )
            except RuntimeError as error:
                raise InputError(
                    f"Rank {rank} of {world_size} could not connect to the others at {address}:{port}: "
                    f"{format_error(error)} Check that every rank starts, and set MASTER_ADDR and MASTER_PORT."
                ) from error
        super().setup_distributed()


def is_subprocess_ddp(strategy: Strategy) -> bool:
    """Return whether `strategy` is `ddp`, whose ranks outlive a prediction loop, unlike spawned or forked ones."""
    is_subprocess = type(strategy.launcher).__module__.endswith(".subprocess_script")
    return type(strategy) in (DDPStrategy, GlooStrategy) and is_subprocess


class Trainer(pl.Trainer):
    """The devices and processes of a run. These are Lightning's options, and none changes a result beyond rounding."""

    def __init__(
        self,
        accelerator: str = "auto",
        devices: int | list[int] | str | None = None,
        strategy: str = "auto",
        num_nodes: int = 1,
        precision: int | str = "32-true",
        deterministic: bool | Literal["warn"] | None = None,
        benchmark: bool | None = None,
        enable_progress_bar: bool = True,
        inference_mode: bool = False,
        logger: Any = False,
        callbacks: Any = None,
    ) -> None:
        """Select the devices and processes.

        Args:
            accelerator: auto, cpu or cuda.
            devices: Device count or device indices on each node. On the CPU, the number of processes. auto is every
                GPU, and runs a script once for each. Unset means one, unless a launcher or `strategy` asks for more.
            strategy: auto or ddp.
            num_nodes: Number of machines, unless SLURM or torchrun sets it. They must share the run directory.
            precision: Must stay 32. For a faster surrogate use --model.precision.
            deterministic: true means warn, since resampling has no deterministic backward pass on a GPU.
            benchmark: Let cuDNN benchmark its algorithms.
            enable_progress_bar: Show the planned work and the progress.
            inference_mode: Run the loop under inference mode. The attack works with either value.
            logger: A Lightning logger such as CSVLogger, or a list. It receives the settings and the results.
            callbacks: A list of Lightning callbacks.

        Raises:
            InputError: If Lightning rejects the options on this machine, or they disagree with SLURM or torchrun.
        """
        loggers = logger if isinstance(logger, list | tuple) else [] if isinstance(logger, bool | None) else [logger]
        if not all(isinstance(item, Logger) for item in loggers):
            raise InputError(
                f'logger must be a Lightning logger, such as CSVLogger("logs"), or a list, not {logger!r}.'
            )
        layout = read_layout(num_nodes)
        if devices is None:
            devices = "auto" if layout.local_world_size or layout.num_nodes > 1 or strategy != "auto" else 1
        options: dict[str, Any] = {
            "accelerator": accelerator,
            "devices": devices,
            "num_nodes": layout.num_nodes,
            "plugins": layout.environment,
            "enable_progress_bar": False,
            "enable_checkpointing": False,
            "enable_model_summary": False,
        }
        is_multi_process = layout.origin and (layout.local_world_size or 1) * layout.num_nodes > 1
        if is_multi_process and strategy not in SUBPROCESS_STRATEGIES:
            raise InputError(f"trainer.strategy must be ddp with {layout.origin}, not {strategy}.")
        try:
            with suppress_lightning_output():
                # Only a constructed Trainer tells what `auto` resolves to.
                probe_strategy = strategy if isinstance(strategy, str) and not is_multi_process else "auto"
                probe = pl.Trainer(strategy=probe_strategy, logger=False, **options)
                is_ddp = is_multi_process or (isinstance(strategy, str) and is_subprocess_ddp(probe.strategy))
                gpu_count = torch.cuda.device_count() if isinstance(probe.accelerator, CUDAAccelerator) else 0
                if devices not in ("auto", -1, "-1"):
                    validate_device_count(layout, probe.num_devices, gpu_count)
                elif layout.local_world_size is not None:
                    options["devices"] = min(layout.local_world_size, gpu_count or layout.local_world_size)
                super().__init__(
                    strategy=GlooStrategy() if is_ddp else strategy,
                    precision=precision,  # type: ignore[arg-type]
                    deterministic="warn" if deterministic else deterministic,
                    benchmark=benchmark,
                    inference_mode=inference_mode,
                    logger=logger,
                    callbacks=callbacks,
                    **options,
                )
        except InputError:
            raise
        except Exception as error:  # Lightning raises several exception types for an invalid option.
            raise InputError(f"The --trainer options are invalid on this machine: {format_error(error)}") from error
        self.show_progress = enable_progress_bar
