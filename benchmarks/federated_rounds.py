"""Measure federated rounds without training: against Flower, secure ones, and the hub's memory.

Each node adds its number to every weight, so all updates differ. Every result is checked.
"""

import argparse
import math
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from threading import Thread
from typing import Any

import torch
from torch import nn

import flower
import summary
from launchers import launch
from ripstop import federated

TENSORS = 20


class Shift(federated.Plan):
    def build_model(self) -> nn.Module:
        return nn.ParameterList(torch.zeros(self.args["numbers"]) for _ in range(TENSORS))

    def load_data(self, source: federated.Source) -> Any:
        data: Any = source.load()
        self.number = len(data)
        return data

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        for parameter in model.parameters():
            parameter.add_(self.number)


def numbers_for(megabytes: int) -> int:
    return megabytes * 10**6 // 4 // TENSORS


def check(first: float, rounds: int, nodes: int) -> None:
    """Node n adds n, and weighs n."""
    if not math.isclose(first, rounds * (2 * nodes + 1) / 3, rel_tol=1e-4):
        raise RuntimeError(f"after {rounds} rounds of {nodes} nodes, a weight is {first}")


@dataclass(frozen=True)
class Federation:
    folder: Path
    hub: int
    nodes: list[int]

    def experiment(self, megabytes: int, *, secagg: bool = False) -> federated.Experiment:
        return federated.Experiment(
            Shift,
            tags="rows",
            args={"numbers": numbers_for(megabytes)},
            training=federated.Training(epochs=0),
            secagg=secagg,
            dir=self.folder / f"{megabytes} MB{', secure' * secagg}",
        )


def relay(listener: socket.socket, port: int) -> None:
    """Passes one connection at a time on to the hub, and cuts each after some 4.5 updates."""
    with suppress(OSError):
        while True:
            with listener.accept()[0] as node, socket.create_connection(("127.0.0.1", port)) as hub:
                left = 22_500_000
                with suppress(ConnectionError):
                    while left > 0:
                        source = select.select([node, hub], [], [])[0][0]
                        if not (chunk := source.recv(1 << 20)):
                            break
                        (hub if source is node else node).sendall(chunk)
                        left -= len(chunk) * (source is node)


def ripstop(*arguments: object, input: str = "") -> str:
    command = [sys.executable, "-m", "ripstop", *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, text=True, check=True).stdout


@contextmanager
def federation(nodes: int, *, relayed: bool = False) -> Iterator[Federation]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ripstop-bench-")))
        os.environ["RIPSTOP_HOME"] = str(folder)
        stack.enter_context(redirect_stderr(stack.enter_context(open(os.devnull, "w"))))
        hub = stack.enter_context(launch(["ripstop", "hub", "start"], log := folder / "hub.log"))

        def wait_for(pattern: str, count: int = 1) -> str:
            while len(found := re.findall(pattern, log.read_text())) < count:
                if hub.poll() is not None:
                    raise RuntimeError("the hub has ended")
                time.sleep(0.1)
            return str(found[0])

        port, pids = int(wait_for(r"listens on .*:(\d+)")), []
        if relayed:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            Thread(target=relay, args=(listener, port), daemon=True).start()
            address = f"--address=127.0.0.1:{listener.getsockname()[1]}"
            ripstop(
                "node", "--name=node1", "join", ripstop("hub", "invite", "node", "node1", address)
            )
        for number in range(1, nodes + 1):
            (table := folder / f"{number}.csv").write_text("x,y\n" + "1,1\n" * number)
            ripstop("node", name := f"--name=node{number}", "add", table, "--tags=rows")
            starting = ["ripstop", "node", name, "start", "--threads=1"]
            pids.append(stack.enter_context(launch(starting, table.with_suffix(".log"))).pid)
        wait_for("is online", nodes)
        if relayed:
            federated.Hub().submit(Shift)
            plan = ripstop("node", "--name=node1", "plans").splitlines()[1].split()[0]
            ripstop("node", "--name=node1", "approve", plan, input="yes\n")
        yield Federation(folder, hub.pid, pids)


def status_mb(pid: int, key: str) -> float:
    found = re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def first_weight(experiment: federated.Experiment) -> float:
    return float(next(experiment.model.parameters()).detach()[0])


