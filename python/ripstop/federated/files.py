"""A model's tensors, to and from the files in which they travel."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from ripstop.federated import _core
from ripstop.federated.discretion import Refusal
from ripstop.tensors import Outgoing, memory_of, packed, storable
from ripstop.weights import plain_name, tensors_of


def write(path: Path, tensors: Mapping[str, Tensor], **fields: str) -> None:
    outgoing = Outgoing(tensors)
    _core.write_tensors(path, (outgoing.raw, list(fields.items())))


def spooled(spool: _core.Spool, tensors: Mapping[str, Tensor]) -> _core.File:
    write(path := spool.new_path(), tensors)
    return spool.adopt(path)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return tensors_of(model.state_dict())


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """Those that train. Tied ones appear under each of their names."""
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(name): parameter for name, parameter in named if parameter.requires_grad}


def load(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    own = weights_of(model)
    if name := _misfit(own, stored):
        raise Refusal(text=f"the plan builds a model that differs from the experiment's in {name}")
    for name, tensor in own.items():
        storable(tensor).copy_(stored[name])


def holds(model: nn.Module, stored: Mapping[str, Tensor]) -> bool:
    """To the bit."""
    own = weights_of(model)
    return not _misfit(own, stored) and all(_same(packed(n, own[n]), stored[n]) for n in own)


def _same(first: Tensor, second: Tensor) -> bool:
    words = np.uint64 if first.nbytes % 8 == 0 else np.uint8
    one, other = (np.frombuffer(memory_of(tensor), words) for tensor in (first, second))
    return np.array_equal(one, other)


def _misfit(own: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> str | None:
    forms = [
        {(n, storable(t).dtype, storable(t).shape) for n, t in s.items()} for s in (own, stored)
    ]
    return min((name for name, *_ in forms[0] ^ forms[1]), default=None)
