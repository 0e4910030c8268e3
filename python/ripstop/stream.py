"""Data that has no length, and is read from front to back."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ripstop import _core, huggingface, randomness, values
from ripstop.errors import UsageError
from ripstop.source import Collate, Loaded, Order, digest_of
from ripstop.state import Stateful


class Stream:
    """Stands in for a data set whose samples can only be read in turn.

    Args:
        source: `source(engine, engines)` returns a new iterable over that engine's shard. Its
            `state_dict()` is the position after the last sample that it gave, and after
            `load_state_dict` it goes on from there. If it has `set_epoch`, that is called first,
            unless `shuffle=False`. Shards may differ in length; an epoch ends with the longest.
    """

    def __init__(self, source: Callable[[int, int], Iterable[Any]]) -> None:
        if not callable(source):
            raise UsageError(
                f"Stream takes a function source(engine, engines), but got a "
                f"{type(source).__name__}. Give one that opens that engine's shard. A streaming "
                "Hugging Face data set needs no Stream around it."
            )
        self._source = source


class StreamSource:
    streamed = True

    def __init__(
        self, stream: Stream, batch_size: int, collate: Collate, *, shuffle: bool, drop_last: bool
    ) -> None:
        self._stream = stream
        self._batch_size = batch_size
        self._collate = collate
        self._shuffle = shuffle
        self._fewest = batch_size if drop_last else 1
        self._readers: dict[int, _Reader] = {}

    def load(self, order: Order) -> Loaded:
        reader = self._readers.pop(order.shard, None)
        if reader is None or reader.order.key != order.key:
            reader = self._open(order)
        samples = reader.take()
        if reader.ahead:
            self._readers[order.shard] = reader
        if not samples:
            return Loaded(None, 0)
        _reseed(order, "collate")
        return Loaded(self._collate(samples), len(samples), reader.order if reader.ahead else None)

    def _open(self, order: Order) -> "_Reader":
        _reseed(order._replace(step_in_epoch=0), "open")
        shard = self._stream._source(order.shard, order.shards)
        if not (isinstance(shard, Iterable) and isinstance(shard, Stateful)):
            raise UsageError(
                f"the stream's source returned a {type(shard).__name__}, which cannot save its "
                "position. Return an iterable with state_dict() and load_state_dict()."
            )
        if self._shuffle and hasattr(shard, "set_epoch") and not huggingface.is_cut(shard):
            shard.set_epoch(order.epoch)
        replays = huggingface.has_shuffle_buffer(shard)
        start = order._replace(step_in_epoch=0, position="") if replays else order
        reader = _Reader(shard, start, self._batch_size, self._fewest)
        while reader.ahead and reader.order.step_in_epoch < order.step_in_epoch:
            reader.take()
        size, _, digest = order.position.partition(" ")[0].partition(":")
        resized = size != str(self._batch_size)  # By a further call.
        if order.position and resized and replays:
            raise UsageError(f"a stream with a shuffle buffer must go on with batch_size={size}.")
        if order.position and not resized and digest_of(reader.ahead) != digest:
            raise UsageError(
                f"shard {order.shard} of the stream gives other samples after load_state_dict than "
                "it gave after state_dict. Its state must cover all that it has read and drawn, "
                "and be up to date at each yield."
            )
        return reader

    def options(self, engines: int, *, fingerprint: bool) -> _core.DataOptions:
        digests = []
        if fingerprint:
            with randomness.preserved():
                digests = [self._try_out(Order([], seed=0, shards=engines))]
        return _core.DataOptions(0, self._batch_size, digests, streamed=True)

    def _try_out(self, start: Order) -> str:
        """Finds out now, and not at the first failure, whether a shard can change hands."""
        try:
            reader = self._open(start)
            digest = digest_of(reader.take())
            if reader.ahead:
                self._open(reader.order)
        except UsageError:
            raise
        except Exception:
            return ""  # The step that meets it reports it, with a retry and a checkpoint.
        return digest


class _Reader:
    """Stays a micro-batch ahead, so that a step knows whether it is the shard's last.

    A position is the batch size and a digest of the next micro-batch, then the shard's state.
    """

    def __init__(self, shard: Any, order: Order, batch_size: int, fewest: int) -> None:
        self.order = order
        self._shard = shard
        self._batch_size = batch_size
        self._fewest = fewest
        if state := order.position.partition(" ")[2]:
            shard.load_state_dict(values.decode_inline(state))
        self._samples = iter(shard)
        self.ahead = self._read(order)

    def _read(self, order: Order) -> list[Any]:
        _reseed(order, "read")
        samples = list(itertools.islice(self._samples, self._batch_size))
        return samples if len(samples) >= self._fewest else []

    def take(self) -> list[Any]:
        samples, self.ahead = self.ahead, []
        if len(samples) == self._batch_size:
            state = values.encode_inline(self._shard.state_dict(), "the stream's state_dict")
            following = self.order._replace(step_in_epoch=self.order.step_in_epoch + 1)
            self.ahead = self._read(following)
            check = f"{self._batch_size}:{digest_of(self.ahead)}"
            self.order = following._replace(position=f"{check} {state}")
        return samples


def _reseed(order: Order, stage: str) -> None:
    offset = 3 * order.step_in_epoch + ("open", "read", "collate").index(stage)
    randomness.reseed((order.seed + offset) % randomness.SEED_LIMIT)