def against_flower(megabytes: int, rounds: int) -> list[str]:
    """They take turns, after one round each to warm up."""
    ours: list[float] = []
    theirs: list[float] = []
    with federation(3) as here:
        deployment = flower.deployment(here.folder / "flower", 3, TENSORS, numbers_for(megabytes))
        with deployment as (flower_round, superlink):
            experiment, began = here.experiment(megabytes), time.perf_counter()

            def take_turn(last: federated.Round) -> None:
                nonlocal began
                ours.append(time.perf_counter() - began)
                seconds, first = flower_round()
                theirs.append(seconds)
                check(first, last.number, 3)
                check(first_weight(experiment), last.number, 3)
                began = time.perf_counter()

            experiment.run(1 + rounds, on_round=take_turn)
            peaks = [f"{status_mb(pid, 'VmHWM'):,.0f}" for pid in (here.hub, superlink)]
    times = [f"{median(each[1:]):.2f}" for each in (ours, theirs)]
    return [f"{megabytes} MB", *times, summary.ratio(theirs[1:], ours[1:]), *peaks]


def secure_rounds(megabytes: int, rounds: int) -> str:
    """Plain, secure and Flower's take turns, after one round each to warm up."""
    times: dict[str, list[float]] = {"plain": [], "secure": [], "Flower's SecAgg+": []}
    with federation(3) as here:
        sizes = TENSORS, numbers_for(megabytes)
        deployment = flower.deployment(here.folder / "flower", 3, *sizes, "flower_secure_app.py")
        with deployment as (flower_round, _):
            ours = {
                name: here.experiment(megabytes, secagg=name == "secure") for name in [*times][:2]
            }
            for number in range(1, rounds + 2):
                for name, experiment in ours.items():
                    began = time.perf_counter()
                    experiment.run(number)
                    times[name].append(time.perf_counter() - began)
                    check(first_weight(experiment), number, 3)
                seconds, first = flower_round()
                times["Flower's SecAgg+"].append(seconds)
                check(first, number, 3)
            peak = status_mb(here.hub, "VmHWM")
    plain, secure, theirs = (each[1:] for each in times.values())
    row = [f"{median(each):.2f}" for each in (plain, secure, theirs)]
    row += [summary.ratio(secure, plain), summary.ratio(theirs, secure), f"{peak:.0f}"]
    header = [*(f"{name}, s" for name in times), "secure / plain", "Flower / secure", "hub, MB"]
    return summary.table(header, [row])


def hub_peak(nodes: int, megabytes: int, rounds: int) -> list[str]:
    with federation(nodes) as here:
        experiment, began = here.experiment(megabytes), time.perf_counter()
        experiment.run(rounds)
        seconds, peak = time.perf_counter() - began, status_mb(here.hub, "VmHWM")
        check(first_weight(experiment), rounds, nodes)
    return [
        str(nodes),
        f"{megabytes:,} MB",
        f"{peak:.0f} MB = {peak / megabytes:.2f}",
        f"{rounds} in {seconds:.0f} s",
    ]


def growth(rounds: int) -> str:
    """One node's link is cut during an upload in every fourth round, and the researcher reconnects
    in every tenth."""
    rows = []
    with federation(3, relayed=True) as here:
        experiment = here.experiment(5)
        pids = {"hub": here.hub, "node": here.nodes[0], "researcher": os.getpid()}

        def note(last: federated.Round) -> None:
            if last.number in (rounds // 10, rounds // 2, rounds):
                open_files = {pid: len(os.listdir(f"/proc/{pid}/fd")) for pid in pids.values()}
                cells = (f"{status_mb(p, 'VmRSS'):.1f} MB, {n} open" for p, n in open_files.items())
                rows.append([str(last.number), *cells])

        for done in range(10, rounds + 1, 10):
            experiment.run(done, on_round=note)
        check(first_weight(experiment), rounds, 3)
        reconnects = (here.folder / "hub.log").read_text().count("node1 is online") - 1
    return f"{summary.table(['round', *pids], rows)}\n\nThe node reconnected {reconnects} times."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["flower", "secure", "memory", "growth"])
    parser.add_argument("--rounds", type=int, default=5, help="against Flower")
    options = parser.parse_args()
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
    if options.only in (None, "flower"):
        header = ["model", "Ripstop, s", "Flower, s", "faster by", "hub, MB", "SuperLink, MB"]
        table = summary.table(header, [against_flower(mb, options.rounds) for mb in (5, 400)])
        print(f"### A round of 3 nodes\n\n{table}\n\nFlower {flower.version()}.\n", flush=True)
    if options.only in (None, "secure"):
        print(f"### A secure round of 3 nodes, 60 MB\n\n{secure_rounds(60, options.rounds)}\n")
    if options.only in (None, "memory"):
        rows = [hub_peak(4, 100, 2), hub_peak(16, 100, 2), hub_peak(2, 2500, 1)]
        table = summary.table(["nodes", "model", "the hub's peak", "rounds"], rows)
        print(f"### The hub's memory\n\n{table}\n", flush=True)
    if options.only in (None, "growth"):
        print(f"### Growth\n\n{growth(500)}\n")
    print(summary.machine())


if __name__ == "__main__":
    main()
