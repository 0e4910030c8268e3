"""Lets live contenders take turns on the same cores, asleep on a socket in between.

The driver sends each worker a line with a number of steps. The worker runs them and answers with a
line of seconds per step. Closing the socket ends the worker.
"""

import socket
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TextIO

from launchers import TIMEOUT_S, WORKERS

Steps = Generator[None, None, None]
"""A training loop that yields once per step, always at the same point."""


def serve(address: Path, steps: Steps) -> None:
    """Run a worker's steps as the driver asks for them."""
    with closing(steps), socket.socket(socket.AF_UNIX) as connection:
        next(steps)  # Set-up is over once the driver sees the connection.
        connection.connect(str(address))
        with connection.makefile() as requests:
            for count in map(int, requests):
                next(steps)  # Untimed: brings the workers into step and refills the caches.
                start = time.perf_counter()
                for _ in range(count):
                    next(steps)
                connection.sendall(f"{(time.perf_counter() - start) / count}\n".encode())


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

    def __init__(self, address: Path) -> None:
        self._sockets = ExitStack()
        self._listener = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(address))
        self._listener.listen()
        self._listener.settimeout(0.5)
        self._workers: list[tuple[socket.socket, TextIO]] = []

    def accept(self, is_alive: Callable[[], bool]) -> None:
        """Wait until all the workers are ready for a turn."""
        deadline = time.monotonic() + TIMEOUT_S
        while len(self._workers) < WORKERS:
            if not is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"only {len(self._workers)} of {WORKERS} workers started")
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
