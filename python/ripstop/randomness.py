"""The three random number generators that a script may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ripstop.errors import whole_number

SEED_LIMIT = 2**64

_script_seed: int | None = None


def seed(value: int) -> None:
    """Seeds torch, NumPy and `random`, and sets the default seed of later jobs.

    Call it before building the model and the data.
    """
    global _script_seed
    _script_seed = whole_number("seed", value, least=0, below=SEED_LIMIT)
    seed_process(_script_seed)


def script_seed() -> int | None:
    return _script_seed


def seed_process(value: int) -> None:
    """Seeds the generators as a script would by hand, those of devices included."""
    torch.manual_seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)


def reseed(value: int) -> None:
    """Cheap enough for every micro-batch: torch.manual_seed would take 100 times as long."""
    torch.default_generator.manual_seed(value)
    # The halves are swapped, or NumPy and `random` would give the same numbers.
    np.random.seed([value >> 32, value & 0xFFFFFFFF])
    random.seed(value)


@contextmanager
def preserved() -> Iterator[None]:
    """Leaves the generators as it found them."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
