"""Runs a script's `datasets_function` in each process that needs the data."""

import itertools
from typing import Any

from torch.utils.data import Dataset

import ripstop
from ripstop import randomness
from ripstop.errors import UsageError

_NAMES = ("training", "test")
_loads = itertools.count()


class Datasets:
    """Goes to other processes as the function, since data sets often cannot be pickled."""

    def __init__(self, function: Any) -> None:
        is_pair = isinstance(function, tuple | list) and len(function) == 2
        if not all(map(callable, function if is_pair else [function])):
            raise UsageError(
                "datasets_function must be a function that returns (train, test), or a tuple of "
                f"two functions, but is a {type(function).__name__}. Pass it without calling it."
            )
        self._function = function
        self._loaded: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_function": self._function, "_loaded": None}

    def load(self) -> tuple["Part", "Part | None"]:
        """The first worker goes alone, in case it downloads."""
        with ripstop.once(f"datasets {next(_loads)}") as first:
            if first:
                self.get()
        return Part(self, 0), None if self.get()[1] is None else Part(self, 1)

    def get(self) -> Any:
        if self._loaded is None:
            with randomness.preserved():
                randomness.seed_process(0)  # For the same random split in every process.
                function = self._function
                self._loaded = _checked(
                    function() if callable(function) else [f() for f in function]
                )
        return self._loaded


def _checked(pair: Any) -> Any:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        size = f" of {len(pair)}" if isinstance(pair, tuple | list) else ""
        raise UsageError(
            f"datasets_function must return (train, test), but returned a {type(pair).__name__}"
            f"{size}."
        )
    for name, dataset in zip(_NAMES, pair, strict=True):
        if dataset is None and name == "test":
            continue
        if isinstance(dataset, str | bytes):
            raise UsageError(f"datasets_function returned text in place of the {name} set.")
        try:
            ripstop.steps_per_epoch(dataset, batch_size=1)
        except UsageError as error:
            raise UsageError(f"datasets_function returned a bad {name} set: {error}") from None
    return pair


class Part(Dataset[Any]):
    """One of the two data sets."""

    def __init__(self, datasets: Datasets, index: int) -> None:
        self._datasets = datasets
        self._index = index

    def __len__(self) -> int:
        return len(self._datasets.get()[self._index])

    def __getitem__(self, index: int) -> Any:
        return self._datasets.get()[self._index][index]
