"""The modules `emetrics` and `elog`: log files that many processes append to."""

import fcntl
import json
import os
import tempfile
import time
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self

from ripstop.compat.fabric.environment import job_name

__all__ = ["ELog", "EMetrics"]


class _Log:
    _NAME: ClassVar[str]

    def __init__(self, subId: object = None) -> None:
        if not (folder := os.environ.get("LOG_DIR")):
            state = os.environ.get("JOB_STATE_DIR")
            folder = os.path.join(state, "logs") if state else tempfile.gettempdir()
        self._path = Path(folder, "" if subId is None else str(subId), self._NAME)
        self._path.parent.mkdir(parents=True, exist_ok=True)

    @classmethod
    def open(cls, subId: object = None) -> Self:
        return cls(subId)

    def close(self) -> None:
        """Each record is written at once, so nothing is left to do."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class EMetrics(_Log):
    _NAME = "evaluation-metrics.txt"
    TRAIN_GROUP = "train"
    TEST_GROUP = "test"

    def record(self, group: str, iteration: Any, values: Mapping[str, Any]) -> None:
        times = {"iteration": iteration, "time_stamp": time.strftime("%Y-%m-%dT%H:%M:%S")}
        body = {"grouplabel": group, "etimes": _typed(times), "values": _typed(values)}
        with self._path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            meta = {"training_id": job_name(), "time": _now_ms(), "rindex": self._lines() + 1}
            file.write(f"{json.dumps({'meta': meta} | body)}\n".encode())

    _counted: ClassVar[dict[Path, tuple[int, int]]] = {}

    def _lines(self) -> int:
        """Scripts open the log anew for each record, so only what is new is counted."""
        offset, lines = self._counted.get(self._path, (0, 0))
        with self._path.open("rb") as file:
            if offset > self._path.stat().st_size:
                offset = lines = 0
            file.seek(offset)
            lines += file.read().count(b"\n")
            self._counted[self._path] = file.tell(), lines
        return lines


def _typed(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    def typed(value: Any) -> dict[str, Any]:
        value = value.item() if hasattr(value, "item") else value
        if isinstance(value, Integral):
            return {"type": 2, "value": str(int(value))}
        return ({"type": 3} if isinstance(value, Real) else {}) | {"value": str(value)}

    return {name: typed(value) for name, value in values.items()}


class ELog(_Log):
    """The format has no place for `worker`."""

    _NAME = "stdout"

    def recordText(self, text: object) -> None:
        with self._path.open("ab") as file:
            line = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n"
            file.write(line.encode(errors="backslashreplace"))

    def recordTrain(
        self,
        title: str,
        iteration: int,
        global_steps: int,
        loss: float,
        accuracy: float,
        worker: object = None,
    ) -> None:
        steps = f"Global steps: {global_steps}, Iteration: {iteration}"
        self.recordText(f"{title} Timestamp: {_now_ms()}, {steps}, {_scores(loss, accuracy)}")

    def recordTest(self, title: str, loss: float, accuracy: float, worker: object = None) -> None:
        self.recordText(f"{title} Timestamp: {_now_ms()}, {_scores(loss, accuracy)}")


def _scores(loss: float, accuracy: float) -> str:
    return f"Loss: {float(loss):.5f}, Accuracy: {float(accuracy):.5f}"


def _now_ms() -> int:
    return time.time_ns() // 10**6
