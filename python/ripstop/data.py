"""From the data arguments of `steps`, `fit` and `evaluate` to what the core and loaders use."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import default_collate

from ripstop import _core, huggingface, randomness
from ripstop.errors import UsageError, whole_number
from ripstop.source import Collate, IndexedSource, Source, length_of
from ripstop.stream import Stream, StreamSource

_MOST_DRAWS_WITHOUT_LENGTH = 10**7


def source_for(
    dataset: Any,
    batch_size: int | None,
    collate_fn: Collate | None,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
) -> Source:
    size = whole_number("batch_size", batch_size, least=1)
    collate = collate_fn or default_collate
    if collate_fn is None:
        dataset = huggingface.with_tensors(dataset)
    if shards := huggingface.shards_of(dataset):
        dataset = Stream(shards)
    if isinstance(dataset, Stream):
        return StreamSource(dataset, size, collate, shuffle=shuffle, drop_last=drop_last)
    return IndexedSource(dataset, size, collate)


def steps_per_epoch(
    dataset: Any,
    *,
    batch_size: int | None = None,
    engines: int = 8,
    drop_last: bool = False,
    sampler: Iterable[int] | None = None,
    batch_sampler: Iterable[Iterable[int]] | None = None,
) -> int:
    """The number of steps in one epoch, for building schedulers."""
    order = sampler if batch_sampler is None else batch_sampler
    if isinstance(dataset, Stream) or not isinstance(order, Sized | None):
        raise UsageError("this data's length is not known ahead. Schedule by max_steps instead.")
    size = batch_size_with(batch_size, sampler, batch_sampler)
    return _core.steps_per_epoch(
        length_of(dataset) if order is None else len(order),
        whole_number("batch_size", size, least=1),
        whole_number("engines", engines, least=1),
        bool(drop_last),
    )


def batch_size_with(batch_size: int | None, sampler: object, batch_sampler: object) -> int | None:
    """The core takes each of a batch sampler's batches as one item."""
    if batch_sampler is None:
        return batch_size
    if sampler is not None or batch_size is not None:
        raise UsageError("a batch_sampler makes the micro-batches. Drop batch_size and sampler.")
    return 1


def drawing(sampler: Any, *, batched: bool) -> Callable[[int, int], _core.Draw]:
    """A function that draws an epoch from `sampler`, under the seed that it is given."""
    name = "batch_sampler" if batched else "sampler"
    if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable):
        raise UsageError(
            f"{name} must be iterable anew for each epoch, but is a {type(sampler).__name__}. Use "
            "a list or a torch Sampler."
        )

    def draw(epoch: int, seed: int) -> _core.Draw:
        with randomness.preserved():
            randomness.reseed(seed)
            for part in (sampler, getattr(sampler, "sampler", None)):
                if set_epoch := getattr(part, "set_epoch", None):
                    set_epoch(epoch)
            items = _all_of(sampler, name)
        try:
            batches = [list(batch) for batch in items] if batched else [items]
            samples = list(map(operator.index, itertools.chain.from_iterable(batches)))
            ends = list(itertools.accumulate(map(len, batches))) if batched else []
            return _core.Draw(samples, ends)
        except TypeError:
            kind = "lists of indices" if batched else "indices"
            raise UsageError(f"{name} must give {kind}, which are whole numbers from 0.") from None

    return draw


def _all_of(sampler: Iterable[Any], name: str) -> list[Any]:
    most = max(_MOST_DRAWS_WITHOUT_LENGTH, 2 * len(sampler) if isinstance(sampler, Sized) else 0)
    items = list(itertools.islice(sampler, most + 1))
    if len(items) > most:
        raise UsageError(f"{name} seems endless. Let it end after an epoch, and give it a __len__.")
    return items
