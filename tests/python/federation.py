"""A real hub and real nodes on loopback, driven by their commands."""

import contextlib
import gzip
import os
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import torch

from harness import RIPSTOP, TIME_LIMIT_S, read_lines

PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
SIZES = {"a": 40, "b": 24, "c": 8}
ROWS = SIZES | {node: 12 + 20 * n for n, node in enumerate("defghij")}


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + TIME_LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def table_of(node):
    """Three inputs that a float32 holds exactly, and a class."""
    generator = torch.Generator().manual_seed(ROWS[node])
    inputs = torch.randint(-16, 16, (ROWS[node], 3), generator=generator) / 8
    return inputs, (inputs.sum(1) > 0).long()


def write_table(path, node):
    rows = zip(*(part.tolist() for part in table_of(node)), strict=True)
    path.write_text("x,y,z,sick\n" + "".join(f"{x},{y},{z},{label}\n" for (x, y, z), label in rows))
    return path


def write_mnist(folder, count, *, compressed=False):
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(count)
    pixels = torch.randint(256, (count, 28, 28), dtype=torch.uint8, generator=generator)
    labels = torch.arange(count, dtype=torch.uint8) % 10
    for split in ("train", "t10k"):
        for name, tensor in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + tensor.ndim}I", 0x800 + tensor.ndim, *tensor.shape)
            content = header + tensor.numpy().tobytes()
            path = folder / f"{split}-{name}-ubyte{'.gz' * compressed}"
            path.write_bytes(gzip.compress(content) if compressed else content)
    return pixels, labels


class Home:
    """One user's RIPSTOP_HOME, and the processes that have been started in it."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.variables = {k: v for k, v in os.environ.items() if k not in PROXY_VARIABLES}
        self.variables |= {"RIPSTOP_HOME": str(path), "CUDA_VISIBLE_DEVICES": ""}
        self.processes = {}

    def in_use(self):
        """For a researcher in this process."""
        return mock.patch.dict(os.environ, self.variables, clear=True)

    def run(self, *arguments, code=0, input="", program=(RIPSTOP,)):
        done = subprocess.run(
            [*program, *map(str, arguments)],
            env=self.variables,
            cwd=self.path,
            input=input,
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT_S,
            check=False,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def spawn(self, name, *arguments, program=(RIPSTOP,), variables=None):
        assert name not in self.processes or self.processes[name].poll() is not None
        with (self.path / f"{name}.out").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*program, *map(str, arguments)],
                env=self.variables | (variables or {}),
                cwd=self.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self.processes[name]

    def log(self, name):
        return (self.path / f"{name}.out").read_text()

    def wait_for(self, name, text, times=1):
        def has_come():
            ended = self.processes[name].poll() is not None
            found = self.log(name).count(text) >= times
            assert found or not ended, self.log(name)
            return found

        wait_until(has_come, f"{text!r} from {name}")

    def start_hub(self, *flags):
        self.spawn("hub", "hub", "start", *flags)
        self.wait_for("hub", "listens on")
        self.port = int(self.log("hub").split("listens on 127.0.0.1:")[1].split()[0])

    def start_node(self, name, *flags, hub=None, variables=None):
        hub = hub or self
        before = hub.log("hub").count(f"node {name} is online")
        self.spawn(
            name, "node", "--name", name, "start", "--threads=1", *flags, variables=variables
        )
        hub.wait_for("hub", f"node {name} is online", before + 1)

    def add_table(self, node):
        path = write_table(self.path / f"secret-{node}.csv", node)
        self.run("node", "--name", node, "add", path, "--tags", "table,clinic")

    def invite(self, role, name, *flags):
        return self.run("hub", "invite", role, name, *flags).stdout.strip()

    def audit(self, node):
        return read_lines(self.path / "nodes" / node / "audit.jsonl")

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def close(self):
        for name in self.processes:
            self.kill(name)


class Relay:
    """Passes connections on to a port of loopback, as a plain relay or as an HTTP proxy."""

    def __init__(self, port, *, proxy=False):
        self.requests, self.cuts = [], 0
        self.cut_after = None  # This many more bytes towards the hub, once.
        self._port, self._proxy, self._sockets = port, proxy, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self._proxy:
                    self.requests.append(near.recv(4096).decode())
                    near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, upward):
        with contextlib.suppress(OSError):
            while chunk := source.recv(65536):
                if upward and self.cut_after is not None:
                    self.cut_after -= len(chunk)
                    if self.cut_after < 0:
                        self.cut_after, self.cuts = None, self.cuts + 1
                        break
                target.sendall(chunk)
        self._shut(source, target)

    def _shut(self, *ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._shut(self._listener, *self._sockets)
        for end in (self._listener, *self._sockets):
            end.close()
