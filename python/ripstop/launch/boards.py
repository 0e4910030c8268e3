"""How ranks that torchrun, mpirun or srun has started find rank 0."""

import hashlib
import json
import os
import socket
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from ripstop import _core, runs
from ripstop.errors import UsageError
from ripstop.launchers import meeting

RENDEZVOUS_VARIABLE = "RIPSTOP_RENDEZVOUS"

Card = tuple[str, str]
"""HOST:PORT and the token."""


class Board(ABC):
    """Where rank 0 leaves its card."""

    advice = "it has not called init."
    """For a rank that finds no card."""

    def __init__(self, host: str | None) -> None:
        """`host` is rank 0's as the others know it, or None if all are on one machine."""
        self._host = host

    def open_venue(self) -> _core.Venue:
        token = meeting.new_token()
        venue = _core.Venue(":0" if self._host else "127.0.0.1:0", token)
        self.write((meeting.endpoint(self._host or "127.0.0.1", venue.port), token))
        return venue

    @abstractmethod
    def write(self, card: Card) -> None: ...

    @abstractmethod
    def read(self) -> Card | None: ...

    @abstractmethod
    def clear(self) -> None: ...


class _Known(Board):
    """The user has told every rank."""

    def __init__(self) -> None:
        if not (token := os.environ.get(runs.TOKEN_VARIABLE)):
            raise UsageError(f"{RENDEZVOUS_VARIABLE} needs the job's secret in RIPSTOP_TOKEN.")
        self._card = os.environ[RENDEZVOUS_VARIABLE], token

    def open_venue(self) -> _core.Venue:
        return _core.Venue(*self._card)

    def write(self, card: Card) -> None:
        self._card = card

    def read(self) -> Card:
        return self._card

    def clear(self) -> None:
        pass


class _File(Board):
    """A file that only the user can read. Several hosts need a home that they share."""

    def __init__(self, job: bytes, one_host: bool) -> None:
        super().__init__(None if one_host else os.environ.get("MASTER_ADDR", socket.gethostname()))
        name = hashlib.sha256(b"%d %s" % (os.geteuid(), job)).hexdigest()[:24]
        self._path = Path(tempfile.gettempdir() if one_host else runs.home(), f"ripstop-{name}")
        self._shared = not one_host
        if self._shared:
            self.advice = (
                f"it has not called init, or its host does not share {self._path.parent}. Then "
                f"give every rank {RENDEZVOUS_VARIABLE}=HOST:PORT of rank 0, and RIPSTOP_TOKEN."
            )

    def write(self, card: Card) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as draft:
                json.dump(card, draft)
            os.replace(draft.name, self._path)
        except OSError as error:
            raise UsageError(
                f"cannot write {self._path} for the other ranks: {error.strerror}. Give every rank "
                f"{RENDEZVOUS_VARIABLE}=HOST:PORT of rank 0, and RIPSTOP_TOKEN."
            ) from None

    def read(self) -> Card | None:
        with suppress(OSError, ValueError):
            if self._shared:
                os.listdir(self._path.parent)  # Or NFS remembers that the file is missing.
            with open(self._path) as file:
                if os.fstat(file.fileno()).st_uid == os.geteuid():
                    endpoint, token = json.load(file)
                    return endpoint, token
        return None

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)


class _TorchStore(Board):
    _store: Any = None  # Rank 0 may be its server, so it is kept.

    def __init__(self, one_host: bool) -> None:
        from torch.distributed.rendezvous import rendezvous

        super().__init__(None if one_host else os.environ["MASTER_ADDR"])
        if _TorchStore._store is None:
            _TorchStore._store = next(rendezvous("env://"))[0]
        self._key = f"ripstop/card/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def write(self, card: Card) -> None:
        self._store.set(self._key, json.dumps(card))

    def read(self) -> Card | None:
        if not self._store.check([self._key]):
            return None
        endpoint, token = json.loads(self._store.get(self._key))
        return endpoint, token

    def clear(self) -> None:
        pass  # Another rank may be between `check` and `get`.


def board_for(task: _core.ForeignRank) -> Board:
    if RENDEZVOUS_VARIABLE in os.environ:
        return _Known()
    return _TorchStore(task.one_host) if task.job is None else _File(task.job, task.one_host)
