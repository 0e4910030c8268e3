"""What `ripstop status` shows: once, or until the job ends."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ripstop import _core
from ripstop.display import is_terminal, plain
from ripstop.progress import counted

_Status = dict[str, Any]


def _share(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def _step_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _name(text: str) -> str:
    return " ".join(plain(text).split()) or "-"


# Heading, alignment, and the cell of a worker.
_COLUMNS: list[tuple[str, str, Callable[[dict[str, Any]], object]]] = [
    ("worker", ">", lambda worker: worker["worker"]),
    ("host", "<", lambda worker: _name(worker["host"])),
    ("pid", ">", lambda worker: worker["pid"]),
    ("device", "<", lambda worker: _name(worker["device"])),
    ("stage", ">", lambda worker: "-" if worker["stage"] is None else worker["stage"]),
    ("engines", ">", lambda worker: worker["engines"]),
    ("step time", ">", lambda worker: _step_time(worker["step_time_s"])),
    ("loading", ">", lambda worker: _share(worker["loading"])),
    ("computing", ">", lambda worker: _share(worker["computing"])),
    ("waiting", ">", lambda worker: _share(worker["waiting"])),
    ("state", "<", lambda worker: worker["state"] + (", leader" if worker["leader"] else "")),
]


def show_status(directory: Path, *, as_json: bool) -> None:
    status = _ask(directory)
    print(json.dumps(status) if as_json else describe(directory, status))


def watch_status(directory: Path, *, as_json: bool, interval_s: float) -> None:
    statuses = _follow(directory, interval_s)
    if as_json or not is_terminal(sys.stdout):
        for status in statuses:
            print(json.dumps(status) if as_json else describe(directory, status) + "\n", flush=True)
        return

    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for status in statuses:
            # The rows of a table are cut to the terminal's width, but a last message must not be.
            text = Text(describe(directory, status), no_wrap=bool(status["workers"]))
            text.highlight_regex(r"(?m)^worker  .*", "bold")
            live.update(text, refresh=True)


def describe(directory: Path, status: _Status) -> str:
    facts = [status["state"], f"{counted(status['step'], 'step')} done", f"epoch {status['epoch']}"]
    if status["loss"] is not None:
        facts.append(f"loss {status['loss']:.4g}")
    if status["checkpoint_step"] is not None:
        facts.append(f"checkpoint at step {status['checkpoint_step']}")
    lines = [f"{directory}: {', '.join(facts)}"]
    if status.get("message"):
        lines.append(status["message"])
    for host in (host for host in status["hosts"] if host["address"]):
        role = ", coordinator" if host["coordinator"] else ""
        lines.append(f"host {_name(host['host'])} at {host['address']}{role}")
    if status["target_workers"] is not None:
        lines.append(f"{len(status['workers'])} of {counted(status['target_workers'], 'worker')}")
        lines += _table(status["workers"])
    return plain("\n".join(lines))


def _table(workers: list[dict[str, Any]]) -> list[str]:
    columns = []
    for heading, alignment, cell in _COLUMNS:
        if heading == "stage" and all(worker.get("stage") is None for worker in workers):
            continue
        cells = [heading, *(str(cell(worker)) for worker in workers)]
        width = max(map(len, cells))
        columns.append([f"{text:{alignment}{width}}" for text in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _ask(directory: Path) -> _Status:
    status: _Status = json.loads(_core.job_status(directory))
    return status


def _follow(directory: Path, interval_s: float) -> Iterator[_Status]:
    while (status := _ask(directory))["state"] in ("running", "paused"):
        yield status
        time.sleep(interval_s)
    yield status
