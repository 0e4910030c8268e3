"""The core's `Transport`: the hosts' sums, and messages between their stages, go through Gloo."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ripstop import _core
from ripstop.connection import Connection, Connections, TransferError
from ripstop.tensors import memory_at

Parcel = tuple[int, int, int]
"""A rank, an address and a size."""


class Transport:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._stages = Connections()

    def all_to_all(
        self,
        party: _core.Party,
        outgoing: Sequence[Parcel],
        incoming: Sequence[Parcel],
        lease: _core.Lease,
    ) -> str | None:
        # The task holds the lease. Sends and receives, unlike a collective, need no packing.
        def task(group: Any, _lease: _core.Lease = lease) -> None:
            _finish([*_begin(group.recv, incoming), *_begin(group.send, outgoing)])

        return self._connections.use(party, lambda connection: connection.run(party, task), None)

    def connect(self, party: _core.Party) -> str | None:
        return self._stages.use(party, lambda connection: None, None)

    def send(self, party: _core.Party, parcel: Parcel, lease: _core.Lease) -> str | None:
        def action(connection: Connection) -> None:
            def task(group: Any) -> None:
                [(_, work)] = _begin(group.send, [parcel])
                connection.see_through(work, lease)

            connection.run(party, task)

        return self._stages.use(party, action, None)

    def receive(self, party: _core.Party, parcel: Parcel, lease: _core.Lease) -> str | None:
        def task(group: Any, _lease: _core.Lease = lease) -> None:
            _finish(_begin(group.recv, [parcel]))

        return self._stages.use(party, lambda connection: connection.run(party, task), None)


def _finish(transfers: Iterable[tuple[int, Any]]) -> None:
    for rank, work in transfers:
        try:
            work.wait()
        except RuntimeError as error:
            raise TransferError(error, rank) from None


def _begin(operation: Callable[..., Any], parcels: Sequence[Parcel]) -> Iterator[tuple[int, Any]]:
    tags: Counter[int] = Counter()
    for rank, address, size in parcels:
        tags[rank] += 1
        data = torch.frombuffer(memory_at(address, size), dtype=torch.uint8)
        try:
            yield rank, operation([data], rank, tags[rank])
        except RuntimeError as error:
            raise TransferError(error, rank) from None
