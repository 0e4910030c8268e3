"""A pass over a data set without gradients."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ripstop import _core, devices, randomness
from ripstop.buffers import CommittedBuffers, slots_of
from ripstop.errors import UsageError
from ripstop.loader import Loader
from ripstop.source import Order
from ripstop.tensors import Outgoing, borrow

Evaluator = Callable[[Any], Mapping[str, Any]]


class Weighted(NamedTuple):
    """A batch's mean over something other than its samples."""

    mean: float
    weight: float


class Rows(NamedTuple):
    """A value to gather, in an evaluation that takes the means of the others."""

    tensor: Any


def evaluate(
    core: _core.Job,
    model: nn.Module,
    loader: Loader,
    fn: Evaluator,
    *,
    gather: bool,
    device: torch.device,
) -> dict[str, Any]:
    """Runs this worker's batches, or shards, of the evaluation that `core` has begun."""
    buffers = CommittedBuffers(slots_of(model))
    with evaluating(model):
        while (batch := core.next_batch()) is not None:
            share = Share(gather)
            order: Order | None = Order.of(batch)
            while order is not None:
                started = time.perf_counter()
                loaded = loader.load(order, core)
                share.loading_s += time.perf_counter() - started
                if loaded.samples:
                    seed = (batch.compute_seed + order.step_in_epoch) % randomness.SEED_LIMIT
                    randomness.reseed(seed)
                    share.add(fn(devices.move(loaded.data, device)), loaded.samples)
                    buffers.reset()
                order = loaded.following
            share.submit(core, streamed=loader.source.streamed)
    return results_of(core)


def results_of(core: _core.Job) -> dict[str, Any]:
    gathered = {name: tensor.clone() for name, tensor in borrow(core.tensors()).items()}
    return {name: mean for name, mean, _ in core.metrics()} | gathered


class Share:
    """The results of one batch, or of all the batches of a shard."""

    def __init__(self, gather: bool) -> None:
        self.loading_s = 0.0
        self._gather = gather
        self._samples = 0
        self._means: list[tuple[str, float, float]] = []
        self._rows: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, results: Any, samples: int) -> None:
        if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
            raise UsageError(
                "fn must return a dict with names as keys, but returned a "
                f"{type(results).__name__}."
            )
        self._samples += samples
        for name, value in results.items():
            if self._gather or isinstance(value, Rows):
                self._rows[name].append(_per_sample(name, value, samples))
            else:
                self._means.append((name, *_mean(value, samples)))

    def submit(self, core: _core.Job, *, streamed: bool) -> None:
        tensors = Outgoing({name: _joined(name, parts) for name, parts in self._rows.items()})
        shard = _core.ShardProgress("", self._samples, True) if streamed else None
        core.submit(0, [], self._means, tensors.raw, shard, self.loading_s)


def _mean(value: Any, samples: int) -> Weighted:
    if isinstance(value, Weighted):
        return value
    return Weighted(torch.as_tensor(value, dtype=torch.float64).mean().item(), samples)


def _per_sample(name: str, value: Any, samples: int) -> Tensor:
    tensor = torch.as_tensor(value.tensor if isinstance(value, Rows) else value)
    if tensor.shape[:1] != (samples,):
        raise UsageError(
            f"with gather=True, {name!r} needs a row for each of the batch's {samples} samples, "
            f"but has the shape {list(tensor.shape)}."
        )
    return tensor.to("cpu", copy=True)


def _joined(name: str, parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise UsageError(f"cannot gather {name}: its rows differ in shape. Pad them to one shape.")
    return torch.cat(parts)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), randomness.preserved():
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)  # Some modules do more in train() than set the flag.
