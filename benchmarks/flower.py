"""Flower's deployment runtime on loopback: a SuperLink, SuperNodes, and a run of an app."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from launchers import HERE

BIN = HERE.parent / "build" / "flower" / "bin"
_TIMEOUT_S = 600
_APP = """
[project]
name = "rounds"
version = "1.0.0"
[tool.flwr.app]
publisher = "bench"
[tool.flwr.app.components]
serverapp = "flower_app:server"
clientapp = "flower_app:client"
[tool.flwr.app.config]
"""
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


def version() -> str:
    code = "from importlib.metadata import version; print(version('flwr'))"
    return subprocess.check_output([BIN / "python", "-c", code], text=True).strip()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _certify(folder: Path) -> tuple[Path, Path]:
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext"
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost"
    files = ["-out", str(certificate), "-keyout", str(key)]
    subprocess.run([*request.split(), names, *files], capture_output=True, check=True)
    return certificate, key


def _wait_for(port: int) -> None:
    for _ in range(10 * _TIMEOUT_S):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


@contextmanager
def deployment(
    folder: Path, nodes: int, tensors: int, numbers: int, source: str = "flower_app.py"
) -> Iterator[tuple[Callable[[], tuple[float, float]], int]]:
    """Gives a function that runs a round and returns its seconds and the first weight, and the
    SuperLink's pid. It uses TLS, as it does by default and as Ripstop must."""
    (app := folder / "app").mkdir(parents=True)
    shutil.copy(HERE / source, app / "flower_app.py")
    config = {"nodes": nodes, "tensors": tensors, "numbers": numbers, "turns": f'"{folder}/turns"'}
    (app / "pyproject.toml").write_text(_APP + "".join(f"{k} = {v}\n" for k, v in config.items()))
    certificate, key = _certify(folder)
    link = f"127.0.0.1:{(port := _free_port())}"
    (folder / "config.toml").write_text(
        '[superlink]\ndefault = "bench"\n[superlink.bench]\n'
        f'address = "{link}"\nroot-certificates = "{certificate}"\n'
    )
    variables = os.environ | _QUIET | {"FLWR_HOME": str(folder), "PATH": f"{BIN}:{os.defpath}"}
    groups: list[int] = []

    def signal_all(number: int) -> None:
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)

    def show_log(kind: object, error: BaseException | None, frames: object) -> None:
        if isinstance(error, Exception):
            error.add_note(f"Flower's output ends:\n{(folder / 'flower.log').read_text()[-3000:]}")

    with ExitStack() as stack:
        log = stack.enter_context((folder / "flower.log").open("w"))
        stack.push(show_log)

        def start(*command: str) -> None:
            process = subprocess.Popen(
                command, env=variables, stdout=log, stderr=log, process_group=0
            )
            stack.callback(process.wait)
            stack.callback(signal_all, signal.SIGKILL)
            groups.append(process.pid)

        turns = stack.enter_context(socket.create_server(f"{folder}/turns", family=socket.AF_UNIX))
        turns.settimeout(_TIMEOUT_S)
        start(
            "flower-superlink",
            f"--ssl-ca-certfile={certificate}",
            f"--ssl-certfile={certificate}",
            f"--ssl-keyfile={key}",
            f"--port={port}",
            "--disable-runtime-dependency-installation",
        )
        _wait_for(port)
        for number in range(1, nodes + 1):
            own = [f"--port={_free_port()}", f"--node-config=number={number}"]
            start(
                "flower-supernode",
                f"--root-certificates={certificate}",
                f"--superlink={link}",
                *own,
            )
        subprocess.run(["flwr", "run", app], env=variables, stdout=log, stderr=log, check=True)
        server = stack.enter_context(turns.accept()[0])
        server.settimeout(_TIMEOUT_S)
        lines = stack.enter_context(server.makefile())
        lines.readline()

        def run_round() -> tuple[float, float]:
            signal_all(signal.SIGCONT)
            server.sendall(b".")
            seconds, first = map(float, lines.readline().split())
            signal_all(signal.SIGSTOP)  # Or its polling would slow the other contender down.
            return seconds, first

        yield run_round, groups[0]
