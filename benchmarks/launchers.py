"""Starting, following and stopping contenders, all under the same settings."""

import json
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from namespaces import Network

HERE = Path(__file__).resolve().parent
WORKERS = 2
TIMEOUT_S = 180

ENVIRONMENT_WITH_OWN_ALLOCATOR = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RIPSTOP_DEVICES": "cpu",
    "RIPSTOP_TOKEN": secrets.token_hex(32),
}
# By default glibc returns large blocks to the kernel, and page faults on fresh gradients then
# decide the result. Ripstop's workers have it keep what is freed. With these, all contenders do.
ENVIRONMENT = ENVIRONMENT_WITH_OWN_ALLOCATOR | {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}

Event = dict[str, Any]


def ripstop_run(folder: Path, workers: int = WORKERS) -> list[str]:
    """Return the arguments of `python -m` that run a script as a Ripstop job."""
    return ["ripstop", "run", "-n", str(workers), "--threads", "1", "--dir", str(folder)]


def ripstop_run_on(network: Network, host: int, folder: Path) -> list[str]:
    """The same for one host of several, with one worker."""
    line = ["ripstop", "run", "--threads=1", f"--dir={folder}", f"--host-name={host}"]
    return [*line, f"--{'listen' if host == 1 else 'join'}={network.address(1)}:7000"]


@contextmanager
def launch(
    arguments: Sequence[str], log: Path, prefix: Sequence[str] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `python -m arguments` until the block ends. Show its output if the block fails."""
    with log.open("wb") as output:
        launcher = subprocess.Popen(
            [*prefix, sys.executable, "-m", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        yield launcher
    except Exception as error:
        error.add_note(f"The output of {arguments[0]} ends:\n{log.read_text()[-3000:]}")
        raise
    finally:
        launcher.terminate()
        try:
            launcher.wait(timeout=40)
        except subprocess.TimeoutExpired:
            launcher.kill()
            launcher.wait()


def events_in(folder: Path) -> list[Event]:
    """Return a job's events so far, without a line that is still being written."""
    log = folder / "events.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [json.loads(line) for line in lines]
