"""Loggers that outlive workers."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ripstop import values
from ripstop.state import Stateful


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


@dataclass(frozen=True)
class Audience:
    """The monitors of one call, as the core's Follower addresses them."""

    monitors: Sequence[Monitor]
    on_save: Callable[[Path], None] = lambda _: None

    def on_train_begin(self) -> None:
        for monitor in self.monitors:
            monitor.on_train_begin()

    def on_step(self, line: bytes) -> None:
        event = json.loads(line.decode(errors="replace"))
        for monitor in self.monitors:
            monitor.on_step(event)

    def on_eval(self, line: bytes) -> None:
        event = json.loads(line.decode(errors="replace"))
        for monitor in self.monitors:
            monitor.on_eval(event)

    def on_train_end(self) -> None:
        for monitor in self.monitors:
            monitor.on_train_end()

    def state(self) -> str:
        states = [m.state_dict() if isinstance(m, Stateful) else None for m in self.monitors]
        return values.encode_inline(states, "a monitor's state")

    def restore(self, text: str | None) -> None:
        states = [] if text is None else values.decode_inline(text)
        for monitor, state in zip(self.monitors, states, strict=False):
            if isinstance(monitor, Stateful) and state is not None:
                monitor.load_state_dict(state)
