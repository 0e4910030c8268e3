"""Ranks that torchrun, mpirun or srun has started: who they are, and how they find rank 0."""

import hashlib
import json
import os
import socket
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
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

    def __init__(self, job: str, one_host: bool) -> None:
        super().__init__(None if one_host else os.environ.get("MASTER_ADDR", socket.gethostname()))
        name = hashlib.sha256(os.fsencode(f"{os.geteuid()} {job}")).hexdigest()[:24]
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


@dataclass(frozen=True)
class Task:
    rank: int
    size: int
    host: str
    """Equal for the ranks of one host."""
    one_host: bool
    job: str | None
    """Tells this job from any other that runs now. None if the ranks have torch's store."""

    def board(self) -> Board:
        if RENDEZVOUS_VARIABLE in os.environ:
            return _Known()
        return _TorchStore(self.one_host) if self.job is None else _File(self.job, self.one_host)


def find() -> Task | None:
    """The innermost launcher decides: each of these can run under the ones after it."""
    variables = os.environ
    host = socket.gethostname()
    # A pod or a batch script may set these for a world of one, and then start mpirun.
    is_inherited = variables.get("WORLD_SIZE") == "1" and "TORCHELASTIC_RUN_ID" not in variables
    torchs = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if not is_inherited and all(name in variables for name in torchs):
        rank, size = _rank_and_size("RANK", "WORLD_SIZE")
        one_host = variables.get("LOCAL_WORLD_SIZE") == str(size)
        return Task(rank, size, variables.get("GROUP_RANK", host), one_host, None)
    if "OMPI_COMM_WORLD_RANK" in variables:
        rank, size = _rank_and_size("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        one_host = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE", str(size)) == str(size)
        job = _values("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
        return Task(rank, size, host, one_host, job)
    if "MPI_LOCALNRANKS" in variables:  # MPICH's and Intel's mpirun, which name no job.
        rank, size = _rank_and_size("PMI_RANK", "PMI_SIZE")
        one_host = variables["MPI_LOCALNRANKS"] == str(size)
        job = _values("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID") + os.getcwd()
        return Task(rank, size, host, one_host, str(os.getppid()) if one_host else job)
    if "SLURM_PROCID" in variables:
        from ripstop.launchers import slurm

        if slurm.started_this():
            rank, size = _rank_and_size("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
            one_host = variables.get("SLURM_STEP_NUM_NODES", "1") == "1"
            job = _values("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
            return Task(rank, size, variables.get("SLURM_NODEID", host), one_host, job)
    if "HOROVOD_RANK" in variables:  # Tools that start ranks as horovodrun would.
        rank, size = _rank_and_size("HOROVOD_RANK", "HOROVOD_SIZE")
        one_host = variables.get("HOROVOD_LOCAL_SIZE", str(size)) == str(size)
        job = _values("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT")
        return Task(rank, size, host, one_host, job.strip() or str(os.getppid()))
    return None


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size) < 2**31):
        raise UsageError(f"{rank_name}={rank!r} is no rank among {size_name}={size!r}.")
    return int(rank), int(size)


def _values(*names: str) -> str:
    return " ".join(os.environ.get(name, "") for name in names)
