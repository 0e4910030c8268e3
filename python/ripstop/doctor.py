"""`ripstop doctor`. All that needs torch happens in the workers of its self-test."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ripstop import _core
from ripstop.display import plain
from ripstop.errors import RipstopError

_EXTRAS = ("tensorboard", "torchvision", "pandas", "pillow", "opacus", "onnx", "ray")
_TIME_LIMIT_S = 300


def doctor(options: argparse.Namespace) -> None:
    own = [("Ripstop", version("ripstop")), ("Python", platform.python_version())]
    extras = ("extras", ", ".join(filter(None, map(_installed, _EXTRAS))) or "none")
    _show("Build", [*own, *_core.describe_build(), extras])
    _show("Machine and limits", _core.describe_machine())
    with tempfile.TemporaryDirectory(prefix="ripstop-doctor-") as folder:
        alone, _ = _self_test(Path(folder, "alone"), 1)
        _show("Devices and back ends", alone["facts"].items())
        together, events = _self_test(Path(folder, "together"), 2, "--kill")
    if not any(event.get("cause") == "died" for event in events):
        raise RipstopError("the self-test has failed: the worker that it killed was not missed.")
    if not any(event["event"] == "step" and event["workers"] == 2 for event in events):
        raise RipstopError("the self-test has failed: two workers never trained together.")
    if together["digest"] != alone["digest"]:
        raise RipstopError("the self-test has failed: one worker and two give other weights.")
    print("Self-test passed: two workers, of which one was killed, end with the bits of one alone.")


def _installed(package: str) -> str | None:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


def _show(title: str, facts: Iterable[tuple[str, str]]) -> None:
    lines = (f"  {name:<17}{plain(value)}" for name, value in facts)
    print(title, *lines, "", sep="\n", flush=True)


def _self_test(folder: Path, workers: int, *flags: str) -> tuple[Any, list[Any]]:
    """What the script prints, and the events."""
    command = [sys.executable, "-Pm", "ripstop", "run", f"-n{workers}", "--threads=1"]
    command += [f"--dir={folder}", str(Path(__file__).parent / "self_test" / "script.py"), *flags]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        raise RipstopError(f"the self-test has not ended within {_TIME_LIMIT_S} s.") from None
    if done.returncode != 0:
        raise RipstopError(f"the self-test has failed. Its job said:\n{done.stderr.rstrip()}")
    events = (folder / "events.jsonl").read_text(errors="replace").splitlines()
    return json.loads(done.stdout.splitlines()[-1]), [json.loads(line) for line in events]
