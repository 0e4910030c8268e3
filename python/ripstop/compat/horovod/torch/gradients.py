"""The collectives as autograd sees them.

The factors are Horovod's, on which the learning rates of its scripts depend. Over the derivative of
the sum of the ranks' losses, they are 1 for allreduce and alltoall, 1/size for allgather and
broadcast, and size for reducescatter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ripstop.compat.horovod.common import basics
from ripstop.compat.horovod.common.operations import Kind, Reduction
from ripstop.compat.horovod.common.process_sets import ProcessSet
from ripstop.compat.horovod.torch import submission

_NONLINEAR: dict[Reduction, Any] = {
    Reduction.Min: torch.amin,
    Reduction.Max: torch.amax,
    Reduction.Product: torch.prod,
}


@dataclass(slots=True)
class Call:
    kind: Kind
    name: str | None
    process_set: ProcessSet
    op: Reduction = Reduction.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: int = 0
    splits: Any = None

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns an output for each tensor, and an all-to-all's splits."""
        if (
            isinstance(tensors, Sequence)
            and torch.is_grad_enabled()
            and any(getattr(tensor, "requires_grad", False) for tensor in tensors)
        ):
            outputs: Sequence[Tensor] = _Collective.apply(self, *tensors)
            return outputs
        return self.without_gradients(tensors)

    def without_gradients(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = submission.run(
            self.kind,
            tensors,
            self.name,
            self.process_set,
            grouped=True,
            op=self.op,
            prescale=self.prescale,
            postscale=self.postscale,
            root_rank=self.root_rank,
            splits=self.splits,
        )
        return outputs

    def then(self, kind: Kind, *options: Any, **more: Any) -> "Call":
        """A call for the backward pass."""
        name = f"backward of {self.name}" if self.name else None
        return Call(kind, name, self.process_set, *options, **more)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.without_gradients(tensors)
        ctx.call = call
        ctx.shapes = [tensor.shape for tensor in tensors]
        ctx.differentiable = [each.is_floating_point() or each.is_complex() for each in tensors]
        if call.op in _NONLINEAR:
            ctx.save_for_backward(*tensors)
        if call.kind is Kind.ALLTOALL:
            ctx.received = outputs[1].tolist()
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *all_gradients: Tensor) -> tuple[Tensor | None, ...]:
        chosen = [i for i, differentiable in enumerate(ctx.differentiable) if differentiable]
        gradients = [all_gradients[i] for i in chosen]
        shapes = [ctx.shapes[i] for i in chosen]
        call: Call = ctx.call
        if call.op in _NONLINEAR:
            gradients = _of_nonlinear(call, gradients, [ctx.saved_tensors[i] for i in chosen])
        elif call.kind is Kind.ALLTOALL:
            gradients = [_of_alltoall(call, gradients[0], ctx.received, shapes[0])]
        elif call.kind is Kind.ALLGATHER:
            gradients = _of_allgather(call, gradients, shapes)
        else:
            gradients = _of_linear(call, gradients)
        by_index = dict(zip(chosen, gradients, strict=True))
        return None, *map(by_index.get, range(len(ctx.shapes)))


def _of_linear(call: Call, gradients: list[Tensor]) -> list[Tensor]:
    if call.kind is Kind.ALLREDUCE:
        return list(call.then(Kind.ALLREDUCE, call.op, call.prescale, call.postscale)(gradients))
    if call.kind is Kind.BROADCAST:
        means = call.then(Kind.ALLREDUCE, Reduction.Average)(gradients)
        return list(means if basics.rank() == call.root_rank else map(torch.zeros_like, means))
    factor = call.prescale * call.postscale
    if call.op is Reduction.Sum:
        factor *= len(call.process_set.ranks)
    return [whole * factor for whole in call.then(Kind.ALLGATHER)(gradients)]


def _of_allgather(call: Call, gradients: list[Tensor], shapes: list[torch.Size]) -> list[Tensor]:
    means = call.then(Kind.ALLREDUCE, Reduction.Average)(gradients)
    rows = [shape[0] if shape else 1 for shape in shapes]
    # Summed, since a gathered table would lack the rows of ranks that have joined.
    own = torch.zeros(len(call.process_set.ranks), len(rows), dtype=torch.int64, device="cpu")
    own[call.process_set.rank()] = torch.tensor(rows, device="cpu")
    (table,) = call.then(Kind.ALLREDUCE)([own])
    starts = table[: call.process_set.rank()].sum(0).tolist()
    return [
        mean[start : start + count].reshape(shape)
        for mean, start, count, shape in zip(means, starts, rows, shapes, strict=True)
    ]


def _of_alltoall(call: Call, gradient: Tensor, received: list[int], shape: torch.Size) -> Tensor:
    sent, _ = call.then(Kind.ALLTOALL, splits=received)([gradient])
    unsent = shape[0] - len(sent)
    return torch.cat([sent, sent.new_zeros(unsent, *shape[1:])]) if unsent else sent


def _of_nonlinear(call: Call, gradients: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The derivative depends on the other ranks' terms, so autograd repeats the fold with all."""
    if call.kind is Kind.ALLREDUCE:
        totals = call.then(Kind.ALLREDUCE)(gradients)
    else:
        totals = _of_linear(call.then(call.kind), gradients)
    own = [torch.tensor([basics.rank()], device="cpu"), *(each.detach()[None] for each in inputs)]
    present, *stacks = call.then(Kind.ALLGATHER)(own)
    with torch.enable_grad():
        folded = [
            _NONLINEAR[call.op](stack.requires_grad_() * call.prescale, 0) * call.postscale
            for stack in stacks
        ]
    row = present.tolist().index(basics.rank())
    return [each[row] for each in torch.autograd.grad(folded, stacks, totals)]
