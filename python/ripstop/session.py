"""This process's part in a job: one session, shared by all of the script's Jobs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ripstop import _core
from ripstop.connection import Connections
from ripstop.errors import StepVoided
from ripstop.launchers import torchrun
from ripstop.tensors import Outgoing
from ripstop.text_files import encodable
from ripstop.transport import Transport
from ripstop.weights import tensors_of

if TYPE_CHECKING:
    from ripstop.job import Job

_current: Session | None = None


def current() -> Session:
    """The agent's session under `ripstop run`. In plain Python it starts a run if none is going."""
    global _current
    if _current is None or _current.is_over():
        from ripstop.standalone import StandaloneSession  # It builds on this module.

        _current = StandaloneSession()
    return _current


def begin(session: Session) -> None:
    global _current
    _current = session


def under_agent() -> bool:
    return type(_current) is Session


def has_peers() -> bool:
    """Whether other processes may be running this script too."""
    return under_agent() or torchrun.started_this()


def is_leader() -> bool:
    """True on one live worker, and never on one that is catching up.

    Use it for what should happen once, such as printing, and never for what changes the state.
    """
    return torchrun.rank() == 0 if _current is None else _current.leads()


class Session:
    def __init__(self, worker: _core.Worker, directory: Path) -> None:
        self.directory = directory.absolute()
        self.worker = worker
        self.in_loop = False
        self._pid = os.getpid()
        self._job: Job | None = None  # The last that trained.
        self._in_pass = False
        self.connections = Connections()
        worker.set_transport(Transport(self.connections))

    def state_environment(self, device_kind: str) -> None:
        build = {
            "PyTorch": str(torch.__version__),
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "device": device_kind,
        }
        self.worker.set_environment(list(build.items()))

    def scratch_file(self, name: str) -> Path:
        """A place in the run folder for a file of this launch alone."""
        folder = self.directory / self.worker.scratch
        folder.mkdir(exist_ok=True)
        return folder / name

    def spread_file(self, path: Path) -> None:
        """Copies a text file of the run folder to the other hosts' folders, in the background."""
        if self.worker.networked:
            self.worker.export_file(str(path.relative_to(self.directory)), path.read_text())

    def apply_threads(self) -> None:
        """Not before the first call: the set-up must round alike on first and later workers."""
        if (threads := self.worker.threads) is not None:
            torch.set_num_threads(threads)

    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def is_over(self) -> bool:
        return False

    def leads(self) -> bool:
        return self.in_own_process() and self.worker.is_leader()

    @contextmanager
    def training(self, job: Job) -> Iterator[None]:
        """Surrounds a call to `steps`."""
        self._job, self.in_loop = job, True
        try:
            yield
        finally:
            self.in_loop = False

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Surrounds a pass over micro-batches. One that an exception leaves never ends."""
        self._in_pass = True
        try:
            yield
        except StepVoided:
            self._in_pass = False
            raise
        self._in_pass = False

    def note_exception(self, error: BaseException) -> None:
        """Hears of an exception on its way to the script. An agent's worker catches it there."""

    def export(self, name: str, state_dict: Mapping[str, Any]) -> None:
        """On the leader, writes `name`.safetensors into the run folder."""
        if self.leads():
            tensors = Outgoing(tensors_of(state_dict))
            self.worker.export_tensors(name, (tensors.raw, [("format", "pt")]))

    def finish(self) -> _core.Outcome | None:
        """The script has come to its end."""
        self._close_loop()
        self.worker.settle()
        if self._job is not None and not self._in_pass:
            self.export("final", self._job._carried.model.state_dict())
        return self.worker.finish()

    def fail(self, kind: _core.FaultKind, summary: str, details: str = "") -> _core.Outcome | None:
        """The script cannot go on."""
        job = self._job if self.worker.can_save_on_fault else None
        last_good = job._last_good_state() if job else None
        return self.worker.fail(kind, encodable(summary), encodable(details), last_good)

    def _close_loop(self) -> None:
        if self._job is not None:
            self._job._close_loop()
