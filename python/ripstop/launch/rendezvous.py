"""How a rank learns its place and meets the others, whichever launcher has started it."""

import atexit
import itertools
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

from ripstop import _core
from ripstop.errors import JobFailed, RipstopError, UsageError
from ripstop.launch import boards

TIMEOUT_VARIABLE = "HOROVOD_START_TIMEOUT"
_DEFAULT_TIMEOUT_S = 300
_RETRY_S = 0.02


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes:
        """Waits until some rank has set the key. Raises JobFailed once a rank has left."""


@dataclass(frozen=True)
class Meeting:
    """One generation of the ranks. Its store begins empty, and lasts until the next `meet`."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    address: str
    """The IP address at which the others reach this rank."""
    store: Store
    _rounds: Iterator[int] = field(default_factory=itertools.count, repr=False)

    def all_gather(self, note: str) -> list[str]:
        """Every rank's note, by rank. All call this in the same order."""
        number = next(self._rounds)
        self.store.set(f"{number}/{self.rank}", note.encode())
        return [self.store.get(f"{number}/{rank}").decode() for rank in range(self.size)]

    def torch_store(self) -> Any:
        """For one Gloo group. The caller keeps it while the group forms."""
        from ripstop.launch.torch_store import TorchStore

        return TorchStore(self.store)


class _OwnStore(dict[str, bytes]):
    def set(self, key: str, value: bytes, /) -> None:
        self[key] = value

    def get(self, key: str, /) -> bytes:  # type: ignore[override]
        return self[key]


@dataclass(frozen=True)
class _SharedStore:
    guest: _core.Guest
    timeout: timedelta

    def set(self, key: str, value: bytes, /) -> None:
        self.guest.set(key, value)

    def get(self, key: str, /) -> bytes:
        return self.guest.get(key, self.timeout)


_guest: _core.Guest | None = None
_venue: _core.Venue | None = None


def launched() -> bool:
    """Whether some launcher has given this process a rank."""
    return "RIPSTOP_LAUNCH_ADDRESS" in os.environ or _core.find_foreign_rank() is not None


def meet() -> Meeting:
    """Waits until all ranks have called this. Raises JobFailed, or Dismissed in an elastic job."""
    global _guest
    environment = os.environ
    if "RIPSTOP_LAUNCH_ADDRESS" in environment:
        address, token = environment["RIPSTOP_LAUNCH_ADDRESS"], environment["RIPSTOP_LAUNCH_TOKEN"]
        _guest = _guest or _core.Guest(address, token)
        if not _is_elastic():
            rank, size = int(environment["HOROVOD_RANK"]), int(environment["HOROVOD_SIZE"])
            return _take_seat(_guest, rank, size, environment["RIPSTOP_LAUNCH_HOST"])
        meeting = _take_seat(_guest, int(environment["RIPSTOP_LAUNCH_WORKER"]), 0, "")
        for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
            environment[f"HOROVOD_{name.upper()}"] = str(getattr(meeting, name))
        return meeting
    if "RIPSTOP_WORKER" in environment:
        warnings.warn(
            "under `ripstop run`, each worker is rank 0 of a job of its own. Start this script "
            "with `ripstop launch -np N`.",
            stacklevel=1,
        )
    elif (task := _core.find_foreign_rank()) is not None and task.size > 1:
        return _take_seat(_guest, task.rank, task.size, task.host) if _guest else _meet_first(task)
    return Meeting(0, 1, 0, 1, 0, 1, "127.0.0.1", _OwnStore())


def elastic_link() -> _core.Guest | None:
    """To the supervisor of an elastic job, after the first `meet`."""
    return _guest if _is_elastic() else None


def _is_elastic() -> bool:
    return "RIPSTOP_LAUNCH_ADDRESS" in os.environ and os.environ.get("HOROVOD_ELASTIC") == "1"


def _take_seat(guest: _core.Guest, identity: int, size: int, host: str) -> Meeting:
    timeout = _timeout()
    return Meeting(*guest.meet(identity, size, host, timeout), _SharedStore(guest, timeout))


def _meet_first(task: _core.ForeignRank) -> Meeting:
    """Rank 0 serves the rendezvous. Until the others find it, they may find an earlier job's."""
    global _guest, _venue
    timeout_s = _timeout().total_seconds()
    deadline = time.monotonic() + timeout_s
    board = boards.board_for(task)
    if task.rank == 0:
        _venue = board.open_venue()
    problem = board.advice
    try:
        while time.monotonic() < deadline:
            if card := board.read():
                try:
                    _guest = _core.Guest(*card)
                    return _take_seat(_guest, task.rank, task.size, task.host)
                except (JobFailed, UsageError):
                    raise
                except RipstopError as error:
                    _guest, problem = None, str(error)
            time.sleep(_RETRY_S)
    finally:
        if task.rank == 0:
            board.clear()
    raise JobFailed(f"rank {task.rank} has not found rank 0 within {timeout_s:g} s: {problem}")


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_S
    try:
        if 0 < float(text) <= 1e9:
            return timedelta(seconds=float(text))
    except ValueError:
        pass
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds, but is {text!r}.")


def _close() -> None:
    """Lets the links send what they still have."""
    global _guest, _venue
    _guest = _venue = None


def _forget() -> None:
    """A forked child has the links' sockets, but not their threads. So it must not end them."""
    for link in (_guest, _venue):
        if link is not None:
            _core.keep_for_ever(link)
    _close()


atexit.register(_close)
os.register_at_fork(after_in_child=_forget)
