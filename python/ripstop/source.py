"""A data set and the way its samples become a batch."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ripstop import _core, randomness
from ripstop.errors import UsageError
from ripstop.tensors import memory_of, packed

Collate = Callable[[list[Any]], Any]


class Order(NamedTuple):
    """A micro-batch to load, in a form that can be sent to a loader process."""

    samples: list[int]
    seed: int
    epoch: int = 0
    step_in_epoch: int = 0
    shard: int = 0
    shards: int = 1
    position: str = ""

    @classmethod
    def of(cls, batch: _core.MicroBatch) -> "Order":
        place = batch.shard
        where = () if place is None else (place.shard, place.shards, place.position)
        return cls(batch.samples, batch.load_seed, batch.epoch, batch.step_in_epoch, *where)

    @property
    def key(self) -> tuple[int, int]:
        return self.step_in_epoch, self.seed


class Loaded(NamedTuple):
    data: Any
    samples: int
    """0 from an empty shard, and then there is no data."""
    following: Order | None = None
    """In a stream, the shard's next micro-batch, if it has one."""


class Source(Protocol):
    streamed: bool

    def load(self, order: Order) -> Loaded: ...
    def options(self, engines: int, *, fingerprint: bool) -> _core.DataOptions: ...


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise UsageError("Ripstop makes the batches itself. Pass the DataLoader's dataset.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexed:
        raise UsageError(
            f"a data set needs __len__ and __getitem__, and {type(dataset).__name__} cannot be "
            "indexed. Use a map-style Dataset, or wrap it: ripstop.Stream(lambda engine, engines: "
            "shard), where shard iterates over that engine's part of the samples and keeps its "
            "position in state_dict() and load_state_dict()."
        )
    if len(dataset) == 0:
        raise UsageError("the data set is empty. Check its path and its filters.")
    return len(dataset)


class IndexedSource:
    streamed = False

    def __init__(self, dataset: Any, batch_size: int, collate: Collate) -> None:
        self._dataset = dataset
        self._samples = length_of(dataset)
        self._batch_size = batch_size
        self._collate = collate

    def load(self, order: Order) -> Loaded:
        return Loaded(self._collate(self._fetch(order)), len(order.samples))

    def _fetch(self, order: Order) -> Any:
        randomness.reseed(order.seed)
        if fetch_many := getattr(self._dataset, "__getitems__", None):
            return fetch_many(order.samples)
        return [self._dataset[index] for index in order.samples]

    def options(self, engines: int, *, fingerprint: bool) -> _core.DataOptions:
        digests = []
        if fingerprint:
            with randomness.preserved():
                batches = _core.fingerprint_batches(self._samples)
                digests = [self._digest(Order.of(batch)) for batch in batches]
        return _core.DataOptions(self._samples, self._batch_size, digests, streamed=False)

    def _digest(self, order: Order) -> str:
        try:
            return digest_of(self._fetch(order))
        except Exception:
            # A bad sample is reported by the step that uses it, with a retry and a checkpoint.
            return ""


def digest_of(samples: Any) -> str:
    total = hashlib.sha256()
    for part in _contents(samples, depth=8):
        total.update(part)
    return total.hexdigest()[:16]


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    """A sample's bytes, without anything that differs between processes, such as addresses."""
    if isinstance(value, Tensor):
        plain = packed("a sample", value)
        yield bytes(memory_of(plain))
    elif value is None or isinstance(value, bool | int | float | str | bytes) or _are_ids(value):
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


def _are_ids(value: Any) -> bool:
    """Lists of tokens are too long to take apart."""
    return type(value) is list and set(map(type, value)) == {int}
