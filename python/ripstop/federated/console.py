"""What a person sees of federated learning. Ripstop's own lines go to standard error."""

import math
import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ripstop.federated.results import Round, number
from ripstop.progress import counted

_PROGRESS_S = 2.0  # Between two lines about one node.


def visible(text: str) -> str:
    """Escapes whatever could hide or reorder text, which comes from other sites."""

    def escaped(match: re.Match[str]) -> str:
        hides = unicodedata.category(match[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        return ascii(match[0])[1:-1] if hides else match[0]

    return re.sub(r"[^\n\t -~]", escaped, text)


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        print("ripstop:", visible(text).replace("\n", "\n  "), file=sys.stderr, flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, *([" ".join(visible(str(c)).splitlines()) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


class Progress:
    def __init__(self) -> None:
        self._shown_at: dict[str, float] = {}
        self._warned: set[tuple[str, str]] = set()

    def hear(self, message: dict[str, Any]) -> None:
        if message["type"] == "notice":
            say(message["text"])
            return
        node, now, step = message["node"], time.monotonic(), message.get("reply")
        if isinstance(step, dict) and now >= self._shown_at.get(node, -math.inf) + _PROGRESS_S:
            self._shown_at[node] = now
            place = f"epoch {number(step.get('epoch')):.0f}, step {number(step.get('step')):.0f}"
            say(f"  {node}: {place}  loss {number(step.get('loss')):.4g}")

    def show(self, what: str, result: Round) -> None:
        for node, reply in result.replies.items():
            if reply.error:
                say(f"warning: node {node} was left out: {reply.error}")
            for warning in reply.warnings:
                if (node, warning) not in self._warned:
                    self._warned.add((node, warning))
                    say(f"warning: node {node}: {warning}")
        losses = {node: reply.loss for node, reply in result.replies.items() if not reply.error}
        parts = [f"{what}: {counted(len(losses), 'node')}"]
        if not math.isnan(result.loss):
            each = ", ".join(f"{node} {loss:.4g}" for node, loss in losses.items())
            parts.append(f"loss {result.loss:.4g}" + (f" ({each})" if len(losses) <= 5 else ""))
        if spent := [r.epsilon for r in result.replies.values() if not math.isnan(r.epsilon)]:
            parts.append(f"epsilon up to {max(spent):.4g}")
        parts += (f"{name} {value:.4g}" for name, value in result.before.items())
        parts += (f"local {name} {value:.4g}" for name, value in result.after.items())
        say("  ".join(parts))
