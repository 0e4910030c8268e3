"""Gloo's sends and receives. Unlike its collectives, they show which rank has failed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from ripstop.backend.transport import Transfer
from ripstop.errors import JobFailed, UsageError

_COLLECTIVE_TAG = 0
_TAG_LIMIT = 2**31 - 1


@dataclass
class _GlooTransfer:
    work: dist.Work
    what: str
    source: int | None

    def settled(self) -> bool:
        return self.work.is_completed()

    def finish(self, timeout_s: float) -> int:
        try:
            self.work.wait(timedelta(seconds=max(timeout_s, 0.001)))  # Zero would be no limit.
        except RuntimeError as error:
            raise _failure(self.what, error) from None
        return self.work._source_rank() if self.source is None else self.source


def _failure(what: str, error: RuntimeError) -> JobFailed:
    return JobFailed(f"cannot {what}, which has died, left or timed out. Gloo says: {error}")


def _bytes(data: Tensor) -> list[Tensor]:
    return [data.as_strided((data.numel(),), (1,)).view(torch.uint8)]


class Wire:
    def __init__(self, store: Store, rank: int, names: Sequence[int], timeout: timedelta) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, len(names), timeout)
        self._rank = rank
        self._names = names

    def exchange(
        self, timeout_s: float, inputs: Mapping[int, Tensor], outputs: Mapping[int, Tensor]
    ) -> None:
        """Sends `inputs` to the ranks that are their keys, and receives `outputs` likewise."""
        transfers = [
            start(data, peer, _COLLECTIVE_TAG)
            for start, pieces in ((self._receive, outputs), (self._send, inputs))
            for peer, data in pieces.items()
            if data.numel()
        ]
        for transfer in transfers:
            transfer.finish(timeout_s)

    def send(self, data: Tensor, peer: int, tag: int) -> Transfer:
        return self._send(data, peer, self._user_tag(peer, tag))

    def receive(self, data: Tensor, peer: int | None, tag: int) -> Transfer:
        return self._receive(data, peer, self._user_tag(peer, tag))

    def _user_tag(self, peer: int | None, tag: int) -> int:
        if peer is not None and (peer == self._rank or not 0 <= peer < len(self._names)):
            raise UsageError(
                f"rank {self._rank} of a group of {len(self._names)} has no peer {peer}."
            )
        if not 0 <= tag < _TAG_LIMIT:
            raise UsageError(f"a tag must be from 0 to {_TAG_LIMIT - 1}, but is {tag}.")
        return tag + 1

    def _send(self, data: Tensor, peer: int, tag: int) -> Transfer:
        what = f"send to rank {self._names[peer]}"
        try:
            return _GlooTransfer(self._gloo.send(_bytes(data), peer, tag), what, self._rank)
        except RuntimeError as error:
            raise _failure(what, error) from None

    def _receive(self, data: Tensor, peer: int | None, tag: int) -> Transfer:
        what = "receive from " + ("any rank" if peer is None else f"rank {self._names[peer]}")
        try:
            if peer is None:
                return _GlooTransfer(self._gloo.recv_anysource(_bytes(data), tag), what, None)
            return _GlooTransfer(self._gloo.recv(_bytes(data), peer, tag), what, peer)
        except RuntimeError as error:
            raise _failure(what, error) from None
