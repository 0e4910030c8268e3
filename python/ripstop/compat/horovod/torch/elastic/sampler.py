"""A sampler whose epoch goes on where it was, on any number of workers."""

import random
import sys
from collections.abc import Iterator, Mapping, Sized
from types import FrameType

from torch.utils.data import BatchSampler, Sampler

from ripstop._core import Turns
from ripstop.compat.horovod.common import basics
from ripstop.errors import whole_number


class _Indices(Iterator[int]):
    """Stops once too early, at `pause`, where torch's BatchSampler then ends a batch."""

    def __init__(self, indices: list[int], pause: int) -> None:
        self._parts = [iter(indices[:pause]), iter(indices[pause:])]

    def __next__(self) -> int:
        try:
            return next(self._parts[0])
        except StopIteration:
            self._parts = self._parts[-1:]
            raise


def _batcher(caller: FrameType) -> BatchSampler | None:
    """Nothing else tells a sampler the batch size of its DataLoader before the first batch."""
    is_torchs = caller.f_code in (BatchSampler.__iter__.__code__, BatchSampler.__len__.__code__)
    return caller.f_locals["self"] if is_torchs else None


class ElasticSampler(Sampler[int]):
    """Shares the unrecorded rest of an epoch among the present ranks. Put it in the TorchState."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        """How many samples all ranks have recorded. They are the first in the epoch's order."""
        self._just_loaded = False
        self.reset()

    @property
    def num_replicas(self) -> int:
        return basics.size()

    @property
    def rank(self) -> int:
        return basics.rank()

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch, except one that has been restored and has yet to go on."""
        if not (self._just_loaded and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
            self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Marks the next batch as done. Every rank calls this, with the size of its own batches."""
        batch_size = whole_number("batch_size", batch_size, least=1)
        self._just_loaded = False
        if self._turns is None:
            processed = self.processed_num + batch_size * self.num_replicas
        else:
            self._steps += max(1, batch_size // self._turns.batch_size)
            processed = self._start + self._turns.taken(self._steps) * self._turns.ranks
        self.processed_num = min(processed, len(self.dataset))

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()
        self._just_loaded = True

    def reset(self) -> None:
        """Leaves what has been recorded out of later iterations."""
        self._start = self.processed_num
        self._turns: Turns | None = None
        self._steps = 0

    def __iter__(self) -> Iterator[int]:
        """A script may peek at a batch at any time, so this alone loses no progress."""
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        rest, ranks = order[self._start :], self.num_replicas
        batcher = _batcher(sys._getframe(1))
        if batcher is not None and batcher.drop_last:
            del rest[len(rest) - len(rest) % (ranks * batcher.batch_size) :]
        if self.processed_num >= self._start + len(rest):  # The epoch was over.
            self._steps, self._just_loaded = 0, False
        if batcher is not None:
            self._turns = turns = Turns(len(rest), ranks, batcher.batch_size)
            if not turns.is_ragged:
                return iter(rest[self.rank :: ranks])
            if turns.short_step is not None:
                return _Indices(rest[self.rank :: ranks], turns.taken(turns.short_step + 1))
        # Only repeats can give every rank as many batches.
        padded = rest + [rest[i % len(rest)] for i in range(-len(rest) % ranks)]
        return iter(padded[self.rank :: ranks])

    def __len__(self) -> int:
        """The largest share of a rank."""
        share, extra = divmod(len(self.dataset) - self._start, self.num_replicas)
        batcher = _batcher(sys._getframe(1))
        return share + (extra > 0 and not (batcher is not None and batcher.drop_last))
