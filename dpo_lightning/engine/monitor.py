"""A heartbeat between the ranks. It carries their collectives, and ends all of them when one fails or disappears."""

import _thread
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch.distributed as dist

from dpo_lightning.engine.trainer import LAUNCHER_LOGGER, handle_signals
from dpo_lightning.exceptions import InputError, RemoteRankError

HEARTBEAT_SECONDS = 0.25
SERVER_TIMEOUT_SECONDS, CLIENT_TIMEOUT_SECONDS = 35, 45
"""How long rank 0 waits for another rank's heartbeat, and how long that rank waits for the reply."""
GRACE_SECONDS = 10
"""How long a rank may take to unwind after a failure, before it exits without cleanup."""
REPORT_SECONDS = 1
"""How long the other ranks outlive the one that prints the cause, since a launcher kills all when one exits."""
INTERRUPT_SIGNAL = getattr(signal, "SIGURG", None) or signal.Signals["SIGBREAK"]


class RankInterrupt(BaseException):
    """Raised in the main thread when another rank has failed. No `except Exception` fallback catches it."""


class _State(NamedTuple):
    """What a rank reports in each heartbeat. `error` is the text to print."""

    is_finished: bool = False
    is_waiting: bool = False
    error: str | None = None


class RankMonitor:
    """Exchanges the ranks' states in a thread, over a gloo group of its own.

    The collectives run in that thread too, once every rank waits for one. So no rank blocks in native code for a rank
    that has failed, and a command needs no error handling around its collectives.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        timeout = timedelta(seconds=SERVER_TIMEOUT_SECONDS if rank == 0 else CLIENT_TIMEOUT_SECONDS)
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._is_finished = self._is_disconnected = False
        self._error: str | None = None
        self._failure: tuple[int, str] | None = None
        self._item: bytes | None = None
        self._is_due, self._results = threading.Event(), SimpleQueue[list[bytes]]()

    def all_gather(self, item: Any) -> list[Any]:
        """Return the `item` of every rank, or raise `RemoteRankError` if a rank has failed."""
        self._item = pickle.dumps(item)
        self._is_due.set()
        if not (items := self._results.get()):
            raise RemoteRankError("Another rank has failed.")
        return list(map(pickle.loads, items))

    @contextmanager
    def watch_ranks(self) -> Iterator[None]:
        """Run the heartbeat until every rank has left the block.

        Raises:
            RemoteRankError: After a failure, on every rank but the one that raises the cause.
        """
        thread, local_error = threading.Thread(target=self._run_heartbeat, name="heartbeat", daemon=True), None
        with handle_signals({INTERRUPT_SIGNAL: self._raise_interrupt}):
            try:
                thread.start()
                yield
                self._is_finished = True
            except BaseException as error:  # noqa: BLE001
                if not isinstance(local_error := error, RemoteRankError | RankInterrupt):
                    self._error = f"error: {error}" if isinstance(error, InputError) else traceback.format_exc()
                self._is_finished = True
            self._is_due.set()
            thread.join()
        if not self._is_disconnected:
            dist.destroy_process_group(self._group)
        self._group = None
        if self._failure is not None and self._failure[0] != self._rank:
            time.sleep(REPORT_SECONDS)
            raise RemoteRankError(self._failure[1].removeprefix("error: ")) from None
        if local_error is not None:
            raise local_error

    def _raise_interrupt(self, *_: Any) -> None:
        # While an exception is being handled, the rank is cleaning up already.
        if self._failure is not None and not self._is_finished and sys.exception() is None:
            raise RankInterrupt

    def _run_heartbeat(self) -> None:
        deadline = float("inf")
        while time.monotonic() < deadline:
            if self._failure is None:
                self._is_due.wait(HEARTBEAT_SECONDS)
            else:
                logging.getLogger(LAUNCHER_LOGGER).disabled = True
                self._results.put([])
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                time.sleep(HEARTBEAT_SECONDS)
                _thread.interrupt_main(INTERRUPT_SIGNAL)
            if self._is_finished if self._is_disconnected else self._send_heartbeat():
                return
        if not self._is_finished:  # The main thread is blocked in native code.
            time.sleep(2 * REPORT_SECONDS)
            os._exit(1)

    def _send_heartbeat(self) -> bool:
        """Exchange the states, and the items if every rank has one. Return whether all ranks have finished."""
        start_time = time.monotonic()
        states = self._exchange_states(_State(self._is_finished, self._item is not None, self._error))
        if None in states:
            # A timeout on rank 0 closes all of its connections, and rank 0 then names the unresponsive rank.
            is_server_timeout = self._rank > 0 and abs(time.monotonic() - start_time - SERVER_TIMEOUT_SECONDS) < 5
            self._record_disconnect(states.index(None), is_silent=is_server_timeout)
            return False
        self._failure = next(((rank, state.error) for rank, state in enumerate(states) if state.error), None)
        if self._failure is None and all(state.is_waiting for state in states):
            items: list[Any] = [None] * self._world_size
            with suppress(RuntimeError):  # The next heartbeat finds the rank that has disconnected.
                dist.all_gather_object(items, self._item, self._group)
                self._item = None
                self._is_due.clear()
                self._results.put(items)
        return all(state.is_finished for state in states)

    def _exchange_states(self, state: _State) -> list[Any]:
        """Return the state of each rank, or None for one that has disconnected. Rank 0 relays them."""
        peers = [0] if self._rank else range(1, self._world_size)
        message: Any = state if self._rank else [state, *map(self._receive, peers)]
        for peer in peers:
            with suppress(RuntimeError):  # The next receive detects it.
                dist.send_object_list([message], peer, self._group)
        return self._receive(0) or [None] if self._rank else message

    def _receive(self, rank: int) -> Any:
        items = [None]
        with suppress(RuntimeError):
            dist.recv_object_list(items, rank, self._group)
        return items[0]

    def _record_disconnect(self, rank: int, is_silent: bool) -> None:
        """The lowest other rank prints the message at once, before a launcher kills it."""
        if self._failure is None:
            cause = f"error: Rank {rank} has stopped: it was killed, or its node does not respond."
            self._failure = rank, f"{cause} Repeat the command, without --overwrite, to resume from the finished work."
            if self._rank == int(rank == 0) and not is_silent:
                print(f"\n{self._failure[1]}", file=sys.stderr, flush=True)
        self._is_disconnected = True
