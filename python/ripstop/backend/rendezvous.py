"""How the ranks of a group find each other, and learn who shares a host."""

import json
from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store

from ripstop import _core
from ripstop.backend.hosts import Hosts
from ripstop.backend.local import Local
from ripstop.backend.transport import Transport
from ripstop.backend.wire import Wire
from ripstop.errors import JobFailed
from ripstop.host_identity import host_identity


def connect(store: Store, rank: int, names: Sequence[int], timeout: timedelta) -> Transport:
    """Waits for all ranks. `names` are their ranks in the whole job, by which errors call them."""
    timeout_s = timeout.total_seconds()
    doorway = _core.Doorway()
    keys = [f"ripstop/{peer}" for peer in range(len(names))]
    store.set(keys[rank], json.dumps([host_identity(), doorway.address]))
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        absent = [name for name, key in zip(names, keys, strict=True) if not store.check([key])]
        who = ", ".join(f"rank {name}" for name in absent) or "a rank"
        raise JobFailed(f"{who} did not join the group within {timeout_s:g} s.") from error
    places, addresses = zip(*(json.loads(store.get(key)) for key in keys), strict=True)

    hosts: dict[str, list[int]] = {}
    for peer, place in enumerate(places):
        hosts.setdefault(place, []).append(peer)
    near = hosts[places[rank]]
    members = [(addresses[peer], names[peer]) for peer in near]
    local = Local(_core.Group(doorway, members, near.index(rank), timeout_s), near.index(rank))
    transport: Transport = local
    if len(hosts) > 1:
        wire = Wire(PrefixStore(addresses[0], store), rank, names, timeout)
        transport = Hosts(local, wire, list(hosts.values()), rank, names)

    # The store can outlive the group, as under torchrun, and a later group may get the same keys.
    nothing = [None] * len(names)
    transport.all_to_all("the start of the group", timeout_s, nothing, nothing)
    store.delete_key(keys[rank])
    transport.all_to_all("the start of the group", timeout_s, nothing, nothing)
    return transport
