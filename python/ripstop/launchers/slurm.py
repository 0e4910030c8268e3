"""`srun ripstop run`: each task is an agent, and the allocation says how they meet."""

import argparse
import hashlib
import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from ripstop import runs
from ripstop.errors import UsageError
from ripstop.launchers import agent, gpus, meeting


def configure(options: argparse.Namespace) -> None:
    """Fills in the options that the user has left out."""
    job, tasks, task = map(_number, ("JOB_ID", "STEP_NUM_TASKS", "PROCID"))
    # A requeued job keeps its id, and so finds its folder. Each of its commands has its own.
    command = hashlib.sha256(b"\0".join(map(os.fsencode, options.script))).hexdigest()[:8]
    options.dir = options.dir or Path("runs", f"slurm-{job}-{command}")
    _choose_workers(options)
    if tasks == 1 or options.join:
        return
    port = meeting.PORTS[(job * 31 + _number("STEP_ID")) % len(meeting.PORTS)]
    listen = options.listen or meeting.endpoint(_address_of_first_node(), port)
    endpoint = meeting.join_for(listen, _address_of_first_node)
    options.listen, options.join = (None, endpoint) if task else (listen, None)
    options.wait_for_hosts = None if task else options.wait_for_hosts or tasks
    options.join_timeout = options.join_timeout or agent.PATIENT_JOIN
    options.quiet |= task > 0
    name = os.environ["SLURMD_NODENAME"]
    if _tasks_here() > 1:
        name += f"/{_number('LOCALID')}"
    options.host_name = options.host_name or name
    if not os.environ.get(runs.TOKEN_VARIABLE):
        os.environ[runs.TOKEN_VARIABLE] = _users_token()


def _number(name: str) -> int:
    return int(os.environ[f"SLURM_{name}"])


def _tasks_here() -> int:
    """The variable reads like "2(x3),1"."""
    runs_of = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs_of for _ in range(int(nodes or 1))]
    return counts[_number("NODEID")]


def _choose_workers(options: argparse.Namespace) -> None:
    devices = options.devices or gpus.visible()
    if any(name.startswith("cuda") for name in devices):
        # Tasks on one node share its GPUs out, unless Slurm has done so.
        own = devices[_number("LOCALID") :: _tasks_here()]
        options.devices = devices if "SLURM_GPUS_PER_TASK" in os.environ else own or devices
    elif options.workers is None:
        cores = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
        options.workers = max(1, cores // (options.threads or 1))


def _scontrol(*arguments: str) -> str:
    try:
        line = ["scontrol", "show", *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(
            f"cannot ask Slurm for the first node's address: {error}\nGive every task --listen "
            "with that node's HOST:PORT."
        ) from None


def _address_of_first_node() -> str:
    name = _scontrol("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    address = re.search(r"\bNodeAddr=(\S+)", _scontrol("node", name))
    return address[1] if address else name


def _users_token() -> str:
    """From a file that only the user can read, in the home that a cluster's nodes share."""
    path = runs.home() / "token"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(meeting.new_token(), file=draft, flush=True)
            with suppress(FileExistsError):
                os.link(draft.name, path)  # Of tasks that race, one wins.
        return path.read_text().strip()
    except OSError as error:
        raise UsageError(
            f"cannot keep the job's secret in {path}: {error.strerror}. Export RIPSTOP_TOKEN."
        ) from None
