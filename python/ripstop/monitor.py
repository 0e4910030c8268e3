"""Loggers that outlive workers."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ripstop import values
from ripstop.errors import StorageError
from ripstop.state import Stateful

_RECORD_VERSION = 1


class Monitor:
    """Sees each step of a `fit` once and in order, whoever dies. Override any of these methods.

    Unlike a `Callback`, it runs in one place, which is no worker under `ripstop run`, and a little
    behind the training. It must not change the model, and sees it trained only at the end. With
    `state_dict` and `load_state_dict`, its state survives a resume and reaches every worker when
    `fit` returns.
    """

    def on_train_begin(self) -> None:
        """Before the first step, and not again after a resume."""

    def on_step(self, event: dict[str, Any]) -> None:
        """With the step's line of events.jsonl."""

    def on_eval(self, event: dict[str, Any]) -> None:
        """With an evaluation's line."""

    def on_train_end(self) -> None:
        """Before `fit` returns."""


@dataclass
class _Progress:
    time: float = 0
    """Of the last step or evaluation read. It is the same in the log of every host."""
    next_step: int = 0
    evaluations_read: int = 0
    """Since the last step in the log."""
    evaluations_given: int = 0
    """Since the last step that was no repeat."""
    began: bool = False
    ended_at: int | None = None


class Follower:
    """Gives monitors the events of one call, less the repeats of a replay.

    Its record in the run folder says how far they have come, and holds their state.
    """

    def __init__(
        self,
        monitors: Sequence[Monitor],
        directory: Path,
        call: int,
        on_save: Callable[[Path], None] = lambda _: None,
    ) -> None:
        self._on_save = on_save
        self._offset = 0
        self._monitors = monitors
        self._log = directory / "events.jsonl"
        self._call = call
        self._record = directory / "monitors" / f"{call}.state"
        self._progress = _Progress()
        self.job_ended = False

    def recorded_end(self) -> int | None:
        """The steps done at the last `on_train_end`, in whichever process that was."""
        return self._read()[0].ended_at if self._record.exists() else None

    def _read(self) -> tuple[_Progress, str]:
        line, _, states = self._record.read_text().partition("\n")
        progress = json.loads(line)
        if (version := progress.pop("version")) != _RECORD_VERSION:
            raise StorageError(
                f"{self._record} has version {version}, and this release reads up to "
                f"{_RECORD_VERSION}. Upgrade Ripstop."
            )
        return _Progress(**progress), states

    def load(self) -> None:
        if not self._record.exists():
            return
        self._progress, states = self._read()
        for monitor, state in zip(self._monitors, values.decode_inline(states), strict=False):
            if isinstance(monitor, Stateful) and state is not None:
                monitor.load_state_dict(state)

    def save(self) -> None:
        states = [m.state_dict() if isinstance(m, Stateful) else None for m in self._monitors]
        text = values.encode_inline(states, "a monitor's state")
        progress = {"version": _RECORD_VERSION} | asdict(self._progress)
        _replace_text(self._record, f"{json.dumps(progress)}\n{text}")
        self._on_save(self._record)

    def poll(self) -> None:
        """Passes on what has been logged since the last time."""
        if not self._log.exists():
            return
        with self._log.open("rb") as log:
            log.seek(self._offset)
            for line in log:
                if not line.endswith(b"\n"):
                    return
                self._take(line)
                self._offset += len(line)

    def _take(self, line: bytes) -> None:
        try:
            event = json.loads(line.decode(errors="replace"))
        except ValueError:
            return
        kind, progress = event.get("event"), self._progress
        self.job_ended = kind in ("done", "stop", "fail") and not event.get("host_only")
        if event.get("time", 0) <= progress.time:
            return
        if kind == "checkpoint" and progress.began:
            with suppress(OSError):  # A full disk must not end the job, which has warned of it.
                self.save()
        if kind not in ("step", "eval") or event.get("call") != self._call:
            return
        read = progress.evaluations_read + 1 if kind == "eval" else 0
        if event["step"] >= progress.next_step and not 0 < read <= progress.evaluations_given:
            self._begin()
            for monitor in self._monitors:
                (monitor.on_step if kind == "step" else monitor.on_eval)(event)
            progress.next_step = event["step"] + (kind == "step")
            progress.evaluations_given = read
        progress.evaluations_read, progress.time = read, event["time"]

    def _begin(self) -> None:
        for monitor in () if self._progress.began else self._monitors:
            monitor.on_train_begin()
        self._progress.began = True

    def finish(self, steps_done: int) -> None:
        """The call has ended, so all of its events are in the log."""
        self.poll()
        if self._progress.ended_at != steps_done:
            self._begin()
            for monitor in self._monitors:
                monitor.on_train_end()
            self._progress.ended_at = steps_done
        self.save()


def _replace_text(path: Path, text: str) -> None:
    """Readers see the old text or the new, and so does a resume after a crash."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with partial.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
