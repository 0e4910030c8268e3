"""PyTorch's collective calls, checked and put in terms of a transport's few operations."""

import atexit
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from ripstop.backend.reductions import Reduction, sum_sparse
from ripstop.backend.rendezvous import connect
from ripstop.backend.runner import Runner, Task
from ripstop.backend.staging import Staging, require_dense_cpu
from ripstop.backend.transport import Pieces
from ripstop.backend.work import GROUP_FAULTS, Message
from ripstop.errors import UsageError

Tensors = list[Tensor]

_EXIT_GRACE_S = 2.0
_UNSET = timedelta(0)


def _only(items: Sequence[Any] | Tensor) -> Any:
    if not isinstance(items, list) and isinstance(items, Tensor):  # The first test is faster.
        return items
    if len(items) != 1:
        raise UsageError(f"the back end 'ripstop' takes one tensor a call, but got {len(items)}.")
    return items[0]


def _same_type(tensors: Pieces) -> torch.dtype:
    require_dense_cpu(*tensors)
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    if len(dtypes) != 1:
        raise UsageError(f"the tensors of a call must have one type, but have {dtypes}.")
    return dtypes.pop()


class Operations:
    """The methods of ProcessGroup that communicate. `opts` is one of PyTorch's option classes."""

    def __init__(self, store: Store, rank: int, names: list[int], timeout: timedelta) -> None:
        try:
            self._transport = connect(store, rank, names, timeout)
        except GROUP_FAULTS as error:
            raise dist.DistBackendError(str(error)) from None
        self._rank = rank
        self._size = len(names)
        self._names = names
        self._timeout_s = timeout.total_seconds()
        self._runner = Runner()
        atexit.register(self._leave)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        if not isinstance(opts, dist.AllreduceOptions):  # The overload that takes an operation.
            op, opts = opts, dist.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        tensor = _only(tensors)
        return self._runner.run(self._all_reduce(tensor, opts), [tensor], opts.asyncOp)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        return self._run([self._all_reduce(tensor, opts) for tensor in tensors], tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        opts = opts or dist.ReduceOptions()
        tensor, root = _only(tensors), opts.rootRank
        inputs = self._at(root, tensor)
        output = tensor if root == self._rank else tensor.new_empty(0)
        call = f"reduce to rank {self._names[root]}"
        return self._run([self._reduce_scatter(call, inputs, output, opts)], [tensor], opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        task = self._reduce_scatter("reduce_scatter", _only(inputs), _only(outputs), opts)
        return self._run([task], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()

        def prepare(output: Tensor, input: Tensor) -> Task:
            reduction = Reduction(opts.reduceOp, _same_type([output, input]))
            sizes = self._equal_parts(input, output)
            timeout_s = self._timeout(opts)
            return lambda: reduction.reduce_scatter(
                self._transport, "reduce_scatter", timeout_s, input.reshape(-1).split(sizes), output
            )

        tasks = [prepare(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._run(tasks, outputs, opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        if isinstance(opts, int):  # The overload that takes the root.
            root, opts = opts, dist.BroadcastOptions()
            opts.rootRank = root
        opts = opts or dist.BroadcastOptions()
        tensor, root = _only(tensors), opts.rootRank
        outputs = self._at(root, tensor)
        inputs = [tensor if root == self._rank else None] * self._size
        task = self._move(f"broadcast from rank {self._names[root]}", inputs, outputs, opts)
        return self._run([task], [tensor], opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        pieces = outputs if isinstance(inputs, Tensor) else _only(outputs)
        task = self._move("all_gather", [_only(inputs)] * self._size, pieces, opts)
        return self._run([task], pieces, opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        tasks = [
            self._move("all_gather", [input] * self._size, pieces, opts)
            for input, *pieces in zip(inputs, *outputs, strict=True)
        ]
        return self._run(tasks, [piece for pieces in outputs for piece in pieces], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        tasks = [
            self._move_parts("all_gather", input, None, out, self._equal_parts(out, input), opts)
            for out, input in zip(outputs, inputs, strict=True)
        ]
        return self._run(tasks, outputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        opts = opts or dist.GatherOptions()
        root = opts.rootRank
        given = self._at(root, _only(inputs))
        pieces = _only(outputs) if root == self._rank else []
        expected = pieces if root == self._rank else [None] * self._size
        task = self._move(f"gather to rank {self._names[root]}", given, expected, opts)
        return self._run([task], pieces, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = opts or dist.GatherOptions()
        root = opts.rootRank
        given = [0 if piece is None else input.numel() for piece in self._at(root, input)]
        if root != self._rank:
            output = input.new_empty(0)
        expected = self._equal_parts(output, input) if root == self._rank else [0] * self._size
        call = f"gather to rank {self._names[root]}"
        task = self._move_parts(call, input, given, output, expected, opts)
        return self._run([task], [output], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> dist.Work:
        opts = opts or dist.ScatterOptions()
        root = opts.rootRank
        expected = self._at(root, _only(outputs))
        pieces = _only(inputs) if root == self._rank else [None] * self._size
        task = self._move(f"scatter from rank {self._names[root]}", pieces, expected, opts)
        return self._run([task], outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run([self._move("all_to_all", inputs, outputs, opts)], outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> dist.Work:
        given, expected = self._row_parts(input, input_rows), self._row_parts(output, output_rows)
        task = self._move_parts("all_to_all", input, given, output, expected, opts)
        return self._run([task], [output], opts)

    # The names that older releases of PyTorch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None) -> dist.Work:
        nothing = [None] * self._size
        task = partial(self._transport.all_to_all, "barrier", self._timeout(opts), nothing, nothing)
        return self._run([task], [], opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Every barrier here names the ranks that it has waited for in vain."""
        opts = dist.BarrierOptions()
        opts.timeout = timeout
        self.barrier(opts).wait()

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        require_dense_cpu(*tensors)
        staging = Staging()
        try:
            transfer = self._transport.send(
                staging.read(_only(tensors)), peer, tag, self._timeout_s
            )
        except GROUP_FAULTS as error:
            raise dist.DistBackendError(str(error)) from None
        return Message(transfer, self._timeout_s, staging.unpack)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> dist.Work:
        require_dense_cpu(*tensors)
        staging = Staging()
        try:
            transfer = self._transport.receive(staging.write(_only(tensors)), peer, tag)
        except GROUP_FAULTS as error:
            raise dist.DistBackendError(str(error)) from None
        return Message(transfer, self._timeout_s, staging.unpack)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_s = timeout.total_seconds()

    def shutdown(self) -> None:
        atexit.unregister(self._leave)
        self._runner.stop()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort(f"rank {self._names[self._rank]} aborted the group.")

    def _leave(self) -> None:
        """The runner's thread must not be in the core as the interpreter ends."""
        if not self._runner.stop(_EXIT_GRACE_S):
            self._transport.abort(f"rank {self._names[self._rank]} exited during a collective.")
            self._runner.stop(_EXIT_GRACE_S)
        self._transport.close()

    def _run(self, tasks: list[Task], tensors: Tensors, opts: Any) -> dist.Work:
        def run_all() -> None:
            for task in tasks:
                task()

        return self._runner.run(run_all, tensors, opts is None or opts.asyncOp)

    def _timeout(self, opts: Any) -> float:
        if opts is None:
            return self._timeout_s
        if getattr(opts, "config", None) is not None:
            raise UsageError("the back end 'ripstop' takes no config. Leave it out.")
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout > _UNSET else self._timeout_s

    def _at(self, root: int, tensor: Tensor) -> Pieces:
        if not 0 <= root < self._size:
            raise UsageError(f"a group of {self._size} has no rank {root}.")
        return [tensor if peer == root else None for peer in range(self._size)]

    def _one_each(self, pieces: Pieces) -> Pieces:
        if len(pieces) != self._size:
            raise UsageError(f"a group of {self._size} needs as many tensors, not {len(pieces)}.")
        return list(pieces)

    def _equal_parts(self, whole: Tensor, part: Tensor) -> list[int]:
        if whole.numel() != self._size * part.numel():
            raise UsageError(
                f"{self._size} ranks with {part.numel()} elements each need a tensor of "
                f"{self._size * part.numel()}, but it has {whole.numel()}."
            )
        return [part.numel()] * self._size

    def _row_parts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        total = len(tensor) if tensor.ndim else 1
        rows = rows or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise UsageError(f"cannot split {total} rows among {self._size} ranks as {rows}.")
        return [count * tensor.shape[1:].numel() for count in rows]

    # These check their arguments at once. They read tensors only when the task runs, because an
    # earlier collective may still be writing them.

    def _all_reduce(self, tensor: Tensor, opts: Any) -> Task:
        reduction = Reduction(opts.reduceOp, tensor.dtype)
        if tensor.is_sparse:
            reduction.check_sparse(tensor)
            return partial(sum_sparse, self._transport, self._size, self._timeout(opts), tensor)
        require_dense_cpu(tensor)
        return partial(reduction.all_reduce, self._transport, self._timeout(opts), tensor)

    def _reduce_scatter(self, call: str, inputs: Pieces, output: Tensor, opts: Any) -> Task:
        reduction = Reduction(opts.reduceOp, _same_type([*inputs, output]))
        arguments = call, self._timeout(opts), self._one_each(inputs), output
        return partial(reduction.reduce_scatter, self._transport, *arguments)

    def _move(self, call: str, inputs: Pieces, outputs: Pieces, opts: Any) -> Task:
        inputs, outputs = self._one_each(inputs), self._one_each(outputs)
        call = f"{call} of {_same_type([*inputs, *outputs])}"
        timeout_s = self._timeout(opts)

        def task() -> None:
            staging = Staging()
            distinct = {id(tensor): tensor for tensor in inputs if tensor is not None}
            read = {key: staging.read(tensor) for key, tensor in distinct.items()}
            given = [read.get(id(tensor)) for tensor in inputs]
            expected = [None if tensor is None else staging.write(tensor) for tensor in outputs]
            self._transport.all_to_all(call, timeout_s, given, expected)
            staging.unpack()

        return task

    def _move_parts(
        self,
        call: str,
        input: Tensor,
        given: list[int] | None,
        output: Tensor,
        expected: list[int],
        opts: Any,
    ) -> Task:
        """Cuts two tensors into parts of so many elements. Without `given`, all get all `input`."""
        call = f"{call} of {_same_type([input, output])}"
        timeout_s = self._timeout(opts)

        def task() -> None:
            staging = Staging()
            whole = staging.read(input).detach().view(-1)
            inputs = [whole] * self._size if given is None else whole.split(given)
            outputs = staging.write(output).detach().view(-1).split(expected)
            self._transport.all_to_all(call, timeout_s, inputs, outputs)
            staging.unpack()

        return task
