"""Faults and settings that a `ForkedProcess` applies to itself before it runs its command."""

import os
import resource
import signal
import sys
import time

from dpo_lightning.engine import monitor, writer
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.runner import AttackRunner
from dpo_lightning.exceptions import InputError


def _replace_attack(function):
    TransferAttack.predict_step = lambda self, batch, batch_idx=0: function()


def _raise_error(error):
    raise error


def raise_runtime_error_in_attack():
    _replace_attack(lambda: _raise_error(RuntimeError("injected" + " fault")))


def raise_input_error_in_attack():
    _replace_attack(lambda: _raise_error(InputError("injected fault")))


def kill_in_attack():
    _replace_attack(lambda: os.kill(os.getpid(), signal.SIGKILL))


def shorten_grace_period():
    monitor.GRACE_SECONDS = 1


def raise_between_collectives():
    """The other ranks then wait in a collective."""
    shorten_grace_period()
    AttackRunner.run_attack = lambda *args, **kwargs: _raise_error(InputError("injected fault"))


def limit_file_size():
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (21_500, 21_500))  # The journal has 19 kB before the first attack.


def _signal_during_write(number):
    """Overlap slow writes with the attack, and send a signal when the third batch starts."""
    write_png, predict_step = writer.write_png, TransferAttack.predict_step

    def signal_and_predict(self, batch, batch_idx=0):
        if batch_idx == 2:
            os.kill(os.getpid(), number)
        return predict_step(self, batch, batch_idx)

    writer.should_overlap_io = lambda device: True
    writer.write_png = lambda *args: time.sleep(0.3) or write_png(*args)
    TransferAttack.predict_step = signal_and_predict


def send_sigint_during_write():
    _signal_during_write(signal.SIGINT)


def send_sigterm_during_write():
    _signal_during_write(signal.SIGTERM)
