"""A script under `torchrun`: each process is a host with one worker, and rank 0 the first."""

import os
import socket
from datetime import timedelta
from pathlib import Path

from torch.distributed.rendezvous import rendezvous

from ripstop import _core, devices, runs
from ripstop.errors import UsageError
from ripstop.launchers import meeting
from ripstop.launchers.agent import PATIENT_JOIN

_runs_begun = 0
_stores: list[object] = []  # Under `ripstop launch`, rank 0's is the server.


def started_this() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "MASTER_ADDR" in os.environ


def rank() -> int:
    """0 without torchrun."""
    return int(os.environ["RANK"]) if started_this() else 0


def configure(settings: _core.RunSettings) -> None:
    """Agrees with the other processes, through torchrun's store, on a folder and an address."""
    global _runs_begun
    _runs_begun += 1
    environment = os.environ
    size = int(environment["WORLD_SIZE"])
    one_machine = size == int(environment["LOCAL_WORLD_SIZE"])
    token = environment.get(runs.TOKEN_VARIABLE)
    if not (token or one_machine):
        raise UsageError("torchrun on several machines needs the job's secret in RIPSTOP_TOKEN.")
    devices.assign(int(environment["LOCAL_RANK"]))
    store, _, _ = next(rendezvous("env://", timeout=PATIENT_JOIN))
    _stores.append(store)
    # The store outlives a restart, and so does the folder.
    folder_key = f"ripstop/{_runs_begun}"
    key = f"{folder_key}/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if rank() == 0 and not store.check([folder_key]):
        store.set(folder_key, os.fsencode(runs.claim_own_folder()).hex())
    settings.directory = Path(os.fsdecode(bytes.fromhex(store.get(folder_key).decode())))
    if rank() == 0:
        if not token:
            _write_token(settings.directory)
        store.set(key, meeting.free_endpoint("127.0.0.1" if one_machine else _own_address()))
    endpoint = store.get(key).decode()
    # Python's own lock can keep a host in the script's process from answering for a while.
    settings.rules.evict_after = timedelta(seconds=60)
    network = settings.network
    network.token = token or (settings.directory / "token").read_text()
    network.listen, network.join = ("", endpoint) if rank() else (endpoint, "")
    network.name = f"{socket.gethostname()}/{rank()}"
    network.join_timeout = PATIENT_JOIN
    network.hosts = size


def _write_token(directory: Path) -> None:
    """Anybody can read torchrun's store, and only this user the file."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "token").unlink(missing_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(directory / "token", flags, 0o600), "w") as file:
        file.write(meeting.new_token())


def _own_address() -> str:
    """That of the route to torchrun's store. On the store's own machine, its name will do."""
    host = os.environ["MASTER_ADDR"]
    own = meeting.own_address_towards(host)
    return host if own.startswith("127.") or own == "::1" else own
