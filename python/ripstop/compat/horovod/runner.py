"""`horovod.run`: a function in place of a script."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import cloudpickle

from ripstop import hosts as host_lists
from ripstop.compat.notices import no_effect
from ripstop.errors import UsageError, whole_number

_RANK_PROGRAM = f"import {__name__} as runner; runner._call()"
_FLAGS = {
    "min_num_proc": "--min-np",
    "min_np": "--min-np",
    "max_num_proc": "--max-np",
    "max_np": "--max-np",
    "slots": "--slots-per-host",
    "reset_limit": "--reset-limit",
    "hosts": "--hosts",
    "hostfile": "--hostfile",
    "host_discovery_script": "--host-discovery-script",
    "start_timeout": "--start-timeout",
    "ssh_port": "--ssh-port",
    "ssh_identity_file": "--ssh-identity-file",
    "output_filename": "--output-filename",
    "network_interface": "--network-interface",
    "network_interfaces": "--network-interface",
}
_WITHOUT_EFFECT = ("use_gloo", "use_mpi", "mpi_args", "disable_cache")


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    *,
    np: int | None = None,
    executable: str | None = None,
    **options: Any,
) -> list[Any]:
    """Calls `func(*args, **kwargs)` on each of `num_proc` ranks, and returns their results by rank.

    The options are those of `ripstop launch`, by Horovod's names. If the job fails, this raises
    RuntimeError with the first traceback.
    """
    ranks = num_proc if np is None else np
    if ranks is None:
        ranks = options.get("min_num_proc") or options.get("min_np") or 1
    ranks = whole_number("num_proc", ranks, least=1)
    if not callable(func):
        raise UsageError(f"func must be a function, but is {func!r}.")
    line = [sys.executable, "-Pm", "ripstop", "launch", f"--num-proc={ranks}", *_flags(options)]
    # Other hosts can see the working directory, if anything.
    spans_hosts = any(options.get(name) for name in ("hosts", "hostfile", "host_discovery_script"))
    place = os.getcwd() if spans_hosts else None
    with tempfile.TemporaryDirectory(prefix=".ripstop-call-", dir=place) as folder:
        with open(Path(folder, "call"), "wb") as file:
            pickle.dump(sys.path, file)
            cloudpickle.dump((func, tuple(args), dict(kwargs or {})), file)
        _launch([*line, "--", executable or sys.executable, "-Pc", _RANK_PROGRAM, folder])
        results = sorted(Path(folder).glob("result.*"), key=lambda path: int(path.suffix[1:]))
        return [pickle.loads(path.read_bytes()) for path in results]


def _flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if name not in (*_FLAGS, *_WITHOUT_EFFECT, "verbose", "cooldown_range"):
            raise TypeError(f"run() got an unexpected keyword argument {name!r}")
        if value is None or value is False:
            continue
        if name in _WITHOUT_EFFECT:
            no_effect(f"{name} of horovod.run")
        elif name == "verbose":
            flags += ["--verbose"] if value else []
        elif name == "cooldown_range":
            flags += ["--blacklist-cooldown-range", *map(str, value)]
        else:
            text = ",".join(value) if isinstance(value, list | tuple | set) else value
            flags.append(f"{_FLAGS[name]}={text}")
    return flags


def _launch(line: list[str]) -> None:
    command = host_lists.Command("localhost", line, variables={}, stderr=subprocess.PIPE)
    last_words: list[str] = []
    assert command.process.stderr is not None
    with closing(command), command.process.stderr as errors:
        for text in (each.decode(errors="backslashreplace") for each in errors):
            sys.stderr.write(text)
            if last_words or text.startswith("ripstop"):
                last_words += [] if text.startswith("[") else [text]
        status = command.process.wait()
    if status != 0:
        raise RuntimeError(f"the job has failed with status {status}.\n{''.join(last_words)}")


def _call() -> None:
    folder = Path(sys.argv.pop())
    with open(folder / "call", "rb") as file:
        sys.path[:] = pickle.load(file)
        func, args, kwargs = pickle.load(file)
    try:
        result = func(*args, **kwargs)
    except SystemExit as request:
        if type(request) is not SystemExit or request.code:
            raise
        result = None
    (folder / f"result.{os.environ['HOROVOD_RANK']}").write_bytes(cloudpickle.dumps(result))
