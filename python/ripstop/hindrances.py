"""What keeps optimizers from the fused update."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ripstop import moments
from ripstop.tensors import gradient_dtype, is_dense

_HOOKS = [f"_optimizer_{e}_{t}_hooks" for e in ("step", "state_dict") for t in ("pre", "post")]


class Meddling:
    """Code that the script has attached to an optimizer, and that only `optimizer.step` runs.

    Such code is not carried, and a joiner may lack it. So the fact that there was some is carried.
    """

    def __init__(self) -> None:
        self._found = ""

    def find_in(self, optimizers: Sequence[Optimizer]) -> str:
        self._found = self._found or next(_attachments(optimizers), "")
        return self._found

    def state_dict(self) -> str:
        return self._found

    def load_state_dict(self, found: str) -> None:
        self._found = found


def _attachments(optimizers: Sequence[Optimizer]) -> Iterator[str]:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        step = vars(optimizer).get("step")
        only_scheduled = hasattr(step, "_wrapped_by_lr_sched") and (
            getattr(step, "__wrapped__", None) is type(optimizer).step
        )
        if step is not None and not only_scheduled:
            yield f"the script has replaced {name}'s step"
        hooks = (getattr(optimizer, kind) for kind in _HOOKS)
        if _global_optimizer_pre_hooks or _global_optimizer_post_hooks or any(hooks):
            yield f"{name} has hooks"


def hindrance_in(optimizers: Sequence[Optimizer], held: set[Tensor] | None) -> str:
    """What keeps these from the fused update, or "". It follows from the carried state alone.

    A stage looks only at the parameters that it has `held`.
    """
    return next(_hindrances(optimizers, held), "")


def _hindrances(optimizers: Sequence[Optimizer], held: set[Tensor] | None) -> Iterator[str]:
    extents = []
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if type(optimizer) not in (SGD, Adam, AdamW):
            yield f"{name} is not torch's SGD, Adam or AdamW"
        loan = moments.loan_of(optimizer)
        state = optimizer.state if loan is None else loan.state
        lent = set() if loan is None else {id(s.parameter) for s in loan.slots if s.names}
        for group in optimizer.param_groups:
            for option in ("amsgrad", "capturable", "differentiable"):
                if group.get(option):
                    yield f"{name} has {option}=True"
            if any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))):
                yield f"{name} has a tensor for lr or betas"
            for parameter in group["params"]:
                if parameter.requires_grad and (held is None or parameter in held):
                    yield from _hindrances_of(parameter)
                    if id(parameter) not in lent and not _is_usual(optimizer, parameter, state):
                        yield "the optimizer's state is not of the usual form"
                    extents.append((parameter.data_ptr(), parameter.nbytes))
    if any(begin + size > following for (begin, size), (following, _) in pairwise(sorted(extents))):
        yield "some weights are trained twice, as two parameters or by two optimizers"


def _hindrances_of(parameter: Tensor) -> Iterator[str]:
    for dtype in (parameter.dtype, gradient_dtype(parameter)):
        if dtype != torch.float32:
            yield f"a parameter is {str(dtype).removeprefix('torch.')}"
    plain = type(parameter) in (torch.nn.Parameter, Tensor) and parameter.layout == torch.strided
    if not (plain and parameter.is_cpu and is_dense(parameter)):
        yield "a parameter is not plain memory of the host"


def _is_usual(optimizer: Optimizer, parameter: Tensor, state: moments.State) -> bool:
    entry = state.get(parameter)
    if not entry:
        return True
    names = moments.NAMES[1 if isinstance(optimizer, SGD) else 2]
    step = entry.get("step")
    counted = isinstance(optimizer, SGD) or (isinstance(step, Tensor) and bool(step >= 1))
    form = (torch.float32, parameter.shape, True)
    return counted and all(
        isinstance(moment, Tensor) and (moment.dtype, moment.shape, moment.is_cpu) == form
        for moment in map(entry.get, names)
    )
