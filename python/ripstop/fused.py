"""The fused update of SGD, Adam and AdamW, which the core makes straight from the step's sums."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ripstop import _core, moments
from ripstop.moments import Loan, Slot
from ripstop.tensors import gradient_dtype, is_dense

_MOMENT_NAMES = ((), ("momentum_buffer",), ("exp_avg", "exp_avg_sq"))
_LEFT_ALONE = (_core.UpdateRule(_core.UpdateMethod.SGD, lr=0), 0, 0, 0, 0, 0, 0)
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


def hindrance_in(optimizers: Sequence[Optimizer], held: set[Tensor] | None = None) -> str:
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
    names = _MOMENT_NAMES[1 if isinstance(optimizer, SGD) else 2]
    step = entry.get("step")
    counted = isinstance(optimizer, SGD) or (isinstance(step, Tensor) and bool(step >= 1))
    form = (torch.float32, parameter.shape, True)
    return counted and all(
        isinstance(moment, Tensor) and (moment.dtype, moment.shape, moment.is_cpu) == form
        for moment in map(entry.get, names)
    )


def _rule_of(optimizer: Optimizer, group: Mapping[str, Any]) -> _core.UpdateRule:
    method = _core.UpdateMethod
    common = {name: group[name] for name in ("lr", "weight_decay")}
    common["maximize"] = bool(group["maximize"])
    if isinstance(optimizer, SGD):
        own = {name: group[name] for name in ("momentum", "dampening")}
        return _core.UpdateRule(method.SGD, nesterov=bool(group["nesterov"]), **own, **common)
    kind = method.ADAMW if group["decoupled_weight_decay"] else method.ADAM
    beta1, beta2 = group["betas"]
    return _core.UpdateRule(kind, momentum=beta1, beta2=beta2, eps=group["eps"], **common)


@dataclass
class _Share:
    """One optimizer's part in one update."""

    optimizer: Optimizer
    slots: list[Slot]
    rules: list[_core.UpdateRule]
    own: list[list[Tensor]]
    """Each slot's moments, unless the core has them."""


class FusedUpdate:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._loans: list[weakref.ref[Loan]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loans": []}

    def apply(
        self,
        core: _core.Job,
        parameters: Sequence[Tensor],
        among: Iterable[Tensor],
        clip_norm: float | None,
        loss_scale: float | None,
    ) -> tuple[bool, bool]:
        """Follows a pass over `parameters`, which are `among` those of all stages.

        Returns whether any was updated, or overflowed.
        """
        shared = core.update_is_shared()
        # The shapes and places of all, and the names, say where the core has which moments.
        terms = core, [(id(p), p.shape, p.stride()) for p in parameters]
        index_of = {parameter: index for index, parameter in enumerate(parameters)}
        shares = [_share_of(optimizer, index_of) for optimizer in self._optimizers]
        for share in shares:
            _find_moments(share, terms if shared else None)
        self._end_stray_loans()

        updates = [_LEFT_ALONE] * len(parameters)
        places = {parameter: place for place, parameter in enumerate(among)}
        for number, share in enumerate(shares):
            for slot, rule, own in zip(share.slots, share.rules, share.own, strict=True):
                if not (shared or own):
                    if core.gradient_form(slot.index) == _core.GradientForm.ABSENT:
                        continue
                    own += [slot.new_moment() for _ in slot.names]
                first, second = [*(moment.data_ptr() for moment in own), 0, 0][:2]
                weights, place = slot.parameter.data_ptr(), places[slot.parameter]
                updates[slot.index] = rule, number, slot.steps, weights, first, second, place
        applied, overflowed = core.update(updates, clip_norm, loss_scale)
        torch.autograd.graph.increment_version(
            [parameter for parameter, done in zip(parameters, applied, strict=True) if done]
        )

        for share in shares:
            _count_steps(share, applied)
            if shared:
                _lend(share, core, terms)
            share.optimizer._opt_called = True  # type: ignore[attr-defined]  # For schedulers.
        loans = map(moments.loan_of, self._optimizers)
        self._loans = [weakref.ref(loan) for loan in loans if loan is not None]
        return any(applied), overflowed

    def _end_stray_loans(self) -> None:
        """The script may have taken one out of its optimizer."""
        for reference in self._loans:
            if (loan := reference()) is not None and not loan.stands_in():
                loan.end()


def _share_of(optimizer: Optimizer, index_of: Mapping[Tensor, int]) -> _Share:
    share = _Share(optimizer, [], [], [])
    for group in optimizer.param_groups:
        rule = _rule_of(optimizer, group)
        names = _MOMENT_NAMES[rule.moments]
        for parameter in group["params"]:
            if (index := index_of.get(parameter)) is not None:
                share.slots.append(Slot(index, parameter, names))
                share.rules.append(rule)
    return share


def _find_moments(share: _Share, terms: object) -> None:
    loan = moments.loan_of(share.optimizer)
    if loan is not None and (loan.terms, loan.slots) == (terms, share.slots):
        share.slots, share.own = loan.slots, [[] for _ in loan.slots]
        return
    state = share.optimizer.state if loan is None else loan.end()
    share.own = [slot.read(state) for slot in share.slots]


def _count_steps(share: _Share, applied: Sequence[bool]) -> None:
    loan = moments.loan_of(share.optimizer)
    state = share.optimizer.state if loan is None else loan.state
    for slot, own in zip(share.slots, share.own, strict=True):
        if not applied[slot.index]:
            continue
        if loan is not None and slot.steps > 0:
            slot.add_step()  # The loan writes it down when somebody looks.
        else:
            slot.count_step(state, own or [None] * len(slot.names))


def _lend(share: _Share, core: _core.Job, terms: object) -> None:
    """Frees the worker's own moments, or if the script refers to them, brings them up to date."""
    optimizer = share.optimizer
    if moments.loan_of(optimizer) is not None or not any(slot.names for slot in share.slots):
        return
    for own in share.own:  # Or these references would pass for the script's.
        own.clear()
    referred_to = moments.is_referred_to(optimizer)
    loan = Loan(optimizer, core, [*share.slots], terms)
    if referred_to:
        loan.end()
    else:
        loan.release_copies()
