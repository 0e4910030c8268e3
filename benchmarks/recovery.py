"""Measure the time from SIGKILL of one of two workers to the next committed step.

Ripstop and `torchrun --max-restarts` each keep one job of the `cnn` workload alive. They take turns
to lose a worker while the other job is paused. The table goes to standard output as Markdown.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import summary
from gate import Gate
from launchers import ENVIRONMENT, HERE, TIMEOUT_S, WORKERS, events_in, launch, ripstop_run

TORCHRUN, RIPSTOP = "torchrun", "Ripstop"
MONITOR_INTERVAL_S = 0.01  # A tenth of torchrun's default.


@dataclass(frozen=True)
class Recovery:
    """Seconds from a kill to the next committed step, and until two workers are back."""

    next_step_s: float
    replaced_s: float


class Contender:
    """A live job, followed through its events."""

    def __init__(
        self, name: str, launcher: subprocess.Popen[bytes], folder: Path, gate: Gate
    ) -> None:
        self._name = name
        self._launcher = launcher
        self._folder = folder
        self._gate = gate

    def pause_when_whole(self, *, joins: int, since: int) -> float:
        """Wait for more workers and one step with them, pause, and return the last join's time."""
        position = since - 1
        for _ in range(joins):
            position, joined = self._wait_for("join", since=position + 1)
        self._wait_for("step", since=position)
        self._gate.shut()
        time.sleep(0.5)  # The step under way ends before the other job's turn begins.
        return joined

    def kill(self, *, victim: int, delay_s: float) -> Recovery:
        """Resume the job, kill a worker (0 is the first, 1 the second), and see it recover."""
        before = events_in(self._folder)
        gone = {event["worker"] for event in before if event["event"] == "leave"}
        joins = [e for e in before if e["event"] == "join" and e["worker"] not in gone]
        pid = sorted(joins, key=lambda event: event["worker"])[-WORKERS:][victim]["pid"]
        self._gate.open()
        self._wait_for("step", since=len(before))
        time.sleep(delay_s)
        killed = time.time()
        os.kill(pid, signal.SIGKILL)

        # A step whose gradients were complete can still commit just after the kill, and proves
        # nothing. Only steps after Ripstop's `leave`, or after torchrun's restart, count.
        noticed, _ = self._wait_for("leave" if self._name == RIPSTOP else "join", since=len(before))
        _, stepped = self._wait_for("step", since=noticed)
        joined = self.pause_when_whole(joins=1 if self._name == RIPSTOP else WORKERS, since=noticed)
        return Recovery(next_step_s=stepped - killed, replaced_s=joined - killed)

    def _wait_for(self, kind: str, *, since: int) -> tuple[int, float]:
        """Return the position and time of the first such event at or after a position."""
        deadline = time.monotonic() + TIMEOUT_S
        while self._launcher.poll() is None and time.monotonic() < deadline:
            for position, event in enumerate(events_in(self._folder)[since:], since):
                if event["event"] == kind:
                    return position, event["time"]
            time.sleep(0.2)  # Events carry their own times, so slow polling costs no accuracy.
        raise RuntimeError(f"{self._name} exited or stalled before its next {kind} event")


def torchrun(*, restarts: int) -> list[str]:
    """Return the arguments of `python -m` for torchrun, with a static rendezvous on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [
        "torch.distributed.run",
        f"--nproc-per-node={WORKERS}",
        f"--max-restarts={restarts}",
        f"--monitor-interval={MONITOR_INTERVAL_S}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]


@contextmanager
def start(name: str, *, kills: int) -> Iterator[Contender]:
    """Start a contender's job, and pause it once both workers train."""
    with tempfile.TemporaryDirectory(prefix="ripstop-bench-") as root:
        folder, gate_path = Path(root, "job"), Path(root, "gate")
        if name == RIPSTOP:
            command = [*ripstop_run(folder), str(HERE / "recovery_ripstop.py"), str(WORKERS)]
        else:
            command = [*torchrun(restarts=kills), str(HERE / "recovery_torchrun.py"), str(folder)]
        with (
            launch([*command, str(gate_path)], Path(root, "log")) as launcher,
            closing(Gate(gate_path)) as gate,
        ):
            contender = Contender(name, launcher, folder, gate)
            contender.pause_when_whole(joins=WORKERS, since=0)
            yield contender


def measure(names: list[str], *, kills: int) -> dict[str, list[Recovery]]:
    """Return each contender's recoveries, one for each round."""
    recoveries: dict[str, list[Recovery]] = {name: [] for name in names}
    rng = random.Random(0)
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(start(name, kills=kills)) for name in names}
        for index in range(kills):
            for name in rng.sample(names, len(names)):
                # The delay spans several steps, so the kill falls anywhere within one.
                recovery = contenders[name].kill(
                    victim=index % WORKERS, delay_s=rng.uniform(0.5, 1)
                )
                recoveries[name].append(recovery)
                print(f"{name}, kill {index + 1}: {recovery.next_step_s:.3f} s", file=sys.stderr)
    return recoveries


def row(label: str, torchrun_s: list[float], ripstop_s: list[float]) -> list[str]:
    """Format the contenders' medians and ranges, then their ratio."""
    spreads = [summary.spread(s, digits=3) for s in (torchrun_s, ripstop_s)]
    return [label, *spreads, summary.ratio(torchrun_s, ripstop_s)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=8, help="kills for each contender")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be at least 1")
    os.environ.update(ENVIRONMENT)
    machine = summary.machine()

    recoveries = measure([TORCHRUN, RIPSTOP], kills=args.kills)
    next_step_s = [[each.next_step_s for each in kills] for kills in recoveries.values()]
    replaced_s = [[each.replaced_s for each in kills] for kills in recoveries.values()]
    rows = [row("the next committed step", *next_step_s), row("two workers again", *replaced_s)]
    header = ["from SIGKILL to", TORCHRUN, RIPSTOP, "times sooner"]
    print(f"### Recovery\n\n{summary.table(header, rows)}\n")
    print(
        f"Seconds, as the median and range of {args.kills} interleaved kills each; "
        "ratios with 95% intervals.\n"
        f"`cnn` on {WORKERS} workers and {WORKERS} engines. torchrun checks its workers every "
        f"{MONITOR_INTERVAL_S} s and resumes from a checkpoint of every step.\n{machine}"
    )


if __name__ == "__main__":
    main()
