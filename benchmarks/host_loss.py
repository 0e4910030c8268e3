"""Measure the pause after one of three hosts is killed or goes silent. It needs root.

One job of the `cnn` workload lives through all faults, and is made whole again after each.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import summary
from launchers import ENVIRONMENT, HERE, TIMEOUT_S, Event, events_in, launch, ripstop_run_on
from namespaces import Network

HOSTS = (1, 2, 3)


class Job:
    def __init__(self, network: Network, folder: Path, stack: ExitStack) -> None:
        self._network, self._folder, self._stack = network, folder, stack
        self._agents = {host: self._start(host) for host in HOSTS}
        self._wait_for(1, since=0, until=lambda event: event.get("workers") == len(HOSTS))

    def _start(self, host: int) -> subprocess.Popen[bytes]:
        line = ripstop_run_on(self._network, host, self._folder / str(host))
        line += [str(HERE / "recovery_ripstop.py"), str(len(HOSTS)), str(self._folder / "gate")]
        log = self._folder / f"{host}.log"
        return self._stack.enter_context(launch(line, log, self._network.prefix(host)))

    def _events(self, host: int) -> list[Event]:
        return events_in(self._folder / str(host))

    def _wait_for(
        self, host: int, *, since: float, until: Callable[[Event], bool], kind: str = "step"
    ) -> float:
        """Return the time of the first such event after `since`."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            for event in self._events(host):
                if event["time"] > since and event["event"] == kind and until(event):
                    return float(event["time"])
            time.sleep(0.5)
        raise RuntimeError(f"the job has stalled before its next {kind} event")

    def pause_s(self, *, of_coordinator: bool, silent: bool) -> float:
        """From the fault to the first step that commits after it has been noticed."""
        takeovers = [event for event in self._events(1) if event["event"] == "takeover"]
        chair = int(takeovers[-1]["host"]) if takeovers else 1
        victim = chair if of_coordinator else random.choice([h for h in HOSTS if h != chair])
        others = [host for host in HOSTS if host != victim]
        time.sleep(random.uniform(1, 2))
        if silent:
            self._network.cut([victim], others)
        else:
            self._agents[victim].kill()  # The kernel then kills its workers.
        struck = time.time()
        noticed = self._wait_for(others[0], since=struck - 0.1, until=bool, kind="host_leave")
        stepped = self._wait_for(others[0], since=noticed, until=bool)
        if silent:
            self._network.heal()
        else:
            self._agents[victim] = self._start(victim)
        self._wait_for(victim, since=stepped, until=lambda event: event["workers"] == len(HOSTS))
        return stepped - struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ.update(ENVIRONMENT)
    random.seed(0)
    pauses_s: dict[tuple[bool, bool], list[float]] = {
        (silent, chair): [] for silent in (False, True) for chair in (False, True)
    }
    with ExitStack() as stack:
        network = stack.enter_context(closing(Network(len(HOSTS))))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ripstop-bench-")))
        job = Job(network, folder, stack)
        for _ in range(rounds):
            for (silent, chair), times_s in pauses_s.items():
                times_s.append(job.pause_s(of_coordinator=chair, silent=silent))
                print(f"{silent=}, {chair=}: {times_s[-1]:.3f} s", file=sys.stderr)
    rows = [
        [
            "goes silent" if silent else "is killed",
            "the coordinator's" if chair else "another",
            summary.spread(times_s, digits=2),
        ]
        for (silent, chair), times_s in pauses_s.items()
    ]
    print(f"### Losing a host\n\n{summary.table(['fault', 'host', 'pause'], rows)}\n")
    print(f"Seconds, as the median and range of {rounds} faults each.\n{summary.machine()}")


if __name__ == "__main__":
    main()
