"""How far a job is, as a bar on a terminal and as plain lines elsewhere."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

_LINE_INTERVAL_S = 10.0
_SPEED_WINDOW_STEPS = 50


class Meter:
    """Speed and time left, from the latest step events."""

    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque(maxlen=_SPEED_WINDOW_STEPS)

    def add(self, step: dict[str, Any]) -> None:
        if self._recent and step["step"] != self._recent[-1]["step"] + 1:
            self._recent.clear()
        self._recent.append(step)

    def count(self) -> str:
        last = self._recent[-1]
        total = "" if last["end_step"] is None else f"/{last['end_step']}"
        return f"step {last['step'] + 1}{total}"

    def details(self) -> str:
        first, last = self._recent[0], self._recent[-1]
        parts = [] if last["loss"] is None else [f"loss {last['loss']:.4g}"]
        seconds = last["time"] - first["time"]
        if seconds > 0:
            samples = sum(step["samples"] for step in self._recent) - first["samples"]
            rate = samples / seconds
            parts.append(f"{rate:{',.0f' if rate >= 10 else '.2g'}} samples/s")
        parts.append(counted(last["workers"], "worker"))
        # A stream's end is unknown, and a sampler's later epochs may be longer than its first.
        if seconds > 0 and (last["end_step"] or 0) > last["step"]:
            left = round((last["end_step"] - last["step"] - 1) * seconds / (len(self._recent) - 1))
            parts.append(f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left")
        return "  ".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class Lines:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._meter = Meter()
        self._last_time = 0.0

    def step(self, event: dict[str, Any]) -> None:
        self._meter.add(event)
        is_last = event["step"] + 1 == event["end_step"]
        if is_last or event["time"] - self._last_time >= _LINE_INTERVAL_S:
            self._last_time = event["time"]
            self._say(f"{self._meter.count()}  {self._meter.details()}")

    def print_above(self, text: str) -> bool:
        """Returns whether it has dealt with the text."""
        return False

    def close(self) -> None:
        pass


class Bar:
    def __init__(self, *, shares_process: bool) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._meter = Meter()
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[details]}"),
            console=Console(file=sys.stderr),
            refresh_per_second=4,
            # A script in this process prints above the bar too.
            redirect_stdout=shares_process and sys.stdout.isatty(),
            redirect_stderr=shares_process,
        )
        self._task = self._bar.add_task("", details="")

    def step(self, event: dict[str, Any]) -> None:
        self._meter.add(event)
        self._bar.update(
            self._task,
            description=self._meter.count(),
            completed=event["step"] + 1,
            total=event["end_step"],
            details=self._meter.details(),
        )
        if event["step"] + 1 == event["end_step"]:
            self._bar.start()
            self.close()
        elif not self._bar.live.is_started:
            self._bar.start()

    def print_above(self, text: str) -> bool:
        from rich.text import Text

        if not self._bar.live.is_started:
            return False
        # Of a line that another bar keeps redrawing, only the last state is shown.
        for line in text.split("\n")[:-1]:
            final = line.rstrip("\r").rpartition("\r")[2]
            self._bar.console.print(Text.from_ansi(final), soft_wrap=True)
        return True

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
