"""What a person sees of a running job. Ripstop's own lines go to standard error."""

import json
import os
import re
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

from ripstop import _core
from ripstop.progress import Bar, Lines, counted

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CAUSES = {
    "signal": "left after SIGTERM",
    "scale": "left to scale the job down",
    "ahead": "was replaced, because the job has gone back to before its call",
}


def plain(text: str) -> str:
    """Escapes what a terminal would obey, since messages quote the user's names and data."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _has_tensorboard() -> bool:
    # A mere folder of that name beside the script is found too, but has no origin.
    spec = find_spec("tensorboard")
    return spec is not None and spec.origin is not None


def _stage(numbered: tuple[int, dict[str, Any]]) -> str:
    number, stage = numbered
    span = " to ".join(dict.fromkeys((stage["first_layer"], stage["last_layer"])))
    return (
        f"  stage {number}: {span}; {counted(stage['layers'], 'layer')}, "
        f"{stage['parameters']:,} parameters, about {stage['time_s'] * 1000:.1f} ms a micro-batch "
        f"and {stage['memory_bytes'] / 1e6:,.1f} MB"
    )


class Display:
    """A closed pipe or terminal never disturbs the job. Any thread may call the methods."""

    def __init__(
        self, directory: Path, *, shares_process: bool, quiet_as: str | None = None
    ) -> None:
        """With `quiet_as`, it shows only that host's own events until the host takes over."""
        self._quiet_as = quiet_as
        self._networked = self._split = False
        self._directory = directory
        self._shares_process = shares_process
        self._lock = threading.RLock()
        terminal = is_terminal(sys.stderr)
        self._progress = Bar(shares_process=shares_process) if terminal else Lines(self.say)
        self._tensorboard = _core.TensorBoardLog(directory) if _has_tensorboard() else None

    def event(self, line: str | bytes, recorded: bool = True) -> None:
        line = line.encode() if isinstance(line, str) else line
        event = json.loads(line.decode(errors="replace"))
        with self._lock, suppress(OSError, ValueError):
            if recorded and self._tensorboard and (warning := self._tensorboard.take(line)):
                self.say(f"warning: {warning.decode(errors='replace')}")
            self._networked |= "address" in event or "seen_by" in event
            if event["event"] == "takeover" and event["host"] == self._quiet_as:
                self._quiet_as = None
            if self._quiet_as is not None and "seen_by" not in event:
                return
            if event["event"] == "step":
                self._progress.step(event)
            elif (text := self._describe(event)) is not None:
                self.say(text)

    def _describe(self, event: dict[str, Any]) -> str | None:
        match event["event"]:
            case "start":
                return f"{counted(event['workers'], 'worker')}, run folder {self._directory}"
            case "resume":
                return f"resuming {self._directory} from its checkpoint at step {event['step']}"
            case "rollback":
                lost = "a stage" if self._split else "the state"
                return f"no worker holds {lost}; rolling back to step {event['step']}"
            case "split":
                self._split = True
                return "\n".join(["the model is split:", *map(_stage, enumerate(event["stages"]))])
            case "join" if not self._shares_process:
                now = counted(event["workers"], "worker")
                return f"{self._worker(event)} joined; {now}"
            case "leave" if event["cause"] != "finished" and not self._shares_process:
                what = event.get("message") or _CAUSES[event["cause"]]
                return f"{self._worker(event)} {what}"
            case "host_join":
                return f"host {event['host']} is in the job, at {event['address']}"
            case "host_leave":
                return f"host {event['host']} ({event['address']}) {event['message']}"
            case "takeover":
                return f"host {event['host']} has taken over as coordinator at step {event['step']}"
            case "pause":
                return f"paused: {event['message']}."
            case "continue":
                return f"going on: {event['message']}."
            case "update" if event["path"] == "fused":
                return "the update is fused"
            case "update":
                return f"the update takes the general path: {event['message']}"
            case "eval" if event["metrics"]:
                means = (
                    f"{n} {'nan' if v is None else f'{v:.4g}'}" for n, v in event["metrics"].items()
                )
                return f"evaluation after {counted(event['step'], 'step')}: {'  '.join(means)}"
            case "stopping":
                return "stopping at the end of this step, with a checkpoint"
            case "warning":
                return f"warning: {event['message']}"
        return None

    def _worker(self, event: dict[str, Any]) -> str:
        process = f"pid {event['pid']}" if event["pid"] else "not yet started"
        where = f" on {event['host']}" if self._networked else ""
        return f"worker {event['worker']} ({process}{where})"

    def output(self, lines: bytes, is_error_stream: bool) -> None:
        """Shows a worker's output."""
        stream = sys.stderr if is_error_stream else sys.stdout
        with self._lock, suppress(OSError, ValueError):
            if not (stream.isatty() and self._progress.print_above(lines.decode(errors="replace"))):
                stream.buffer.write(lines)
                stream.buffer.flush()

    def outcome(self, outcome: _core.Outcome) -> None:
        self.close()
        if outcome.kind != _core.OutcomeKind.FINISHED:
            self.say(outcome.message)
        elif self._quiet_as is None:
            self.say(f"finished; the results are in {self._directory}")

    def say(self, text: str) -> None:
        line = f"ripstop: {plain(text)}\n"
        with self._lock, suppress(OSError, ValueError):
            if not self._progress.print_above(line):
                print(line, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._progress.close()
