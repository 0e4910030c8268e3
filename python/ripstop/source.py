"""A data set and the way its samples become a batch."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ripstop import _core, randomness
from ripstop.errors import UsageError, whole_number
from ripstop.tensors import memory_of, packed

Collate = Callable[[list[Any]], Any]


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise UsageError("Ripstop makes the batches itself. Pass the DataLoader's dataset.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexed:
        raise UsageError(
            f"a data set needs __len__ and __getitem__, and {type(dataset).__name__} cannot be "
            "indexed. Use a list or a map-style Dataset."
        )
    if len(dataset) == 0:
        raise UsageError("the data set is empty. Check its path and its filters.")
    return len(dataset)


class Source:
    def __init__(self, dataset: Any, batch_size: int, collate: Collate | None) -> None:
        self._dataset = dataset
        self._samples = length_of(dataset)
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._collate = collate or default_collate

    def load(self, samples: list[int], seed: int) -> Any:
        return self._collate(self._fetch(samples, seed))

    def _fetch(self, samples: list[int], seed: int) -> Any:
        randomness.reseed(seed)
        if fetch_many := getattr(self._dataset, "__getitems__", None):
            return fetch_many(samples)
        return [self._dataset[index] for index in samples]

    def options(self, *, fingerprint: bool) -> _core.DataOptions:
        digests = []
        if fingerprint:
            with randomness.preserved():
                digests = [
                    self._digest(batch) for batch in _core.fingerprint_batches(self._samples)
                ]
        return _core.DataOptions(self._samples, self._batch_size, digests)

    def _digest(self, batch: _core.MicroBatch) -> str:
        total = hashlib.sha256()
        try:
            for part in _contents(self._fetch(batch.samples, batch.load_seed), depth=8):
                total.update(part)
        except Exception:
            # A bad sample is reported by the step that uses it, with a retry and a checkpoint.
            return ""
        return total.hexdigest()[:16]


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    """A sample's bytes, without anything that differs between processes, such as addresses."""
    if isinstance(value, Tensor):
        plain = packed("a sample", value)
        yield bytes(memory_of(plain))
    elif value is None or isinstance(value, bool | int | float | str | bytes):
        yield repr(value).encode()
    elif hasattr(value, "__array_interface__"):  # Arrays, and PIL's images.
        array = np.asarray(value)
        yield b"" if array.dtype.hasobject else array.tobytes()
    elif depth > 0:
        if isinstance(value, Mapping):
            value = list(value.items())
        elif not isinstance(value, Sequence):
            value = list(getattr(value, "__dict__", {}).items())
        for item in value:
            yield from _contents(item, depth - 1)
