"""Lets live contenders take turns on the same cores, asleep on a socket in between.

The driver sends each worker a line with a number of steps. The worker runs them and answers with a
line of seconds per step. Closing the socket ends the worker.
"""

import itertools
import random
import socket
import subprocess
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import TextIO

from launchers import TIMEOUT_S, WORKERS

Steps = Generator[None, None, None]
"""A training loop that yields once per step, always at the same point."""


class Pace:
    """A worker's end of the socket, for a loop that calls `go_on` after each of its steps."""

    def __init__(self, address: Path) -> None:
        self._turns = self._take_turns(address)

    def go_on(self) -> bool:
        """Wait until the driver wants another step. False means that it has hung up."""
        return next(self._turns, False)

    @staticmethod
    def _take_turns(address: Path) -> Iterator[bool]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(address))  # Set-up is over once the driver sees this.
            with connection.makefile() as requests:
                for count in map(int, requests):
                    yield True  # Untimed: brings the workers into step and refills the caches.
                    start = time.perf_counter()
                    yield from itertools.repeat(True, count)
                    connection.sendall(f"{(time.perf_counter() - start) / count}\n".encode())


def serve(address: Path, steps: Steps) -> None:
    """Run a worker's steps as the driver asks for them."""
    pace = Pace(address)
    with closing(steps):
        for _ in steps:
            if not pace.go_on():
                return


class Turns:
    """The driver's end of the sockets of one contender's workers."""

    def __init__(self, address: Path, workers: int = WORKERS) -> None:
        self._count = workers
        self._sockets = ExitStack()
        self._listener = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(address))
        self._listener.listen()
        self._listener.settimeout(0.5)
        self._workers: list[tuple[socket.socket, TextIO]] = []

    def accept(self, is_alive: Callable[[], bool]) -> None:
        """Wait until all the workers are ready for a turn."""
        deadline = time.monotonic() + TIMEOUT_S
        while len(self._workers) < self._count:
            if not is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"only {len(self._workers)} of {self._count} workers started")
            try:
                connection = self._sockets.enter_context(self._listener.accept()[0])
            except TimeoutError:
                continue
            connection.settimeout(TIMEOUT_S)
            self._workers.append((connection, self._sockets.enter_context(connection.makefile())))

    def step_time_s(self, steps: int) -> float:
        """Give the contender a turn, and return its slowest worker's seconds per step."""
        for connection, _ in self._workers:
            connection.sendall(f"{steps}\n".encode())
        answers = [lines.readline() for _, lines in self._workers]
        if not all(answers):
            raise RuntimeError("a worker died during its turn")
        return max(map(float, answers))

    def close(self) -> None:
        """End all the workers' loops, at the same step."""
        self._sockets.close()


@contextmanager
def launched(
    name: str,
    launches: Iterable[AbstractContextManager[subprocess.Popen[bytes]]],
    address: Path,
    workers: int,
) -> Iterator[Turns]:
    """Start a contender's processes, and require that they end well."""
    with closing(Turns(address, workers)) as turns, ExitStack() as stack:
        processes = [stack.enter_context(launch) for launch in launches]
        try:
            turns.accept(lambda: all(process.poll() is None for process in processes))
            yield turns
        finally:
            turns.close()  # A job cannot stop while its workers wait for a turn.
        if any(statuses := [process.wait(timeout=TIMEOUT_S) for process in processes]):
            raise RuntimeError(f"{name} exited with {statuses}")


def interleave(turns: Mapping[str, Turns], *, rounds: int, steps: int) -> dict[str, list[float]]:
    """Return each contender's seconds per step in each round, which has a new random order."""
    times_s: dict[str, list[float]] = {name: [] for name in turns}
    rng = random.Random(0)
    for _ in range(rounds):
        for name in rng.sample(list(turns), len(turns)):
            times_s[name].append(turns[name].step_time_s(steps))
    return times_s
