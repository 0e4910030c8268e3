"""Named operations on raw memory, and the handles by which scripts know them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ripstop import _core
from ripstop._core import Kind, Reduction
from ripstop.compat.horovod.common import runtime
from ripstop.compat.horovod.common.exceptions import HorovodInternalError
from ripstop.compat.horovod.common.process_sets import ProcessSet
from ripstop.errors import JobFailed, MismatchError, UsageError, whole_number

__all__ = ["Kind", "Reduction", "poll", "reduction", "run_all", "submit", "synchronize"]

Operand = tuple[str, Sequence[int], int, int]
"""A safetensors type, a shape, and the addresses of the input and of any output of that shape."""


@dataclass(slots=True)
class _Pending:
    core: _core.ProcessSet
    operation: _core.Operation
    finish: Callable[[_core.Operation], Any]
    memory: object


_pending: dict[int, _Pending] = {}
_handles = itertools.count(1)
_oldest_handle = 1


def reduction(op: int | None, average: bool | None = None) -> Reduction:
    """Horovod's `op` and its older `average` in one."""
    if op is None:
        return Reduction.Average if average is None or average else Reduction.Sum
    if average is not None:
        raise UsageError("op replaces average. Give only one of them.")
    try:
        return op if isinstance(op, Reduction) else Reduction(op)
    except ValueError:
        choices = ", ".join(f"hvd.{each.name}" for each in Reduction)
        raise UsageError(f"op must be one of {choices}, but is {op!r}.") from None


def _core_of(process_set: ProcessSet) -> _core.ProcessSet:
    """Raises UsageError unless this rank can run operations in the set."""
    active = runtime.current()
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a ProcessSet, but is {process_set!r}.")
    if process_set.process_set_id is None:
        raise UsageError(f"{process_set} is not registered. Give it to init or add_process_set.")
    core = active.sets[process_set.process_set_id].core
    if core is None:
        raise UsageError(
            f"rank {active.meeting.rank} is no member of {process_set}. Ask its included() first."
        )
    return core


def _factor(name: str, value: Any) -> float:
    if not (isinstance(value, Real) or hasattr(value, "__float__")):
        raise UsageError(f"{name} must be a number, but is {value!r}.")
    return float(value)


def _splits(given: Any) -> list[int]:
    counts = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(counts, Sequence) or not counts:
        raise UsageError(f"splits must have a count for each rank, but is {counts!r}.")
    return [whole_number("each of splits", count, least=0, below=2**48) for count in counts]


def submit(
    kind: Kind,
    operands: Sequence[Operand],
    name: str | None,
    process_set: ProcessSet,
    finish: Callable[[_core.Operation], Any],
    memory: object = None,
    *,
    op: int = Reduction.Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root_rank: int = 0,
    splits: Any = None,
    blocking: bool = False,
) -> int:
    """Starts an operation and returns its handle. Any thread may call this, and it never blocks.

    `memory` is kept for as long as the operands may be touched, and `finish` makes the result of
    `synchronize`. With `blocking`, the caller goes there at once, so no other thread is woken.
    """
    core = _core_of(process_set)
    if name is not None and not isinstance(name, str):
        raise UsageError(f"name must be a string, but is {name!r}.")
    operation = core.submit(
        kind,
        name or "",
        operands,
        reduction(op),
        prescale if type(prescale) is float else _factor("prescale_factor", prescale),
        postscale if type(postscale) is float else _factor("postscale_factor", postscale),
        whole_number("root_rank", root_rank, least=0) if kind is Kind.BROADCAST else 0,
        () if splits is None else _splits(splits),
        blocking,
    )
    handle = next(_handles)
    _pending[handle] = _Pending(core, operation, finish, memory)
    return handle


def _find(handle: int) -> _Pending:
    if isinstance(handle, int):
        if (pending := _pending.get(handle)) is not None:
            return pending
        if 0 < handle < _oldest_handle:
            raise HorovodInternalError(f"the handle {handle} is from before the last init().")
    raise UsageError(f"{handle!r} is no handle, or has been synchronized already.")


def poll(handle: int) -> bool:
    """Whether the operation has ended, so that `synchronize` would not wait."""
    pending = _find(handle)
    return pending.core.poll(pending.operation)


def synchronize(handle: int) -> Any:
    """Waits for the operation and returns its result. That uses the handle up."""
    pending = _find(handle)
    try:
        pending.core.wait(pending.operation)
    except (JobFailed, MismatchError) as error:
        raise HorovodInternalError(str(error)) from None
    finally:
        if pending.operation.done:  # After Ctrl-C it goes on, and needs its memory.
            _pending.pop(handle, None)
    return pending.finish(pending.operation)


def run_all(waits: Iterable[Callable[[], object]]) -> None:
    """Leaves no operation in flight behind one that has failed, and then raises the first error."""
    errors = []
    for wait in waits:
        try:
            wait()
        except HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def forget_all() -> None:
    """Drops every handle. All process sets must have been closed."""
    global _oldest_handle
    _oldest_handle = next(_handles)
    _pending.clear()
