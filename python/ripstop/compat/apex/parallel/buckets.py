"""Gradients that are averaged in one message."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ripstop.compat.apex.errors import ApexError


@dataclass(frozen=True)
class Averaging:
    always_fp32: bool = False
    average: bool = True
    predivide: float = 1.0  # The part of the division that comes before the sum.


class Bucket:
    """A gradient that only some ranks have is zero on the others. One that none has stays None."""

    def __init__(self, parameters: dict[str, Tensor], averaging: Averaging) -> None:
        self.parameters = parameters
        self._averaging = averaging
        self._work: Any = None
        first = next(iter(parameters.values()))
        sizes = [parameter.numel() for parameter in parameters.values()]
        dtype = first.dtype
        if averaging.always_fp32:
            dtype = torch.promote_types(dtype, torch.float32)
        self._message = first.new_empty(sum(sizes) + len(sizes), dtype=dtype)
        *parts, self._present = self._message.split([*sizes, len(sizes)])
        self._parts = [part.view_as(p) for part, p in zip(parts, parameters.values(), strict=True)]

    @torch.no_grad()
    def start(self) -> None:
        self.wait()
        self._present.fill_(1)
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if parameter.grad is None:
                self._parts[index].zero_()
                self._present[index] = 0
            elif parameter.grad.is_sparse:
                raise ApexError(f"the gradient of {name} is sparse. Use sparse=False.")
            else:
                self._parts[index].copy_(parameter.grad)
        if self._averaging.predivide != 1:
            self._message /= self._averaging.predivide
        self._work = dist.all_reduce(self._message, async_op=True)

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()

    @torch.no_grad()
    def finish(self) -> None:
        self.wait()
        averaging = self._averaging
        divisor = dist.get_world_size() / averaging.predivide if averaging.average else 1
        for index, parameter in enumerate(self.parameters.values()):
            if parameter.grad is None and self._present[index] != 0:
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad is not None:
                torch.div(self._parts[index], divisor, out=parameter.grad)


def fill_buckets(
    parameters: Iterable[tuple[str, Tensor]], elements: float, averaging: Averaging
) -> list[Bucket]:
    """Buckets of one device and type, in the order in which they fill up."""
    full: list[dict[str, Tensor]] = []
    filling: dict[object, tuple[dict[str, Tensor], int]] = {}
    for name, parameter in parameters:
        kind = (parameter.device, parameter.dtype)
        members, size = filling.pop(kind, ({}, 0))
        members[name], size = parameter, size + parameter.numel()
        if size >= elements:
            full.append(members)
        else:
            filling[kind] = (members, size)
    return [Bucket(members, averaging) for members in full + [m for m, _ in filling.values()]]
