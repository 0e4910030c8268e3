"""`ripstop run -H` and `--hostfile`: an agent on each host, started over ssh."""

import argparse
import math
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

from ripstop import _core, hosts, runs
from ripstop.errors import UsageError
from ripstop.launchers import agent, meeting

REQUIREMENTS = (
    f"Each host needs ssh without a password, {sys.executable} with Ripstop, and this working "
    "directory."
)

_POLL_S = 0.05
# Once one host has the results, a frozen one must not hold the command for ever.
_STRAGGLER_S = 120


def run(options: argparse.Namespace, chosen: Sequence[hosts.Host]) -> int:
    """Returns the job's exit status."""
    ssh = hosts.ssh_command(options)
    first_host = address_of(chosen[0].name, ssh)
    listen = options.listen or meeting.endpoint(first_host, random.choice(meeting.PORTS))
    endpoint = meeting.join_for(listen, lambda: first_host)
    variables = hosts.exported_variables()
    check(chosen, variables, ssh)
    options.dir = options.dir or _core.new_run_folder(options.script[0])
    options.join_timeout = options.join_timeout or timedelta(seconds=30)
    variables[runs.TOKEN_VARIABLE] = meeting.given_or_new_token()
    commands: list[hosts.Command] = []

    def pass_on(number: int, _frame: object) -> None:
        for command in commands:
            command.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    with ExitStack() as stack:
        for index, host in enumerate(chosen):
            first = [f"--listen={listen}", f"--wait-for-hosts={len(chosen)}"]
            own = [f"--join={endpoint}", "--quiet"] if index else first
            own += [f"--workers={host.slots}", f"--host-name={host.name.rpartition('@')[2]}"]
            line = agent.command_line(options, own)
            command = hosts.Command(host.name, line, variables=variables, ssh=ssh)
            commands.append(stack.enter_context(closing(command)))
        return _wait(commands)


def address_of(host: str, ssh: Sequence[str]) -> str:
    """The name may be an alias that only ssh knows."""
    name = host
    if not hosts.is_local(host):
        with suppress(OSError):  # Starting the agent will say so.
            settings = subprocess.run([*ssh, "-G", "--", host], capture_output=True, text=True)
            lines = (line.partition(" ") for line in settings.stdout.splitlines())
            name = next((value for key, _, value in lines if key == "hostname"), host)
    return name.rpartition("@")[2]


def check(chosen: Sequence[hosts.Host], variables: Mapping[str, str], ssh: Sequence[str]) -> None:
    """A job should not begin by waiting for a host that will never come."""
    line = [sys.executable, "-Pc", "import ripstop._core"]
    with ExitStack() as stack:
        commands = [hosts.Command(host.name, line, variables=variables, ssh=ssh) for host in chosen]
        for command in commands:
            stack.enter_context(closing(command))
        failed = [command.host for command in commands if command.process.wait() != 0]
    if failed:
        raise UsageError(
            f"{socket.gethostname()} cannot start Ripstop on {', '.join(failed)}; the cause is "
            f"shown above.\n{REQUIREMENTS}"
        )


def _wait(commands: Sequence[hosts.Command]) -> int:
    running, statuses = list(commands), []
    deadline = math.inf
    while running and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        for command in [command for command in running if command.process.poll() is not None]:
            running.remove(command)
            statuses.append(command.process.returncode)
            if statuses[-1] in (0, runs.STOPPED_STATUS):
                deadline = min(deadline, time.monotonic() + _STRAGGLER_S)
    for command in running:
        print(
            f"ripstop: ending the agent on {command.host}, which has outlasted the job.",
            file=sys.stderr,
        )
    return agent.status_of_job(statuses)
