"""The core's `Transport`: the hosts' sums go from shared memory to shared memory through Gloo."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ripstop import _core
from ripstop.connection import Connections, TransferError
from ripstop.tensors import memory_at

Parcel = tuple[int, int, int]
"""A rank, an address and a size."""


class Transport:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def all_to_all(
        self,
        party: _core.Party,
        outgoing: Sequence[Parcel],
        incoming: Sequence[Parcel],
        lease: _core.Lease,
    ) -> str | None:
        # The task holds the lease. Sends and receives, unlike a collective, need no packing.
        def task(group: Any, _lease: _core.Lease = lease) -> None:
            for rank, work in [*_begin(group.recv, incoming), *_begin(group.send, outgoing)]:
                try:
                    work.wait()
                except RuntimeError as error:
                    raise TransferError(error, rank) from None

        return self._connections.use(party, lambda connection: connection.run(party, task), None)


def _begin(operation: Callable[..., Any], parcels: Sequence[Parcel]) -> Iterator[tuple[int, Any]]:
    tags: Counter[int] = Counter()
    for rank, address, size in parcels:
        tags[rank] += 1
        data = torch.frombuffer(memory_at(address, size), dtype=torch.uint8)
        try:
            yield rank, operation([data], rank, tags[rank])
        except RuntimeError as error:
            raise TransferError(error, rank) from None
