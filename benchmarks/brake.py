"""Slows a worker down."""

import time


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
