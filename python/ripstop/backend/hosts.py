"""The transport of a group that spans hosts: shared memory within each, and Gloo between them.

The core's Team does the same on copies. Here Gloo works on the tensors themselves, which stay alive
for as long as an abandoned transfer may write to them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ripstop import _core
from ripstop._core import ReduceOp
from ripstop.backend.local import Local, raw
from ripstop.backend.transport import Pieces, Transfer
from ripstop.backend.wire import Wire
from ripstop.errors import JobFailed, MismatchError
from ripstop.tensors import DTYPE_NAMES

_NAME_BYTES = 256


def _fold(terms: Sequence[Tensor | None], output: Tensor, op: ReduceOp) -> None:
    _core.reduce(list(map(raw, terms)), raw(output), DTYPE_NAMES[output.dtype], op)


class Hosts:
    def __init__(
        self, local: Local, wire: Wire, hosts: list[list[int]], rank: int, names: Sequence[int]
    ) -> None:
        self._local = local
        self._wire = wire
        self._rank = rank
        self._names = names
        self._near = next(host for host in hosts if rank in host)
        self._far = [peer for peer in range(len(names)) if peer not in self._near]
        self._firsts = [host[0] for host in hosts]
        self._first_of_each = [host[0] for host in hosts for _ in host]
        self._failure: str | None = None

    def all_reduce(self, call: str, timeout_s: float, data: Tensor, op: ReduceOp) -> None:
        """Each host folds into its first rank; those fold among themselves, and hand it back."""
        data = data.detach().view(-1)
        described = f"{call} ({op.name} of {data.numel()} {DTYPE_NAMES[data.dtype]})"
        first = self._rank == self._near[0]
        nothing: list[Tensor | None] = [None] * len(self._near)
        at_first = [data, *nothing[1:]]
        # A host's sum may be beyond the range of float16, where its mean is not.
        by_sums = op == ReduceOp.AVG and data.dtype != torch.float16
        partial = ReduceOp.SUM if by_sums else op
        with self._agreed(described, timeout_s):
            output = data if first else data[:0]
            self._local.reduce_scatter(call, timeout_s, at_first, output, partial)
            if first:
                self._reduce_among_firsts(timeout_s, data, partial)
                if by_sums:
                    with torch.inference_mode():
                        data.div_(len(self._names))
            inputs = [data] * len(self._near) if first else nothing
            self._local.all_to_all(call, timeout_s, inputs, at_first)

    def _reduce_among_firsts(self, timeout_s: float, data: Tensor, op: ReduceOp) -> None:
        slices = dict(zip(self._firsts, data.tensor_split(len(self._firsts)), strict=True))
        own = slices.pop(self._rank)
        terms = {peer: torch.empty_like(own) for peer in slices}
        self._wire.exchange(timeout_s, slices, terms)
        # A host's mean counts once for each of its ranks.
        sources = self._first_of_each if op == ReduceOp.AVG else self._firsts
        _fold([terms.get(peer, own) for peer in sources], own, op)
        self._wire.exchange(timeout_s, dict.fromkeys(slices, own), slices)

    def reduce_scatter(
        self, call: str, timeout_s: float, inputs: Pieces, output: Tensor, op: ReduceOp
    ) -> None:
        terms = [torch.empty_like(output) for _ in self._names]
        call = f"{call} ({op.name} of {DTYPE_NAMES[output.dtype]})"
        self.all_to_all(call, timeout_s, inputs, terms)
        _fold(terms, output, op)

    def all_to_all(self, call: str, timeout_s: float, inputs: Pieces, outputs: Pieces) -> None:
        def far(pieces: Pieces) -> dict[int, Tensor]:
            return {peer: piece for peer in self._far if (piece := pieces[peer]) is not None}

        with self._agreed(call, timeout_s, [*inputs, *outputs]):
            self._wire.exchange(timeout_s, far(inputs), far(outputs))
            near = [inputs[peer] for peer in self._near], [outputs[peer] for peer in self._near]
            self._local.all_to_all(call, timeout_s, *near)

    @contextmanager
    def _agreed(self, call: str, timeout_s: float, pieces: Pieces = ()) -> Iterator[None]:
        """Runs a block if all ranks make the same call. Gloo would end the process otherwise."""
        if self._failure is not None:
            raise JobFailed(self._failure)
        try:
            self._compare(call, timeout_s, pieces)
            yield
        except JobFailed as error:
            self.abort(str(error))
            raise
        except KeyboardInterrupt:
            self.abort(f"rank {self._names[self._rank]} was interrupted in {call}.")
            raise

    def _compare(self, call: str, timeout_s: float, pieces: Pieces) -> None:
        size, names = len(self._names), self._names
        table = torch.zeros(size, _NAME_BYTES // 8 + 2 * size, dtype=torch.int64, device="cpu")
        texts = table.numpy()[:, : _NAME_BYTES // 8].view(f"S{_NAME_BYTES}")[:, 0]
        sizes = table.numpy()[:, _NAME_BYTES // 8 :]
        texts[self._rank] = call.encode()
        sizes[self._rank, : len(pieces)] = [raw(piece)[1] for piece in pieces]
        rows = dict(enumerate(table))
        own = rows.pop(self._rank)
        self._wire.exchange(timeout_s, dict.fromkeys(rows, own), rows)

        for other, text in enumerate(texts):
            if text != texts[0]:
                raise MismatchError(
                    f"rank {names[0]} called {texts[0].decode()}, but rank {names[other]} called "
                    f"{text.decode()}. Make the same calls on every rank."
                )
        given, expected = sizes[:, :size], sizes[:, size:].T
        for source, target in zip(*(given != expected).nonzero(), strict=True):
            raise MismatchError(
                f"in {call}, rank {names[source]} gives {given[source, target]} bytes to rank "
                f"{names[target]}, which expects {expected[source, target]}."
            )

    def send(self, data: Tensor, peer: int, tag: int, timeout_s: float) -> Transfer:
        return self._wire.send(data, peer, tag)

    def receive(self, data: Tensor, peer: int | None, tag: int) -> Transfer:
        return self._wire.receive(data, peer, tag)

    def abort(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._local.abort(reason)

    def close(self) -> None:
        self._local.close()
