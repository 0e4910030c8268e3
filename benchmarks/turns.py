"""Lets live contenders take turns on the same cores, asleep on a socket in between.

The driver sends each worker a line with a number of steps. The worker runs them and answers with a
line of seconds per step. Closing the socket ends the worker.
"""

import itertools
import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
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


class Brake:
    """Makes each micro-batch take `slowdown` times its CPU time, by sleeping before the next."""

    def __init__(self, slowdown: float) -> None:
        self._slowdown = slowdown
        self._began_s = self._took_s = 0.0

    def __enter__(self) -> None:
        if self._slowdown > 1:
            time.sleep((self._slowdown - 1) * self._took_s)
        self._began_s = time.thread_time()

    def __exit__(self, *_: object) -> None:
        self._took_s = time.thread_time() - self._began_s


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
