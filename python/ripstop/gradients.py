"""Moves gradients between `.grad` and the core."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ripstop import _core
from ripstop.tensors import DTYPE_NAMES, gradient_dtype, is_shared

RawGradient = tuple[int, list[int] | None] | None


class Gradients:
    """The core sums plain memory, so every gradient takes its parameter's strides.

    The tensors for the whole batch's gradient are used again at every step.
    """

    def __init__(self) -> None:
        self._all: Sequence[Tensor] = ()
        self._totals: dict[Tensor, Tensor] = {}
        self._lent: list[Tensor] = []

    def begin(self, parameters: Sequence[Tensor]) -> list[tuple[str, int, int]]:
        """Starts a pass, and describes the trainable parameters for the core."""
        self._all = parameters
        self._totals = {p: self._total_for(p) for p in parameters if p.requires_grad}
        return [_describe(total) for total in self._totals.values()]

    def _total_for(self, parameter: Tensor) -> Tensor:
        dtype = gradient_dtype(parameter)
        total = self._totals.get(parameter)
        wanted = (dtype, parameter.shape, parameter.stride())
        if total is not None and (total.dtype, total.shape, total.stride()) == wanted:
            return total
        # On the host, where pages cost nothing until they are used.
        return torch.empty_like(parameter, dtype=dtype, device="cpu", requires_grad=False)

    def clear(self) -> None:
        # Frozen parameters too: an optimizer would go on applying their last gradient.
        for parameter in self._all:
            parameter.grad = None
        self._lent.clear()

    def trained(self) -> list[Tensor]:
        """The parameters of the pass, in the core's order."""
        return list(self._totals)

    def is_plain(self, parameter: Tensor, gradient: Tensor) -> bool:
        """Whether the core can read the gradient as it is."""
        stride = self._totals[parameter].stride()
        return not (gradient.is_sparse or gradient.is_conj()) and gradient.stride() == stride

    def exist(self) -> bool:
        return any(parameter.grad is not None for parameter in self._totals)

    def collect(self) -> list[RawGradient]:
        """The micro-batch's gradients. Their addresses hold until `clear`."""
        return [self._lend(parameter, total) for parameter, total in self._totals.items()]

    def _lend(self, parameter: Tensor, total: Tensor) -> RawGradient:
        if (gradient := parameter.grad) is None:
            return None
        rows = None
        if gradient.is_sparse and gradient.sparse_dim() == 1 and _has_rows(total):
            gradient = gradient.coalesce()
            rows = gradient.indices()[0].tolist()
            gradient = gradient.values().contiguous()
        elif not self.is_plain(parameter, gradient):
            gradient = torch.empty_like(total).copy_(gradient.detach().to_dense())
        self._lent.append(gradient)
        return gradient.data_ptr(), rows

    def any_sparse(self, core: _core.Job) -> bool:
        forms = map(core.gradient_form, range(len(self._totals)))
        return _core.GradientForm.SPARSE in forms

    def assign(self, core: _core.Job) -> None:
        """Sets `.grad` to the committed gradient. One that no micro-batch had stays None."""
        for index, (parameter, total) in enumerate(self._totals.items()):
            form = core.gradient_form(index)
            if form == _core.GradientForm.DENSE:
                if is_shared(total):  # The script has kept the last step's `.grad`.
                    total = self._totals[parameter] = torch.empty_like(total)
                core.read_gradient(index, total.data_ptr())
                parameter.grad = total.detach()
            elif form == _core.GradientForm.SPARSE:
                rows = torch.tensor([core.gradient_rows(index)], dtype=torch.int64)
                entries = total.new_empty((rows.shape[1], *total.shape[1:]))
                core.read_gradient(index, entries.data_ptr())
                parameter.grad = torch.sparse_coo_tensor(
                    rows, entries, total.shape, is_coalesced=True, check_invariants=False
                )


def _has_rows(total: Tensor) -> bool:
    return total.ndim > 1 and total.numel() > 0 and total.is_contiguous()


def _describe(total: Tensor) -> tuple[str, int, int]:
    rows = total.shape[0] if _has_rows(total) else 1
    real = total.dtype.to_real()
    return DTYPE_NAMES[real], rows, total.nbytes // real.itemsize // rows
