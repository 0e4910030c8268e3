"""Gradients that are summed where they are, as torch operations along the core's tree.

Each operation rounds once, like the core's kernels, so on a CPU both give the same bits. A missing
gradient is -0.0, the one number that leaves every other as it is when added.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ripstop import _core
from ripstop.connection import Connection, Connections
from ripstop.tensors import gradient_dtype

_Sum = list[Tensor]
"""One flat tensor for each bank."""


def tree_sum(terms: Sequence[tuple[int, Tensor]]) -> Tensor:
    """Of subtrees, each given with its first engine, in order. It changes none of them."""
    if len(terms) == 1:
        return terms[0][1]
    first, last = terms[0][0], terms[-1][0]
    level = (first ^ last).bit_length() - 1
    middle = bisect.bisect_left(terms, last >> level << level, key=lambda term: term[0])
    return tree_sum(terms[:middle]) + tree_sum(terms[middle:])


@dataclass
class _Bank:
    """The parameters whose sums have one device and one type.

    After their sums come two counts for each: of its dense gradients, and of its sparse ones.
    """

    device: torch.device
    dtype: torch.dtype
    parameters: list[Tensor]

    def parts(self, flat: Tensor) -> list[Tensor]:
        sizes = [p.numel() * (2 if p.is_complex() else 1) for p in self.parameters]
        return list(flat.split([*sizes, 2 * len(sizes)]))

    def weigh(self, weight: float) -> Tensor:
        size = sum(p.numel() * (2 if p.is_complex() else 1) + 2 for p in self.parameters)
        flat = torch.empty(size, dtype=self.dtype, device=self.device)
        *parts, counts = self.parts(flat)
        forms = []
        for parameter, part in zip(self.parameters, parts, strict=True):
            gradient = parameter.grad if weight else None
            forms += [gradient is not None and gradient.is_sparse == s for s in (False, True)]
            if gradient is None:
                part.fill_(-0.0)
                continue
            dense = gradient.detach().to_dense().resolve_conj()
            real = torch.view_as_real(dense) if dense.is_complex() else dense
            torch.mul(real.to(self.dtype), weight, out=part.view(real.shape))
        counts.copy_(torch.tensor(forms, dtype=self.dtype, device="cpu"), non_blocking=True)
        return flat

    def assign(self, total: Tensor, weight: float) -> None:
        # Dividing by a plain number would multiply by its reciprocal on some devices.
        *parts, counts = self.parts(total / total.new_tensor(weight))
        forms = counts.view(-1, 2).tolist()
        for parameter, part, (dense, sparse) in zip(self.parameters, parts, forms, strict=True):
            if not (dense or sparse):
                continue
            gradient = torch.empty_like(parameter, dtype=gradient_dtype(parameter))
            real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
            real.copy_(part.view(real.shape))
            parameter.grad = gradient if dense else gradient.to_sparse(1)


class DeviceSums:
    """This worker's sums in one pass. The core calls `clear` and `exchange`."""

    def __init__(
        self, parameters: Sequence[Tensor], connections: Connections, *, exact: bool
    ) -> None:
        banks: dict[tuple[torch.device, torch.dtype], _Bank] = {}
        for parameter in filter(lambda p: p.requires_grad, parameters):
            wide = gradient_dtype(parameter).to_real() == torch.float64
            key = parameter.device, torch.float64 if wide else torch.float32
            banks.setdefault(key, _Bank(*key, [])).parameters.append(parameter)
        self._banks = list(banks.values())
        self._connections = connections
        self._exact = exact
        self._subtrees: dict[tuple[int, int], _Sum] = {}  # By first engine and size.
        self._total: _Sum | None = None

    def clear(self) -> None:
        self._subtrees.clear()
        self._total = None

    def add(self, engine: int, weight: float) -> None:
        """Takes the parameters' `.grad`."""
        self._total = None
        begin, size, latest = engine, 1, [bank.weigh(weight) for bank in self._banks]
        while (sibling := self._subtrees.pop((begin ^ size, size), None)) is not None:
            latest = [flat.add_(other) for flat, other in zip(sibling, latest, strict=True)]
            begin, size = begin & ~size, 2 * size
        self._subtrees[begin, size] = latest

    def _own(self, bank: int, begin: int = 0, end: int = 2**32) -> list[tuple[int, Tensor]]:
        keys = sorted(key for key in self._subtrees if begin <= key[0] < end)
        return [(key[0], self._subtrees[key][bank]) for key in keys]

    def exchange(self, party: _core.Party) -> str | None:
        gpu = next((bank.device for bank in self._banks if bank.device.type == "cuda"), None)

        def exchange_banks(connection: Connection) -> None:
            where = gpu if gpu and connection.uses_nccl else torch.device("cpu")
            method = self._exchange_exactly if self._exact else self._all_reduce
            self._total = [
                method(party, connection, index, where).to(bank.device)
                for index, bank in enumerate(self._banks)
            ]

        return self._connections.use(party, exchange_banks, gpu)

    def _all_reduce(
        self, party: _core.Party, connection: Connection, bank: int, where: torch.device
    ) -> Tensor:
        own = self._own(bank)
        total = (tree_sum(own) if own else self._banks[bank].weigh(0)).to(where, copy=len(own) == 1)
        connection.run(party, lambda group: connection.wait(group.allreduce([total])))
        return total

    def _exchange_exactly(
        self, party: _core.Party, connection: Connection, bank: int, where: torch.device
    ) -> Tensor:
        """Each rank gets one slice of every subtree, sums those, and shares the result."""
        ranks, holdings = range(party.size), party.holdings
        own = [tree_sum(self._own(bank, *h[:2])).to(where) for h in holdings if h[2] == party.rank]
        model = own[0] if own else self._banks[bank].weigh(0).to(where)
        sizes = [len(part) for part in model.tensor_split(party.size)]
        own_size = sizes[party.rank]
        if len(own) > 1:
            slices = zip(*(flat.split(sizes) for flat in own), strict=True)
            outgoing = torch.cat([part for for_rank in slices for part in for_rank])
        else:
            outgoing = model if own else model[:0]
        incoming = model.new_empty(len(holdings), own_size)
        splits = (
            [own_size * sum(holding[2] == rank for holding in holdings) for rank in ranks],
            [size * len(own) for size in sizes],
        )

        def all_to_all(group: Any) -> None:
            connection.wait(group.alltoall_base(incoming.view(-1), outgoing, *splits))

        connection.run(party, all_to_all)
        by_rank = sorted(holdings, key=lambda holding: holding[2])
        terms = [(holding[0], row) for holding, row in zip(by_rank, incoming, strict=True)]
        part = model.new_zeros(max(sizes))
        # On the bank's own device, so that the sum never depends on how it has travelled.
        terms = [(engine, row.to(self._banks[bank].device)) for engine, row in terms]
        part[:own_size] = tree_sum(sorted(terms, key=lambda term: term[0]))
        parts = [torch.empty_like(part) for _ in ranks]
        connection.run(party, lambda group: connection.wait(group.allgather([parts], [part])))
        return torch.cat([gathered[:size] for gathered, size in zip(parts, sizes, strict=True)])

    def assign(self, weight: float) -> None:
        """Sets `.grad` to the committed gradient, whose terms have this total weight."""
        for index, bank in enumerate(self._banks if weight else ()):
            bank.assign(self._total[index] if self._total else tree_sum(self._own(index)), weight)
        self.clear()
