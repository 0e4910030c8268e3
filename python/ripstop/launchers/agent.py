"""This host's agent, and the command line that starts one like it elsewhere."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import timedelta

from ripstop import _core, runs
from ripstop.display import Display
from ripstop.launchers import gpus

# -P keeps the working directory's files from shadowing what is imported before the script.
_WORKER_COMMAND = [
    sys.executable,
    "-uPc",
    "import ripstop.compat as c, ripstop.worker_process as w; w.main(c._prepare)",
]
_RULES = ("evict_after", "step_timeout", "checkpoint_interval", "min_workers")

PATIENT_JOIN = timedelta(minutes=5)
"""For agents that a scheduler starts together, of which the first may be the slowest."""


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    if (each := options.devices_per_worker or 1) > 1:
        options.devices = gpus.in_groups(options.devices or gpus.visible(), each)
    command, forks = _workers_command(options)
    settings = _settings(options)
    os.environ[runs.DEVICES_PER_WORKER_VARIABLE] = str(each)
    os.environ[runs.DIRECTORY_VARIABLE] = str(settings.directory.absolute())
    if options.devices:
        os.environ[runs.DEVICES_VARIABLE] = ",".join(options.devices)
    os.environ.pop(runs.TOKEN_VARIABLE, None)  # The script has no use for it.
    quiet_as = (options.host_name or os.uname().nodename) if options.quiet else None
    with closing(Display(settings.directory, shares_process=False, quiet_as=quiet_as)) as display:
        outcome, signal_number = _core.run_agent(
            settings, command, forks, display.event, display.output
        )
        display.outcome(outcome)
    if outcome.kind == _core.OutcomeKind.STOPPED:
        return 128 + signal_number if signal_number else runs.STOPPED_STATUS
    return 0 if outcome.kind == _core.OutcomeKind.FINISHED else 1


def _workers_command(options: argparse.Namespace) -> tuple[list[str], bool]:
    """And whether it starts a fork server. A compiled program is started anew for each worker."""
    script, *arguments = options.script
    with suppress(OSError), open(script, "rb") as file:
        if file.read(4) == b"\x7fELF":
            if not os.access(script, os.X_OK):
                options.parser.error(f"{script!r} is a program, but may not be executed")
            if options.devices or options.devices_per_worker:
                options.parser.error("a compiled program chooses its own devices")
            return [os.path.abspath(script), *arguments], False
    return [*_WORKER_COMMAND, *options.script], True


def _settings(options: argparse.Namespace) -> _core.RunSettings:
    settings = _core.RunSettings()
    devices = 0 if options.workers else len(options.devices or gpus.visible())
    settings.workers = options.workers or devices // (options.devices_per_worker or 1) or 1
    settings.seed = options.seed
    settings.threads = options.threads
    settings.keep_checkpoints = options.keep_checkpoints
    for name in _RULES:
        setattr(settings.rules, name, getattr(options, name))
    network = settings.network
    network.listen = options.listen or ""
    network.join = options.join or ""
    network.interface = options.interface or ""
    network.name = options.host_name or ""
    network.token = os.environb.get(runs.TOKEN_VARIABLE.encode(), b"").decode("latin-1")
    network.join_timeout = options.join_timeout or network.join_timeout
    network.hosts = options.wait_for_hosts or 1
    _core.check_settings(settings)  # Before there is a folder to show for it.
    settings.directory = options.dir or _core.new_run_folder(options.script[0])
    return settings


def command_line(options: argparse.Namespace, own: Sequence[str]) -> list[str]:
    """`ripstop run` with the job's options, and with `own` for what differs from host to host."""
    line = [sys.executable, "-Pm", "ripstop", "run"]
    values = vars(options) | {
        "devices": options.devices and ",".join(options.devices),
        "join_timeout": options.join_timeout or PATIENT_JOIN,
    }
    shared = ("dir", "seed", "threads", "keep_checkpoints", "devices", "interface", "join_timeout")
    for name in (*shared, "devices_per_worker", *_RULES):
        if (value := values[name]) is not None:
            text = value.total_seconds() if isinstance(value, timedelta) else value
            line.append(f"--{name.replace('_', '-')}={text}")
    return [*line, *own, "--", *options.script]


def status_of_job(statuses: Sequence[int]) -> int:
    """From those of its agents, in the order in which they ended. The last has seen the most."""
    return 0 if 0 in statuses else statuses[-1]
