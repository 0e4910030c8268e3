"""What exists between `init` and `shutdown`: this process's place, and its process sets."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ripstop import _core
from ripstop.compat.horovod.common.settings import Settings
from ripstop.errors import JobFailed, UsageError
from ripstop.host_identity import host_identity
from ripstop.launch.rendezvous import Meeting


@dataclass
class Registration:
    ranks: list[int]
    core: _core.ProcessSet | None
    """None on the ranks that are no members."""
    cleanup: ExitStack


class Runtime:
    def __init__(self, meeting: Meeting, settings: Settings) -> None:
        self.meeting = meeting
        self.settings = settings
        self.timeline = _core.Timeline()
        self.sets: dict[int, Registration] = {}
        self._pid = os.getpid()
        notes = meeting.all_gather(json.dumps([host_identity(), meeting.local_size]))
        self._hosts, local_sizes = zip(*map(json.loads, notes), strict=True)
        self.is_homogeneous = len(set(local_sizes)) == 1
        self._gloo: Any = None
        if len(set(self._hosts)) > 1:
            from ripstop.connection import gloo_group

            store = meeting.torch_store()
            try:
                self._gloo = gloo_group(store, meeting.rank, meeting.size, meeting.address)
            except RuntimeError as error:
                raise JobFailed(f"cannot connect the hosts. Gloo says: {error}") from None

    def form(self, ranks: list[int], all_gather: Callable[[str], Sequence[str]]) -> int:
        """Makes a process set and returns its number. All ranks of the job call this together."""
        number = min(set(range(len(self.sets) + 1)) - set(self.sets))
        rank, settings = self.meeting.rank, self.settings
        spans_hosts = rank in ranks and len({self._hosts[member] for member in ranks}) > 1
        address = self.meeting.address if spans_hosts else None
        entrance = _core.Entrance(
            rank, self._hosts[rank], address, settings.fusion_bytes, settings.cache_slots
        )
        notes = all_gather(entrance.card.hex())
        core = wire = None
        with ExitStack() as cleanup:
            if spans_hosts:
                from ripstop.named_wire import Wire

                wire = Wire(self._gloo, ranks, tag=number)
                cleanup.callback(wire.close)
            if rank in ranks:
                cards = [bytes.fromhex(notes[member]) for member in ranks]
                limits_s = settings.stall_report_s, settings.stall_timeout_s
                core = _core.ProcessSet(entrance, cards, wire, *limits_s, self.timeline)
                cleanup.callback(core.close)
            self.sets[number] = Registration(ranks, core, cleanup.pop_all())
        return number

    def dissolve(self, number: int) -> None:
        self.sets.pop(number).cleanup.close()

    def close(self) -> None:
        if os.getpid() != self._pid:
            _inherited.append(self)  # A forked child must not run the destructors of its threads.
            return
        for number in reversed(list(self.sets)):
            self.dissolve(number)
        self._gloo = None
        self.timeline.stop()


active: Runtime | None = None
_inherited: list[Runtime] = []


def current() -> Runtime:
    if active is None:
        raise UsageError("Horovod has not been initialized; use hvd.init().")
    return active


def abort(reason: str) -> None:
    """Fails every present and later operation, on all ranks. Any thread may call this."""
    for registration in list(active.sets.values()) if active else []:
        if registration.core is not None:
            registration.core.abort(reason)
