"""Collectives of Python objects, which travel as pickles between the ranks of one job."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np

from ripstop.compat.horovod.common import arrays, runtime
from ripstop.compat.horovod.common.operations import Kind, synchronize
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the `obj` of `root_rank` on every rank."""

    def broadcast(array: Any) -> Any:
        options = {"root_rank": root_rank, "blocking": True}
        return synchronize(arrays.submit(Kind.BROADCAST, [array], name, process_set, **options))[0]

    name = name or "an object"
    if runtime.current().meeting.rank != root_rank:
        return pickle.loads(broadcast(np.empty(broadcast(np.int64(0)), np.uint8)))
    data = np.frombuffer(cloudpickle.dumps(obj), np.uint8)
    broadcast(np.int64(data.size))
    broadcast(data)
    return obj


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every rank's `obj`, in the order of the ranks."""
    own = np.frombuffer(cloudpickle.dumps(obj), np.uint8)
    name = name or "an object"
    (data,) = synchronize(arrays.submit(Kind.ALLGATHER, [own], name, process_set, blocking=True))
    pickles = io.BytesIO(data)
    objects = []
    while pickles.tell() < data.size:
        objects.append(pickle.load(pickles))
    return objects
