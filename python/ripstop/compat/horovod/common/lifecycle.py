"""`init` and `shutdown`, and the making and removing of process sets."""

import atexit
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ripstop.compat.horovod.common import operations, runtime, settings
from ripstop.compat.horovod.common.exceptions import HorovodInternalError
from ripstop.compat.horovod.common.objects import allgather_object
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set
from ripstop.compat.notices import no_effect
from ripstop.errors import JobFailed, MismatchError, UsageError
from ripstop.launch.rendezvous import meet

_AllGather = Callable[[str], Sequence[str]]

_given_to_init: list[ProcessSet] = []
_registered: list[ProcessSet] = []


@contextmanager
def _as_internal_error() -> Iterator[None]:
    try:
        yield
    except (JobFailed, MismatchError) as error:
        raise HorovodInternalError(str(error)) from None


def _as_process_set(given: ProcessSet | Iterable[int]) -> ProcessSet:
    return given if isinstance(given, ProcessSet) else ProcessSet(given)


def _require_agreement(what: str, value: object, all_gather: _AllGather) -> None:
    values = all_gather(json.dumps(value))
    for rank, other in enumerate(values):
        if other != values[0]:
            raise HorovodInternalError(
                f"the ranks disagree on {what}: {values[0]} on rank 0; {other} on rank {rank}."
            )


def _register(active: runtime.Runtime, process_set: ProcessSet, all_gather: _AllGather) -> None:
    ranks, size = process_set.ranks, active.meeting.size
    if not ranks or ranks[-1] >= size:
        raise UsageError(f"a process set needs some of the ranks 0 to {size - 1}, but has {ranks}.")
    if any(other.ranks == ranks for other in active.sets.values()):
        raise UsageError(f"there is a process set of the ranks {ranks} already. Use that one.")
    process_set.process_set_id = active.form(ranks, all_gather)
    _registered.append(process_set)


def _check_comm(comm: Any, size: int) -> None:
    if comm is None or comm == []:
        return
    count = comm.Get_size() if hasattr(comm, "Get_size") else None
    if count != size and comm != list(range(size)):
        raise UsageError(
            f"comm must be all {size} ranks, but is {comm!r}. For some of them, use a ProcessSet."
        )
    no_effect("comm", "all ranks of the job take part")


def init(
    comm: Any = None, process_sets: Iterable[ProcessSet | Iterable[int]] | str | None = None
) -> None:
    """Waits for the other ranks. It does nothing if it has been called since the last `shutdown`.

    Without `process_sets`, those of the previous call are made again. More can always be added.
    """
    if runtime.active is not None:
        return
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise UsageError(f"process_sets must be a list or 'dynamic', but is {process_sets!r}.")
    wanted = _given_to_init
    if process_sets is not None:
        given = [] if isinstance(process_sets, str) else map(_as_process_set, process_sets)
        wanted = [each for each in given if each is not global_process_set]
    chosen = settings.read()
    operations.forget_all()
    try:
        with _as_internal_error():
            meeting = meet()
            _check_comm(comm, meeting.size)
            runtime.active = active = runtime.Runtime(meeting, chosen)
            global_process_set.ranks = list(range(meeting.size))
            _require_agreement("process_sets", [each.ranks for each in wanted], meeting.all_gather)
            _register(active, global_process_set, meeting.all_gather)
            for process_set in wanted:
                if process_set.ranks == global_process_set.ranks:
                    process_set.process_set_id = 0
                    _registered.append(process_set)
                else:
                    _register(active, process_set, meeting.all_gather)
        if chosen.timeline and meeting.rank == 0:
            active.timeline.start(Path(chosen.timeline), chosen.mark_cycles)
    except BaseException:
        shutdown()
        raise
    _given_to_init[:] = wanted
    atexit.unregister(shutdown)
    atexit.register(shutdown)


def shutdown() -> None:
    """Leaves the job without waiting for anybody. Operations that have not ended fail."""
    active, runtime.active = runtime.active, None
    while _registered:
        _registered.pop().process_set_id = None
    if active is not None:
        active.close()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """All ranks must call this, members or not."""
    process_set = _as_process_set(process_set)
    all_gather = partial(allgather_object, name="add_process_set")
    _require_agreement("the process set to add", process_set.ranks, all_gather)
    with _as_internal_error():
        _register(runtime.current(), process_set, all_gather)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks must call this. Returns False for the global set and for one that is not there."""
    active = runtime.current()
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a ProcessSet, but is {process_set!r}.")
    number = process_set.process_set_id
    if not number:
        return False
    all_gather = partial(allgather_object, name="remove_process_set")
    _require_agreement("the process set to remove", process_set.ranks, all_gather)
    active.dissolve(number)
    process_set.process_set_id = None
    _registered.remove(process_set)
    if process_set in _given_to_init:
        _given_to_init.remove(process_set)
    return True
