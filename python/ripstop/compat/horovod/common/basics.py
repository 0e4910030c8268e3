"""The names that every framework's package has."""

import os
from pathlib import Path

from ripstop.compat.horovod.common import operations, runtime
from ripstop.compat.horovod.common.exceptions import HorovodInternalError
from ripstop.compat.horovod.common.lifecycle import (
    add_process_set,
    init,
    remove_process_set,
    shutdown,
)
from ripstop.compat.horovod.common.operations import Kind, Reduction
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set
from ripstop.compat.notices import no_effect

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "barrier",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

Average = Reduction.Average
Sum = Reduction.Sum
Adasum = Reduction.Adasum
Min = Reduction.Min
Max = Reduction.Max
Product = Reduction.Product


def is_initialized() -> bool:
    return runtime.active is not None


def rank() -> int:
    return runtime.current().meeting.rank


def size() -> int:
    return runtime.current().meeting.size


def local_rank() -> int:
    """This process's place among those of its host."""
    return runtime.current().meeting.local_rank


def local_size() -> int:
    return runtime.current().meeting.local_size


def cross_rank() -> int:
    """This process's place among those with the same local rank."""
    return runtime.current().meeting.cross_rank


def cross_size() -> int:
    return runtime.current().meeting.cross_size


def is_homogeneous() -> bool:
    """Whether every host has as many ranks."""
    return runtime.current().is_homogeneous


def _yes() -> bool:
    return True


def _no() -> bool:
    return False


gloo_built = gloo_enabled = _yes
mpi_built = mpi_enabled = nccl_built = ddl_built = ccl_built = cuda_built = rocm_built = _no
# Scripts ask this before they use mpi4py themselves. Nothing here can get in its way.
mpi_threads_supported = _yes


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every rank of the set has called this."""
    operations.synchronize(
        operations.submit(Kind.BARRIER, (), None, process_set, lambda _: None, blocking=True)
    )


def join(device: int = -1) -> int:
    """Stands in for this rank in the others' operations until all have called this.

    Returns the rank that was last.
    """
    if device != -1:
        no_effect("the device of join", "its zeros are made on the host")
    handle = operations.submit(
        Kind.JOIN, (), None, global_process_set, lambda joined: joined.last_rank, blocking=True
    )
    last: int = operations.synchronize(handle)
    return last


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Makes rank 0 write a Chrome trace of its operations."""
    if rank() == 0:
        runtime.current().timeline.start(Path(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    runtime.current().timeline.stop()
