"""The fused update of SGD, Adam and AdamW, which the core makes straight from the step's sums."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from ripstop import _core, moments
from ripstop.moments import Loan, Slot

_LEFT_ALONE = (_core.UpdateRule(_core.UpdateMethod.SGD, lr=0), 0, 0, 0, 0, 0, 0)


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
        names = moments.NAMES[rule.moments]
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
