"""Control of the global random number generators that user-defined models and defences draw from."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dpo_lightning.core.rng import create_key


@contextmanager
def seed_global_generators(*key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and torch (on the CPU and `device`) from `key`, and restore them."""
    seed, python_state, numpy_state = create_key(*key), random.getstate(), np.random.get_state()
    accelerators = [] if device is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
            random.seed(seed)
            np.random.seed(seed)
            (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_generator_states(device: torch.device) -> bytes:
    """Return the states of the global generators on the CPU and on `device`. They change with every draw."""
    device_state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), device_state))
