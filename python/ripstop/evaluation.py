"""A pass over a data set without gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ripstop import _core, randomness
from ripstop.buffers import CommittedBuffers
from ripstop.errors import UsageError
from ripstop.loader import Loader
from ripstop.tensors import Outgoing, borrow

Evaluator = Callable[[Any], Mapping[str, Any]]


class Weighted(NamedTuple):
    """A batch's mean over something other than its samples."""

    mean: float
    weight: float


def evaluate(
    core: _core.Job, model: nn.Module, loader: Loader, fn: Evaluator, *, gather: bool
) -> dict[str, Any]:
    """Runs this worker's batches of the evaluation that `core` has begun."""
    buffers = CommittedBuffers(model)
    with _eval_mode(model), torch.no_grad(), randomness.preserved():
        while (batch := core.next_batch()) is not None:
            data = loader.load(batch, core)
            randomness.reseed(batch.compute_seed)
            _submit(core, fn(data), len(batch.samples), gather=gather)
            buffers.reset()
    if gather:
        return {name: tensor.clone() for name, tensor in borrow(core.tensors()).items()}
    return {name: mean for name, mean, _ in core.metrics()}


def _submit(core: _core.Job, results: Any, samples: int, *, gather: bool) -> None:
    if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
        raise UsageError(
            f"fn must return a dict with names as keys, but returned a {type(results).__name__}."
        )
    if gather:
        tensors = Outgoing({name: _per_sample(name, v, samples) for name, v in results.items()})
        core.submit(0, [], [], tensors.raw)
    else:
        core.submit(0, [], [(name, *_mean(v, samples)) for name, v in results.items()], [])


def _mean(value: Any, samples: int) -> Weighted:
    if isinstance(value, Weighted):
        return value
    return Weighted(torch.as_tensor(value, dtype=torch.float64).mean().item(), samples)


def _per_sample(name: str, value: Any, samples: int) -> Tensor:
    tensor = torch.as_tensor(value)
    if tensor.shape[:1] != (samples,):
        raise UsageError(
            f"with gather=True, {name!r} needs a row for each of the batch's {samples} samples, "
            f"but has the shape {list(tensor.shape)}."
        )
    return tensor


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # For modules that do more in train() than set the flag.
        for module, training in modes:
            module.training = training
