"""Apex's DistributedDataParallel.

torch's wants one backward pass for each forward pass, and breaks the scripts that were written
for this one, which averages after any backward pass.
"""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ripstop.compat.apex.errors import ApexError
from ripstop.compat.apex.parallel.buckets import Averaging, Bucket, fill_buckets
from ripstop.compat.notices import no_effect

_TUNING = (
    "shared_param",
    "allreduce_trigger_params",
    "retain_allreduce_buffers",
    "num_allreduce_streams",
    "allreduce_communicators",
    "gradient_average_split_factor",
    "prof",
)


class DistributedDataParallel(nn.Module):
    """Starts from rank 0's parameters. Buffers stay each rank's own."""

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        *,
        allreduce_always_fp32: bool = False,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        **tuning: Any,
    ) -> None:
        super().__init__()
        for name, value in tuning.items():
            if name not in _TUNING:
                raise TypeError(f"Apex's DistributedDataParallel has no argument {name!r}.")
            if value:
                no_effect(name)
        if not gradient_predivide_factor > 0:
            raise ApexError(
                f"gradient_predivide_factor must be above 0, but is {gradient_predivide_factor}."
            )
        _start_from_rank_0(module)
        self.module = module
        averaging = Averaging(allreduce_always_fp32, gradient_average, gradient_predivide_factor)
        self._exchange = _Exchange(math.inf if delay_allreduce else message_size, averaging)
        self._exchange.overlaps = not delay_allreduce
        self._exchange.watch(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._exchange.watch(self.module)
        return self.module(*args, **kwargs)

    def disable_allreduce(self) -> None:
        """Gradients add up on each rank, until a backward pass after `enable_allreduce`."""
        self._exchange.enabled = False

    def enable_allreduce(self) -> None:
        self._exchange.enabled = True


class Reducer:
    """Averages a module's gradients, or the given tensors, when the script says so."""

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        self.module = module_or_grads_list if isinstance(module_or_grads_list, nn.Module) else None
        self.grads = [] if isinstance(module_or_grads_list, nn.Module) else [*module_or_grads_list]
        if self.module is not None:
            _start_from_rank_0(self.module)

    def reduce(self) -> None:
        if self.module is not None:
            for bucket in fill_buckets(_trained(self.module), math.inf, Averaging()):
                bucket.start()
                bucket.finish()
        for tensor in self.grads:
            dist.all_reduce(tensor.detach())
            tensor.detach().div_(dist.get_world_size())


class _Exchange:
    """Sends buckets as they fill, but in one order, which is then the same on every rank."""

    def __init__(self, elements: float, averaging: Averaging) -> None:
        self.enabled = self.overlaps = True
        self._elements, self._averaging = elements, averaging
        self._layout: list[object] = []
        self._hooks: list[Any] = []
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._begin()

    def __getstate__(self) -> dict[str, Any]:
        """A copy watches its own module, from its first forward pass."""
        fresh = vars(_Exchange(self._elements, self._averaging))
        return fresh | {"enabled": self.enabled, "overlaps": self.overlaps}

    def watch(self, module: nn.Module) -> None:
        """The script may have frozen, thawed or replaced parameters."""
        parameters = _trained(module)[::-1]
        layout: list[object] = [(id(p), p.device, p.dtype, p.shape) for _, p in parameters]
        if layout != self._layout:
            for hook in self._hooks:
                hook.remove()
            self._layout = layout
            self._buckets = fill_buckets(parameters, self._elements, self._averaging)
            self._bucket_of = {
                parameter: index
                for index, bucket in enumerate(self._buckets)
                for parameter in bucket.parameters.values()
            }
            arrive = unserializable_hook(lambda parameter: self._arrive(parameter))
            self._hooks = [p.register_post_accumulate_grad_hook(arrive) for _, p in parameters]
        if torch._C._current_graph_task_id() < 0:  # Not a checkpoint's second forward pass.
            self._begin()  # The last backward pass may have raised.

    def _begin(self) -> None:
        self._arrived: set[Tensor] = set()
        self._missing = [len(bucket.parameters) for bucket in self._buckets]
        self._started = 0
        self._stale: set[int] = set()

    def _arrive(self, parameter: Tensor) -> None:
        if not self.enabled:
            return
        if not self._arrived:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        index = self._bucket_of[parameter]
        if parameter not in self._arrived:
            self._arrived.add(parameter)
            self._missing[index] -= 1
        elif index < self._started:  # Reentrant checkpoints deliver a shared gradient in parts.
            self._stale.add(index)
        while self.overlaps and self._missing[self._started : self._started + 1] == [0]:
            self._buckets[self._started].start()
            self._started += 1

    def _finish(self) -> None:
        unsent = [*range(self._started, len(self._buckets)), *sorted(self._stale)]
        self._begin()
        for index in unsent:
            self._buckets[index].start()
        for bucket in self._buckets:
            bucket.finish()


def _trained(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, p) for name, p in module.named_parameters() if p.requires_grad]


def _start_from_rank_0(module: nn.Module) -> None:
    if not dist.is_initialized():
        raise ApexError("call torch.distributed.init_process_group before wrapping the model.")
    own = [
        f"{name} ({'' if p.requires_grad else 'frozen '}{p.dtype} of shape {tuple(p.shape)})"
        for name, p in module.named_parameters()
    ]
    models: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(models, own)
    for rank, model in enumerate(models):
        for first, other in zip_longest(models[0], model, fillvalue="no more parameters"):
            if first != other:
                raise ApexError(
                    f"rank 0 has {first} where rank {rank} has {other}. "
                    "Build the same model on every rank."
                )
    with torch.no_grad():
        for parameter in module.parameters():
            values = parameter.contiguous()
            dist.broadcast(values, 0)
            parameter.copy_(values)
