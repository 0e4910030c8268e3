"""The random number generators that a script may draw from."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ripstop.errors import whole_number

SEED_LIMIT = 2**64

_script_seed: int | None = None
_on_devices: list[torch.Generator] = []
os.register_at_fork(after_in_child=_on_devices.clear)  # A loader process cannot use a GPU.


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


def use_generators(generators: Sequence[torch.Generator]) -> None:
    """Has `reseed` and `preserved` include these, of the devices that the model is on."""
    _on_devices[:] = generators


def reseed(value: int) -> None:
    """Cheap enough for every micro-batch: torch.manual_seed would take 100 times as long."""
    torch.default_generator.manual_seed(value)
    for index, generator in enumerate(_on_devices, 1):
        generator.manual_seed((value + index) % SEED_LIMIT)
    # The halves are swapped, or NumPy and `random` would give the same numbers.
    np.random.seed([value >> 32, value & 0xFFFFFFFF])
    random.seed(value)


def state() -> tuple[list[Tensor], list[Any]]:
    """Of all generators, as tensors and plain values."""
    numpy_state: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    arrays = numpy_state[1], np.array(words, dtype=np.uint32)
    torch_states = [g.get_state() for g in (torch.default_generator, *_on_devices)]
    return [*map(torch.from_numpy, arrays), *torch_states], [version, gauss, *numpy_state[2:]]


def set_state(tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
    keys, words, *torch_states = tensors
    version, gauss, *numpy_rest = values
    numpy_state: Any = ("MT19937", keys.numpy(), *numpy_rest)
    np.random.set_state(numpy_state)
    random.setstate((version, tuple(words.tolist()), gauss))
    for generator, saved in zip(
        (torch.default_generator, *_on_devices), torch_states, strict=False
    ):
        generator.set_state(saved)


@contextmanager
def preserved() -> Iterator[None]:
    """Leaves the generators as it found them."""
    generators = [torch.default_generator, *_on_devices]
    states = [g.get_state() for g in generators], np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        for generator, state in zip(generators, states[0], strict=True):
            generator.set_state(state)
        np.random.set_state(states[1])
        random.setstate(states[2])
