"""The processes of a run. Every rank makes the same collective calls in the same order."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import cast

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy

from dpo_lightning.acceleration.cpu.allocator import retain_freed_memory
from dpo_lightning.engine.cluster import is_slurm_step
from dpo_lightning.engine.monitor import RankMonitor
from dpo_lightning.engine.progress import Progress, create_progress
from dpo_lightning.engine.trainer import Trainer, is_subprocess_ddp, suppress_lightning_output, validate_precision
from dpo_lightning.exceptions import InputError
from dpo_lightning.runs.store import ResultStore


@cache
def _exit_with_parent() -> None:
    """Exit when the launching process terminates. An orphaned rank would keep writing until its shard ends."""

    def watch_parent(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        time.sleep(2)  # The heartbeat interrupts the batch, and the pending write finishes.
        os._exit(1)

    threading.Thread(target=watch_parent, args=[os.getppid()], daemon=True).start()


def _destroy_process_group() -> None:
    """A gloo thread that frees a tensor during interpreter shutdown aborts the rank. Lightning destroys only NCCL."""
    if dist.is_initialized():
        dist.destroy_process_group()


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device, and the collectives. An exception on one rank ends the command on all."""

    trainer: pl.Trainer
    progress: Progress
    monitor: RankMonitor | None = None

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.trainer.strategy.root_device

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's part of `items`."""
        return items[self.trainer.global_rank :: self.trainer.world_size]

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Return the `item` of every rank, in rank order."""
        return self.monitor.all_gather(item) if self.monitor else [item]

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0, and return its result on every rank."""
        return cast(Result, self.all_gather(function() if self.trainer.is_global_zero else None)[0])

    def require_agreement(self, value: Hashable, message: str) -> None:
        """Raise `InputError` with `message` unless every rank has the same `value`."""
        if len(set(self.all_gather(value))) > 1:
            raise InputError(message)

    def synchronize_store(self, store: ResultStore) -> None:
        """Merge the new records of every rank into `store`."""
        store.merge(self.all_gather(store.pop_new_records()))


@contextmanager
def launch_ranks(trainer: pl.Trainer | None) -> Iterator[DistributedContext]:
    """Start the other ranks, and apply the allocator and logging settings of a command within the block.

    Raises:
        InputError: If the trainer's precision or strategy is unsupported, or the ranks cannot form one run.
    """
    trainer = trainer or Trainer()
    validate_precision(trainer)
    strategy, monitor = trainer.strategy, None
    if not isinstance(strategy, SingleDeviceStrategy) and not is_subprocess_ddp(strategy):
        raise InputError(
            "Only the ddp strategy can run on several devices: the others lose each rank's results between calls. "
            "Use --trainer.strategy=ddp from a script or the command line, or a single device."
        )
    with suppress_lightning_output(), retain_freed_memory():
        if strategy.launcher is not None:
            if trainer.local_rank > 0:
                _exit_with_parent()
            if not dist.is_initialized():  # The user destroys a process group that the user initialized.
                atexit.register(_destroy_process_group)
            strategy.launcher.launch(lambda: None, trainer=trainer)
        strategy.setup_environment()
        if trainer.world_size > 1:
            monitor = RankMonitor(trainer.global_rank, trainer.world_size)
        context = DistributedContext(trainer, create_progress(trainer), monitor)
        with monitor.watch_ranks() if monitor else nullcontext():
            context.require_agreement(
                tuple(sys.argv[1:]) if is_slurm_step(strategy) else None,
                "The tasks of this srun step form one run, but their command lines differ. "
                "For independent runs, use a job array or one `srun --ntasks=1` for each.",
            )
            yield context
