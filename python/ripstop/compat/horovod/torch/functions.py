"""Gives all ranks the model and the optimizer of one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from ripstop.compat import widened
from ripstop.compat.horovod.common import basics
from ripstop.compat.horovod.common.objects import allgather_object, broadcast_object
from ripstop.compat.horovod.common.operations import run_all, synchronize
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set
from ripstop.compat.horovod.torch.collectives import broadcast_async_
from ripstop.errors import UsageError

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor] | Tensor],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites `model.state_dict()`, `named_parameters()` or `parameters()` with the root's."""
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise UsageError(
            f"params must be a state_dict or named parameters, but is a {type(params).__name__}."
        )
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"{name or 'an item of params'} is a {type(tensor).__name__}, and no tensor. "
                "Leave it out, and use broadcast_object for it."
            )
    handles = [
        broadcast_async_(tensor, root_rank, None if name is None else str(name), process_set)
        for name, tensor in pairs
    ]
    run_all(partial(synchronize, handle) for handle in handles)
    for _, tensor in pairs:
        if tensor in widened.originals:
            widened.originals[tensor].copy_(tensor)


@dataclass
class _Blank:
    """Stands for a tensor of the root's in a pickle."""

    shape: torch.Size
    dtype: torch.dtype


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Loads the root's state and options on all ranks, which need have no state of their own yet.

    Horovod needs `model` to find sparse gradients. Here they take no special care.
    """

    def blank(tensor: Tensor) -> Any:
        return tensor.cpu() if tensor.is_sparse else _Blank(tensor.shape, tensor.dtype)

    is_root = basics.rank() == root_rank
    state = optimizer.state_dict() if is_root else None
    name = "the optimizer's state"
    outline = broadcast_object(tree_map_only(Tensor, blank, state), root_rank, name, process_set)
    if not is_root:
        state = tree_map_only(
            _Blank, lambda each: torch.empty(each.shape, dtype=each.dtype, device="cpu"), outline
        )
    dense = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor) and not leaf.is_sparse]
    tensors = {f"{name}, tensor {index}": tensor for index, tensor in enumerate(dense)}
    broadcast_parameters(tensors, root_rank, process_set)
    if not is_root and state is not None:
        optimizer.load_state_dict(state)
